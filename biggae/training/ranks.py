"""The processes of one job. A single process is a world of size 1."""

import itertools
import json
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from functools import cache, cached_property, reduce
from importlib import import_module
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from biggae.errors import BiggaeError, UserError
from biggae.kernels import devices
from biggae.kernels.shards import Shard
from biggae.metrics.team import Team
from biggae.process import environment
from biggae.training.mail import RANK_BYTES, Mail, SharedMail
from biggae.training.sharing import shared_bytes

# A dead rank is noticed at once. This is how long the others wait for a busy rank 0.
TIMEOUT = timedelta(hours=2)
_CALLS = itertools.count()


@dataclass(frozen=True)
class Ranks(Team):
    rank: int = 0
    world: int = 1
    device: torch.device = torch.device("cpu")  # noqa: RUF009
    group: dist.ProcessGroup | None = None  # if not the default one

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def gather(self, tensor: Tensor, lengths: list[int] | None = None) -> list[Tensor]:
        """Every rank's tensor, in rank order. They may differ in the given `lengths`."""
        if self.world == 1:
            return [tensor]
        lengths = lengths or [len(tensor)] * self.world
        shape = self.world, max(lengths), *tensor.shape[1:]
        parts = torch.empty(shape, dtype=tensor.dtype, device=self.device)
        parts[self.rank, : len(tensor)] = tensor
        dist.all_gather(list(parts), parts[self.rank].clone(), self.group)
        return [
            part[:length].to(tensor.device) for part, length in zip(parts, lengths, strict=True)
        ]

    def broadcast(self, tensor: Tensor) -> None:
        """Overwrite it with rank 0's."""
        if self.world > 1 and tensor.numel():
            dist.broadcast(tensor, 0, self.group)

    def lengths(self, tensor: Tensor) -> list[int]:
        return torch.cat(self.gather(torch.tensor([len(tensor)]))).tolist()

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's value. It travels as JSON, so that no rank unpickles another's bytes."""
        text = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
        return [
            json.loads(part.numpy().tobytes()) for part in self.gather(text, self.lengths(text))
        ]

    def check_same(self, what: str, value: Any) -> None:
        values = self.exchange(value)
        if odd := [rank for rank, other in enumerate(values) if other != values[0]]:
            raise UserError(f"rank {odd[0]} sees another {what} than rank 0; give all the same")

    def joined(self, rows: np.ndarray) -> np.ndarray:
        tensor = torch.from_numpy(np.ascontiguousarray(rows))
        return torch.cat(self.gather(tensor, self.lengths(tensor))).numpy()

    @cached_property
    def mail(self) -> Mail:
        """All ranks first ask for it together."""
        if (memory := shared_bytes(self, self.world * RANK_BYTES)) is None:
            return Mail(self.group, self.device)
        return SharedMail(self.group, self.rank, memory)

    def meet(self) -> None:
        """Wait for all ranks."""
        self.gather(torch.zeros(1))

    def shard(self, num_nodes: int) -> Shard:
        return Shard(num_nodes, self.rank, self.world)

    def share(self, count: int) -> slice:
        return slice(count * self.rank // self.world, count * (self.rank + 1) // self.world)

    def data_parallel(self, model: nn.Module, some_unused: bool) -> nn.Module:
        if self.world == 1 or not any(parameter.requires_grad for parameter in model.parameters()):
            return model
        # The argument's successor, forward_sync_buffers, is missing from older versions of torch.
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            wrapped = nn.parallel.DistributedDataParallel(
                model,
                broadcast_buffers=False,
                process_group=self.group,
                find_unused_parameters=some_unused,
                bucket_cap_mb=1,  # each is sent while the backward pass goes on
            )
        wrapped.register_comm_hook(self, _mean_in_rank_order)
        return wrapped


def _mean_in_rank_order(ranks: Ranks, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """A ring adds each element in an order that follows its place in the bucket, and DDP lays the
    buckets out anew after its first step. A resumed run would then differ from an unbroken one.
    """
    buffer = bucket.buffer()
    parts = [torch.empty_like(buffer) for _ in range(ranks.world)]

    def mean() -> Tensor:
        return buffer.copy_(reduce(Tensor.add_, parts).div_(ranks.world))

    work = dist.all_gather(parts, buffer, ranks.group, async_op=True)
    if ranks.device.type == "cpu":
        return work.get_future().then(lambda gathered: (gathered.wait(), mean())[1])
    # A callback would run on a stream of its own, while this one may reuse the parts' memory.
    work.wait()  # which holds up this stream, and not the host
    done = torch.futures.Future[Tensor]()
    done.set_result(mean())
    return done


@contextmanager
def join_ranks(device_name: str) -> Iterator[Ranks]:
    """Join the job that torchrun started, if it started one."""
    device = devices.choose_device(device_name)
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
            yield from _in_process_group(device)
        else:
            yield Ranks(device=device)


@cache
def _rendezvous() -> tuple[dist.Store, int, int]:
    store, rank, world = next(dist.rendezvous("env://", timeout=TIMEOUT))
    # After a restart torchrun's store still holds the dead ranks' addresses. Agents count
    # restarts separately, so the count can tell attempts apart on one machine only.
    if os.environ.get("LOCAL_WORLD_SIZE") == str(world):
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        store = dist.PrefixStore(f"attempt-{attempt}", store)
    return store, rank, world


def _in_process_group(device: torch.device) -> Iterator[Ranks]:
    """The script's group, or else one that lasts for this call."""
    if ours := not dist.is_initialized():
        # DDP would import it later, and its default arguments would then keep the group for ever.
        import_module("torch.distributed.nn.functional")
        (store, rank, world), hook = _rendezvous(), sys.excepthook
        store = dist.PrefixStore(f"call-{next(_CALLS)}", store)
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=world, timeout=TIMEOUT)
        sys.excepthook = hook  # which torch replaces
    # A group that the user's script made for NCCL alone refuses the host's tensors.
    serves = device.type != "cpu" or "cpu:" in dist.get_backend_config()
    group = None if serves else dist.new_group(backend="gloo", timeout=TIMEOUT)
    try:
        yield Ranks(dist.get_rank(), dist.get_world_size(), device, group)
    except BaseException as error:  # the group stays: without a rank, NCCL's would wait to end
        lost = isinstance(error, RuntimeError) and "by peer" in str(error)
        if not (lost or isinstance(error, dist.DistError)):
            raise
        raise BiggaeError(
            f"rank {dist.get_rank()} lost contact with another rank, whose message has the cause"
        ) from error
    if ours or group:
        dist.destroy_process_group(None if ours else group)


@contextmanager
def repeatable(device: torch.device) -> Iterator[None]:
    """A GPU adds a gather's gradients in racing order, unless it is told not to."""
    if device.type == "cpu" or torch.are_deterministic_algorithms_enabled():
        yield
        return
    workspace = os.environ.get("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    settings: Any = torch.utils.deterministic
    fills, settings.fill_uninitialized_memory = settings.fill_uninitialized_memory, False
    torch.use_deterministic_algorithms(True, warn_only=True)  # which would fill each new tensor
    try:
        with environment(CUBLAS_WORKSPACE_CONFIG=workspace):
            yield
    finally:
        torch.use_deterministic_algorithms(False)
        settings.fill_uninitialized_memory = fills

"""A second device without a GPU. Its tensors compute on the host, and refuse to meet the host's.

It also notes what a GPU would be asked to do, and can record and replay that as a CUDA graph does.
"""

from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from unittest.mock import Mock, patch

import torch
import torch._dynamo  # a dispatch mode imports it on first use, which fails among the patches
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from biggae.kernels import CPU, Lookahead
from biggae.training.ranks import Ranks
from biggae.training.sizing import Homes

DEVICE = torch.device("meta")
THERE = {"ranks": Ranks(device=DEVICE), "homes": Homes(DEVICE, DEVICE)}  # for a Trainer
READS_VALUES = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
CHECKS_ON_THE_HOST = {"masked_scatter", "masked_scatter_", "median", "nanmedian", "multinomial"}
NO_WORK = {"empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view"}


@dataclass
class Ledger:
    launches: list = field(default_factory=list)  # each a name, with its shapes and numbers
    waits: list = field(default_factory=list)
    bytes_copied: int = 0


_ledgers = []


@contextmanager
def noting():
    _ledgers.append(ledger := Ledger())
    try:
        yield ledger
    finally:
        _ledgers.pop()


def note(name, given, waits=False, bytes_copied=0):
    for ledger in _ledgers:
        ledger.launches.append((name, repr(tree_map_only(torch.Tensor, torch.Tensor.size, given))))
        ledger.waits += [name] * waits
        ledger.bytes_copied += bytes_copied


def _reads_values(operator, args, kwargs):
    """Whether the host must know some of its values, to size the result or to check them."""
    name = operator.overloadpacket.__name__
    if name.startswith("index"):
        masks = [i for i in tree_leaves(args[1]) if getattr(i, "dtype", None) == torch.bool]
        return bool(masks)
    if name == "segment_reduce":
        return "lengths" in kwargs and not kwargs.get("unsafe")
    tagged = READS_VALUES & {*operator.tags} and "output_size" not in kwargs
    return bool(tagged) or name in CHECKS_ON_THE_HOST or name.startswith("unique")


class Elsewhere(torch.Tensor):
    @staticmethod
    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset()}
        tensor = cls._make_wrapper_subclass(
            cls, held.shape, **layout, dtype=held.dtype, device=DEVICE
        )
        tensor.held = held
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return run(operator, args, kwargs or {})

    def tolist(self):
        note("tolist", self, True, self.held.nbytes)
        return self.held.tolist()


class Placing(TorchDispatchMode):
    """Sees the operators that make a tensor there from none."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return run(operator, args, kwargs or {})


def run(operator, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    there = any(isinstance(tensor, Elsewhere) for tensor in tensors)
    strays = [
        t for t in tensors if not isinstance(t, Elsewhere) and t.dim()
    ]  # as CUDA, but for scalars
    if there and strays and operator is not torch.ops.aten.copy_.default:
        raise RuntimeError(f"{operator} got tensors on two devices")
    name, was_there = operator.overloadpacket.__name__, there
    if (target := kwargs.get("device")) is not None:
        there, kwargs = target == DEVICE, kwargs | {"device": CPU}
    if (name == "copy_" and there and strays) or (name == "_to_copy" and there != was_there):
        blocks = not (kwargs.get("non_blocking") or any(args[2:]))
        note(name, (args, kwargs), blocks, args[0].numel() * args[0].itemsize)
    elif there and not (operator.is_view or name in NO_WORK):
        note(name, (args, kwargs), _reads_values(operator, args, kwargs))
    given = {id(getattr(tensor, "held", tensor)): tensor for tensor in tensors}
    args, kwargs = tree_map_only(Elsewhere, lambda tensor: tensor.held, (args, kwargs))

    def placed(result):
        return given[id(result)] if id(result) in given else Elsewhere(result) if there else result

    results = Graph.do(operator, args, kwargs) if there else operator(*args, **kwargs)
    return tree_map_only(torch.Tensor, placed, results)


def start_kernel(kernel, programs, given, named):
    """In Triton's interpreter."""
    tensors = [leaf for leaf in tree_leaves(given) if isinstance(leaf, torch.Tensor)]
    assert all(isinstance(tensor, Elsewhere) and tensor.is_contiguous() for tensor in tensors)
    note(getattr(named.get("FORMULA"), "fn", kernel.fn).__name__, (programs, given, named))
    with _disable_current_modes():
        held = tree_map_only(Elsewhere, lambda tensor: tensor.held, given)
        Graph.do(kernel[(programs,)], held, named)


class Graph:
    """As `torch.cuda.CUDAGraph`: the same calls again, on the same memory and the same numbers."""

    recording = None

    @classmethod
    def do(cls, work, args, kwargs):
        if graph := cls.recording:
            for leaf in tree_leaves((args, kwargs)):
                if isinstance(leaf, torch.Tensor):
                    memory = leaf.untyped_storage()
                    graph.before.setdefault(memory.data_ptr(), (memory, memory.clone()))
        results = work(*args, **kwargs)
        if graph and not getattr(work, "is_view", False):
            graph.calls.append((work, args, kwargs, results))
        return results

    @contextmanager
    def capture(self, **_):
        """It leaves all memory as it was."""
        self.calls, self.before, Graph.recording = [], {}, self
        try:
            with noting() as ledger, torch.random.fork_rng([]):
                yield
        finally:
            Graph.recording = None
        assert not (ledger.waits or ledger.bytes_copied), ledger.waits
        with _disable_current_modes():
            for memory, copy in self.before.values():
                memory.copy_(copy)

    def replay(self):
        note("graph", ())
        with _disable_current_modes(), torch.no_grad():
            for work, args, kwargs, results in self.calls:
                for result, new in zip(
                    *map(tree_leaves, (results, work(*args, **kwargs))), strict=True
                ):
                    if result is not new:
                        result.copy_(new)


@contextmanager
def standing_in(free_bytes, triton=False, cuda_graph=False):
    """Training takes `DEVICE` for a GPU with so much room."""
    on_host = torch.Generator
    patches = {
        "biggae.kernels.devices.choose_device": lambda name: CPU if name == "cpu" else DEVICE,
        "biggae.training.trainer.Lookahead": lambda load, first, _: Lookahead(load, first, False),
        "torch.cuda.mem_get_info": lambda device: (free_bytes, free_bytes),
        "torch.Generator": lambda device=None: on_host(),
        "torch.autocast": lambda *args, **kwargs: nullcontext(),
        "torch.Tensor.pin_memory": lambda tensor: tensor,
        "torch.cuda.CUDAGraph": Graph,
        "torch.cuda.graph": Graph.capture,
        "torch.cuda.Stream": Mock(),
        "torch.cuda.current_stream": Mock(),
        "torch.cuda.stream": nullcontext,
    }
    if triton:
        patches["biggae.kernels.gpu.launch.start"] = start_kernel
    switches = {"BIGGAE_TRITON": str(int(triton)), "BIGGAE_CUDA_GRAPH": str(int(cuda_graph))}
    with ExitStack() as stack:
        stack.enter_context(patch.dict("os.environ", switches))
        for name, replacement in patches.items():
            stack.enter_context(patch(name, replacement))
        stack.enter_context(Placing())
        yield


def same_noise_in_each_row():
    """Padding moves a node to another row, where a VGAE would draw it other noise."""

    def noise(mu):
        return torch.randn(mu.shape[1]).to(mu.device, non_blocking=True).expand_as(mu)

    return patch("torch.randn_like", noise)

"""One rank's model, table and optimisers, and the step that updates them."""

import math
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import asdict, replace
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from biggae.graph.folder import Graph, Transform, digest
from biggae.io.spill import allocate
from biggae.metrics.heldout import HeldOut
from biggae.metrics.triples import HeldTriples
from biggae.nn.autoencoder import AutoEncoder
from biggae.nn.encoders.custom import EncoderClass
from biggae.nn.optimisers import Adam, RowGradient, TableOptimiser
from biggae.ops.devices import CPU
from biggae.ops.features import FeatureStore
from biggae.ops.memory import large_matrix, tune_process
from biggae.ops.propagation import WholeGraph
from biggae.ops.sparse import move
from biggae.ops.threads import own_threads, thread_count
from biggae.recipes.plan import Plan
from biggae.recipes.presets import build_model, recipe_of
from biggae.sampling.batches import Batch, BatchSource
from biggae.sampling.blocks import BlockSampler
from biggae.training.ranks import Ranks
from biggae.training.table import Table
from biggae.training.typed_validation import TypedValidator
from biggae.training.validation import Validation, Validator

BF16_FROM_BATCH = 2048
T = TypeVar("T")


class Trainer:
    """`home` is where the adjacency, the features and the table lie. The model is on the rank's."""

    def __init__(
        self,
        graph: Graph,
        plan: Plan,
        ranks: Ranks | None = None,
        *,
        transform: Transform | None = None,
        sampler: str = "auto",
        home: torch.device = CPU,
        encoder: EncoderClass | None = None,
    ) -> None:
        tune_process()
        self.graph, self.plan, self.home = graph, plan, home
        self.inherited: np.ndarray | None = None  # pairs that validation must leave out
        self.ranks = ranks = ranks or Ranks()
        features = _input_features(graph, plan, transform or graph.transform, home)
        blocks = BlockSampler(graph.adjacency("train"), sampler, home)
        self.recipe = recipe_of(plan)
        sampling = replace(self.recipe.sampling(plan), in_place=_reads_in_place(plan, graph, ranks))
        roles = graph.roles("train") if graph.types else None
        self.source = BatchSource(
            sampling, graph.sides, blocks, features, ranks.rank, ranks.world, roles
        )
        self.model = build_model(plan, graph, encoder).to(ranks.device)
        self._objective = ranks.data_parallel(self.model, some_unused=encoder is not None)
        named = self.model.trainable()
        of_relations = {
            name: named.pop(name) for name in list(named) if name.startswith("relation_")
        }
        self._optimisers = [Adam(named, plan.lr), Adam(of_relations, plan.relation_lr)]
        self.bf16 = multiplies_in_bf16(plan, ranks.device)
        if features and sampling.in_place:
            features.hold(torch.bfloat16 if self.bf16 else torch.float32)
        self.table: Table | None = None
        self._table_optimiser: TableOptimiser | None = None
        if plan.table_width:
            own, stored = (
                ranks.share(graph.num_nodes),
                torch.bfloat16 if plan.half_table else torch.float32,
            )
            rows = large_matrix(own.stop - own.start, plan.table_width, home, stored)
            self.table = Table(rows, graph.num_nodes, ranks)
            self._table_optimiser = self.recipe.table_optimiser(plan, rows)
            narrow = all(ranks.exchange(self.bf16))
            self._wire = torch.bfloat16 if narrow else torch.float32

    @cached_property
    def _validator(self) -> Validator | TypedValidator | None:
        """Rank 0's."""
        if not self.ranks.leads:
            return None
        if self.graph.types:
            triples = HeldTriples.of(self.graph, "val", self.inherited)
            return (
                TypedValidator(self.graph, triples, self.source, self.ranks.device)
                if triples
                else None
            )
        held = HeldOut.of(self.graph, "val", self.inherited)
        usable = len(held) and held.negatives.size
        return Validator(self.graph, held, self.source, self.ranks.device) if usable else None

    @cached_property
    def validation_noise(self) -> float:
        """In a difference of two qualities; 0 if there is no validation."""
        return self.ranks.exchange(self._validator.noise if self._validator else 0)[0]

    @property
    def validates(self) -> bool:
        return self.validation_noise > 0

    def validate(
        self, model: AutoEncoder, table: Table | None, untrained_auc: float = 0
    ) -> Validation:
        """Rank 0 judges, on sums that every rank makes of its rows."""
        found, validator, read = None, self._validator, None
        with table.shared() if table else nullcontext():
            if table and validator:
                read = table.product(model.eval().table_entries(validator.seen)[0])
        if validator:
            with own_threads(False):
                found = asdict(validator(model, read, untrained_auc))
        return Validation(**self.ranks.exchange(found)[0])

    def weights(self) -> dict[str, Tensor]:
        """The live tensors, not copies. Of the table, this rank's rows."""
        return self.model.weights() | ({"table": self.table.rows} if self.table else {})

    def optimiser_state(self) -> dict[str, Tensor]:
        of_table = self._table_optimiser.state if self._table_optimiser else {}
        return self._optimisers[0].state | self._optimisers[1].state | of_table

    def batches(self, first_step: int) -> Generator[tuple[Batch, Batch], None, None]:
        """Each step's batch, at home and on the device. A spare thread of the host works ahead."""
        device = self.ranks.device

        def load(step: int) -> tuple[Batch, Batch]:
            batch = self.source.batch(step)
            return batch, batch if self.home == device else move(batch, device)

        if self.home == CPU and (device != CPU or thread_count() > 1):
            yield from prefetched(load, first_step)
        else:
            yield from map(load, count(first_step))

    def gradients(self, batch: Batch, on_device: Batch) -> tuple[Tensor, RowGradient | None]:
        """This rank's loss, and the gradient of its rows of the table. Dense gradients are left in
        the parameters. All gradients are means over the ranks.
        """
        device, model, read = self.ranks.device, self.model.train(), None
        if table := self.table and replace(self.table, wire=self._wire):
            entries, compacted = model.table_entries(batch.seen)
            sums, order = table.read(entries)
            read = move(sums, device).requires_grad_()
        with torch.autocast(device.type, torch.bfloat16, enabled=self.bf16):
            loss = self._objective(on_device, read)
        loss.backward()
        if not table or read is None:
            return loss.detach(), None
        return loss.detach(), table.gradient(
            order or compacted or entries.compacted(), read.grad.to(self.home)
        )

    def step(self, batch: Batch, on_device: Batch, step: int) -> Tensor:
        """Take step number `step`, counted from 1. Returns the loss, unread."""
        loss, touched = self.gradients(batch, on_device)
        for optimiser in self._optimisers:
            optimiser.step()
        if touched and self._table_optimiser:
            self._table_optimiser.step(touched, step)
        return loss


def multiplies_in_bf16(plan: Plan, device: torch.device) -> bool:
    """By itself only where the processor has the instructions, and the products are large."""
    if plan.bf16 is not None:
        return plan.bf16
    native = device == CPU and getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()
    return native and plan.encoder is None and plan.batch_size >= BF16_FROM_BATCH


def _reads_in_place(plan: Plan, graph: Graph, ranks: Ranks) -> bool:
    """Whether the innermost block can do without a list of its distinct inputs."""
    if plan.precompute:  # in a small graph they repeat too often for that to pay
        entries = plan.batch_size * math.prod(abs(fanout) for fanout in plan.sampled_fanouts)
        return ranks.device == CPU and min(plan.fanouts) > 0 and entries < graph.num_nodes
    return ranks.world > 1 and not (plan.feature_width or plan.encoder)


def prefetched(load: Callable[[int], T], first: int) -> Iterator[T]:
    with ThreadPoolExecutor(max_workers=1) as worker:
        coming = worker.submit(load, first)
        for step in count(first + 1):
            ready, coming = coming, worker.submit(load, step)
            yield ready.result()


def _input_features(
    graph: Graph, plan: Plan, transform: Transform | None, home: torch.device
) -> FeatureStore | None:
    if not plan.feature_width or transform is None:
        return None
    x = FeatureStore(graph.features(transform), CPU if plan.precompute else home)
    if not plan.precompute:
        return x

    def propagate(folder: Path, _: Path) -> None:
        assert isinstance(x.matrix, Tensor)
        whole = WholeGraph(graph.adjacency("train"))
        into = allocate(folder / "matrix.npy", (x.count, x.width), np.float32)
        whole.fill(whole.propagated(x.matrix), torch.from_numpy(into))

    arrays = graph.derived.get(f"propagated-{digest(transform)[:12]}", propagate)
    return FeatureStore(arrays["matrix"], home)

"""One rank's model, table and optimisers, and the step that updates them."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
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
from biggae.nn.encoders.custom import EncoderClass
from biggae.nn.optimisers import Adam, TableOptimiser
from biggae.ops.features import FeatureStore
from biggae.ops.memory import large_matrix, tune_process
from biggae.ops.propagation import WholeGraph
from biggae.ops.sparse import move
from biggae.recipes.plan import Plan
from biggae.recipes.presets import build_model, recipe_of
from biggae.sampling.batches import Batch, BatchSource
from biggae.sampling.blocks import BlockSampler
from biggae.training.ranks import Ranks
from biggae.training.validation import Validator

CPU = torch.device("cpu")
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
        sampling = self.recipe.sampling(plan)
        self.source = BatchSource(sampling, graph.sides, blocks, features, ranks.rank, ranks.world)
        self.model = build_model(plan, graph, encoder).to(ranks.device)
        self._objective = ranks.data_parallel(self.model, some_unused=encoder is not None)
        self._optimiser = Adam(self.model.trainable(), plan.lr)
        self.table: Tensor | None = None
        self._table_optimiser: TableOptimiser | None = None
        if plan.table_width:
            self.table = large_matrix(graph.num_nodes, plan.table_width, home)
            self._table_optimiser = self.recipe.table_optimiser(plan, self.table)

    @cached_property
    def validator(self) -> Validator | None:
        held = HeldOut.of(self.graph, "val", self.inherited)
        usable = len(held) and held.negatives.size
        return Validator(self.graph, held, self.source, self.ranks.device) if usable else None

    def weights(self) -> dict[str, Tensor]:
        """The live tensors, not copies."""
        return self.model.weights() | ({} if self.table is None else {"table": self.table})

    def optimiser_state(self) -> dict[str, Tensor]:
        return self._optimiser.state | (
            self._table_optimiser.state if self._table_optimiser else {}
        )

    def batches(self, first_step: int) -> Iterator[tuple[Batch, Batch]]:
        """Each step's batch, at home and on the device. The host works ahead of a GPU."""

        def load(step: int) -> tuple[Batch, Batch]:
            batch = self.source.batch(step)
            return batch, batch if self.home == self.ranks.device else move(
                batch, self.ranks.device
            )

        if self.home == self.ranks.device:
            yield from map(load, count(first_step))
        else:
            yield from prefetched(load, first_step)

    def gradients(
        self, batch: Batch, on_device: Batch
    ) -> tuple[Tensor, tuple[Tensor, Tensor] | None]:
        """This rank's loss, and the table's touched rows with their gradient. Dense gradients are
        left in the parameters. All gradients are means over the ranks.
        """
        device, model, read = self.ranks.device, self.model.train(), None
        if self.table is not None:
            read = move(model.read_table(batch.seen, self.table), device).requires_grad_()
        with torch.autocast(device.type, torch.bfloat16, enabled=self.plan.bf16):
            loss = self._objective(on_device, read)
        loss.backward()
        if read is None:
            return loss.detach(), None
        touched = model.table_gradient(batch.seen, read.grad.to(self.home))
        return loss.detach(), self.ranks.mean_of_rows(*touched)

    def step(self, batch: Batch, on_device: Batch, step: int) -> Tensor:
        """Take step number `step`, counted from 1. Returns the loss, unread."""
        loss, touched = self.gradients(batch, on_device)
        self._optimiser.step()
        if touched and self._table_optimiser:
            self._table_optimiser.step(*touched, step)
        return loss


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

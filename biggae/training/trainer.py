"""One rank's model, table and optimisers, and the step that updates them."""

import math
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, closing
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from biggae.graph import Graph, Transform, digest
from biggae.io.spill import allocate
from biggae.kernels import (
    CPU,
    FeatureStore,
    Lookahead,
    WholeGraph,
    kernel_threads,
    move,
    thread_count,
)
from biggae.metrics.heldout import HeldOut
from biggae.models.encoders.base import Inputs
from biggae.models.encoders.custom import EncoderClass
from biggae.models.gae import GAE
from biggae.models.optimisers import Adam, RowGradient, TableOptimiser
from biggae.models.presets.base import Preset
from biggae.models.seeding import seeded
from biggae.runs.checkpoints import model_weights
from biggae.sampling import Batch, BatchSampler, BlockSampler
from biggae.training.ranks import Ranks
from biggae.training.replay import replayed, wants_cuda_graph
from biggae.training.sizing import ON_HOST, Homes
from biggae.training.table import Exchange, Read, Table
from biggae.training.validation import Aucs, Validation, Validator

BF16_FROM_BATCH = 2048


class Trainer:
    """The model is on the rank's device. The `homes` of the large arrays may be the host."""

    def __init__(
        self,
        graph: Graph,
        preset: Preset,
        ranks: Ranks | None = None,
        *,
        transform: Transform | None = None,
        sampler: str = "auto",
        homes: Homes = ON_HOST,
        encoder: EncoderClass | None = None,
    ) -> None:
        self.graph = graph = graph.seen_with(preset.recency)
        self.preset, self.homes = preset, homes
        self.seeds_per_step = 1  # at the latest one
        self.inherited: np.ndarray | None = None  # pairs that validation must leave out
        self.ranks = ranks = ranks or Ranks()
        self.model = preset.build_model(graph.schema, encoder).to(ranks.device)
        self._ddp_model = ranks.data_parallel(self.model, some_unused=encoder is not None)
        self._optimiser = Adam(self.trainable(), preset.lr_of, preset.decay_of)

        features = _input_features(graph, preset, transform or graph.transform, homes.graph)
        blocks = BlockSampler(
            graph.adjacency("train"), sampler, homes.graph, graph.summed_weights()
        )
        negatives = preset.negative_sampler(graph, blocks.a_hat)
        # A user's layers would take padding for nodes.
        padded, in_place = homes.graph != CPU and not encoder, self._reads_in_place(training=True)
        sampling = replace(preset.sampling(), in_place=in_place, padded=padded)
        self.sampler = BatchSampler(
            sampling, graph, blocks, negatives, features, ranks.rank, ranks.world
        )
        self.bf16 = multiplies_in_bf16(preset, ranks.device)
        if features and sampling.in_place:
            features.hold(torch.bfloat16 if self.bf16 else torch.float32)
        self.table: Table | None = None
        self._table_optimiser: TableOptimiser | None = None
        self._batches: Lookahead[tuple[Batch, Batch]] | None = None
        self._asked: tuple[Batch, Read | Exchange] | None = None
        if preset.table_width:
            dtype = torch.bfloat16 if preset.half_table else torch.float32
            self.table = Table.empty(graph.num_nodes, preset.table_width, dtype, homes.table, ranks)
            self._table_optimiser = preset.table_optimiser(self.table.rows)
            narrow = all(ranks.exchange(self.bf16))
            sent_as = torch.bfloat16 if narrow else torch.float32
            self._table_in_steps = replace(self.table, sent_as=sent_as)

    def _reads_in_place(self, training: bool) -> bool:
        """Whether the first block reads the whole matrix, and skips gathering its distinct rows."""
        preset, ranks = self.preset, self.ranks
        if preset.precompute:  # in a small graph they repeat too often for that to pay
            entries = preset.batch_size * math.prod(map(abs, preset.sampled_fanouts))
            large = entries < self.graph.num_nodes
            return large and ranks.device == CPU and min(preset.fanouts) > 0
        # A table's gradient needs them, unless its owners or the added self weight find them again.
        needed = training and ranks.world == 1 and not self.model.encoder.trained_self_weight
        return not (needed or preset.feature_width or preset.encoder)

    @cached_property
    def _validator(self) -> Validator | None:
        if not self.graph.summary["val_edges"]:
            return None
        held = HeldOut.of(self.graph, "val", self.inherited)
        usable = held.all_edges.size if self.graph.schema.has_etypes else held.warm
        sampler = self.sampler.unpadded(self._reads_in_place(training=False))
        return Validator(self.graph, held, sampler, self.ranks) if usable else None

    @property
    def validation_noise(self) -> float:
        """In a difference of two qualities; 0 if there is no validation."""
        return self._validator.noise if self._validator else 0

    @property
    def validates(self) -> bool:
        return self._validator is not None

    def validate(self, model: GAE, table: Table | None, untrained: Aucs = (0, 0)) -> Validation:
        """All ranks do this together, and agree. It sets the score weights."""
        assert self._validator
        with self.threads():
            return self._validator(model, table, untrained)

    def threads(self) -> AbstractContextManager[None]:
        return kernel_threads(self.preset.encoder is None)  # a user's layers are torch's to run

    def ndcg_of_paths(self) -> dict[str, float]:
        """Under the key "paths", if there is validation and a way to count them."""
        found = self._validator.ndcg_of_paths() if self._validator else None
        return {} if found is None else {"paths": found}

    def trainable(self) -> dict[str, nn.Parameter]:
        named = (*self.model.encoder.named_parameters(), *self.model.decoder.named_parameters())
        return {name: parameter for name, parameter in named if parameter.requires_grad}

    def weights(self) -> dict[str, Tensor]:
        """The live tensors, not copies. Of the table, this rank's rows."""
        return model_weights(self.model) | ({"table": self.table.rows} if self.table else {})

    def optimiser_state(self) -> dict[str, Tensor]:
        of_table = self._table_optimiser.state if self._table_optimiser else {}
        return self._optimiser.state | of_table

    @property
    def replays(self) -> bool:
        """Whether a step is one CUDA graph. Between ranks the host must count what is sent."""
        return wants_cuda_graph() and self.sampler.sampling.padded and self.ranks.world == 1

    def steps(self, taken: int) -> Generator[Tensor, None, None]:
        """Take each step after so many, and give its loss, unread."""
        if self.replays:

            def step(number: Tensor) -> Tensor:
                return self.step(batch := self.sampler.draw(number), batch, number + 1)

            yield from replayed(step, self.sampler.noise_seed, taken, self.ranks.device)
        else:
            with closing(self.batches(taken)) as batches:
                for number, batch in enumerate(batches, taken + 1):
                    yield self.step(*batch, number)

    def batches(self, first_step: int) -> Lookahead[tuple[Batch, Batch]]:
        """Each step's batch, at home and on the device. A spare thread of the host works ahead."""
        device, home, sampler = self.ranks.device, self.homes.graph, self.sampler

        def load(step: int) -> tuple[Batch, Batch]:
            batch = sampler.batch(step)
            return batch, batch if home == device else move(batch, device)

        threaded = home == CPU and (device != CPU or thread_count() > 1)
        self._batches = Lookahead(load, first_step, threaded)
        return self._batches

    def gradients(
        self, batch: Batch, on_device: Batch
    ) -> tuple[Tensor, Callable[[], RowGradient] | None]:
        """This rank's loss, and what waits for the gradient of its rows of the table. Dense
        gradients are left in the parameters. All gradients are means over the ranks.
        """
        device, table_sums = self.ranks.device, None
        self.model.train()
        if self.table:  # the model is handed ÂT, so that T itself needs no dense gradient
            asked = self._ask(batch, on_device)
            table_sums, self._asked = move(asked.sums(), device).requires_grad_(), None
        blocks, x = on_device.subgraph.blocks, Inputs(on_device.subgraph.features, table_sums)
        with (
            seeded(batch.noise_seed, device),  # for a VGAE's ε and a user's dropout
            torch.autocast(device.type, torch.bfloat16, enabled=self.bf16),
        ):
            loss = self._ddp_model(blocks, x, on_device.edges, on_device.negatives)  # GAE.loss
        loss.backward()
        if table_sums is None or table_sums.grad is None:
            return loss.detach(), None
        return loss.detach(), asked.send_back(table_sums.grad.to(self.homes.table))

    def step(self, batch: Batch, on_device: Batch, step: int | Tensor) -> Tensor:
        """Take step number `step`, counted from 1. Returns the loss, unread."""
        self.seeds_per_step = len(batch.edges.seeds)
        loss, table_gradient = self.gradients(batch, on_device)
        self._optimiser.step()
        if table_gradient and self._table_optimiser:
            if self.ranks.world > 1 and self._batches:  # while the gradient is on its way
                self._ask(*self._batches.peek())
            self._table_optimiser.step(table_gradient(), step)
        return loss

    def _ask(self, batch: Batch, on_device: Batch) -> Read | Exchange:
        batch = batch if self.homes.table == CPU else on_device
        if not (self._asked and self._asked[0] is batch):
            entries = self.model.encoder.table_entries(batch.subgraph.blocks)
            self._asked = batch, self._table_in_steps.ask(*entries)
        return self._asked[1]


def multiplies_in_bf16(preset: Preset, device: torch.device) -> bool:
    """By itself only where the processor has the instructions, and the products are large."""
    if preset.bf16 is not None:
        return preset.bf16
    native = device == CPU and getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()
    return native and preset.encoder is None and preset.batch_size >= BF16_FROM_BATCH


def _input_features(
    graph: Graph, preset: Preset, transform: Transform | None, home: torch.device
) -> FeatureStore | None:
    if not preset.feature_width or transform is None:
        return None
    x = FeatureStore(graph.features(transform), CPU if preset.precompute else home)
    if not preset.precompute:
        return x

    def propagate(folder: Path, _: Path) -> None:
        assert isinstance(x.matrix, Tensor)
        whole = WholeGraph(graph.adjacency("train"))
        into = allocate(folder / "matrix.npy", (x.count, x.width), np.float32)
        whole.fill(whole.propagated(x.matrix), torch.from_numpy(into))

    arrays = graph.derived.get(f"propagated-{digest(transform)[:12]}", propagate)
    return FeatureStore(arrays["matrix"], home)

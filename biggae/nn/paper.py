"""Kipf and Welling's auto-encoder: Z = Â ReLU(Â X W₀) W₁."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from biggae.nn.base import AutoEncoder, seeded_noise
from biggae.nn.losses import kl_loss, reconstruction_loss, reparametrise
from biggae.ops.kernels import aggregate, project, rectified_aggregate
from biggae.ops.propagation import Rows, WholeGraph
from biggae.recipes.plan import Plan
from biggae.sampling.batches import Batch, Neighbourhood
from biggae.sampling.blocks import Block
from biggae.sampling.features import FeatureStore


class PaperAutoEncoder(AutoEncoder):
    """Without features X is the identity, and W₀ is the table. Further hops add hidden layers."""

    def __init__(
        self, plan: Plan, sizes: Sequence[int], slots: int, generator: torch.Generator
    ) -> None:
        super().__init__(plan, sizes, slots)

        def glorot(rows: int, columns: int) -> nn.Parameter:
            weight = nn.init.xavier_uniform_(torch.empty(rows, columns), generator=generator)
            return nn.Parameter(weight)

        self.first = glorot(plan.feature_width, plan.hidden) if plan.feature_width else None
        self.middle = nn.ParameterList(glorot(plan.hidden, plan.hidden) for _ in plan.fanouts[2:])
        self.mu = glorot(plan.hidden, plan.dim)
        self.logstd = glorot(plan.hidden, plan.dim) if plan.model == "vgae" else None

    def table_block(self, blocks: list[Block]) -> Block:
        return blocks[-1]

    def views(self, seen: Neighbourhood, pooled: Tensor | None) -> list[Tensor]:
        return [self._before_heads(seen, pooled) @ self.mu]

    def forward(self, batch: Batch, pooled: Tensor | None) -> Tensor:
        h = self._before_heads(batch.seen, pooled)
        mu = (h @ self.mu).float()
        if self.logstd is None:
            return reconstruction_loss(mu, batch, self.sizes, self.slots)
        logstd = (h @ self.logstd).float()
        z = reparametrise(mu, logstd, seeded_noise(batch, mu.device))
        kl = kl_loss(mu, logstd, batch, self.sizes)
        return reconstruction_loss(z, batch, self.sizes, self.slots, mu) + kl

    def _before_heads(self, seen: Neighbourhood, pooled: Tensor | None) -> Tensor:
        """Â ReLU(Â X W₀): aggregating before the heads multiplies the fewest rows."""
        blocks = list(seen.blocks)
        if self.first is None:
            assert pooled is not None
            h = pooled.clone()
            blocks.pop()
        else:
            assert seen.x is not None
            h = project(seen.x, self.first)
            h = h if self.plan.precompute else aggregate(blocks.pop(), h)
        for weight in self.middle:
            h = rectified_aggregate(blocks.pop(), h) @ weight
        return rectified_aggregate(blocks.pop(), h)

    def layerwise(self, graph: WholeGraph, x: FeatureStore | None, table: Tensor | None) -> Rows:
        first = self.first
        if x is None or first is None:
            assert table is not None
            layer = graph.propagated(table)
        elif isinstance(x.matrix, Tensor) and x.width <= self.plan.hidden:
            layer = _times(graph.propagated(x.matrix), first)
        else:
            layer = graph.propagated(graph.fill(lambda rows: project(x.span(rows), first)))
        for weight in (*self.middle, self.mu):
            layer = graph.propagated(graph.fill(_times(_rectified(layer), weight)))
        return layer


def _rectified(matrix: Rows) -> Rows:
    return lambda rows: matrix(rows).relu_()


def _times(matrix: Rows, weight: Tensor) -> Rows:
    return lambda rows: matrix(rows) @ weight

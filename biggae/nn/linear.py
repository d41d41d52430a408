"""The default auto-encoder: linear graph convolutions, judged by cosine.

An embedding joins up to three views:

    features     unit(Σₖ Âᵏ unit(XW)), k from 0 to the number of hops
    table        unit(ÂT)
    popularity   one coordinate that follows the degree

The first two have a loss each. Under a joint loss the table, which can memorise the training
edges, would leave the features nothing to learn. Validation edges choose how the views blend.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from biggae.nn.base import AutoEncoder, seeded_noise
from biggae.nn.losses import kl_loss, reparametrise, softmax_loss
from biggae.nn.popularity import Popularity
from biggae.ops.kernels import aggregate, distinct_rows, project, unit
from biggae.ops.propagation import Rows, WholeGraph
from biggae.recipes.plan import Plan
from biggae.sampling.batches import Batch, Neighbourhood
from biggae.sampling.blocks import Block
from biggae.sampling.features import FeatureRows, FeatureStore

TABLE_SHARES = (0.3, 0.0, 0.1, 0.5, 0.75, 0.9, 1.0)
POPULARITY_WEIGHTS = (0.07, 0.0, 0.02, 0.04, 0.1, 0.15, 0.25, 0.5, 1.0, 4.0)
INITIAL_LOGSTD = -2.0


class FeatureMap(nn.Module):
    """x ↦ unit(xW). Dense features are centred and get a bias, so that their size still counts."""

    centre: Tensor
    spread: Tensor

    def __init__(self, plan: Plan, width: int, generator: torch.Generator) -> None:
        super().__init__()
        weight = torch.randn(plan.feature_width + 1, width, generator=generator) / math.sqrt(width)
        self.weight = nn.Parameter(weight[1:].clone())
        self.bias = None if plan.sparse_features else nn.Parameter(weight[0] / 2)
        self.register_buffer(
            "centre", torch.zeros(0 if plan.sparse_features else plan.feature_width)
        )
        self.register_buffer("spread", torch.ones(()))

    def fit(self, x: FeatureStore) -> None:
        if isinstance(x.matrix, Tensor):
            sample = x.matrix[:: 1 + x.count // 20_000].double()
            self.centre.copy_(sample.mean(dim=0))
            self.spread.fill_(float(sample.var(dim=0, correction=0).sum().sqrt()) or 1)

    def forward(self, x: FeatureRows) -> Tensor:
        if self.bias is None:
            return unit(project(x, self.weight))
        assert isinstance(x, Tensor)
        return unit(torch.addmm(self.bias, x - self.centre, self.weight / self.spread))


class LinearAutoEncoder(AutoEncoder):
    """Its blend is the table's share of the cosine, and the weight of popularity."""

    def __init__(
        self, plan: Plan, sizes: Sequence[int], slots: int, generator: torch.Generator
    ) -> None:
        super().__init__(plan, sizes, slots)
        feature_view = plan.dim - plan.popularity - plan.table_width
        self.features = FeatureMap(plan, feature_view, generator) if plan.feature_width else None
        self.popularity = Popularity(sizes) if plan.popularity else None
        # The last row of each is the bias.
        widths = [width for width in (feature_view, plan.table_width) if plan.model == "vgae"]
        self.logstd = nn.ParameterList(torch.zeros(w + 1, w) for w in widths if w)
        # Beside features the table has one hop: it needs no more, and deep blocks are wide.
        self._table_hops = 1 if plan.feature_width else len(plan.fanouts)

    @property
    def blend_options(self) -> list[Sequence[float]]:
        plan = self.plan
        shares = TABLE_SHARES if plan.feature_width else (1.0,)
        weights = POPULARITY_WEIGHTS if plan.popularity else (0.0,)
        return [shares if plan.table_width else (0.0,), weights]

    def view_weights(self, blend: Sequence[float]) -> list[float]:
        plan, (share, popularity) = self.plan, blend
        present = plan.feature_width, plan.table_width, plan.popularity
        weights = zip((1 - share, share, popularity), present, strict=True)
        return [weight / plan.temperature for weight, used in weights if used]

    def table_only(self) -> "LinearAutoEncoder":
        """This encoder without its features, to judge a table by itself."""
        plan = replace(
            self.plan,
            model="gae",
            feature_width=0,
            dim=self.plan.table_width + self.plan.popularity,
            fanouts=self.plan.fanouts[: self._table_hops],
        )
        alone = LinearAutoEncoder(plan, self.sizes, self.slots, torch.Generator())
        alone.popularity = self.popularity
        return alone

    def table_block(self, blocks: list[Block]) -> Block:
        return blocks[self._table_hops - 1]

    def views(self, seen: Neighbourhood, pooled: Tensor | None) -> list[Tensor]:
        views = self._learned_views(seen, pooled)
        if self.popularity:
            views.append(self.popularity.coordinate(seen.nodes, seen.degrees))
        return views

    def forward(self, batch: Batch, pooled: Tensor | None) -> Tensor:
        seen = batch.seen
        prior = self.popularity(seen.nodes, seen.degrees) if self.popularity else seen.degrees * 0.0
        generator = seeded_noise(batch, prior.device)
        losses = []
        for index, z in enumerate(self._learned_views(seen, pooled)):
            if self.logstd:
                head = self.logstd[index]
                mu = z * math.sqrt(z.shape[1])  # as long as a draw from the prior
                logstd = (z @ head[:-1]).float() + head[-1] + INITIAL_LOGSTD
                losses.append(kl_loss(mu, logstd, batch, self.sizes))
                z = unit(reparametrise(mu, logstd, generator))
            losses.append(softmax_loss(z, prior, batch, self.plan.temperature))
        return torch.stack(losses).sum()

    def _learned_views(self, seen: Neighbourhood, pooled: Tensor | None) -> list[Tensor]:
        views = []
        if self.features:
            z = h = self.features(seen.x)
            for block in reversed(seen.blocks):  # Horner's rule: h + Â(h + Â(h + …))
                h = distinct_rows(h, block.own_columns)
                z = h + aggregate(block, z)
            views.append(unit(z))
        if pooled is not None:
            for block in reversed(seen.blocks[: self._table_hops - 1]):
                pooled = aggregate(block, pooled)
            views.append(unit(pooled))
        return views

    def layerwise(self, graph: WholeGraph, x: FeatureStore | None, table: Tensor | None) -> Rows:
        views: list[Rows] = []
        if x and (feature_map := self.features):
            z = h = graph.fill(lambda rows: feature_map(x.span(rows)))
            for _ in self.plan.fanouts[1:]:
                z = graph.fill(_plus(h, graph.propagated(z)))
            views.append(_plus(h, graph.propagated(z)))
        if table is not None:
            for _ in range(self._table_hops - 1):
                table = graph.fill(graph.propagated(table))
            views.append(graph.propagated(table))
        scales = list(map(math.sqrt, self.view_weights(self.blend.tolist())))

        def embeddings(rows: slice) -> Tensor:
            parts = [unit(view(rows)) for view in views]
            if self.popularity:
                nodes = torch.arange(rows.start, rows.stop)
                parts.append(self.popularity.coordinate(nodes, graph.degrees(rows)))
            return torch.cat(list(map(Tensor.mul_, parts, scales)), dim=1)

        return embeddings


def _plus(h: Tensor, matrix: Rows) -> Rows:
    return lambda rows: matrix(rows).add_(h[rows])

"""All that one step needs: edges, pools of uniform nodes, their blocks and features."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from biggae.graph.folder import Side
from biggae.ops.sparse import Groups, move, take
from biggae.recipes.plan import Plan
from biggae.sampling.blocks import Block, BlockSampler, HiddenEdges
from biggae.sampling.edges import EdgeOrder
from biggae.sampling.features import FeatureRows, FeatureStore


@dataclass(frozen=True)
class Neighbourhood:
    """What the encoder sees of some nodes."""

    nodes: Tensor  # distinct and sorted, so that the src side comes first
    degrees: Tensor  # without hidden edges
    blocks: list[Block]
    x: FeatureRows | None  # of the innermost block's inputs


@dataclass(frozen=True)
class Pairs:
    """Edges between rows of the encoder's output."""

    src: Tensor
    dst: Tensor
    weights: Tensor | None
    # Row r is an end of `edges[offsets[r]:offsets[r + 1]]`, whose other ends are `others`.
    offsets: Tensor
    edges: Tensor
    others: Tensor

    @classmethod
    def of(cls, src: Tensor, dst: Tensor, weights: Tensor | None, rows: int) -> "Pairs":
        ends = Groups.of(torch.cat([src, dst]))
        counts = torch.zeros(rows + 1, dtype=torch.int64, device=src.device)
        offsets = counts.scatter_(0, ends.distinct + 1, ends.offsets.diff()).cumsum(0)
        others = take(torch.cat([dst, src]), ends.order)
        return cls(src, dst, weights, offsets, ends.order % len(src), others)


@dataclass(frozen=True)
class Batch:
    seen: Neighbourhood
    pairs: Pairs
    pools: list[Tensor]  # rows of distinct uniform nodes; with two sides, a pool from each
    src_rows: int  # how many rows are of the first side
    noise_seed: int


class BatchSource:
    def __init__(
        self,
        plan: Plan,
        sides: Sequence[Side],
        sampler: BlockSampler,
        features: FeatureStore | None,
        rank: int = 0,
        world: int = 1,
    ) -> None:
        self.plan, self.sides, self.sampler, self.features = plan, sides, sampler, features
        self._rank = rank
        self._order = EdgeOrder(
            len(sampler.indices), plan.batch_size, plan.run_length, plan.seed, rank, world
        )
        # The paper's loss multiplies two pools against each other.
        self._pool_sides = [sides[0], sides[-1]] if plan.preset == "paper" else sides

    def batch(self, step: int) -> Batch:
        plan, sampler = self.plan, self.sampler
        rng = np.random.default_rng([plan.seed, step, self._rank])
        pools = [
            rng.choice(len(side), min(plan.negatives, len(side)), replace=False) + side.start
            for side in self._pool_sides
        ]
        drawn = list(map(torch.from_numpy, [np.sort(self._order.slots(step)), *pools]))
        slots, *pool_nodes = move(drawn, sampler.indptr.device)
        src = torch.searchsorted(sampler.indptr, slots, right=True) - 1
        dst = take(sampler.indices, slots)
        weights = None if sampler.weights is None else take(sampler.weights, slots)

        seeds = Groups.of(torch.cat([src, dst, *pool_nodes]))
        hidden = HiddenEdges.of(src, dst, weights) if plan.hide_targets else None
        src, dst, *pool_rows = seeds.labels.split([len(slots), len(slots), *map(len, pools)])
        nodes = seeds.distinct
        return Batch(
            self.neighbourhood(nodes, plan.sampled_fanouts, rng, hidden),
            Pairs.of(src, dst, weights, len(nodes)),
            pool_rows,
            len(nodes) if len(self.sides) == 1 else int((nodes < self.sides[0].stop).sum()),
            int(rng.integers(2**63)),
        )

    def neighbourhood(
        self,
        nodes: Tensor,
        fanouts: Sequence[int],
        rng: np.random.Generator,
        hidden: HiddenEdges | None = None,
    ) -> Neighbourhood:
        blocks = self.sampler.sample(nodes, fanouts, rng, hidden)
        degrees = self.sampler.degrees(nodes)
        if hidden is not None:
            degrees.scatter_add_(0, torch.searchsorted(nodes, hidden.nodes), -hidden.counts)
        x = self.features.rows(blocks[-1].input_nodes) if self.features else None
        return Neighbourhood(nodes, degrees, blocks, x)

"""All that one step needs: edges, pools of negatives, their blocks and features."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from biggae.graph.folder import Side
from biggae.graph.roles import Roles
from biggae.ops.a_hat import HiddenEdges
from biggae.ops.features import FeatureRows, FeatureStore
from biggae.ops.kernels import Pairs
from biggae.ops.sparse import Groups, move, take
from biggae.sampling.blocks import Block, BlockSampler
from biggae.sampling.edges import EdgeOrder
from biggae.sampling.roles import RoleSampler, Typing

POOL_WORTH = 4096  # how many uniform nodes a weighted pool stands for


@dataclass(frozen=True)
class Neighbourhood:
    """What the encoder sees of some nodes."""

    nodes: Tensor  # distinct and sorted, so that the src side comes first
    degrees: Tensor  # without hidden edges
    blocks: list[Block]
    x: FeatureRows | None  # of the innermost block's inputs


@dataclass(frozen=True)
class Batch:
    seen: Neighbourhood
    pairs: Pairs
    pools: list[Tensor]  # rows of the negatives; with two sides, a pool from each
    src_rows: int  # how many rows are of the first side
    noise_seed: int
    pool_weights: list[Tensor] | None = None  # unless the pools are uniform
    typing: Typing | None = None


@dataclass(frozen=True)
class Sampling:
    """How batches are drawn."""

    seed: int
    batch_size: int
    fanouts: tuple[int, ...]  # from the output inwards
    negatives: int  # nodes per pool
    hub_negatives: int = 0  # further ones, drawn by degree
    role_negatives: int = 0  # and from the nodes that a relation can take
    run_length: int = 1
    hide_targets: bool = False
    two_pools: bool = False  # even where there is one side
    input_degrees: bool = False
    in_place: bool = False  # the innermost block reads its features or table where they lie


class BatchSource:
    def __init__(
        self,
        sampling: Sampling,
        sides: Sequence[Side],
        sampler: BlockSampler,
        features: FeatureStore | None,
        rank: int = 0,
        world: int = 1,
        roles: Roles | None = None,
    ) -> None:
        self._roles = RoleSampler(roles, sampler.a_hat) if roles else None
        self.sampling, self.sides, self.sampler, self.features = sampling, sides, sampler, features
        self._rank = rank
        self._order = EdgeOrder(
            len(sampler.a_hat.indices),
            sampling.batch_size,
            sampling.run_length,
            sampling.seed,
            rank,
            world,
        )
        self._pool_sides = [sides[0], sides[-1]] if sampling.two_pools else sides

    def batch(self, step: int) -> Batch:
        sampling, a_hat = self.sampling, self.sampler.a_hat
        rng = np.random.default_rng([sampling.seed, step, self._rank])
        slots = move(torch.from_numpy(np.sort(self._order.slots(step))), a_hat.device)
        pool_nodes, pool_weights = self._pools(rng)
        src, dst = a_hat.owners(slots), take(a_hat.indices, slots)
        weights = None if a_hat.weights is None else take(a_hat.weights, slots)
        seeds = Groups.of(torch.cat([src, dst, *pool_nodes]))
        hidden = a_hat.hiding(slots, src) if sampling.hide_targets else None
        typing = None
        if self._roles and hidden:
            typing = self._roles.typing(src, dst, a_hat.kinds_at(slots), pool_nodes[0], hidden)
        src, dst, *pool_rows = seeds.labels.split([len(slots), len(slots), *map(len, pool_nodes)])
        nodes = seeds.distinct
        return Batch(
            self.neighbourhood(nodes, sampling.fanouts, rng, hidden),
            Pairs.of(src, dst, weights, len(nodes)),
            pool_rows,
            len(nodes) if len(self.sides) == 1 else int((nodes < self.sides[0].stop).sum()),
            int(rng.integers(2**63)),
            pool_weights,
            typing,
        )

    def _pools(self, rng: np.random.Generator) -> tuple[list[Tensor], list[Tensor] | None]:
        sampling, device = self.sampling, self.sampler.a_hat.device
        if self._roles:
            counts = sampling.negatives, sampling.hub_negatives, sampling.role_negatives
            pool, weights = self._roles.pool(*counts, rng)
            return [pool], [weights]
        drawn = [
            rng.choice(len(side), min(sampling.negatives, len(side)), replace=False) + side.start
            for side in self._pool_sides
        ]
        pools = move(list(map(torch.from_numpy, drawn)), device)
        if not sampling.hub_negatives:
            return pools, None
        mixed = [self._with_hubs(*own, rng) for own in zip(pools, self.sides, strict=True)]
        return [pool for pool, _ in mixed], [weights for _, weights in mixed]

    def _with_hubs(
        self, pool: Tensor, side: Side, rng: np.random.Generator
    ) -> tuple[Tensor, Tensor]:
        """The pool and ends of random edges, each weighted by one over how often it is drawn.

        Hubs make most of a softmax's mass, and a uniform pool seldom holds one.
        """
        a_hat, count, uniform = self.sampler.a_hat, self.sampling.hub_negatives, len(pool)
        slots = len(a_hat.indices) // len(self.sides)
        first = 0 if side == self.sides[-1] else slots  # of the slots that point at this side
        drawn = move(torch.from_numpy(first + rng.integers(slots, size=count)), pool.device)
        pool = torch.cat([pool, take(a_hat.indices, drawn)])
        return pool, POOL_WORTH / (uniform + a_hat.degrees(pool) * (count * len(side) / slots))

    def neighbourhood(
        self,
        nodes: Tensor,
        fanouts: Sequence[int],
        rng: np.random.Generator,
        hidden: HiddenEdges | None = None,
    ) -> Neighbourhood:
        a_hat, in_place = self.sampler.a_hat, self.sampling.in_place
        blocks = self.sampler.sample(nodes, fanouts, rng, hidden, in_place)
        if self.sampling.input_degrees:
            blocks = [
                replace(block, input_degrees=a_hat.degrees(block.inputs.used, hidden))
                for block in blocks
            ]
        x: FeatureRows | None = None
        if features := self.features:
            x = features.whole() if in_place else features.rows(blocks[-1].inputs.used)
        return Neighbourhood(nodes, a_hat.degrees(nodes, hidden), blocks, x)

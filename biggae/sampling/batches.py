"""All that one step needs: edges, negatives, and the blocks and features of their nodes."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from biggae.graph import Schema
from biggae.kernels import (
    EdgeOrder,
    ExcludedEdges,
    FeatureRows,
    FeatureStore,
    Groups,
    Pairs,
    in_order,
    take,
)
from biggae.sampling.blocks import Block, BlockSampler
from biggae.sampling.draws import Draws, key_of
from biggae.sampling.near import NearNegatives, draw_near
from biggae.sampling.negatives import NegativeSampler, Pools

KEYS_FOR_NEGATIVES = 5


@dataclass(frozen=True)
class Subgraph:
    """What the encoder sees of some seeds."""

    blocks: list[Block]  # from the inputs to the seeds, as in DGL
    features: FeatureRows | None  # of the first block's inputs


@dataclass(frozen=True)
class EdgeBatch(Pairs):
    """Edges between seeds, which are numbered by their rows of the encoder's output."""

    seeds: Tensor  # the node of each row, sorted
    degrees: Tensor  # of each seed, without the excluded edges
    src_ends: int  # how many of `rows` are of the first node type
    graph_edges: int  # how many edges they were drawn from, counted from both ends
    etypes: Tensor
    # 2 × 2·edges: at each dst and then each src, its degree by the edge's etype there, and by the
    # reverse of that.
    etype_degrees: Tensor | None


@dataclass(frozen=True)
class Batch:
    subgraph: Subgraph
    edges: EdgeBatch
    negatives: Pools
    noise_seed: int | None = None  # unless torch's generator has been seeded already


@dataclass(frozen=True)
class Sampling:
    """How batches are drawn."""

    seed: int
    batch_size: int
    fanouts: tuple[int, ...]  # from the seeds inwards, as --fanout
    run_length: int = 1
    exclude_edges: bool = False  # a batch's edges are left out of its blocks
    near_negatives: bool = False
    input_degrees: bool = False
    in_place: bool = False  # the first block reads its features or table where they lie
    padded: bool = False  # every step has the same shapes, so that the host never waits for one


class BatchSampler:
    def __init__(
        self,
        sampling: Sampling,
        schema: Schema,
        blocks: BlockSampler,
        negatives: NegativeSampler,
        features: FeatureStore | None,
        rank: int = 0,
        world: int = 1,
    ) -> None:
        self.sampling, self.schema, self.features = sampling, schema, features
        self.blocks, self.negatives, self.a_hat = blocks, negatives, blocks.a_hat
        sizes = len(self.a_hat.indices), sampling.batch_size, sampling.run_length
        self._order = EdgeOrder(*sizes, key_of(sampling.seed), rank, world)
        self._key = key_of(sampling.seed, 1 + rank)

    def unpadded(self, in_place: bool) -> Self:
        sampler = copy(self)
        sampler.sampling = replace(self.sampling, in_place=in_place, padded=False)
        return sampler

    def noise_seed(self, step: int) -> int:
        return key_of(self._key, step)

    def batch(self, step: int) -> Batch:
        found = self.draw(torch.full((), step, device=self.a_hat.device))
        return replace(found, noise_seed=self.noise_seed(step))

    def draw(self, step: Tensor) -> Batch:
        """Nothing but `step` tells one batch from another, so a CUDA graph can replay this."""
        sampling, schema, a_hat = self.sampling, self.schema, self.a_hat
        draws = Draws(step + self._key, KEYS_FOR_NEGATIVES + len(sampling.fanouts))
        eids = in_order(self._order.eids(step))
        src, dst, etypes = edges = a_hat.find_edges(eids)
        pools, pool_weights = self.negatives.draw(draws)
        excluded = a_hat.excluding(eids, edges, schema) if sampling.exclude_edges else None
        end_degrees, pool_degrees = self.negatives.count(edges, pools[0], excluded)

        near, usable = src[:0], None
        if sampling.near_negatives:
            near, usable = draw_near(a_hat, schema, torch.cat([src, dst]), draws)

        nodes, padded = torch.cat(groups := [src, dst, near, *pools]), sampling.padded
        relabelled = Groups.padded(nodes, schema.num_nodes) if padded else Groups.of(nodes)
        src, dst, near, *pools = relabelled.labels.split(list(map(len, groups)))
        seeds = relabelled.distinct
        weights = None if a_hat.weights is None else take(a_hat.weights, eids)
        pairs = Pairs.of(src, dst, weights, len(seeds), padded)
        edge_batch = EdgeBatch(
            **vars(pairs),
            seeds=seeds,
            degrees=a_hat.degrees(seeds, excluded),
            src_ends=self._src_ends(pairs, seeds),
            graph_edges=len(a_hat.indices),
            etypes=etypes,
            etype_degrees=end_degrees,
        )
        negatives = Pools(pools, pool_weights, self.negatives.sizes, pool_degrees)
        if usable is not None:
            negatives = replace(negatives, near=NearNegatives.of(pairs, near, usable))
        present = relabelled.offsets if padded else None
        subgraph = self.subgraph(seeds, sampling.fanouts, draws, excluded, present)
        return Batch(subgraph, edge_batch, negatives)

    def _src_ends(self, pairs: Pairs, seeds: Tensor) -> int:
        if not self.schema.bipartite:
            return len(pairs.rows)
        if pairs.padded:  # each edge has one end of each type
            return len(pairs.src)
        return int((take(seeds, pairs.rows) < self.schema.src.stop).sum())

    def subgraph(
        self,
        seeds: Tensor,
        fanouts: Sequence[int],
        draws: Draws,
        excluded: ExcludedEdges | None = None,
        present: Tensor | None = None,
    ) -> Subgraph:
        in_place, store = self.sampling.in_place, self.features
        blocks = self.blocks.sample(seeds, fanouts, draws, excluded, in_place, present)
        if self.sampling.input_degrees:
            blocks = [
                replace(block, input_degrees=self.a_hat.degrees(block.inputs.used, excluded))
                for block in blocks
            ]
        if store is None:
            return Subgraph(blocks, None)
        if in_place:
            return Subgraph(blocks, store.whole())
        return Subgraph(blocks, store.rows(blocks[0].inputs.used, blocks[0].inputs.present))

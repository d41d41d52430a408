"""All that one step needs: edges, negatives, and the blocks and features of their nodes."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from biggae.graph import Schema
from biggae.kernels import ExcludedEdges, FeatureRows, FeatureStore, Groups, Pairs, move, take
from biggae.sampling.blocks import Block, BlockSampler
from biggae.sampling.edges import EdgeOrder
from biggae.sampling.near import NearNegatives, draw_near
from biggae.sampling.negatives import NegativeSampler, Pools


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
    src_seeds: int  # how many seeds are of the first node type
    src_ends: int  # and how many of those are an edge's end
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
    noise_seed: int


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
        self.sampling, self.schema, self.features, self._rank = sampling, schema, features, rank
        self.blocks, self.negatives, self.a_hat = blocks, negatives, blocks.a_hat
        sizes = len(self.a_hat.indices), sampling.batch_size, sampling.run_length
        self._order = EdgeOrder(*sizes, sampling.seed, rank, world)

    def reading(self, in_place: bool) -> Self:
        sampler = copy(self)
        sampler.sampling = replace(self.sampling, in_place=in_place)
        return sampler

    def batch(self, step: int) -> Batch:
        sampling, schema, a_hat = self.sampling, self.schema, self.a_hat
        rng = np.random.default_rng([sampling.seed, step, self._rank])
        eids = move(torch.from_numpy(np.sort(self._order.eids(step))), a_hat.device)
        src, dst, etypes = edges = a_hat.find_edges(eids)
        pools, pool_weights = self.negatives.draw(rng)
        excluded = a_hat.excluding(eids, edges, schema) if sampling.exclude_edges else None
        end_degrees, pool_degrees = self.negatives.count(edges, pools[0], excluded)

        near, usable = src[:0], None
        if sampling.near_negatives:
            near, usable = draw_near(a_hat, schema, src, dst, rng)

        relabelled = Groups.of(torch.cat(groups := [src, dst, near, *pools]))
        src, dst, near, *pools = relabelled.labels.split(list(map(len, groups)))
        seeds = relabelled.distinct
        weights = None if a_hat.weights is None else take(a_hat.weights, eids)
        pairs = Pairs.of(src, dst, weights, len(seeds))
        src_seeds = int((seeds < schema.src.stop).sum()) if schema.bipartite else len(seeds)
        edge_batch = EdgeBatch(
            **vars(pairs),
            seeds=seeds,
            degrees=a_hat.degrees(seeds, excluded),
            src_seeds=src_seeds,
            src_ends=int((pairs.rows < src_seeds).sum()) if schema.bipartite else len(pairs.rows),
            graph_edges=len(a_hat.indices),
            etypes=etypes,
            etype_degrees=end_degrees,
        )
        negatives = Pools(pools, pool_weights, self.negatives.sizes, pool_degrees)
        if usable is not None:
            negatives = replace(
                negatives, near=NearNegatives.of(src, dst, near, usable, len(seeds))
            )
        subgraph = self.subgraph(seeds, sampling.fanouts, rng, excluded)
        return Batch(subgraph, edge_batch, negatives, int(rng.integers(2**63)))

    def subgraph(
        self,
        seeds: Tensor,
        fanouts: Sequence[int],
        rng: np.random.Generator,
        excluded: ExcludedEdges | None = None,
    ) -> Subgraph:
        in_place, store = self.sampling.in_place, self.features
        blocks = self.blocks.sample(seeds, fanouts, rng, excluded, in_place)
        if self.sampling.input_degrees:
            blocks = [
                replace(block, input_degrees=self.a_hat.degrees(block.inputs.used, excluded))
                for block in blocks
            ]
        if store is None:
            return Subgraph(blocks, None)
        return Subgraph(blocks, store.whole() if in_place else store.rows(blocks[0].inputs.used))

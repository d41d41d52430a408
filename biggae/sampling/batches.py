"""All that one step needs: edges, negatives, and the blocks and features of their nodes."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, where

from biggae.graph import Graph
from biggae.kernels import (
    EdgeOrder,
    ExcludedEdges,
    FeatureRows,
    FeatureStore,
    Groups,
    Pairs,
    as_tensor,
    formula,
    in_order,
    take,
)
from biggae.kernels.excluded import reverse
from biggae.sampling.blocks import Block, BlockSampler
from biggae.sampling.draws import Draws, key_of
from biggae.sampling.edge_types import BalancedEdges
from biggae.sampling.near import Ends, Near, NearNegatives, in_rows, near_samplers
from biggae.sampling.negatives import NegativeSampler, Pools

KEYS_FOR_NEGATIVES = 8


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
    etypes: Tensor  # that lead from each src, and then from each dst
    groups: Tensor | None  # of each seed, with --within
    # 2 × 2·edges: at each dst and then each src, its degree by the edge's etype there, and by the
    # reverse of that.
    etype_degrees: Tensor | None

    def groups_of(self, queries: Tensor, pool: Tensor) -> tuple[Tensor, Tensor] | None:
        if self.groups is None:
            return None
        return take(self.groups, queries), take(self.groups, pool)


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
        graph: Graph,
        blocks: BlockSampler,
        negatives: NegativeSampler,
        features: FeatureStore | None,
        rank: int = 0,
        world: int = 1,
    ) -> None:
        self.sampling, self.schema, self.features = sampling, graph.schema, features
        self.blocks, self.negatives, self.a_hat = blocks, negatives, blocks.a_hat
        self._near = near_samplers(graph, self.a_hat, sampling.near_negatives)
        self._groups = None if graph.groups is None else as_tensor(graph.groups, self.a_hat.device)
        self._by_type = BalancedEdges(graph, self.a_hat) if graph.schema.has_ntypes else None
        epoch = self._by_type.size if self._by_type else len(self.a_hat.indices)
        sizes = epoch, sampling.batch_size, sampling.run_length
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
        edges, weights, excluded = self._edges(step, draws)
        paired = schema.paired * schema.has_etypes
        ends = Ends(*_from_both_ends(range(2 * len(edges[0])), *edges, paired))
        pools, pool_weights = self.negatives.draw(draws)
        near = [self._within(sampler(ends, draws), ends) for sampler in self._near]
        others = [edges[1], edges[0], *in_rows(near)]
        degrees, pool_degrees = self.negatives.count(others, ends, pools[0], excluded)
        takes = self.negatives.takes(pools[0])

        groups, padded = [*edges[:2], *pools, *(one.nodes for one in near)], sampling.padded
        nodes = torch.cat(groups)
        relabelled = Groups.padded(nodes, schema.num_nodes) if padded else Groups.of(nodes)
        src, dst, *rows = relabelled.labels.split(list(map(len, groups)))
        seeds = relabelled.distinct
        pairs = Pairs.of(src, dst, weights, len(seeds), padded)
        edge_batch = EdgeBatch(
            **vars(pairs),
            seeds=seeds,
            degrees=a_hat.degrees(seeds, excluded),
            src_ends=self._src_ends(pairs, seeds),
            graph_edges=len(a_hat.indices),
            etypes=ends.etypes,
            groups=None if self._groups is None else take(self._groups, seeds),
            etype_degrees=None if degrees is None else degrees[:, 0],
        )
        own = None
        if near := [one._replace(nodes=n) for n, one in zip(rows[len(pools) :], near, strict=True)]:
            own = NearNegatives.of(pairs, near, None if degrees is None else degrees[:, 1:])
        sizes = self.negatives.sizes
        negatives = Pools(rows[: len(pools)], pool_weights, sizes, pool_degrees, own, takes)
        present = relabelled.offsets if padded else None
        subgraph = self.subgraph(seeds, sampling.fanouts, draws, excluded, present)
        return Batch(subgraph, edge_batch, negatives)

    def _edges(
        self, step: Tensor, draws: Draws
    ) -> tuple[tuple[Tensor, Tensor, Tensor], Tensor | None, ExcludedEdges | None]:
        """Their src, dst and etypes, their weights, and what the encoder must not see."""
        a_hat, by_type, eids = self.a_hat, self._by_type, self._order.eids(step)
        hidden = eids = in_order(by_type.eids(eids, draws.key()) if by_type else eids)
        edges = a_hat.find_edges(eids)
        weights = None if a_hat.weights is None else take(a_hat.weights, eids)
        if by_type:
            weights = None if weights is None else by_type.weights(weights, edges[2])
            hidden = by_type.with_mirrors(eids, edges)
        if not self.sampling.exclude_edges:
            return edges, weights, None
        found = edges if len(hidden) == len(eids) else a_hat.find_edges(hidden)
        return edges, weights, a_hat.excluding(hidden, found, self.schema)

    def _within(self, near: Near, ends: Ends) -> Near:
        """A walk or a known non-edge may leave the group."""
        if self._groups is None:
            return near
        nodes = torch.cat(in_rows([near])).view_as(near.usable)
        own, others = take(self._groups, ends.nodes), self._groups[nodes]
        return near._replace(usable=near.usable & ((own == others) | (own | others < 0)))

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


@formula(torch.int64, torch.int64)
def _from_both_ends(
    at: Tensor, src: Tensor, dst: Tensor, etypes: Tensor, paired: int
) -> tuple[Tensor, Tensor]:
    edge = at % len(src)
    etype, is_src = take(etypes, edge), at < len(src)
    node = where(is_src, take(src, edge), take(dst, edge))
    return node, where(is_src, etype, reverse(etype, paired))

"""All that one step needs: edges, negatives, and the blocks and features of their nodes."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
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
from biggae.kernels.softmax import merge_repeats
from biggae.sampling.blocks import Block, BlockSampler
from biggae.sampling.draws import Draws, key_of
from biggae.sampling.earlier import EarlierEvents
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

    seeds: Tensor  # the node of each row: sorted and distinct, unless it has `labels`
    degrees: Tensor  # of each seed, without the excluded edges
    src_ends: int  # how many of `rows` are of the first node type
    graph_edges: int  # how many edges they were drawn from, counted from both ends
    etypes: Tensor  # that lead from each src, and then from each dst
    groups: Tensor | None  # of each seed, with --within
    # 2 × 2·edges: at each dst and then each src, its degree by the edge's etype there, and by the
    # reverse of that.
    etype_degrees: Tensor | None
    labels: Tensor | None  # in the order of time, the same for the rows of one node

    def merged(self, pool: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's node's one place in the pool, or -1, and weights that are 0 at its others."""
        if self.labels is None:
            return merge_repeats(pool, weights, len(self.seeds))
        places, weights = merge_repeats(take(self.labels, pool), weights, len(self.seeds))
        return take(places, self.labels), weights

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


class _Edges(NamedTuple):
    ends: tuple[Tensor, Tensor, Tensor]  # src, dst and etypes
    weights: Tensor | None
    excluded: ExcludedEdges | None  # what the encoder and the degrees must not see
    ticks: Tensor | None  # in the order of time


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
        self._events = events = EarlierEvents(graph, self.a_hat) if graph.recency.gains else None
        self._by_type = None
        if graph.schema.has_ntypes:
            self._by_type = BalancedEdges(graph, self.a_hat, of_events=bool(events))
        self._key, self._place = key_of(sampling.seed, 1 + rank), (rank, world)
        self._focus: Tensor | None = None
        every = len(events.eids if events else self.a_hat.indices)
        self._order = self._order_over(self._by_type.size if self._by_type else every)

    def focus_on(self, places: np.ndarray) -> None:
        """Draw only these edge ids, or in the order of time these events."""
        self._focus = as_tensor(places, self.a_hat.device)
        self._order = self._order_over(len(places))

    def _order_over(self, epoch: int) -> EdgeOrder:
        sizes = epoch, self.sampling.batch_size, self.sampling.run_length
        return EdgeOrder(*sizes, key_of(self.sampling.seed), *self._place)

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
        edges, weights, excluded, ticks = self._edges(step, draws)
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
        seeds, every_row, labels = relabelled.distinct, relabelled.labels, None
        seed_degrees = a_hat.degrees(seeds, excluded)
        if ticks is not None:  # each end and negative is a row of its own, at an edge's time
            seeds, labels = nodes, every_row
            every_row = torch.arange(len(nodes), device=a_hat.device)
            seed_degrees = take(seed_degrees, labels)
            ticks = torch.cat([_in_turn(range(len(group)), ticks) for group in groups])
        src, dst, *rows = every_row.split(list(map(len, groups)))
        pairs = Pairs.of(src, dst, weights, len(seeds), padded)
        edge_batch = EdgeBatch(
            **vars(pairs),
            seeds=seeds,
            degrees=seed_degrees,
            src_ends=self._src_ends(pairs, seeds),
            graph_edges=len(a_hat.indices),
            etypes=ends.etypes,
            groups=None if self._groups is None else take(self._groups, seeds),
            etype_degrees=None if degrees is None else degrees[:, 0],
            labels=labels,
        )
        own = None
        if near := [one._replace(nodes=n) for n, one in zip(rows[len(pools) :], near, strict=True)]:
            own = NearNegatives.of(pairs, near, None if degrees is None else degrees[:, 1:])
        sizes = self.negatives.sizes
        negatives = Pools(rows[: len(pools)], pool_weights, sizes, pool_degrees, own, takes)
        present = relabelled.offsets if padded else None
        subgraph = self.subgraph(seeds, sampling.fanouts, draws, excluded, present, ticks)
        return Batch(subgraph, edge_batch, negatives)

    def _edges(self, step: Tensor, draws: Draws) -> _Edges:
        a_hat, by_type, events = self.a_hat, self._by_type, self._events
        places = self._order.eids(step)
        if self._focus is not None:
            places = take(self._focus, places)
        elif by_type:
            places = by_type.eids(places, draws.key())
        places = in_order(places)
        hidden = eids = take(events.eids, places) if events else places
        edges, stored = a_hat.find_edges(eids), (events or a_hat).weights
        weights = None if stored is None else take(stored, places)
        if by_type:
            weights = None if weights is None else by_type.weights(weights, edges[2])
            hidden = by_type.with_mirrors(eids, edges)
        excluded = None
        if self.sampling.exclude_edges:
            found = edges if len(hidden) == len(eids) else a_hat.find_edges(hidden)
            excluded = a_hat.excluding(hidden, found, self.schema)
        if events and not self.schema.has_etypes:  # so that the rows of the src type come first
            edges = torch.minimum(*edges[:2]), torch.maximum(*edges[:2]), edges[2]
        return _Edges(edges, weights, excluded, take(events.ticks, places) if events else None)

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
        ticks: Tensor | None = None,
    ) -> Subgraph:
        in_place, store, padded = self.sampling.in_place, self.features, present is not None
        if self._events:
            blocks = [self._events.block(seeds, ticks, fanouts[0], draws.key(), in_place, padded)]
        else:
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


@formula(torch.int64)
def _in_turn(at: Tensor, values: Tensor) -> Tensor:
    return take(values, at % len(values))

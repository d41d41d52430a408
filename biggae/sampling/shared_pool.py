"""Negatives for edges with types: one pool serves every etype, and knows its degrees by each."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, clamp_max, searchsorted, where

from biggae.graph import EtypeDegrees, Graph, NodeType
from biggae.graph.adjacency import ranges
from biggae.kernels import AHat, ExcludedEdges, as_tensor, expand, formula, in_order, only, take
from biggae.kernels.compiled import compiles
from biggae.kernels.excluded import is_first, reverse
from biggae.kernels.hashing import below, hashed
from biggae.kernels.searching import how_many_below, last_up_to
from biggae.sampling.draws import Draws
from biggae.sampling.edge_types import BalancedEdges
from biggae.sampling.near import Ends
from biggae.sampling.negatives import (
    POOL_WORTH,
    Drawn,
    NegativeSampler,
    any_of,
    in_stretch,
    uniform_nodes,
)

ETYPE_POOL_WORTH = 16_384  # how many uniform nodes it stands for in the softmax

_in_stretches = formula(torch.int64, each=4)(in_stretch)  # of several node types at once


class SharedPool(NegativeSampler):
    """One pool for all etypes. Each node in it is weighted by one over how often it is drawn."""

    def __init__(self, a_hat: AHat, degrees: EtypeDegrees) -> None:
        self._a_hat, self._schema, self.sizes = a_hat, degrees.schema, [a_hat.num_nodes]
        self._placed = placed = partial(as_tensor, device=a_hat.device)
        self._keys, self._counts = placed(degrees.keys), placed(degrees.counts)
        self._firsts, self._depth = placed(degrees.firsts), degrees.depth
        far = degrees.schema.far_types[:, None]
        self._far_nodes = [placed(degrees.schema.starts[far + n]) for n in (0, 1)]

    def takes(self, pool: Tensor) -> Tensor | None:
        start, stop = self._far_nodes
        return (start <= pool) & (pool < stop) if self._schema.node_types[1:] else None

    def count(
        self, others: Sequence[Tensor], ends: Ends, pool: Tensor, excluded: ExcludedEdges | None
    ) -> tuple[Tensor, Tensor]:
        width, keys = self._a_hat.num_etypes, excluded.keys if excluded else pool[:0]
        gone = in_order(_by_node_and_etype(range(len(keys)), keys, self.sizes[0], width))
        known = self._keys, self._counts, self._firsts, self._depth, gone, width
        nodes, paired = torch.cat(list(others)), self._schema.paired
        of_others = _of_others(range(2 * len(nodes)), nodes, ends.etypes, paired, *known)
        if not compiles(pool):  # all cells, since how many are not 0 would have to be waited for
            of_pool = _of_all_etypes(range(width * len(pool)), pool, *known)
        else:
            starts, stops = take(self._firsts, pool), take(self._firsts, pool + 1)
            _, rows, places = expand(starts, stops - starts)
            keys, of_pool = take(self._keys, places), self._counts.new_zeros(width * len(pool))
            left = take(self._counts, places) - _occurrences(keys, gone)
            of_pool.scatter_(0, keys % width * len(pool) + rows, left)
        return of_others.view(2, -1, len(ends.etypes)), of_pool.view(width, -1)


class EtypeNegatives(SharedPool):
    """Uniform nodes, ends of random edges, and members of random etypes."""

    def __init__(
        self, a_hat: AHat, degrees: EtypeDegrees, uniform: int, by_degree: int, by_etype: int
    ) -> None:
        super().__init__(a_hat, degrees)
        self._amounts = uniform, by_degree, by_etype
        count, members = a_hat.num_nodes, np.diff(degrees.offsets)
        shares = members**0.5 / np.sum(members**0.5)  # so that a rare relation has rivals too
        nodes, etypes = np.divmod(degrees.keys, a_hat.num_etypes)
        rates = by_etype * np.bincount(nodes, (shares / members.clip(min=1))[etypes], count)
        rates += uniform / count + a_hat.adjacency.degrees * (by_degree / len(a_hat.indices))
        self._weights = self._placed((min(1, ETYPE_POOL_WORTH / count) / rates).astype(np.float32))
        bounds = (shares.cumsum() / shares.cumsum()[-1] * 2**53).astype(np.int64)
        self._by_etype = list(
            map(self._placed, (bounds, degrees.offsets, degrees.arrays["members"]))
        )

    def draw(self, draws: Draws) -> Drawn:
        a_hat, count, (uniform, by_degree, by_etype) = self._a_hat, self.sizes[0], self._amounts
        if count <= sum(self._amounts):
            every = torch.arange(count, device=a_hat.device)
            return [every], [torch.ones(count, device=a_hat.device)]
        drawn = [
            uniform_nodes(NodeType("node", 0, count), uniform, draws),
            any_of(range(by_degree), draws.key(), a_hat.indices),
            _member(range(by_etype), draws.key(), *self._by_etype),
        ]
        return [pool := torch.cat(drawn)], [take(self._weights, pool)]


class TypedNegatives(SharedPool):
    """Uniform nodes of each type, as often as a batch asks for it, and ends of a batch's like."""

    def __init__(
        self, graph: Graph, a_hat: AHat, uniform: int, by_degree: int, beside_near: bool
    ) -> None:
        """Beside near negatives it is worth as little as a plain graph's, so that they count."""
        super().__init__(a_hat, degrees := graph.etype_degrees("train"))
        self._edges, self._by_degree = BalancedEdges(graph, a_hat), by_degree
        schema, sizes, shares = graph.schema, np.array(graph.schema.sizes), self._edges.shares
        counts = np.ceil(np.bincount(schema.far_types, shares, len(sizes)) * uniform).astype(int)
        counts = counts.clip(max=sizes)
        ntypes, places = ranges(np.zeros_like(counts), counts)
        stretches = places, counts[ntypes], sizes[ntypes], schema.starts[ntypes]
        self._stretches = list(map(self._placed, stretches))
        nodes, etypes = np.divmod(degrees.keys, a_hat.num_etypes)
        per_edge = by_degree * shares / self._edges.counts.clip(min=1)
        rates = np.bincount(nodes, per_edge[etypes] * degrees.counts, schema.num_nodes)
        rates += (counts / sizes).repeat(sizes)
        worth = (ETYPE_POOL_WORTH / sizes).repeat(sizes)
        worth = np.minimum(1, POOL_WORTH / schema.num_nodes if beside_near else worth)
        self._weights = self._placed((worth / rates.clip(min=1e-30)).astype(np.float32))

    def draw(self, draws: Draws) -> Drawn:
        pool = _in_stretches(*self._stretches, draws.key())
        if self._by_degree:
            eids = self._edges.eids(draws.bits(self._by_degree) % self._edges.size, draws.key())
            pool = torch.cat([pool, take(self._a_hat.indices, eids)])
        return [pool], [take(self._weights, pool)]


@formula(torch.int64)
def _member(at: Tensor, key: Tensor, bounds: Tensor, offsets: Tensor, members: Tensor) -> Tensor:
    bits = hashed(only(key), at)
    etype = searchsorted(bounds, bits + 1)
    first = take(offsets, etype)
    return take(members, first + below(hashed(bits, etype), take(offsets, etype + 1) - first))


@formula(torch.int64)
def _by_node_and_etype(at: Tensor, keys: Tensor, num_nodes: int, width: int) -> Tensor:
    key = take(keys, at)
    return where(is_first(at, keys), key // width // num_nodes * width + key % width, -1)


def _occurrences(key: Tensor, among: Tensor) -> Tensor:
    return how_many_below(among, key + 1) - how_many_below(among, key)


def _left(
    key: Tensor, keys: Tensor, counts: Tensor, firsts: Tensor, depth: int, gone: Tensor, width: int
) -> Tensor:
    """A node's degree by an etype, without the edges that are gone."""
    first = take(firsts, key // width)
    size = take(firsts, key // width + 1) - first
    place = last_up_to(keys, key, clamp_max(first, len(keys) - 1), size, depth)
    return where(take(keys, place) == key, take(counts, place), 0.0) - _occurrences(key, gone)


@formula(torch.float32)
def _of_others(
    at: Tensor,
    nodes: Tensor,
    etypes: Tensor,
    paired: int,
    keys: Tensor,
    counts: Tensor,
    firsts: Tensor,
    depth: int,
    gone: Tensor,
    width: int,
) -> Tensor:
    """First by the etype that leads back to each end, and then by the end's own."""
    etype = take(etypes, at % len(etypes))
    etype = where(at < len(nodes), reverse(etype, paired), etype)
    key = take(nodes, at % len(nodes)) * width + etype
    return _left(key, keys, counts, firsts, depth, gone, width)


@formula(torch.float32)
def _of_all_etypes(
    at: Tensor,
    pool: Tensor,
    keys: Tensor,
    counts: Tensor,
    firsts: Tensor,
    depth: int,
    gone: Tensor,
    width: int,
) -> Tensor:
    key = take(pool, at % len(pool)) * width + at // len(pool)
    return _left(key, keys, counts, firsts, depth, gone, width)

"""Negative samplers. All edges of a batch share a pool of nodes, as in PyTorch-BigGraph."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, clamp_max, searchsorted, where

from biggae.graph import EtypeDegrees, NodeType
from biggae.kernels import AHat, ExcludedEdges, as_tensor, expand, formula, in_order, only, take
from biggae.kernels.compiled import compiles
from biggae.kernels.excluded import is_first
from biggae.kernels.hashing import below, hashed
from biggae.sampling.draws import Draws
from biggae.sampling.near import NearNegatives

# How many uniform nodes a weighted pool stands for in the softmax.
POOL_WORTH, ETYPE_POOL_WORTH = 4096, 16_384

Drawn = tuple[list[Tensor], list[Tensor] | None]  # pools of nodes, and weights unless uniform


@dataclass(frozen=True)
class Pools:
    """A batch's negatives, as rows of the encoder's output."""

    rows: list[Tensor]
    weights: list[Tensor] | None
    sizes: list[int]  # how many nodes each pool was drawn from
    degrees: Tensor | None = None  # etypes × pool, without the batch's edges
    near: NearNegatives | None = None

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.rows)

    def mean(self, values: Tensor) -> Tensor:
        """Over all nodes, estimated from a value for each row of the pools."""
        shares = [n / sum(self.sizes) for n in self.sizes]
        if self.weights:
            parts = [w * (share / w.sum()) for w, share in zip(self.weights, shares, strict=True)]
        else:
            both = zip(self.rows, shares, strict=True)
            parts = [values.new_full(rows.shape, share / len(rows)) for rows, share in both]
        return (values * torch.cat(parts)).sum()


class NegativeSampler(Protocol):
    sizes: list[int]

    def draw(self, draws: Draws) -> Drawn: ...

    def count(
        self, edges: Sequence[Tensor], pool: Tensor, excluded: ExcludedEdges | None
    ) -> tuple[Tensor, Tensor] | tuple[None, None]:
        """Degrees by etype of the edges' ends and of the pool, if the decoder needs them."""
        return None, None


class UniformNegatives(NegativeSampler):
    """A pool for each of `ntypes`: uniform nodes, and further ones drawn by degree."""

    def __init__(
        self, a_hat: AHat, ntypes: Sequence[NodeType], uniform: int, by_degree: int = 0
    ) -> None:
        self._a_hat, self._ntypes, self.sizes = a_hat, ntypes, list(map(len, ntypes))
        self._uniform, self._by_degree = uniform, by_degree

    def draw(self, draws: Draws) -> Drawn:
        pools = [_uniform(ntype, self._uniform, draws) for ntype in self._ntypes]
        if not self._by_degree:
            return pools, None
        mixed = [self._with_hubs(*both, draws) for both in zip(pools, self._ntypes, strict=True)]
        return [pool for pool, _ in mixed], [weights for _, weights in mixed]

    def _with_hubs(self, pool: Tensor, ntype: NodeType, draws: Draws) -> tuple[Tensor, Tensor]:
        """The pool and ends of random edges, each weighted by one over how often it is drawn.

        Hubs make most of a softmax's mass, and a uniform pool seldom holds one.
        """
        a_hat, count, uniform = self._a_hat, self._by_degree, len(pool)
        edges = len(a_hat.indices) // len(self._ntypes)
        first = 0 if ntype == self._ntypes[-1] else edges  # of the edges that point at this type
        pointing = a_hat.indices[first : first + edges]
        pool = torch.cat([pool, _any_of(range(count), draws.key(), pointing)])
        return pool, _worth(pool, a_hat.indptr, uniform, count * len(ntype) / edges)


def _uniform(ntype: NodeType, most: int, draws: Draws) -> Tensor:
    """Distinct nodes: one from each of so many equal stretches, which begin at a random node."""
    count = min(most, len(ntype))
    return _one_per_stretch(range(count), draws.key(), count, len(ntype), ntype.start)


@formula(torch.int64)
def _one_per_stretch(at: Tensor, key: Tensor, count: int, size: int, start: int) -> Tensor:
    low, high = at * size // count, (at + 1) * size // count
    return start + (only(key) + low + below(hashed(only(key), at), high - low)) % size


@formula(torch.int64)
def _any_of(at: Tensor, key: Tensor, values: Tensor) -> Tensor:
    return take(values, hashed(only(key), at) % len(values))


@formula(torch.float32)
def _worth(node: Tensor, indptr: Tensor, uniform: int, per_edge: float) -> Tensor:
    return POOL_WORTH / (uniform + (take(indptr, node + 1) - take(indptr, node)) * per_edge)


class EtypeNegatives(NegativeSampler):
    """One pool of uniform nodes, ends of random edges, and members of random etypes.

    Each is weighted by one over how often it is drawn.
    """

    def __init__(
        self, a_hat: AHat, degrees: EtypeDegrees, uniform: int, by_degree: int, by_etype: int
    ) -> None:
        self._a_hat, self._amounts = a_hat, (uniform, by_degree, by_etype)
        self._reversing, self.sizes = degrees.schema.reverse(0), [a_hat.num_nodes]
        count, members = a_hat.num_nodes, np.diff(degrees.offsets)
        shares = members**0.5 / np.sum(members**0.5)  # so that a rare relation has rivals too
        nodes, etypes = np.divmod(degrees.keys, a_hat.num_etypes)
        rates = by_etype * np.bincount(nodes, (shares / members.clip(min=1))[etypes], count)
        rates += uniform / count + a_hat.adjacency.degrees * (by_degree / len(a_hat.indices))
        weights = (min(1, ETYPE_POOL_WORTH / count) / rates).astype(np.float32)
        bounds = (shares.cumsum() / shares.cumsum()[-1] * 2**53).astype(np.int64)
        placed = partial(as_tensor, device=a_hat.device)
        self._keys, self._counts = placed(degrees.keys), placed(degrees.counts)
        self._by_etype = list(map(placed, (bounds, degrees.offsets, degrees.arrays["members"])))
        self._weights = placed(weights)

    def draw(self, draws: Draws) -> Drawn:
        a_hat, count, (uniform, by_degree, by_etype) = self._a_hat, self.sizes[0], self._amounts
        if count <= sum(self._amounts):
            every = torch.arange(count, device=a_hat.device)
            return [every], [torch.ones(count, device=a_hat.device)]
        drawn = [
            _uniform(NodeType("node", 0, count), uniform, draws),
            _any_of(range(by_degree), draws.key(), a_hat.indices),
            _member(range(by_etype), draws.key(), *self._by_etype),
        ]
        return [pool := torch.cat(drawn)], [take(self._weights, pool)]

    def count(
        self, edges: Sequence[Tensor], pool: Tensor, excluded: ExcludedEdges | None
    ) -> tuple[Tensor, Tensor]:
        width, keys = self._a_hat.num_etypes, excluded.keys if excluded else pool[:0]
        gone = in_order(_by_node_and_etype(range(len(keys)), keys, self.sizes[0], width))
        known = self._keys, self._counts, gone
        of_ends = torch.cat(_at_the_ends(*edges, *known, width, self._reversing))
        if not compiles(pool):  # all cells, since how many are not 0 would have to be waited for
            of_pool = _of_all_etypes(range(width * len(pool)), pool, *known, width)
        else:
            starts, stops = (searchsorted(self._keys, (pool + n) * width) for n in (0, 1))
            _, rows, places = expand(starts, stops - starts)
            keys, of_pool = take(self._keys, places), self._counts.new_zeros(width * len(pool))
            left = take(self._counts, places) - _occurrences(keys, gone)
            of_pool.scatter_(0, keys % width * len(pool) + rows, left)
        return of_ends.view(2, -1), of_pool.view(width, -1)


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
    return searchsorted(among, key + 1) - searchsorted(among, key)


def _left(key: Tensor, keys: Tensor, counts: Tensor, gone: Tensor) -> Tensor:
    """A node's degree by an etype, without the edges that are gone."""
    place = clamp_max(searchsorted(keys, key), len(keys) - 1)
    return where(take(keys, place) == key, take(counts, place), 0.0) - _occurrences(key, gone)


@formula(*[torch.float32] * 4, each=3)
def _at_the_ends(
    src: Tensor,
    dst: Tensor,
    etype: Tensor,
    keys: Tensor,
    counts: Tensor,
    gone: Tensor,
    width: int,
    reversing: int,
) -> tuple[Tensor, ...]:
    at_dst, at_src = dst * width + (etype ^ reversing), src * width + etype
    return (
        _left(at_dst, keys, counts, gone),
        _left(at_src, keys, counts, gone),
        _left(at_dst ^ reversing, keys, counts, gone),
        _left(at_src ^ reversing, keys, counts, gone),
    )


@formula(torch.float32)
def _of_all_etypes(
    at: Tensor, pool: Tensor, keys: Tensor, counts: Tensor, gone: Tensor, width: int
) -> Tensor:
    return _left(take(pool, at % len(pool)) * width + at // len(pool), keys, counts, gone)

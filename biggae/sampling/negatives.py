"""Negative samplers. All edges of a batch share a pool of nodes, as in PyTorch-BigGraph."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from biggae.graph import NodeType
from biggae.kernels import AHat, ExcludedEdges, formula, only, take
from biggae.kernels.hashing import below, hashed
from biggae.sampling.draws import Draws
from biggae.sampling.near import Ends, NearNegatives

POOL_WORTH = 4096  # how many uniform nodes a weighted pool stands for in the softmax

Drawn = tuple[list[Tensor], list[Tensor] | None]  # pools of nodes, and weights unless uniform


@dataclass(frozen=True)
class Pools:
    """A batch's negatives, as rows of the encoder's output."""

    rows: list[Tensor]
    weights: list[Tensor] | None
    sizes: list[int]  # how many nodes each pool was drawn from
    degrees: Tensor | None = None  # etypes × pool, without the batch's edges
    near: NearNegatives | None = None
    takes: Tensor | None = None  # etypes × pool: where one pool has several types, the right one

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
        self, others: Sequence[Tensor], ends: Ends, pool: Tensor, excluded: ExcludedEdges | None
    ) -> tuple[Tensor, Tensor] | tuple[None, None]:
        """Degrees by etype, if the decoder needs them: of the pool, and of the `others`, which
        are rows of nodes that the ends are scored with.
        """
        return None, None

    def takes(self, pool: Tensor) -> Tensor | None:
        return None


class UniformNegatives(NegativeSampler):
    """A pool for each of `ntypes`: uniform nodes, and further ones drawn by degree."""

    def __init__(
        self, a_hat: AHat, ntypes: Sequence[NodeType], uniform: int, by_degree: int = 0
    ) -> None:
        self._a_hat, self._ntypes, self.sizes = a_hat, ntypes, list(map(len, ntypes))
        self._uniform, self._by_degree = uniform, by_degree

    def draw(self, draws: Draws) -> Drawn:
        pools = [uniform_nodes(ntype, self._uniform, draws) for ntype in self._ntypes]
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
        pool = torch.cat([pool, any_of(range(count), draws.key(), pointing)])
        return pool, _worth(pool, a_hat.indptr, uniform, count * len(ntype) / edges)


def uniform_nodes(ntype: NodeType, most: int, draws: Draws) -> Tensor:
    """Distinct nodes: one from each of so many equal stretches, which begin at a random node."""
    count = min(most, len(ntype))
    return _one_per_stretch(range(count), count, len(ntype), ntype.start, draws.key())


def in_stretch(at: Tensor, count: Any, size: Any, start: Any, key: Tensor) -> Tensor:
    low, high = at * size // count, (at + 1) * size // count
    return start + (only(key) + low + below(hashed(only(key), at), high - low)) % size


_one_per_stretch = formula(torch.int64)(in_stretch)


@formula(torch.int64)
def any_of(at: Tensor, key: Tensor, values: Tensor) -> Tensor:
    return take(values, hashed(only(key), at) % len(values))


@formula(torch.float32)
def _worth(node: Tensor, indptr: Tensor, uniform: int, per_edge: float) -> Tensor:
    return POOL_WORTH / (uniform + (take(indptr, node + 1) - take(indptr, node)) * per_edge)

"""Negative samplers. All edges of a batch share a pool of nodes, as in PyTorch-BigGraph."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from biggae.graph import EtypeDegrees, NodeType
from biggae.kernels import AHat, ExcludedEdges, as_tensor, expand, move, take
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
        parts = values.split(list(map(len, self.rows)))
        weights = self.weights or list(map(torch.ones_like, parts))
        means = [(part * w).sum() / w.sum() for part, w in zip(parts, weights, strict=True)]
        shares = [mean * n / sum(self.sizes) for mean, n in zip(means, self.sizes, strict=True)]
        return torch.stack(shares).sum()


class NegativeSampler(Protocol):
    sizes: list[int]

    def draw(self, rng: np.random.Generator) -> Drawn: ...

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

    def draw(self, rng: np.random.Generator) -> Drawn:
        drawn = [
            rng.choice(len(ntype), min(self._uniform, len(ntype)), replace=False) + ntype.start
            for ntype in self._ntypes
        ]
        pools = move(list(map(torch.from_numpy, drawn)), self._a_hat.device)
        if not self._by_degree:
            return pools, None
        mixed = [self._with_hubs(*both, rng) for both in zip(pools, self._ntypes, strict=True)]
        return [pool for pool, _ in mixed], [weights for _, weights in mixed]

    def _with_hubs(
        self, pool: Tensor, ntype: NodeType, rng: np.random.Generator
    ) -> tuple[Tensor, Tensor]:
        """The pool and ends of random edges, each weighted by one over how often it is drawn.

        Hubs make most of a softmax's mass, and a uniform pool seldom holds one.
        """
        a_hat, count, uniform = self._a_hat, self._by_degree, len(pool)
        edges = len(a_hat.indices) // len(self._ntypes)
        first = 0 if ntype == self._ntypes[-1] else edges  # of the edges that point at this type
        drawn = move(torch.from_numpy(first + rng.integers(edges, size=count)), pool.device)
        pool = torch.cat([pool, take(a_hat.indices, drawn)])
        return pool, POOL_WORTH / (uniform + a_hat.degrees(pool) * (count * len(ntype) / edges))


class EtypeNegatives(NegativeSampler):
    """One pool of uniform nodes, ends of random edges, and members of random etypes.

    Each is weighted by one over how often it is drawn.
    """

    def __init__(
        self, a_hat: AHat, degrees: EtypeDegrees, uniform: int, by_degree: int, by_etype: int
    ) -> None:
        self._a_hat, self._degrees, self._amounts = a_hat, degrees, (uniform, by_degree, by_etype)
        self._keys = as_tensor(degrees.keys, a_hat.device)
        self._counts = as_tensor(degrees.counts, a_hat.device)
        self.sizes, members = [a_hat.num_nodes], np.diff(degrees.offsets)
        self._shares = members**0.5 / np.sum(members**0.5)  # so that a rare relation has rivals too
        self._rates = torch.from_numpy(self._shares / members.clip(min=1)).float().to(a_hat.device)

    def draw(self, rng: np.random.Generator) -> Drawn:
        a_hat, count, (uniform, by_degree, by_etype) = self._a_hat, self.sizes[0], self._amounts
        if count <= sum(self._amounts):
            every = torch.arange(count, device=a_hat.device)
            return [every], [torch.ones(count, device=a_hat.device)]
        drawn = [
            rng.choice(count, uniform, replace=False),
            a_hat.adjacency.indices[rng.integers(len(a_hat.indices), size=by_degree)],
            self._degrees.draw_members(rng.choice(a_hat.num_etypes, by_etype, p=self._shares), rng),
        ]
        pool = move(torch.from_numpy(np.concatenate(drawn)), a_hat.device)
        rates = uniform / count + a_hat.degrees(pool) * (by_degree / len(a_hat.indices))
        rows, places = self._entries_of(pool)
        etypes = take(self._keys, places) % a_hat.num_etypes
        rates.index_add_(0, rows, take(self._rates, etypes), alpha=by_etype)
        return [pool], [min(1, ETYPE_POOL_WORTH / count) / rates]

    def count(
        self, edges: Sequence[Tensor], pool: Tensor, excluded: ExcludedEdges | None
    ) -> tuple[Tensor, Tensor]:
        (src, dst, etypes) = edges
        width = self._a_hat.num_etypes
        reverse = self._degrees.schema.reverse
        gone = excluded.keys if excluded else src[:0]
        gone = (gone // (width * self.sizes[0]) * width + gone % width).sort().values

        def left(keys: Tensor, counts: Tensor) -> Tensor:
            first, stop = torch.searchsorted(gone, keys), torch.searchsorted(gone, keys, right=True)
            return counts - stop + first

        keys = torch.cat([dst * width + reverse(etypes), src * width + etypes])
        keys = torch.cat([keys, reverse(keys)])
        places = torch.searchsorted(self._keys, keys).clamp_(max=len(self._keys) - 1)
        of_ends = left(keys, take(self._counts, places) * (take(self._keys, places) == keys))
        rows, places = self._entries_of(pool)
        keys, of_pool = take(self._keys, places), self._counts.new_zeros(width * len(pool))
        of_pool.scatter_(0, keys % width * len(pool) + rows, left(keys, take(self._counts, places)))
        return of_ends.view(2, -1), of_pool.view(width, -1)

    def _entries_of(self, nodes: Tensor) -> tuple[Tensor, Tensor]:
        width = self._a_hat.num_etypes
        starts, stops = (torch.searchsorted(self._keys, (nodes + n) * width) for n in (0, 1))
        return expand(starts, stops - starts)[1:]

"""The adjacency in compressed form. An edge has a slot at each end, whatever its direction."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from biggae.graph.pairs import pack, unpack
from biggae.graph.types import EdgeTypes
from biggae.io.spill import Sorter, allocate

if TYPE_CHECKING:
    from scipy.sparse import csr_array


@dataclass(frozen=True)
class Adjacency:
    """Node v's neighbours are `indices[indptr[v]:indptr[v + 1]]`, sorted. A place is a slot."""

    indptr: np.ndarray
    indices: np.ndarray
    strength: np.ndarray  # each node's summed edge weight: its degree, if there are no weights
    weights: np.ndarray | None = None  # per slot, scaled to a mean of 1
    kinds: np.ndarray | None = None  # per slot. A node's slots are then sorted by kind first
    types: EdgeTypes = EdgeTypes()  # noqa: RUF009

    @classmethod
    def of(
        cls, count: int, rows: np.ndarray, nodes: np.ndarray, weights: np.ndarray | None = None
    ) -> Adjacency:
        """`count` rows in memory, from their entries. Of repeated ones the first counts."""
        keys, firsts = np.unique(pack(rows, nodes), return_index=True)
        (rows, nodes), weights = unpack(keys), None if weights is None else weights[firsts]
        strength = np.bincount(rows, weights, count).astype(np.float32)
        return cls(rows.searchsorted(np.arange(count + 1)), nodes, strength, weights)

    @property
    def num_nodes(self) -> int:
        return len(self.indptr) - 1

    @property
    def degrees(self) -> np.ndarray:
        return np.diff(self.indptr)

    def degrees_of(self, nodes: np.ndarray) -> np.ndarray:
        return self.indptr[nodes + 1] - self.indptr[nodes]

    def neighbours(
        self, nodes: np.ndarray, kinds: np.ndarray | None = None, bounds: Any = (0, 2**31)
    ) -> tuple[np.ndarray, np.ndarray]:
        """Every neighbour of these nodes, after the position of the node that it belongs to.

        With `kinds`, only those of each node's kind, from the first bound to the second.
        """
        if kinds is None:
            rows, slots = self.slots(nodes)
        else:
            starts, stops = (self._search(nodes, bounds[end] + end, kinds) for end in (0, 1))
            rows, slots = _ranges(starts, stops - starts)
        return rows, self.indices[slots]

    def slots(self, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return _ranges(self.indptr[nodes], self.degrees_of(nodes))

    def rows(self, nodes: np.ndarray) -> csr_array:
        """The 0/1 rows of these nodes."""
        from scipy.sparse import csr_array

        offsets = np.concatenate([[0], np.cumsum(self.degrees_of(nodes))])
        entries = np.ones(offsets[-1], np.float32), self.neighbours(nodes)[1], offsets
        return csr_array(entries, (len(nodes), self.num_nodes))

    def span(self, nodes: slice) -> Adjacency:
        """Consecutive rows, which share this one's slots."""
        indptr = self.indptr[nodes.start : nodes.stop + 1]
        return Adjacency(indptr, self.indices, self.strength[nodes], self.weights)

    def walk(self, nodes: np.ndarray, hops: int, rng: np.random.Generator) -> np.ndarray:
        """Where uniform random walks end. Each must start at a node with an edge."""
        for _ in range(hops):
            nodes = self.indices[self.indptr[nodes] + rng.integers(self.degrees_of(nodes))]
        return nodes

    def contains(
        self, src: np.ndarray, dst: np.ndarray, relations: np.ndarray | None = None
    ) -> np.ndarray:
        """Whether each is an edge. A graph with types needs the relations."""
        kinds = 0 if relations is None else self.types.kind(relations, 0)
        if not len(self.indices):
            return np.zeros(len(src), bool)
        slots = (found := self._search(src, dst, kinds)).clip(max=len(self.indices) - 1)
        same = (found < self.indptr[src + 1]) & (self.indices[slots] == dst)
        return same if self.kinds is None else same & (self.kinds[slots] == kinds)

    def _search(self, nodes: np.ndarray, neighbours: Any, kinds: Any) -> np.ndarray:
        """Where such slots would lie, by a binary search in all rows at once."""
        low, high = self.indptr[nodes], self.indptr[nodes + 1]
        while (searching := low < high).any():
            middle = np.minimum((low + high) >> 1, len(self.indices) - 1)
            below = self.indices[middle] < neighbours
            if self.kinds is not None:
                below = np.where((own := self.kinds[middle]) == kinds, below, own < kinds)
            low, high = (
                np.where(searching & below, middle + 1, low),
                np.where(searching & ~below, middle, high),
            )
        return low


def _ranges(starts: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    rows = np.repeat(np.arange(len(starts)), counts)
    return rows, np.arange(len(rows)) + (starts - (np.cumsum(counts) - counts))[rows]


def write_adjacency(
    folder: Path,
    scratch: Path,
    num_nodes: int,
    edges: Iterable[dict[str, np.ndarray]],
    types: EdgeTypes,
) -> None:
    """Write the arrays of an `Adjacency` from chunks of distinct pairs, out of core."""
    sorter, slots, total_weight = Sorter(scratch), 0, 0.0
    for chunk in edges:
        src, dst = chunk["src"], chunk["dst"]
        weight = {"weight": chunk["weight"]} if "weight" in chunk else {}
        for end, (node, other) in enumerate([(src, dst), (dst, src)]):
            role = node.astype(np.int64) * types.kinds + types.kind(chunk.get("relation", 0), end)
            sorter.add({"key": role * num_nodes + other if types else pack(node, other)} | weight)
        slots += 2 * len(src)
        total_weight += 2 * np.sum(chunk.get("weight", 0))

    indptr = allocate(folder / "indptr.npy", (num_nodes + 1,), np.int64)
    indices = allocate(folder / "indices.npy", (slots,), np.int64)
    strength = allocate(folder / "strength.npy", (num_nodes,), np.float32)
    weights = allocate(folder / "weights.npy", (slots,), np.float32) if total_weight else None
    kinds = allocate(folder / "kinds.npy", (slots,), np.int32) if types else None
    start = 0
    for columns in sorter.ranges():
        span = slice(start, start + len(columns["key"]))
        if kinds is None:
            nodes, neighbours = unpack(columns["key"])
        else:
            roles, neighbours = np.divmod(columns["key"], num_nodes)
            nodes, kinds[span] = np.divmod(roles, types.kinds)
        first, last = nodes[0], nodes[-1]
        nodes -= first
        indices[span] = neighbours
        counts = np.bincount(nodes)
        indptr[first + 1 : last + 2] += counts
        if weights is not None:
            fraction, exponent = np.frexp(total_weight)  # one over a tiny total would overflow
            scaled = np.ldexp(columns["weight"], -exponent) * (slots / fraction)
            weights[span] = np.maximum(scaled, 1e-20)
            counts = np.bincount(nodes, weights[span])
        strength[first : last + 1] += counts
        start = span.stop
    np.cumsum(indptr, out=indptr)

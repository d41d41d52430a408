"""The adjacency in CSR form. It holds each edge from both ends, whatever its direction."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from biggae.graph.pairs import pack, unpack
from biggae.graph.schema import Etypes, NodeType, Schema
from biggae.io.spill import Sorter, allocate, chunks

if TYPE_CHECKING:
    from scipy.sparse import csr_array

STORED = {name: name for name in ("indptr", "indices", "strength", "weights", "recency", "trends")}
STORED["kinds"] = "etypes"  # the fields, by the names of their files


@dataclass(frozen=True)
class Adjacency:
    """Node v's neighbours are `indices[indptr[v]:indptr[v + 1]]`, sorted by etype and then number.

    A place in `indices` is an edge id. Where it stores no etypes, its methods ignore theirs.
    """

    indptr: np.ndarray
    indices: np.ndarray
    strength: np.ndarray  # each node's summed edge weight: its degree, if there are no weights
    weights: np.ndarray | None = None  # per edge, scaled to a mean of 1
    etypes: np.ndarray | None = None
    num_etypes: int = 1
    # From a `Recency`: per edge, its entry of the propagation matrix, and per node, what its degree
    # term gains.
    recency: np.ndarray | None = None
    trends: np.ndarray | None = None
    previous: np.ndarray | None = None  # per edge, a second column for that entry, or -1

    @classmethod
    def of(
        cls,
        count: int,
        rows: np.ndarray,
        nodes: np.ndarray,
        etypes: np.ndarray | None = None,
        weights: np.ndarray | None = None,
    ) -> Adjacency:
        """`count` rows in memory, from their entries. Of repeated ones the first counts."""
        groups = rows if etypes is None else np.unique(pack(rows, etypes), return_inverse=True)[1]
        kept = np.unique(pack(groups, nodes), return_index=True)[1]
        etypes, weights = (None if values is None else values[kept] for values in (etypes, weights))
        indptr = rows[kept].searchsorted(np.arange(count + 1))
        strength = np.bincount(rows[kept], weights, count).astype(np.float32)
        return cls(indptr, nodes[kept].astype(np.int64), strength, weights, etypes)

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray], schema: Schema) -> Adjacency:
        found: dict[str, Any] = {field: arrays.get(name) for name, field in STORED.items()}
        return cls(**found, num_etypes=schema.num_etypes if schema.has_etypes else 1)

    def arrays(self) -> dict[str, Any]:
        return {name: getattr(self, field) for name, field in STORED.items()}

    def propagating(self) -> Adjacency:
        """One whose Â is the encoder's matrix. Recency's weights take no normalising."""
        if self.recency is None:
            return self
        return replace(self, weights=self.recency, strength=np.zeros(self.num_nodes, np.float32))

    @property
    def num_nodes(self) -> int:
        return len(self.indptr) - 1

    @property
    def degrees(self) -> np.ndarray:
        return np.diff(self.indptr)

    def degrees_of(self, nodes: np.ndarray) -> np.ndarray:
        return self.indptr[nodes + 1] - self.indptr[nodes]

    def warm_nodes(self, ntype: NodeType) -> np.ndarray:
        """Those that have an edge."""
        return np.flatnonzero(np.diff(self.indptr[ntype.start : ntype.stop + 1])) + ntype.start

    def neighbours(
        self, nodes: np.ndarray, etypes: Etypes = None, bounds: Any = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Every neighbour of these nodes, after the position of the node that it belongs to.

        With `etypes`, only by each node's, and only from the first of `bounds` to the second.
        """
        if bounds is None and (etypes is None or self.etypes is None):
            rows, eids = self.eids(nodes)
        else:
            first, last = (0, 2**31) if bounds is None else bounds
            starts, stops = (self._search(nodes, bound, etypes) for bound in (first, last + 1))
            rows, eids = ranges(starts, stops - starts)
        return rows, self.indices[eids]

    def untyped(self, ids: np.ndarray | None = None) -> Adjacency:
        """Each neighbour once, by whatever etypes, and no loop. `ids` are the rows' nodes."""
        if self.etypes is None:
            return self
        rows, nodes = self.neighbours(np.arange(self.num_nodes))
        kept = nodes != (rows if ids is None else ids[rows])
        weights = None if self.weights is None else self.weights[kept]
        return Adjacency.of(self.num_nodes, rows[kept], nodes[kept], weights=weights)

    def eids(self, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return ranges(self.indptr[nodes], self.degrees_of(nodes))

    def rows(self, nodes: np.ndarray) -> csr_array:
        """The 0/1 rows of these nodes."""
        from scipy.sparse import csr_array

        offsets = np.concatenate([[0], np.cumsum(self.degrees_of(nodes))])
        entries = np.ones(offsets[-1], np.float32), self.neighbours(nodes)[1], offsets
        return csr_array(entries, (len(nodes), self.num_nodes))

    def chunk(self, nodes: slice) -> Adjacency:
        """Consecutive rows, which share this one's arrays."""
        indptr = self.indptr[nodes.start : nodes.stop + 1]
        return Adjacency(indptr, self.indices, self.strength[nodes], self.weights)

    def at(self, nodes: np.ndarray) -> Adjacency:
        """A copy of any rows."""
        eids, indptr = self.eids(nodes)[1], np.append(0, np.cumsum(self.degrees_of(nodes)))
        weights = None if self.weights is None else self.weights[eids]
        return Adjacency(indptr, self.indices[eids], self.strength[nodes], weights)

    def walk(self, nodes: np.ndarray, hops: int, rng: np.random.Generator) -> np.ndarray:
        """Where uniform random walks end. Each must start at a node with an edge."""
        for _ in range(hops):
            nodes = self.indices[self.indptr[nodes] + rng.integers(self.degrees_of(nodes))]
        return nodes

    def contains(self, src: np.ndarray, dst: np.ndarray, etypes: Etypes = 0) -> np.ndarray:
        return self.find(src, dst, etypes) >= 0

    def find(self, src: np.ndarray, dst: np.ndarray, etypes: Etypes = 0) -> np.ndarray:
        """Their edge ids, or -1."""
        if not len(self.indices):
            return np.full(len(src), -1)
        eids = (found := self._search(src, dst, etypes)).clip(max=len(self.indices) - 1)
        same = (found < self.indptr[src + 1]) & (self.indices[eids] == dst)
        same &= self.etypes is None or self.etypes[eids] == etypes
        return np.where(same, eids, -1)

    def _search(self, nodes: np.ndarray, neighbours: Any, etypes: Any) -> np.ndarray:
        """Where such edges would lie, by a binary search in all rows at once."""
        low, high = self.indptr[nodes], self.indptr[nodes + 1]
        while (searching := low < high).any():
            middle = np.minimum((low + high) >> 1, len(self.indices) - 1)
            below = self.indices[middle] < neighbours
            if self.etypes is not None:
                below = np.where((found := self.etypes[middle]) == etypes, below, found < etypes)
            low = np.where(searching & below, middle + 1, low)
            high = np.where(searching & ~below, middle, high)
        return low


def ranges(starts: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    rows = np.repeat(np.arange(len(starts)), counts)
    return rows, np.arange(len(rows)) + (starts - (np.cumsum(counts) - counts))[rows]


def entry_keys(schema: Schema, chunk: dict[str, np.ndarray]) -> Iterator[np.ndarray]:
    """Of some edges from their src, and then from their dst. They sort as edge ids do."""
    for end, (node, other) in enumerate([("src", "dst"), ("dst", "src")]):
        if schema.has_etypes:
            row = chunk[node] * np.int64(schema.num_etypes) + schema.etype(chunk["relation"], end)
            yield row * schema.num_nodes + chunk[other]
        else:
            yield pack(chunk[node], chunk[other])


def merge_repeats(
    schema: Schema, events: Iterable[dict[str, np.ndarray]], scratch: Path
) -> Iterator[dict[str, np.ndarray]]:
    """Chunks of distinct pairs, whose weights are their events' sums."""
    sorter = Sorter(scratch)
    for chunk in events:
        weight = {"weight": chunk["weight"]} if "weight" in chunk else {}
        sorter.add({"key": schema.pack([chunk[name] for name in schema.columns])} | weight)
    for columns in sorter.ranges():
        keys = columns.pop("key")
        starts = np.flatnonzero(np.diff(keys, prepend=-1))
        pairs = dict(zip(schema.columns, schema.unpack(keys[starts]), strict=True))
        yield pairs | {name: np.add.reduceat(values, starts) for name, values in columns.items()}


def write_adjacency(
    folder: Path, scratch: Path, schema: Schema, edges: Iterable[dict[str, np.ndarray]]
) -> None:
    """Write the arrays of an `Adjacency` from chunks of distinct pairs, out of core."""
    sorter, count, total_weight = Sorter(scratch), 0, 0.0
    num_nodes, typed = schema.num_nodes, schema.has_etypes
    for chunk in edges:
        weight = {"weight": chunk["weight"]} if "weight" in chunk else {}
        for keys in entry_keys(schema, chunk):
            sorter.add({"key": keys} | weight)
        count += 2 * len(chunk["src"])
        total_weight += 2 * np.sum(chunk.get("weight", 0))

    indptr = allocate(folder / "indptr.npy", (num_nodes + 1,), np.int64)
    indices = allocate(folder / "indices.npy", (count,), np.int64)
    strength = allocate(folder / "strength.npy", (num_nodes,), np.float32)
    weights = allocate(folder / "weights.npy", (count,), np.float32) if total_weight else None
    etypes = allocate(folder / "kinds.npy", (count,), np.int32) if typed else None
    start = 0
    for columns in sorter.ranges():
        part = slice(start, start + len(columns["key"]))
        if etypes is None:
            nodes, neighbours = unpack(columns["key"])
        else:
            rows, neighbours = np.divmod(columns["key"], num_nodes)
            nodes, etypes[part] = np.divmod(rows, schema.num_etypes)
        first, last = nodes[0], nodes[-1]
        nodes -= first
        indices[part] = neighbours
        counts = np.bincount(nodes)
        indptr[first + 1 : last + 2] += counts
        if weights is not None:
            fraction, exponent = np.frexp(total_weight)  # one over a tiny total would overflow
            scaled = np.ldexp(columns["weight"], -exponent) * (count / fraction)
            weights[part] = np.maximum(scaled, 1e-20)
            counts = np.bincount(nodes, weights[part])
        strength[first : last + 1] += counts
        start = part.stop
    np.cumsum(indptr, out=indptr)


def write_eids_by_etype(
    folder: Path, etypes: np.ndarray, weights: np.ndarray | None, width: int
) -> None:
    """The places of each etype in turn, their `offsets`, and each etype's mean weight."""
    parts = list(chunks(len(etypes)))
    counts = np.sum([np.bincount(etypes[at], minlength=width) for at in parts], axis=0)
    np.save(folder / "offsets.npy", offsets := np.append(0, counts.cumsum()))
    eids, sums = allocate(folder / "eids.npy", etypes.shape, np.int64), np.zeros(width)
    for at in parts:
        own = np.bincount(etypes[at], minlength=width)
        order = np.argsort(etypes[at].astype(np.uint16), kind="stable")
        eids[ranges(offsets[:-1], own)[1]] = order + at.start
        offsets[:-1] += own
        sums += own if weights is None else np.bincount(etypes[at], weights[at], width)
    np.save(folder / "mean_weights.npy", (sums / counts.clip(min=1)).astype(np.float32))


def write_summed_weights(folder: Path, adjacency: Adjacency) -> None:
    """Those before each edge, in whole numbers, so that differences stay exact."""
    assert adjacency.weights is not None
    sums = allocate(folder / "sums.npy", (len(adjacency.weights) + 1,), np.int64)
    for at in chunks(len(adjacency.weights)):
        whole = np.rint(adjacency.weights[at] * 2.0**20).clip(min=1).astype(np.int64)
        sums[at.start + 1 : at.stop + 1] = sums[at.start] + whole.cumsum()

"""Rows of Â: whole, or as an unbiased estimate from sampled neighbours."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from biggae.graph import Adjacency, Schema
from biggae.kernels.compiled import Array, arrays, compiled, compiles
from biggae.kernels.lanes import prefetch
from biggae.kernels.memory import as_tensor, held
from biggae.kernels.rows import Entries
from biggae.kernels.sparse import Csr, expand, offsets_of, places_in, take

EDGES_AHEAD = 128


class HopEdges(NamedTuple):
    """A block as a list of edges, self loops included."""

    inputs: Tensor  # per edge, the row of the layer's input that it starts from
    outputs: Tensor  # and the row of its output that it leads to
    weights: Tensor  # its entry of Â
    etypes: Tensor | None
    nodes: Tensor  # the node that it starts from
    degrees: Tensor  # and that node's degree
    dst_rows: Tensor  # per output, its row of the input


@dataclass(frozen=True)
class Segments:
    """A node's edges of one etype make a segment. Self loops have an etype after the last."""

    offsets: Tensor  # of each node's segments
    etypes: Tensor


@dataclass(frozen=True)
class Rows:
    """Some nodes' rows of Â, each with its self loop first. A column is a node."""

    entries: Csr  # with `segments`, it has a row for each of them
    segments: Segments | None

    @property
    def loops(self) -> Tensor:
        """Where each node's self loop is among the entries."""
        offsets = self.entries.offsets
        return offsets[:-1] if self.segments is None else take(offsets, self.segments.offsets[:-1])

    @property
    def by_node(self) -> Csr:
        """With a row per node, whatever the etypes."""
        if self.segments is None:
            return self.entries
        return replace(self.entries, offsets=take(self.entries.offsets, self.segments.offsets))

    def plus_identity(self, weight: float) -> Csr:
        """The entries of Â + weight·I."""
        if not weight:
            return self.entries
        loops, values = self.loops, self.entries.values
        return replace(self.entries, values=values.scatter(0, loops, take(values, loops) + weight))

    def as_edges(self, inputs: Tensor, degrees: Tensor) -> HopEdges:
        """Both have a value per entry. Excluded edges, whose weight is 0, are left out."""
        outputs, etypes, kept = self.entries.entry_rows, None, self.entries.values.nonzero()[:, 0]
        if self.segments:
            etypes = take(take(self.segments.etypes, outputs), kept)
            outputs = take(torch.repeat_interleave(self.segments.offsets.diff()), outputs)
        edges = inputs, outputs, self.entries.values, self.entries.columns, degrees
        starts, outputs, weights, nodes, degrees = (take(column, kept) for column in edges)
        return HopEdges(starts, outputs, weights, etypes, nodes, degrees, take(inputs, self.loops))


@dataclass(frozen=True)
class ExcludedEdges:
    """Edges that the encoder must not see, from either end."""

    keys: Tensor  # of src, dst and etype, sorted
    nodes: Tensor  # their distinct ends
    counts: Tensor  # per node
    strength: Tensor  # summed weight per node


class AHat:
    """With S the sampled ones of v's n neighbours, and d the whole graph's degrees plus one:

    (ÂH)ᵥ ≈ Hᵥ/dᵥ + (n/|S|) Σ_{u∈S} wᵤᵥ Hᵤ/√(dᵤdᵥ)
    """

    def __init__(self, adjacency: Adjacency, device: torch.device | str = "cpu") -> None:
        self.adjacency, self.num_nodes = adjacency, adjacency.num_nodes
        self.num_etypes = adjacency.num_etypes
        self.indptr = as_tensor(adjacency.indptr, device)
        self.indices = as_tensor(adjacency.indices, device)
        self.weights = None if adjacency.weights is None else as_tensor(adjacency.weights, device)
        self.etypes = None if adjacency.etypes is None else as_tensor(adjacency.etypes, device)
        self.device = self.indptr.device
        self._strength = as_tensor(adjacency.strength, device)
        self.scale = (self._strength + 1).rsqrt_()
        self._scale_in_use = threading.Lock()  # validation samples while a thread prefetches

    def hold(self) -> None:
        """Get ready for reads at random."""
        self.indptr, self.indices, self.scale = map(held, (self.indptr, self.indices, self.scale))

    @cached_property
    def largest_degree(self) -> int:
        return int(self.adjacency.degrees.max())

    def degrees(self, nodes: Tensor, excluded: ExcludedEdges | None = None) -> Tensor:
        """With `excluded`, the nodes must be sorted and include its ends."""
        degrees = take(self.indptr, nodes + 1) - take(self.indptr, nodes)
        if excluded is not None:
            degrees.scatter_add_(0, places_in(nodes, excluded.nodes), -excluded.counts)
        return degrees

    def find_edges(self, eids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Their src, dst and etype."""
        src = places_in(self.indptr, eids)
        return src, take(self.indices, eids), self._etypes_at(eids)

    def _etypes_at(self, eids: Tensor) -> Tensor:
        return torch.zeros_like(eids) if self.etypes is None else take(self.etypes, eids).long()

    def excluding(self, eids: Tensor, edges: Sequence[Tensor], schema: Schema) -> ExcludedEdges:
        """`edges` are what `find_edges` gave for these ids."""
        src, dst, etypes = edges
        reverses = etypes if self.etypes is None else schema.reverse(etypes)
        keys = torch.cat([self._keys(src, dst, etypes), self._keys(dst, src, reverses)])
        if self.weights is None and compiles(keys):
            keys.numpy().sort()
        else:
            keys, order = keys.sort()
        keys, repeats = keys.unique_consecutive(return_counts=True)
        sources = keys // (self.num_nodes * self.num_etypes)
        nodes, counts = sources.unique_consecutive(return_counts=True)
        if self.weights is None:
            return ExcludedEdges(keys, nodes, counts, counts.float())
        weights = take(take(self.weights, eids).repeat(2), take(order, offsets_of(repeats)[:-1]))
        strength = torch.segment_reduce(weights, "sum", lengths=counts)
        return ExcludedEdges(keys, nodes, counts, strength)

    def _keys(self, nodes: Tensor, neighbours: Tensor, etypes: Tensor) -> Tensor:
        return (nodes * self.num_nodes + neighbours) * self.num_etypes + etypes

    @contextmanager
    def without(self, excluded: ExcludedEdges | None) -> Iterator[None]:
        """A degree that still counted an excluded edge would give it away."""
        with self._scale_in_use:
            if excluded is None:
                yield
                return
            whole = take(self.scale, excluded.nodes)
            left = (take(self._strength, excluded.nodes) - excluded.strength).clamp_(min=0)
            self.scale.scatter_(0, excluded.nodes, (left + 1).rsqrt_())
            try:
                yield
            finally:
                self.scale.scatter_(0, excluded.nodes, whole)

    def rows(
        self,
        nodes: Tensor,
        fanout: int = -1,
        pick: Callable[[Tensor], Tensor] | None = None,
        excluded: ExcludedEdges | None = None,
    ) -> Rows:
        """Of sorted nodes. `pick` gives `fanout` edge ids for each node that has more.

        An excluded edge gets the weight 0. It still counts in n/|S|, which keeps the rest unbiased.
        """
        degrees = self.degrees(nodes)
        offsets = offsets_of((degrees if fanout < 0 else degrees.clamp(max=fanout)) + 1)
        picked, keys = nodes[:0], excluded.keys if excluded else nodes[:0]
        if pick and fanout >= 0 and len(crowded := nodes.masked_select(degrees > fanout)):
            picked = pick(crowded)
            if self.etypes is not None:  # a node's edges are in the order of their etypes
                picked = picked.view(-1, fanout).sort().values.flatten()
        find = self._entries if compiles(nodes) else self._plain_entries
        columns, values, etypes = find(nodes, offsets, picked, keys)
        if self.etypes is None:
            return Rows(Csr(offsets, columns, values), None)
        etypes = etypes.long()
        changes = torch.ones(len(etypes) + 1, dtype=torch.bool, device=self.device)
        torch.ne(etypes[1:], etypes[:-1], out=changes[1:-1])
        bounds = changes.scatter_(0, offsets, True).nonzero()[:, 0]
        segments = Segments(torch.searchsorted(bounds, offsets), take(etypes, bounds[:-1]))
        return Rows(Csr(bounds, columns, values), segments)

    def _entries(
        self, nodes: Tensor, offsets: Tensor, picked: Tensor, keys: Tensor
    ) -> list[Tensor]:
        count, typed = int(offsets[-1]), self.etypes is not None
        found = [torch.empty(count, dtype=torch.int64), torch.empty(count)]
        found.append(torch.empty(count * typed, dtype=torch.int32))
        weights = found[1][:0] if self.weights is None else self.weights
        graph = self.indptr, self.indices, weights, found[2] if self.etypes is None else self.etypes
        _fill(*arrays(*graph, self.scale, nodes, offsets, picked, *found), self.num_etypes)
        if len(keys):
            matrix = Entries(*arrays(offsets, *found[:2]))
            _exclude(
                *arrays(keys, nodes), matrix, *arrays(found[2]), len(self.scale), self.num_etypes
            )
        return found

    def _plain_entries(
        self, nodes: Tensor, offsets: Tensor, picked: Tensor, keys: Tensor
    ) -> list[Tensor]:
        degrees, counts = self.degrees(nodes), offsets.diff() - 1
        _, rows, eids = expand(take(self.indptr, nodes), counts)
        eids.masked_scatter_(take(degrees > counts, rows), picked)
        neighbours, etypes = take(self.indices, eids), self._etypes_at(eids)
        scales = take(self.scale, nodes)
        values = take(scales * degrees / counts.clamp(min=1), rows) * take(self.scale, neighbours)
        if self.weights is not None:
            values *= take(self.weights, eids)
        if len(keys):
            wanted = self._keys(take(nodes, rows), neighbours, etypes)
            places = torch.searchsorted(keys, wanted).clamp_(max=len(keys) - 1)
            values *= take(keys, places) != wanted
        places = torch.arange(1, len(eids) + 1, device=self.device).add_(rows)
        loops = nodes, scales.square(), torch.full_like(nodes, self.num_etypes)
        return [
            loop.new_empty(len(nodes) + len(eids))
            .scatter_(0, offsets[:-1], loop)
            .scatter_(0, places, rest)
            for loop, rest in zip(loops, (neighbours, values, etypes), strict=True)
        ]


@compiled
def _fill(
    indptr: Array,
    indices: Array,
    weights: Array,
    etypes: Array,
    scale: Array,
    nodes: Array,
    offsets: Array,
    picked: Array,
    columns: Array,
    values: Array,
    entry_etypes: Array,
    num_etypes: int,
) -> None:
    """Each loop does one thing, so that its reads wait together. Indices are unsigned for speed."""
    one, taken = np.uint64(1), np.uint64(0)
    for row, node in enumerate(nodes):  # for now, the columns are edge ids
        first, degree = np.uint64(offsets[row]), indptr[node + 1] - indptr[node]
        count = np.uint64(offsets[row + 1]) - first - one
        columns[first], factor = 0, np.float32(scale[node] * degree / count)
        for at in range(count):
            eid = picked[taken + at] if count < degree else indptr[node] + np.int64(at)
            columns[first + one + at], values[first + one + at] = eid, factor
        taken += count * np.uint64(count < degree)
    for place in range(len(columns) * bool(len(indices))):
        eid = np.uint64(columns[place])
        coming = columns[np.uint64(min(place + EDGES_AHEAD, len(columns) - 1))]
        prefetch(np.intp(indices.ctypes.data) + 8 * coming)
        columns[place] = indices[eid]
        if len(weights):
            values[place] *= weights[eid]
        if len(entry_etypes):
            entry_etypes[place] = etypes[eid]
    for row, node in enumerate(nodes):
        columns[offsets[row]], values[offsets[row]] = node, scale[node]
        if len(entry_etypes):
            entry_etypes[offsets[row]] = num_etypes
    for place, column in enumerate(columns):
        values[place] *= scale[np.uint64(column)]


@compiled
def _exclude(
    excluded: Array, nodes: Array, matrix: Entries, etypes: Array, num_nodes: int, num_etypes: int
) -> None:
    offsets, columns, values = matrix
    low = high = 0
    for row, node in enumerate(nodes):
        base = node * num_nodes * num_etypes
        while low < len(excluded) and excluded[low] < base:
            low += 1
        while high < len(excluded) and excluded[high] < base + num_nodes * num_etypes:
            high += 1
        for at in range(np.uint64(offsets[row] + 1), np.uint64(offsets[row + 1] * (high > low))):
            key = base + columns[at] * num_etypes + (etypes[at] if len(etypes) else 0)
            place, size = low, high - low
            while size > 1:
                place += (size >> 1) * (excluded[np.uint64(place + (size >> 1))] <= key)
                size -= size >> 1
            values[at] *= excluded[np.uint64(place)] != key

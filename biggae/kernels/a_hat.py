"""Rows of Â: whole, or as an unbiased estimate from sampled neighbours."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, clamp_min

from biggae.graph import Adjacency, Schema
from biggae.kernels.compiled import compiles
from biggae.kernels.entries import entries_of
from biggae.kernels.excluded import ExcludedEdges
from biggae.kernels.formulas import formula, take
from biggae.kernels.groups import offsets_of
from biggae.kernels.memory import as_tensor, held
from biggae.kernels.padding import PaddedRows
from biggae.kernels.searching import places_in
from biggae.kernels.sparse import Csr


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
    """A node's edges of one etype make a segment. Self loops have an etype after the last.

    In padded rows each entry is a segment, and those past the last offset are empty.
    """

    offsets: Tensor  # of each node's segments
    etypes: Tensor


@dataclass(frozen=True)
class Rows:
    """Some nodes' rows of Â, each with its self loop first. A column is a node."""

    entries: Csr  # with `segments`, it has a row for each of them
    segments: Segments | None

    @staticmethod
    def of(
        offsets: Tensor,
        columns: Tensor,
        values: Tensor,
        etypes: Tensor,
        a_hat: "AHat",
        padded: bool = False,
    ) -> "Rows":
        """From the entries of some nodes. Unless `padded`, a node's are grouped by etype."""
        width = a_hat.num_nodes if padded else None
        if a_hat.etypes is None:
            return Rows(Csr(offsets, columns, values, padded_width=width), None)
        if padded:
            bounds = torch.arange(len(columns) + 1, device=a_hat.device).clamp_(max=offsets[-1])
            return Rows(Csr(bounds, columns, values, padded_width=width), Segments(offsets, etypes))
        etypes = etypes.long()
        changes = torch.ones(len(etypes) + 1, dtype=torch.bool, device=a_hat.device)
        torch.ne(etypes[1:], etypes[:-1], out=changes[1:-1])
        bounds = changes.scatter_(0, offsets, True).nonzero()[:, 0]
        segments = Segments(torch.searchsorted(bounds, offsets), take(etypes, bounds[:-1]))
        return Rows(Csr(bounds, columns, values), segments)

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
        loops, values = self.loops, self.entries.values  # an empty row repeats the next one's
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
        self.trends = None if adjacency.trends is None else as_tensor(adjacency.trends, device)
        self.previous = (
            None if adjacency.previous is None else as_tensor(adjacency.previous, device)
        )
        self.device = self.indptr.device
        self._strength = as_tensor(adjacency.strength, device)
        self.scale = (self._strength + 1).rsqrt_()
        self._scale_in_use = threading.Lock()  # validation samples while a thread prefetches
        self._padded = PaddedRows(self.indptr, extra=1)

    def hold(self) -> None:
        """Get ready for reads at random."""
        self.indptr, self.indices, self.scale = map(held, (self.indptr, self.indices, self.scale))

    @cached_property
    def depth(self) -> int:
        """Of a binary search in its longest row."""
        return int(self.adjacency.degrees.max()).bit_length()

    def degrees(self, nodes: Tensor, excluded: ExcludedEdges | None = None) -> Tensor:
        """With `excluded`, the nodes must be sorted and include its ends."""
        degrees = _degrees(nodes, self.indptr)
        if excluded is not None:
            degrees.index_add_(0, places_in(nodes, excluded.nodes), excluded.counts, alpha=-1)
        return degrees

    def trends_of(self, nodes: Tensor) -> Tensor | float:
        return 0.0 if self.trends is None else take(self.trends, nodes)

    def find_edges(self, eids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Their src, dst and etype."""
        dst, etypes = _far_ends(eids, self.indices, self.etypes)
        return places_in(self.indptr, eids), dst, etypes

    def excluding(self, eids: Tensor, edges: Sequence[Tensor], schema: Schema) -> ExcludedEdges:
        """`edges` are what `find_edges` gave for these ids."""
        weights = None if self.weights is None else take(self.weights, eids)
        paired = 0 if self.etypes is None else schema.paired
        return ExcludedEdges.of(edges, weights, self.num_nodes, self.num_etypes, paired)

    @contextmanager
    def without(self, excluded: ExcludedEdges | None) -> Iterator[None]:
        """A degree that still counted an excluded edge would give it away."""
        with self._scale_in_use:
            if excluded is None:
                yield
                return
            whole, raised = _scales(excluded.nodes, excluded.strength, self._strength, self.scale)
            self.scale.scatter_reduce_(0, excluded.nodes, raised, "amax")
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
        present: Tensor | None = None,
        by_weight: bool = False,
    ) -> Rows:
        """Of sorted nodes. `pick` gives `fanout` edge ids for each node that has more: uniform
        ones, or ones drawn `by_weight`.

        An excluded edge gets the weight 0. It still counts in n/|S|, which keeps the rest unbiased.
        With `present`, as `PaddedRows` takes it, the shape is fixed.
        """
        keys, strength = excluded.keys if excluded else None, self._strength if by_weight else None
        if present is not None:
            offsets, count = self._padded.layout(nodes, present, fanout)
            picked = pick(nodes) if pick and fanout >= 0 else None
            columns, values, etypes = entries_of(
                self, nodes, offsets, count, picked, keys, strength
            )
            return Rows.of(offsets, columns, values, etypes, self, padded=True)
        degrees, picked = self.degrees(nodes), None
        offsets = offsets_of((degrees if fanout < 0 else degrees.clamp(max=fanout)) + 1)
        if pick and fanout >= 0 and len(crowded := nodes.masked_select(degrees > fanout)):
            picked = pick(crowded if compiles(nodes) else nodes)
            if self.etypes is not None:  # a node's edges are in the order of their etypes
                picked = picked.view(-1, fanout).sort().values.flatten()
        count = int(offsets[-1])
        columns, values, etypes = entries_of(self, nodes, offsets, count, picked, keys, strength)
        return Rows.of(offsets, columns, values, etypes, self)


@formula(torch.int64)
def _degrees(nodes: Tensor, indptr: Tensor) -> Tensor:
    return take(indptr, nodes + 1) - take(indptr, nodes)


@formula(torch.int64, torch.int64)
def _far_ends(eids: Tensor, indices: Tensor, etypes: Tensor | None) -> tuple[Tensor, Tensor]:
    etype = eids * 0
    if etypes is not None:
        etype = etype + take(etypes, eids)
    return take(indices, eids), etype


@formula(torch.float32, torch.float32, each=2)
def _scales(nodes: Tensor, lost: Tensor, strength: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    return take(scale, nodes), (clamp_min(take(strength, nodes) - lost, 0.0) + 1).rsqrt()

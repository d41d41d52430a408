"""Rows of Â: whole, or as an unbiased estimate from sampled neighbours."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from biggae.graph.adjacency import Adjacency
from biggae.ops.compiled import arrays, compiled, compiles
from biggae.ops.lanes import prefetch
from biggae.ops.memory import as_tensor, held
from biggae.ops.sparse import Csr, expand, offsets_of, take


class Messages(NamedTuple):
    """A block as a list of edges, self loops included."""

    inputs: Tensor  # per edge, the row of the layer's input that it starts from
    outputs: Tensor  # and the row of its output that it leads to
    weights: Tensor  # its entry of Â
    kinds: Tensor | None
    nodes: Tensor  # the node that it starts from
    degrees: Tensor  # and that node's degree
    own: Tensor  # per output, its own row of the input


@dataclass(frozen=True)
class Bags:
    """A node's neighbours of one kind make a bag. Its self loop is a kind of its own, the last."""

    offsets: Tensor  # of each node's bags
    kinds: Tensor


@dataclass(frozen=True)
class Rows:
    """Some nodes' rows of Â, each with its self loop first. A column is a node."""

    entries: Csr  # with `bags`, it has a row for each of them
    bags: Bags | None

    @property
    def loops(self) -> Tensor:
        """Where each node's self loop is among the entries."""
        offsets = self.entries.offsets
        return offsets[:-1] if self.bags is None else take(offsets, self.bags.offsets[:-1])

    def plus_identity(self, weight: float) -> Csr:
        """The entries of Â + weight·I."""
        if not weight:
            return self.entries
        loops, values = self.loops, self.entries.values
        return replace(self.entries, values=values.scatter(0, loops, take(values, loops) + weight))

    def as_messages(self, inputs: Tensor, degrees: Tensor) -> Messages:
        """Both have a value per entry. Hidden edges, whose weight is 0, are left out."""
        outputs, kinds, kept = self.entries.entry_rows, None, self.entries.values.nonzero()[:, 0]
        if self.bags:
            kinds = take(take(self.bags.kinds, outputs), kept)
            outputs = take(torch.repeat_interleave(self.bags.offsets.diff()), outputs)
        edges = inputs, outputs, self.entries.values, self.entries.columns, degrees
        starts, outputs, weights, nodes, degrees = (take(column, kept) for column in edges)
        return Messages(starts, outputs, weights, kinds, nodes, degrees, take(inputs, self.loops))


@dataclass(frozen=True)
class HiddenEdges:
    """Edges that the encoder must not see, from either end."""

    keys: Tensor  # of their slots, sorted
    nodes: Tensor  # their distinct ends
    counts: Tensor  # per node
    strength: Tensor  # summed weight per node


class AHat:
    """With S the sampled ones of v's n neighbours, and d the whole graph's degrees plus one:

    (ÂH)ᵥ ≈ Hᵥ/dᵥ + (n/|S|) Σ_{u∈S} wᵤᵥ Hᵤ/√(dᵤdᵥ)
    """

    def __init__(self, adjacency: Adjacency, device: torch.device | str = "cpu") -> None:
        self.adjacency, self.num_nodes, self.types = adjacency, adjacency.num_nodes, adjacency.types
        self.indptr = as_tensor(adjacency.indptr, device)
        self.indices = as_tensor(adjacency.indices, device)
        self.weights = None if adjacency.weights is None else as_tensor(adjacency.weights, device)
        self.kinds = None if adjacency.kinds is None else as_tensor(adjacency.kinds, device)
        self.device = self.indptr.device
        self._strength = as_tensor(adjacency.strength, device)
        self._scale = (self._strength + 1).rsqrt_()
        self._scale_in_use = threading.Lock()  # validation samples while a thread prefetches

    def hold(self) -> None:
        """Get ready for reads at random."""
        self.indptr, self.indices, self._scale = map(held, (self.indptr, self.indices, self._scale))

    def degrees(self, nodes: Tensor, hidden: HiddenEdges | None = None) -> Tensor:
        """With `hidden`, the nodes must be sorted and include its ends."""
        degrees = take(self.indptr, nodes + 1) - take(self.indptr, nodes)
        if hidden is not None:
            degrees.scatter_add_(0, torch.searchsorted(nodes, hidden.nodes), -hidden.counts)
        return degrees

    def owners(self, slots: Tensor) -> Tensor:
        return torch.searchsorted(self.indptr, slots, right=True) - 1

    def kinds_at(self, slots: Tensor) -> Tensor:
        return torch.zeros_like(slots) if self.kinds is None else take(self.kinds, slots).long()

    def hiding(self, slots: Tensor, src: Tensor) -> HiddenEdges:
        """`src` are the slots' owners."""
        dst, kinds = take(self.indices, slots), self.kinds_at(slots)
        keys = torch.cat(
            [self._keys(src, dst, kinds), self._keys(dst, src, self.types.mirror(kinds))]
        )
        if self.weights is None and compiles(keys):
            keys.numpy().sort()
        else:
            keys, order = keys.sort()
        keys, repeats = keys.unique_consecutive(return_counts=True)
        owners = keys // (self.num_nodes * self.types.kinds)
        nodes, counts = owners.unique_consecutive(return_counts=True)
        if self.weights is None:
            return HiddenEdges(keys, nodes, counts, counts.float())
        weights = take(take(self.weights, slots).repeat(2), take(order, offsets_of(repeats)[:-1]))
        return HiddenEdges(
            keys, nodes, counts, torch.segment_reduce(weights, "sum", lengths=counts)
        )

    def _keys(self, nodes: Tensor, neighbours: Tensor, kinds: Tensor) -> Tensor:
        return (nodes * self.num_nodes + neighbours) * self.types.kinds + kinds

    @contextmanager
    def without(self, hidden: HiddenEdges | None) -> Iterator[None]:
        """A degree that still counted a hidden edge would give it away."""
        with self._scale_in_use:
            if hidden is None:
                yield
                return
            whole = take(self._scale, hidden.nodes)
            left = (take(self._strength, hidden.nodes) - hidden.strength).clamp_(min=0)
            self._scale.scatter_(0, hidden.nodes, (left + 1).rsqrt_())
            try:
                yield
            finally:
                self._scale.scatter_(0, hidden.nodes, whole)

    def rows(
        self,
        nodes: Tensor,
        fanout: int = -1,
        picked: Tensor | None = None,
        hidden: HiddenEdges | None = None,
    ) -> Rows:
        """`picked` has `fanout` slots for each of the sorted nodes that has more.

        A hidden edge gets the weight 0. It still counts in n/|S|, which keeps the rest unbiased.
        """
        degrees = self.degrees(nodes)
        offsets = offsets_of((degrees if fanout < 0 else degrees.clamp(max=fanout)) + 1)
        picked, keys = nodes[:0] if picked is None else picked, hidden.keys if hidden else nodes[:0]
        if self.kinds is not None and len(picked):  # a node's slots are in the order of their kinds
            picked = picked.view(-1, fanout).sort().values.flatten()
        find = self._entries if compiles(nodes) else self._plain_entries
        columns, values, kinds = find(nodes, offsets, picked, keys)
        if self.kinds is None:
            return Rows(Csr(offsets, columns, values), None)
        kinds, changes = (
            kinds.long(),
            torch.ones(len(kinds) + 1, dtype=torch.bool, device=self.device),
        )
        torch.ne(kinds[1:], kinds[:-1], out=changes[1:-1])
        bounds = changes.scatter_(0, offsets, True).nonzero()[:, 0]
        bags = Bags(torch.searchsorted(bounds, offsets), take(kinds, bounds[:-1]))
        return Rows(Csr(bounds, columns, values), bags)

    def _entries(
        self, nodes: Tensor, offsets: Tensor, picked: Tensor, keys: Tensor
    ) -> list[Tensor]:
        count, typed = int(offsets[-1]), self.kinds is not None
        found = [torch.empty(count, dtype=torch.int64), torch.empty(count)]
        found.append(torch.full([count * typed], self.types.kinds, dtype=torch.int32))
        weights = found[1][:0] if self.weights is None else self.weights
        graph = self.indptr, self.indices, weights, found[2] if self.kinds is None else self.kinds
        _fill(*arrays(*graph, self._scale, nodes, offsets, picked, keys, *found), self.types.kinds)
        return found

    def _plain_entries(
        self, nodes: Tensor, offsets: Tensor, picked: Tensor, keys: Tensor
    ) -> list[Tensor]:
        degrees, counts = self.degrees(nodes), offsets.diff() - 1
        _, rows, slots = expand(take(self.indptr, nodes), counts)
        slots.masked_scatter_(take(degrees > counts, rows), picked)
        neighbours, kinds, own = (
            take(self.indices, slots),
            self.kinds_at(slots),
            take(self._scale, nodes),
        )
        values = take(own * degrees / counts.clamp(min=1), rows) * take(self._scale, neighbours)
        if self.weights is not None:
            values *= take(self.weights, slots)
        if len(keys):
            wanted = self._keys(take(nodes, rows), neighbours, kinds)
            values *= (
                take(keys, torch.searchsorted(keys, wanted).clamp_(max=len(keys) - 1)) != wanted
            )
        places = torch.arange(1, len(slots) + 1, device=self.device).add_(rows)
        loops = nodes, own.square(), torch.full_like(nodes, self.types.kinds)
        return [
            loop.new_empty(len(nodes) + len(slots))
            .scatter_(0, offsets[:-1], loop)
            .scatter_(0, places, rest)
            for loop, rest in zip(loops, (neighbours, values, kinds), strict=True)
        ]


@compiled
def _fill(
    indptr: np.ndarray,
    indices: np.ndarray,
    weights: np.ndarray,
    kinds: np.ndarray,
    scale: np.ndarray,
    nodes: np.ndarray,
    offsets: np.ndarray,
    picked: np.ndarray,
    hidden: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    entry_kinds: np.ndarray,
    num_kinds: int,
) -> None:
    taken = low = high = 0
    for row, node in enumerate(nodes):
        coming = np.intp(indices.ctypes.data) + 8 * indptr[nodes[min(row + 8, len(nodes) - 1)]]
        prefetch(coming)
        prefetch(coming + 64)
        first, degree = offsets[row] + 1, indptr[node + 1] - indptr[node]
        count = offsets[row + 1] - first
        columns[first - 1], values[first - 1] = node, scale[node] * scale[node]
        factor = np.float32(scale[node] * degree / count)
        for at in range(count):
            slot = picked[taken + at] if count < degree else indptr[node] + at
            columns[first + at] = indices[slot]
            values[first + at] = factor * weights[slot] if len(weights) else factor
            prefetch(np.intp(scale.ctypes.data) + 4 * indices[slot])
            if len(entry_kinds):
                entry_kinds[first + at] = kinds[slot]
        taken += count * (count < degree)

        base = node * len(scale) * num_kinds
        while low < len(hidden) and hidden[low] < base:
            low += 1
        while high < len(hidden) and hidden[high] < base + len(scale) * num_kinds:
            high += 1
        for at in range(first, first + count * (high > low)):
            key = base + columns[at] * num_kinds + (entry_kinds[at] if len(entry_kinds) else 0)
            place, size = low, high - low
            while size > 1:
                place += (size >> 1) * (hidden[place + (size >> 1)] <= key)
                size -= size >> 1
            values[at] *= hidden[place] != key
    for row in range(len(nodes)):  # by now these have arrived
        for at in range(offsets[row] + 1, offsets[row + 1]):
            values[at] *= scale[columns[at]]

"""Exact products with the whole Â, a span of rows at a time."""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from biggae.graph.adjacency import Adjacency
from biggae.io.spill import scratch_array
from biggae.ops.memory import as_tensor, large_matrix
from biggae.ops.sparse import Csr, take

SPAN_ROWS = 1 << 14
SPAN_SLOTS = 1 << 21
SPILL_BYTES = 1 << 30  # a larger layer is backed by a file

Rows = Callable[[slice], Tensor]  # a matrix over all nodes, computed span by span


class Messages(NamedTuple):
    """A block as a list of edges, self loops included."""

    inputs: Tensor  # per edge, the row of the layer's input that it starts from
    outputs: Tensor  # and the row of its output that it leads to
    weights: Tensor  # its entry of Â
    nodes: Tensor  # the node that it starts from
    degrees: Tensor  # and that node's degree
    own: Tensor  # per output, its own row of the input


class WholeGraph:
    def __init__(self, adjacency: Adjacency, scratch: Path | None = None) -> None:
        self.adjacency = adjacency
        self.num_nodes = adjacency.num_nodes
        self._scratch = scratch
        self.indptr, self.indices = as_tensor(adjacency.indptr), as_tensor(adjacency.indices)
        self.scale = (as_tensor(adjacency.strength) + 1).rsqrt_()
        by_slots = adjacency.indptr.searchsorted(np.arange(0, len(adjacency.indices), SPAN_SLOTS))
        cuts = sorted({*range(0, self.num_nodes, SPAN_ROWS), *by_slots.tolist(), self.num_nodes})
        self.spans = list(itertools.starmap(slice, itertools.pairwise(cuts)))

    def propagated(self, h: Tensor) -> Rows:
        return lambda rows: Span(self, rows).aggregate(h)

    def fill(self, matrix: Rows, into: Tensor | None = None) -> Tensor:
        for rows in self.spans:
            part = matrix(rows)
            into = self.empty(part.shape[1]) if into is None else into
            into[rows] = part
        assert into is not None
        return into

    def empty(self, width: int) -> Tensor:
        if 4 * self.num_nodes * width <= SPILL_BYTES:
            return large_matrix(self.num_nodes, width)
        return torch.from_numpy(scratch_array(self._scratch, (self.num_nodes, width), np.float32))


class Span:
    """Consecutive rows of Â, as a block whose inputs are all nodes."""

    def __init__(self, graph: WholeGraph, rows: slice) -> None:
        self.graph, self.rows = graph, rows
        offsets = graph.indptr[rows.start : rows.stop + 1]
        slots = slice(int(offsets[0]), int(offsets[-1]))
        neighbours, own = graph.indices[slots], graph.scale[rows]
        weights = take(graph.scale, neighbours) * own.repeat_interleave(offsets.diff())
        if graph.adjacency.weights is not None:
            weights *= as_tensor(graph.adjacency.weights[slots])
        self._matrix, self._loops = Csr(offsets - offsets[0], neighbours, weights), own.square()

    def aggregate(self, h: Tensor) -> Tensor:
        return (self._matrix @ h).addcmul_(h[self.rows], self._loops[:, None])

    def own(self, h: Tensor) -> Tensor:
        return h[self.rows]

    def messages(self) -> Messages:
        matrix, own = self._matrix, torch.arange(self.rows.start, self.rows.stop)
        outputs = torch.cat([torch.repeat_interleave(matrix.offsets.diff()), own - self.rows.start])
        inputs, weights = torch.cat([matrix.columns, own]), torch.cat([matrix.values, self._loops])
        degrees = take(self.graph.indptr, inputs + 1) - take(self.graph.indptr, inputs)
        return Messages(inputs, outputs, weights, inputs, degrees, own)

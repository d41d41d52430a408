"""Exact products with the whole Â, a span of rows at a time."""

import itertools
from collections.abc import Callable
from pathlib import Path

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


class WholeGraph:
    def __init__(self, adjacency: Adjacency, scratch: Path | None = None) -> None:
        self.adjacency = adjacency
        self.num_nodes = adjacency.num_nodes
        self._scratch = scratch
        self._indptr, self._indices = as_tensor(adjacency.indptr), as_tensor(adjacency.indices)
        self._scale = (as_tensor(adjacency.strength) + 1).rsqrt_()
        by_slots = adjacency.indptr.searchsorted(np.arange(0, len(adjacency.indices), SPAN_SLOTS))
        cuts = sorted({*range(0, self.num_nodes, SPAN_ROWS), *by_slots.tolist(), self.num_nodes})
        self.spans = list(itertools.starmap(slice, itertools.pairwise(cuts)))

    def degrees(self, rows: slice) -> Tensor:
        return self._indptr[rows.start : rows.stop + 1].diff()

    def operator(self, rows: slice) -> Callable[[Tensor], Tensor]:
        """h ↦ (Âh)[rows]"""
        offsets = self._indptr[rows.start : rows.stop + 1]
        slots = slice(int(offsets[0]), int(offsets[-1]))
        neighbours, own = self._indices[slots], self._scale[rows]
        weights = take(self._scale, neighbours) * own.repeat_interleave(offsets.diff())
        if self.adjacency.weights is not None:
            weights *= as_tensor(self.adjacency.weights[slots])
        matrix, loops = Csr(offsets - offsets[0], neighbours, weights), own.square()[:, None]
        return lambda h: (matrix @ h).addcmul_(h[rows], loops)

    def propagated(self, h: Tensor) -> Rows:
        return lambda rows: self.operator(rows)(h)

    def fill(self, matrix: Rows, into: Tensor | None = None) -> Tensor:
        for rows in self.spans:
            part = matrix(rows)
            into = self._empty(part.shape[1]) if into is None else into
            into[rows] = part
        assert into is not None
        return into

    def _empty(self, width: int) -> Tensor:
        if 4 * self.num_nodes * width <= SPILL_BYTES:
            return large_matrix(self.num_nodes, width)
        return torch.from_numpy(scratch_array(self._scratch, (self.num_nodes, width), np.float32))

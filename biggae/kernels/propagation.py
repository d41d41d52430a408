"""Exact products with the whole Â, a chunk of rows at a time."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from biggae.graph import Adjacency
from biggae.kernels.a_hat import AHat, HopEdges, Rows
from biggae.kernels.groups import offsets_of
from biggae.kernels.memory import large_matrix, spilling_matrix
from biggae.kernels.sparse import Csr

CHUNK_ROWS = 1 << 14
CHUNK_EDGES = 1 << 20

ByChunk = Callable[[slice], Tensor]  # a matrix over all nodes, computed chunk by chunk


def chunks_by_edges(a_hat: AHat, offsets: np.ndarray) -> list[slice]:
    """Of rows whose edges lie at these offsets, so that none has many rows or many edges."""
    edges = CHUNK_EDGES if a_hat.etypes is None else CHUNK_EDGES // 8  # a row per segment
    by_edges = offsets.searchsorted(np.arange(edges + 1, offsets[-1], edges))
    count = len(offsets) - 1
    cuts = sorted({*range(0, count, CHUNK_ROWS), *by_edges.tolist(), count})
    return list(itertools.starmap(slice, itertools.pairwise(cuts)))


class WholeGraph:
    def __init__(self, edges: Adjacency | AHat, scratch: Path | None = None) -> None:
        self.a_hat = edges if isinstance(edges, AHat) else AHat(edges)
        self.num_nodes, self.scratch = edges.num_nodes, scratch
        self.chunks = chunks_by_edges(self.a_hat, self.a_hat.adjacency.indptr)

    def chunk(self, rows: slice) -> "Chunk":
        nodes = torch.arange(rows.start, rows.stop, device=self.a_hat.device)
        found, previous = self.a_hat.rows(nodes), self.a_hat.previous
        if previous is not None:
            indptr = self.a_hat.adjacency.indptr
            found = _with_second_columns(found, previous[indptr[rows.start] : indptr[rows.stop]])
        return Chunk(**vars(found), a_hat=self.a_hat, rows=rows)

    def propagated(self, h: Tensor) -> ByChunk:
        return lambda rows: self.chunk(rows).aggregate(h)

    @torch.no_grad()
    def fill(self, matrix: ByChunk, into: Tensor | None = None) -> Tensor:
        """On the host, wherever the chunks are computed."""
        for rows in self.chunks:
            part = matrix(rows)
            if into is None:
                into = spilling_matrix(self.num_nodes, part.shape[1], self.scratch)
            into[rows].copy_(part)
        assert into is not None
        return into

    def empty(self, width: int) -> Tensor:
        if self.a_hat.device.type == "cpu":
            return spilling_matrix(self.num_nodes, width, self.scratch)
        return large_matrix(self.num_nodes, width, self.a_hat.device)


def _with_second_columns(rows: Rows, of_edges: Tensor) -> Rows:
    """Each entry is followed by one more of its value, where its edge names a column."""
    entries, is_edge = rows.entries, torch.ones_like(rows.entries.columns, dtype=torch.bool)
    is_edge.index_fill_(0, rows.loops, False)
    second = torch.full_like(entries.columns, -1).masked_scatter_(is_edge, of_edges.long())
    columns, counts = torch.stack([entries.columns, second], dim=1), 1 + (second >= 0)
    offsets, values = offsets_of(counts)[entries.offsets], entries.values.repeat_interleave(counts)
    return Rows(Csr(offsets, columns[columns >= 0], values), rows.segments)


@dataclass(frozen=True)
class Chunk(Rows):
    """Consecutive rows of Â, as a block whose inputs are all nodes."""

    a_hat: AHat
    rows: slice

    def aggregate(self, h: Tensor, plus: Tensor | None = None) -> Tensor:
        return self.entries @ h if plus is None else (self.entries @ h).add_(plus)

    def dst_rows(self, h: Tensor) -> Tensor:
        return h[self.rows]

    def edges(self) -> HopEdges:
        return self.as_edges(self.entries.columns, self.a_hat.degrees(self.entries.columns))

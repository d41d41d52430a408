"""Exact products with the whole Â, a span of rows at a time."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from biggae.graph.adjacency import Adjacency
from biggae.ops.a_hat import AHat, Messages, Rows
from biggae.ops.memory import large_matrix, spilling_matrix

SPAN_ROWS = 1 << 14
SPAN_SLOTS = 1 << 20

BySpan = Callable[[slice], Tensor]  # a matrix over all nodes, computed span by span


class WholeGraph:
    def __init__(self, edges: Adjacency | AHat, scratch: Path | None = None) -> None:
        self.a_hat = edges if isinstance(edges, AHat) else AHat(edges)
        self.num_nodes, self.scratch = edges.num_nodes, scratch
        self.spans = self.spans_of(slice(0, self.num_nodes))

    def spans_of(self, nodes: slice) -> list[slice]:
        indptr = self.a_hat.adjacency.indptr
        slots = SPAN_SLOTS // (1 if self.a_hat.kinds is None else 8)  # a bag takes a whole row
        by_slots = indptr.searchsorted(
            np.arange(indptr[nodes.start] + 1, indptr[nodes.stop], slots)[1:]
        )
        cuts = sorted({*range(nodes.start, nodes.stop, SPAN_ROWS), *by_slots.tolist(), nodes.stop})
        return list(itertools.starmap(slice, itertools.pairwise(cuts)))

    def span(self, rows: slice) -> "Span":
        nodes = torch.arange(rows.start, rows.stop, device=self.a_hat.device)
        return Span(**vars(self.a_hat.rows(nodes)), a_hat=self.a_hat, rows=rows)

    def propagated(self, h: Tensor) -> BySpan:
        return lambda rows: self.span(rows).aggregate(h)

    def fill(self, matrix: BySpan, into: Tensor | None = None) -> Tensor:
        """On the host, wherever the spans are computed."""
        for rows in self.spans:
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


@dataclass(frozen=True)
class Span(Rows):
    """Consecutive rows of Â, as a block whose inputs are all nodes."""

    a_hat: AHat
    rows: slice

    def aggregate(self, h: Tensor, plus: Tensor | None = None) -> Tensor:
        return self.entries @ h if plus is None else (self.entries @ h).add_(plus)

    def own(self, h: Tensor) -> Tensor:
        return h[self.rows]

    def messages(self) -> Messages:
        return self.as_messages(self.entries.columns, self.a_hat.degrees(self.entries.columns))

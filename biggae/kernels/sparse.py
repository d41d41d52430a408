"""Sparse matrices as plain tensors, on any device."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, searchsorted
from torch.nn import functional

from biggae.kernels import rows as kernels
from biggae.kernels.compiled import Array, arrays, compiled, compiles, triton_for
from biggae.kernels.formulas import formula, take
from biggae.kernels.groups import Groups, offsets_of
from biggae.kernels.searching import starts_in
from biggae.kernels.threads import by_threads

ROWS_AT_ONCE = 1024
PADDING_PER_BAG = 64


@dataclass(frozen=True)
class Csr:
    offsets: Tensor
    columns: Tensor
    values: Tensor
    # If it has one, entries past the last offset are padding, with this as their column.
    padded_width: int | None = field(default=None, kw_only=True)

    @classmethod
    def selecting(cls, rows: Tensor) -> Self:
        """The matrix whose product picks these rows."""
        ones = torch.ones(len(rows), device=rows.device)
        return cls(torch.arange(len(rows) + 1, device=rows.device), rows, ones)

    @property
    def height(self) -> int:
        return len(self.offsets) - 1

    @property
    def entry_rows(self) -> Tensor:
        starts = self.offsets[1:-1]  # several times quicker than repeat_interleave
        marks = self.offsets.new_zeros(len(self.columns) + 1)
        return marks.scatter_add_(0, starts, torch.ones_like(starts))[:-1].cumsum(0)

    def __matmul__(self, dense: Tensor) -> Tensor:
        return self.times(dense)

    def times(self, dense: Tensor, into: Tensor | None = None, add: bool = False) -> Tensor:
        """Gather, scale and sum, in float32 and with no gradient. It may `add` to what is there."""
        if into is None:
            into = torch.empty(self.height, dense.shape[1], device=dense.device)
        if gpu := triton_for(dense):
            return gpu.sum_rows(self, dense, into, add)
        if not compiles(dense):
            found = self._plain_times(dense.detach())
            return into.add_(found) if add else into.copy_(found)
        source, sums = arrays(dense, into)
        entries = self.in_parts()
        by_threads(
            lambda at: kernels.sum_rows(entries(at), source, sums[at], add),
            self.height,
            ROWS_AT_ONCE,
        )
        return into

    def _plain_times(self, dense: Tensor) -> Tensor:
        columns, starts = self.columns, self.offsets[:-1]
        if self.padded_width:  # in one bag, a single thread of a GPU would go through all of it
            bags = torch.arange(0, len(columns) + 1, PADDING_PER_BAG, device=dense.device)
            starts = torch.cat([self.offsets, bags.maximum(self.offsets[-1])])
            columns = columns.clamp(max=len(dense) - 1)
        if dense.dtype != torch.float32:
            dense, columns = fetch(dense, columns), torch.arange(len(columns), device=dense.device)
        return functional.embedding_bag(
            columns, dense.contiguous(), starts, mode="sum", per_sample_weights=self.values
        )[: self.height]

    def without_padding(self) -> "Csr":
        return self.chunk(slice(0, self.height)) if self.padded_width else self

    def in_parts(self) -> Any:
        """A function from consecutive rows to what a kernel takes of them."""
        offsets, columns, values = arrays(self.offsets, self.columns, self.values)
        return lambda at: kernels.Entries(offsets[at.start : at.stop + 1], columns, values)

    def rows(self, chosen: Tensor) -> Self:
        starts = take(self.offsets, chosen)
        offsets, _, entries = expand(starts, take(self.offsets, chosen + 1) - starts)
        return type(self)(offsets, take(self.columns, entries), take(self.values, entries))

    def chunk(self, rows: slice) -> Self:
        offsets = self.offsets[rows.start : rows.stop + 1]
        entries = slice(int(offsets[0]), int(offsets[-1]))
        return type(self)(offsets - entries.start, self.columns[entries], self.values[entries])

    def compacted(self) -> "Compacted":
        width = self.padded_width
        groups = Groups.padded(self.columns, width) if width else Groups.of(self.columns)
        matrix = replace(self, columns=groups.labels, padded_width=width and len(groups.distinct))
        return Compacted(groups.distinct, matrix, self._transposed(groups.offsets, groups.order))

    def transposed(self, width: int) -> "Csr":
        if compiles(self.columns):
            groups = Groups.of(self.columns)
            offsets = take(groups.offsets, starts_in(range(width + 1), groups.distinct))
            return self._transposed(offsets, groups.order)
        ordered, order = self.columns.sort(stable=True)
        return self._transposed(starts_in(range(width + 1), ordered), order)

    def _transposed(self, offsets: Tensor, order: Tensor) -> "Csr":
        """With its entries in that order, which it may spoil."""
        if not compiles(order):
            rows, values = _turned(order, self.offsets, self.values)
            return Csr(offsets, rows, values, padded_width=self.padded_width and self.height)
        values, spare = torch.empty_like(self.values), np.empty(len(order), np.int32)
        _transpose(*arrays(self.offsets, self.values, order, values), spare)
        return Csr(offsets, order, values)


@dataclass(frozen=True)
class Compacted:
    """A matrix without its empty columns, but for those that `Groups.padded` keeps."""

    used: Tensor  # the columns that remain, sorted
    matrix: Csr
    transposed: Csr

    @property
    def present(self) -> Tensor | None:
        """If it is padded: offsets that show which of the `used` columns have entries."""
        return self.transposed.offsets if self.transposed.padded_width else None


def fetch(matrix: Tensor, rows: Tensor, result: Tensor | None = None) -> Tensor:
    """`take` for scattered rows of a large matrix, as float32 or into a `result`. No gradient."""
    if not compiles(matrix):
        found = take(matrix.detach(), rows)
        return found.float() if result is None else result.copy_(found)
    result = torch.empty(len(rows), matrix.shape[1]) if result is None else result
    source, wanted, into = arrays(matrix, rows, result)
    by_threads(lambda at: kernels.gather(source, wanted[at], into[at]), len(rows), 2 * ROWS_AT_ONCE)
    return result


def put(matrix: Tensor, rows: Tensor, values: Tensor) -> None:
    """`matrix[rows] = values`, for rows that do not repeat."""
    if not compiles(matrix):
        matrix.index_copy_(0, rows, values)
        return
    into, places, source = arrays(matrix, rows, values)
    by_threads(
        lambda at: kernels.scatter(source[at], places[at], into), len(rows), 2 * ROWS_AT_ONCE
    )


def add_rows(matrix: Tensor, rows: Tensor, values: Tensor) -> None:
    """`matrix.index_add_(0, rows, values)`. Rows may repeat, so each thread takes a part of it."""
    if gpu := triton_for(matrix):
        gpu.add_rows(matrix, rows, values)
        return
    if not compiles(matrix):
        matrix.index_add_(0, rows, values)
        return
    into, places, source = arrays(matrix, rows, values)
    by_threads(
        lambda at: kernels.scatter_add(source, places, into[at], at.start),
        len(matrix),
        max(2 * ROWS_AT_ONCE, len(matrix) * (len(rows) < ROWS_AT_ONCE)),
    )


def expand(starts: Tensor, counts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Ranges laid end to end: their offsets, and each element's range and value."""
    offsets = offsets_of(counts)
    ranges = torch.repeat_interleave(counts)
    values = take(starts - offsets[:-1], ranges)
    return offsets, ranges, values.add_(torch.arange(len(ranges), device=ranges.device))


@formula(torch.int64, torch.float32)
def _turned(order: Tensor, offsets: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """The row and value of the entry at each place in `order`."""
    return searchsorted(offsets, order + 1) - 1, take(values, order)


@compiled
def _transpose(offsets: Array, values: Array, order: Array, ordered: Array, rows: Array) -> None:
    """Turn each entry's place in `order` into its row."""
    for row in range(len(offsets) - 1):
        for entry in range(offsets[row], offsets[row + 1]):
            rows[np.uint64(entry)] = row
    for at in range(len(order)):
        place = np.uint64(order[at])
        order[at], ordered[at] = rows[place], values[place]

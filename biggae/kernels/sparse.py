"""Sparse matrices as plain tensors, on any device."""

from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from biggae.kernels import rows as kernels
from biggae.kernels.compiled import Array, arrays, compiled, compiles
from biggae.kernels.threads import by_threads

ROWS_AT_ONCE = 1024
RADIX_BITS = 11
SEARCHES_AT_ONCE = 64


@dataclass(frozen=True)
class Csr:
    offsets: Tensor
    columns: Tensor
    values: Tensor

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
        if not compiles(dense):
            return into.copy_(self._plain_times(dense.detach(), into if add else 0))
        source, sums = arrays(dense, into)
        entries = self.in_parts()
        by_threads(
            lambda at: kernels.sum_rows(entries(at), source, sums[at], add),
            self.height,
            ROWS_AT_ONCE,
        )
        return into

    def _plain_times(self, dense: Tensor, plus: Tensor | float) -> Tensor:
        columns = self.columns
        if dense.dtype != torch.float32:
            dense, columns = fetch(dense, columns), torch.arange(len(columns), device=dense.device)
        return plus + functional.embedding_bag(
            columns,
            dense.contiguous(),
            self.offsets,
            mode="sum",
            per_sample_weights=self.values,
            include_last_offset=True,
        )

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
        groups = Groups.of(self.columns)
        if compiles(self.columns):
            transposed = Csr(groups.offsets, groups.order, torch.empty_like(self.values))
            given = arrays(self.offsets, self.values, groups.order, transposed.values)
            _transpose(*given, np.empty(len(self.values), np.int32))
        else:
            rows, values = (take(field, groups.order) for field in (self.entry_rows, self.values))
            transposed = Csr(groups.offsets, rows, values)
        return Compacted(groups.distinct, replace(self, columns=groups.labels), transposed)

    def transposed(self, width: int) -> "Csr":
        compact = self.compacted()
        places = torch.searchsorted(
            compact.used, torch.arange(width + 1, device=self.columns.device)
        )
        return replace(compact.transposed, offsets=take(compact.transposed.offsets, places))


@dataclass(frozen=True)
class Compacted:
    """A matrix without its empty columns."""

    used: Tensor  # the columns that remain, sorted
    matrix: Csr
    transposed: Csr


def take(values: Tensor, positions: Tensor) -> Tensor:
    return values.index_select(0, positions)


def fetch(matrix: Tensor, rows: Tensor, result: Tensor | None = None) -> Tensor:
    """`take` for scattered rows of a large matrix, as float32 or into a `result`. No gradient."""
    if result is None:
        result = torch.empty(len(rows), matrix.shape[1], device=matrix.device)
    if not compiles(matrix):
        return result.copy_(take(matrix.detach(), rows))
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
    if not compiles(matrix):
        matrix.index_add_(0, rows, values)
        return
    into, places, source = arrays(matrix, rows, values)
    by_threads(
        lambda at: kernels.scatter_add(source, places, into[at], at.start),
        len(matrix),
        max(2 * ROWS_AT_ONCE, len(matrix) * (len(rows) < ROWS_AT_ONCE)),
    )


def last_up_to(values: Tensor, wanted: Tensor, low: Tensor, sizes: Tensor) -> Tensor:
    """On the host. In each sorted run of `values`, the place of the last that is at most `wanted`.

    It spoils the runs' starts and sizes.
    """
    _search(*arrays(values, wanted, low, sizes))
    return low


def places_in(values: Tensor, wanted: Tensor) -> Tensor:
    """Of the last sorted value that is at most each `wanted`. The first must be."""
    if not compiles(values):
        return torch.searchsorted(values, wanted, right=True) - 1
    return last_up_to(
        values, wanted, torch.zeros_like(wanted), torch.full_like(wanted, len(values))
    )


@compiled
def _search(values: Array, wanted: Array, low: Array, sizes: Array) -> None:
    """Many binary searches take each step together, so that their reads wait together."""
    for first in range(0, len(low), SEARCHES_AT_ONCE):
        searching = True
        while searching:
            searching = False
            for at in range(np.uint64(first), np.uint64(min(first + SEARCHES_AT_ONCE, len(low)))):
                half = sizes[at] >> 1
                low[at] += half * (values[np.uint64(low[at] + half)] <= wanted[at])
                sizes[at] -= half
                searching |= sizes[at] > 1


def offsets_of(counts: Tensor) -> Tensor:
    return functional.pad(counts.cumsum(0), (1, 0))


def expand(starts: Tensor, counts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Ranges laid end to end: their offsets, and each element's range and value."""
    offsets = offsets_of(counts)
    ranges = torch.repeat_interleave(counts)
    values = take(starts - offsets[:-1], ranges)
    return offsets, ranges, values.add_(torch.arange(len(ranges), device=ranges.device))


@dataclass(frozen=True)
class Groups:
    """Equal ids brought together. One sort gives both a relabelling and its transpose."""

    distinct: Tensor  # sorted
    offsets: Tensor  # group g is order[offsets[g]:offsets[g + 1]]
    order: Tensor
    labels: Tensor  # each id's place in `distinct`

    @classmethod
    def of(cls, ids: Tensor) -> Self:
        """For ids below 2³¹."""
        if not compiles(ids):
            distinct, labels, counts = ids.unique(return_inverse=True, return_counts=True)
            return cls(distinct, offsets_of(counts), ids.argsort(stable=True), labels)
        count = len(ids)
        distinct, offsets, order, labels = torch.empty(4, count + 1, dtype=torch.int64)
        groups = _group(
            *arrays(ids, distinct, offsets, order, labels), np.empty(1 << RADIX_BITS, np.int64)
        )
        return cls(distinct[:groups], offsets[: groups + 1], order[:count], labels[:count])


@compiled
def _group(
    ids: Array, distinct: Array, offsets: Array, order: Array, labels: Array, places: Array
) -> int:
    """A radix sort of each id packed with its place, between `order` and `labels`."""
    every, bits = 1, 0
    for id_ in ids:
        every |= id_
    while every >> bits:
        bits += 1
    passes = -(-bits // RADIX_BITS)
    bits = -(-bits // passes)
    keys, spare = (labels, order) if passes % 2 else (order, labels)
    for at in range(len(ids)):
        keys[at] = ids[at] << 32 | at
    for shift in range(32, 32 + passes * bits, bits):
        mask, start = (1 << bits) - 1, 0
        for digit in range(mask + 1):
            places[digit] = 0
        for key in keys[:-1]:
            places[np.uint64(key >> shift & mask)] += 1
        for digit in range(mask + 1):
            places[digit], start = start, start + places[digit]
        for key in keys[:-1]:
            bucket = np.uint64(key >> shift & mask)
            spare[np.uint64(places[bucket])] = key
            places[bucket] += 1
        keys, spare = spare, keys
    count, before, offsets[0] = 0, -1, 0
    for at in range(len(ids)):
        id_, order[at] = order[at] >> 32, order[at] & 0xFFFFFFFF
        count += id_ != before
        distinct[count - 1] = before = id_
        offsets[count], labels[order[at]] = at + 1, count - 1
    return count


@compiled
def _transpose(offsets: Array, values: Array, order: Array, ordered: Array, rows: Array) -> None:
    """Turn each entry's place in `order` into its row."""
    for row in range(len(offsets) - 1):
        for entry in range(offsets[row], offsets[row + 1]):
            rows[np.uint64(entry)] = row
    for at in range(len(order)):
        place = np.uint64(order[at])
        order[at], ordered[at] = rows[place], values[place]


def move(value: Any, device: torch.device) -> Any:
    """Nested dataclasses and lists of tensors, on a device. A host copy goes via pinned memory."""
    if isinstance(value, Tensor):
        if device.type != "cpu" and value.device.type == "cpu":
            return value.pin_memory().to(device, non_blocking=True)
        return value.to(device)
    if isinstance(value, list):
        return [move(item, device) for item in value]
    if is_dataclass(value) and not isinstance(value, type):
        return replace(
            value, **{f.name: move(getattr(value, f.name), device) for f in fields(value)}
        )
    return value

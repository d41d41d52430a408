"""Rows of a sparse matrix in a fixed shape, so that the host need not know how long they are.

The wanted rows are the ids of `Groups.padded`. `present` is the offsets of those groups, and an
empty group gets an empty row.
"""

import torch
from torch import Tensor, clamp_max, clamp_min, searchsorted, where

from biggae.kernels.formulas import formula, take
from biggae.kernels.sparse import Csr

WHOLE = 1 << 40


class PaddedRows:
    def __init__(self, offsets: Tensor, extra: int = 0) -> None:
        """Of the matrix with these offsets. Each row gets `extra` entries more."""
        self._offsets, self._extra, self._capacities = offsets, extra, dict[tuple[int, int], int]()

    def layout(self, rows: Tensor, present: Tensor, most: int = -1) -> tuple[Tensor, int]:
        """Their offsets, if each is cut to `most`, and the entries that any so many rows fit in."""
        most = WHOLE if most < 0 else most
        if (key := (len(rows), most)) not in self._capacities:
            longest = self._offsets.diff().clamp_(max=most).topk(len(rows), sorted=False).values
            self._capacities[key] = int(longest.sum()) + self._extra * len(rows)
        lengths = _lengths(range(len(present)), rows, present, self._offsets, most, self._extra)
        return lengths.cumsum(0), self._capacities[key]

    def of(self, matrix: Csr, width: int, rows: Tensor, present: Tensor) -> Csr:
        offsets, capacity = self.layout(rows, present)
        whole = matrix.offsets, matrix.columns, matrix.values
        return Csr(
            offsets, *_entries(range(capacity), offsets, rows, *whole, width), padded_width=width
        )


@formula(torch.int64)
def _lengths(
    at: Tensor, rows: Tensor, present: Tensor, offsets: Tensor, most: int, extra: int
) -> Tensor:
    """After a 0, so that their running sums are offsets."""
    own = clamp_min(at - 1, 0)
    row = take(rows, own)
    length = clamp_max(take(offsets, row + 1) - take(offsets, row), most) + extra
    return where(take(present, at) > take(present, own), length, 0)


def row_of(entry: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """And whether it is in that row, or is padding after the last."""
    row = searchsorted(offsets, entry + 1) - 1
    return clamp_max(row, len(offsets) - 2), row < len(offsets) - 1


@formula(torch.int64, torch.float32)
def _entries(
    at: Tensor,
    offsets: Tensor,
    rows: Tensor,
    starts: Tensor,
    columns: Tensor,
    values: Tensor,
    width: int,
) -> tuple[Tensor, Tensor]:
    row, is_real = row_of(at, offsets)
    entry = where(is_real, take(starts, take(rows, row)) + at - take(offsets, row), 0)
    return where(is_real, take(columns, entry), width), take(values, entry)


@formula(torch.int64)
def full_rows(at: Tensor, offsets: Tensor) -> Tensor:
    """Each row's own number, or for an empty row that of some row that is not."""
    start, stop = take(offsets, at), take(offsets, at + 1)
    count = take(offsets, at * 0 + len(offsets) - 1)
    return searchsorted(offsets, where(start < stop, start, at % count) + 1) - 1

"""Kernels that gather, sum and normalise rows. `sparse.py` and `functional.py` hold their twins."""

from typing import NamedTuple

import numpy as np

from biggae.kernels.compiled import Array, compiled, inlined
from biggae.kernels.lanes import (
    CACHE_LINE,
    LANES,
    dot,
    filled,
    load,
    prefetch,
    prefetch_row,
    scale_into,
    store,
)

TINY_NORM = 1e-6
AHEAD = 32  # rows asked for before they are needed
CACHED_NUMBERS = 1 << 16  # unless their matrix is this small


class Entries(NamedTuple):
    """A `Csr` as kernels take it."""

    offsets: np.ndarray
    columns: np.ndarray
    values: np.ndarray


@inlined
def sum_row(matrix: Entries, row: int, dense: Array, into: Array, add: bool) -> None:
    """One row of `matrix @ dense`."""
    for at in range(0, len(into), 2 * LANES):
        if at + LANES < len(into):
            _sum_slab(matrix, row, dense, into, add, at, 2 * LANES)
        else:
            _sum_slab(matrix, row, dense, into, add, at, LANES)


@inlined
def _sum_slab(
    matrix: Entries, row: int, dense: Array, into: Array, add: bool, at: int, width: int
) -> None:
    """Its sums stay in registers. Unsigned indices spare Numba a test for negative ones."""
    offsets, columns, values = matrix
    first, second = (load(into, at), load(into, at + LANES)) if add else (filled(0), filled(0))
    slab, last = np.intp(dense.ctypes.data) + at * dense.itemsize, len(columns) - 1
    for entry in range(offsets[row], offsets[row + 1]):
        if dense.size > CACHED_NUMBERS:
            address = slab + columns[np.uint64(min(entry + AHEAD, last))] * dense.strides[0]
            for offset in range(0, width * dense.itemsize, CACHE_LINE):
                prefetch(address + offset)
            prefetch(address + min(width, len(into) - at) * dense.itemsize - 1)
        source, value = dense[np.uint64(columns[np.uint64(entry)])], values[np.uint64(entry)]
        first += load(source, at) * value
        if width > LANES:
            second += load(source, at + LANES) * value
    store(into, at, first)
    if width > LANES:
        store(into, at + LANES, second)


@compiled
def normalise_row(row: Array, into: Array) -> float:
    """Returns the factor."""
    factor = 1 / max(np.sqrt(dot(row, row)), TINY_NORM)
    scale_into(into, row, factor)
    return factor


@compiled
def sum_rows(matrix: Entries, dense: Array, into: Array, add: bool) -> None:
    for row in range(len(into)):
        sum_row(matrix, row, dense, into[row], add)


@compiled
def normalise(h: Array, into: Array, factors: Array) -> None:
    for row in range(len(h)):
        factors[row] = normalise_row(h[row], into[row])


@compiled
def normalise_back(z: Array, factors: Array, grad: Array, into: Array) -> None:
    for row in range(len(z)):
        along = dot(z[row], grad[row])
        for at in range(0, z.shape[1], LANES):
            store(into[row], at, (load(grad[row], at) - load(z[row], at) * along) * factors[row])


@compiled
def pair_dots(z: Array, src: Array, dst: Array, into: Array) -> None:
    for pair in range(len(into)):
        prefetch_row(z, dst[min(pair + AHEAD, len(dst) - 1)])
        into[pair] = dot(z[src[pair]], z[dst[pair]])


@compiled
def gather(dense: Array, rows: Array, into: Array) -> None:
    """`into` may have another precision."""
    for place in range(len(rows)):
        prefetch_row(dense, rows[min(place + 2 * AHEAD, len(rows) - 1)])
        scale_into(into[place], dense[rows[place]], np.float32(1))


@compiled
def scatter(dense: Array, rows: Array, into: Array) -> None:
    for place in range(len(rows)):
        prefetch_row(into, rows[min(place + AHEAD, len(rows) - 1)])
        scale_into(into[rows[place]], dense[place], np.float32(1))


@compiled
def scatter_add(dense: Array, rows: Array, into: Array, first: int) -> None:
    """`into` holds some consecutive rows, from the `first`. Others are passed over."""
    for place, row in enumerate(rows):
        if 0 <= row - first < len(into):
            sums = into[row - first]
            for at in range(0, len(sums), LANES):
                store(sums, at, load(sums, at) + load(dense[place], at))

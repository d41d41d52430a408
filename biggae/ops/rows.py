"""Kernels that gather, sum and normalise rows. `sparse.py` and `kernels.py` hold their twins."""

from typing import NamedTuple

import numpy as np

from biggae.ops.compiled import compiled, inlined
from biggae.ops.lanes import (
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
AHEAD = 16  # rows asked for before they are needed


class Entries(NamedTuple):
    """A `Csr` as kernels take it."""

    offsets: np.ndarray
    columns: np.ndarray
    values: np.ndarray


@inlined
def sum_row(matrix: Entries, row: int, dense: np.ndarray, into: np.ndarray, add: bool) -> None:
    """One row of `matrix @ dense`. Unsigned indices spare Numba a test for negative ones."""
    offsets, columns, values = matrix
    for at in range(0, len(into), 2 * LANES):
        first, second = (load(into, at), load(into, at + LANES)) if add else (filled(0), filled(0))
        for entry in range(offsets[row], offsets[row + 1]):
            coming = columns[np.uint64(min(entry + AHEAD, len(columns) - 1))]
            address = np.intp(dense.ctypes.data) + coming * dense.strides[0] + at * dense.itemsize
            for offset in range(0, 2 * LANES * dense.itemsize + 1, CACHE_LINE):
                prefetch(address + offset)
            own, value = dense[np.uint64(columns[np.uint64(entry)])], values[np.uint64(entry)]
            first += load(own, at) * value
            second += load(own, at + LANES) * value
        store(into, at, first)
        store(into, at + LANES, second)


@compiled
def normalise_row(row: np.ndarray, into: np.ndarray) -> float:
    """Returns the factor."""
    factor = 1 / max(np.sqrt(dot(row, row)), TINY_NORM)
    scale_into(into, row, factor)
    return factor


@compiled
def sum_rows(
    matrix: Entries, dense: np.ndarray, into: np.ndarray, add: bool, factors: np.ndarray
) -> None:
    """With room for the `factors`, each sum is normalised while it is in the cache."""
    for row in range(len(into)):
        sum_row(matrix, row, dense, into[row], add)
        if len(factors):
            factors[row] = normalise_row(into[row], into[row])


@compiled
def normalise(h: np.ndarray, into: np.ndarray, factors: np.ndarray) -> None:
    for row in range(len(h)):
        factors[row] = normalise_row(h[row], into[row])


@compiled
def normalise_back(z: np.ndarray, factors: np.ndarray, grad: np.ndarray, into: np.ndarray) -> None:
    for row in range(len(z)):
        along = dot(z[row], grad[row])
        for at in range(0, z.shape[1], LANES):
            store(into[row], at, (load(grad[row], at) - load(z[row], at) * along) * factors[row])


@compiled
def pair_dots(z: np.ndarray, src: np.ndarray, dst: np.ndarray, into: np.ndarray) -> None:
    for pair in range(len(into)):
        prefetch_row(z, dst[min(pair + AHEAD, len(dst) - 1)])
        into[pair] = dot(z[src[pair]], z[dst[pair]])


@compiled
def gather(dense: np.ndarray, rows: np.ndarray, into: np.ndarray) -> None:
    """`into` may have another precision."""
    for place in range(len(rows)):
        prefetch_row(dense, rows[min(place + 2 * AHEAD, len(rows) - 1)])
        scale_into(into[place], dense[rows[place]], np.float32(1))

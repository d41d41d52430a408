"""Kernels that sum a row's gradient and apply it at once. `models/optimisers.py` has the twins."""

import numpy as np

from biggae.kernels.compiled import Array, compiled
from biggae.kernels.lanes import LANES, dot, load, prefetch, prefetch_row, sqrt, store
from biggae.kernels.rows import AHEAD, Entries, sum_row

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8


@compiled
def adagrad(
    matrix: Entries,
    rows: Array,
    grad: Array,
    spare: Array,
    table: Array,
    squares: Array,
    lr: float,
    floor: float,
) -> None:
    for place, row in enumerate(rows):
        coming = rows[min(place + AHEAD, len(rows) - 1)]
        prefetch_row(table, coming)
        prefetch(np.intp(squares.ctypes.data) + 4 * coming)
        sum_row(matrix, place, grad, spare, False)
        squares[row] += dot(spare, spare)
        rate = np.float32(lr) / np.sqrt(squares[row] + np.float32(floor))
        for at in range(0, len(spare), LANES):
            store(table[row], at, load(table[row], at) - load(spare, at) * rate)


@compiled
def adam(
    matrix: Entries,
    rows: Array,
    grad: Array,
    spare: Array,
    table: Array,
    means: Array,
    squares: Array,
    size: float,
) -> None:
    for place, row in enumerate(rows):
        coming = rows[min(place + AHEAD, len(rows) - 1)]
        prefetch_row(table, coming)
        prefetch_row(means, coming)
        prefetch_row(squares, coming)
        sum_row(matrix, place, grad, spare, False)
        for at in range(0, len(spare), LANES):
            summed = load(spare, at)
            mean = load(means[row], at) * BETA1 + summed * (1 - BETA1)
            square = load(squares[row], at) * BETA2 + summed * summed * (1 - BETA2)
            store(means[row], at, mean)
            store(squares[row], at, square)
            store(table[row], at, load(table[row], at) - mean * size / (sqrt(square) + EPSILON))

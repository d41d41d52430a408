"""Sums over the common neighbours of pairs, at a cost that follows the end of lower degree."""

import numpy as np

from biggae.graph import Adjacency
from biggae.kernels.compiled import Array, compiled


def sum_over_common(
    adjacency: Adjacency, values: np.ndarray, src: np.ndarray, dst: np.ndarray
) -> np.ndarray:
    """`(A[src] * A[dst]) @ values`, for the 0/1 adjacency A"""
    swap = adjacency.degrees_of(src) < adjacency.degrees_of(dst)
    larger, smaller = np.where(swap, dst, src), np.where(swap, src, dst)
    sums, marks = np.zeros(len(src)), np.zeros_like(values)
    order = np.argsort(larger)
    _sum(adjacency.indptr, adjacency.indices, values, larger, smaller, order, marks, sums)
    return sums


@compiled
def _sum(
    indptr: Array,
    indices: Array,
    values: Array,
    larger: Array,
    smaller: Array,
    order: Array,
    marks: Array,
    sums: Array,
) -> None:
    marked = 0
    for place, pair in enumerate(order):
        if place == 0 or larger[pair] != marked:
            for eid in range(indptr[marked], indptr[marked + 1]):
                marks[indices[eid]] = 0
            marked = larger[pair]
            for eid in range(indptr[marked], indptr[marked + 1]):
                marks[indices[eid]] = values[indices[eid]]
        total = 0.0
        for eid in range(indptr[smaller[pair]], indptr[smaller[pair] + 1]):
            total += marks[indices[eid]]
        sums[pair] = total

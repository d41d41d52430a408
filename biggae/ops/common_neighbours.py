"""Sums over the common neighbours of pairs, at a cost that follows the end of lower degree."""

import numpy as np

from biggae.graph.adjacency import Adjacency
from biggae.ops.compiled import compiled


def sum_over_common(
    adjacency: Adjacency, values: np.ndarray, src: np.ndarray, dst: np.ndarray
) -> np.ndarray:
    """`(A[src] * A[dst]) @ values`, for the 0/1 adjacency A"""
    swap = adjacency.degrees_of(src) < adjacency.degrees_of(dst)
    larger, smaller = np.where(swap, dst, src), np.where(swap, src, dst)
    sums, marks = np.zeros(len(src)), np.zeros_like(values)
    _sum(
        adjacency.indptr,
        adjacency.indices,
        values,
        larger,
        smaller,
        np.argsort(larger),
        marks,
        sums,
    )
    return sums


@compiled
def _sum(
    indptr: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    larger: np.ndarray,
    smaller: np.ndarray,
    order: np.ndarray,
    marks: np.ndarray,
    sums: np.ndarray,
) -> None:
    marked = 0
    for place, pair in enumerate(order):
        if place == 0 or larger[pair] != marked:
            for slot in range(indptr[marked], indptr[marked + 1]):
                marks[indices[slot]] = 0
            marked = larger[pair]
            for slot in range(indptr[marked], indptr[marked + 1]):
                marks[indices[slot]] = values[indices[slot]]
        total = 0.0
        for slot in range(indptr[smaller[pair]], indptr[smaller[pair] + 1]):
            total += marks[indices[slot]]
        sums[pair] = total

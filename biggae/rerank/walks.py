"""Compiled steps along edges, each with a bound on the edges that it reads."""

from typing import NamedTuple

import numpy as np

from biggae.graph import Adjacency
from biggae.kernels.compiled import Array, compiled, inlined

END = 2**31 - 1  # pads a list of nodes, and sorts last
TINY = 1e-30  # so that a node which was reached never has a sum of zero


class Edges(NamedTuple):
    """An `Adjacency` as compiled code takes it. Without weights, `weights` is empty."""

    indptr: np.ndarray
    indices: np.ndarray
    weights: np.ndarray
    strength: np.ndarray

    @classmethod
    def of(cls, rows: Adjacency) -> "Edges":
        weights = np.empty(0, np.float32) if rows.weights is None else rows.weights
        return cls(*map(read_only, (rows.indptr, rows.indices, weights, rows.strength)))


class Sums(NamedTuple):
    """A number for every node, zero but for those that a walk lists in `reached`."""

    values: np.ndarray
    reached: np.ndarray

    @classmethod
    def over(cls, nodes: int, dtype: type = np.float32) -> "Sums":
        return cls(np.zeros(nodes, dtype), np.empty(nodes + 1, np.int64))


def read_only(array: np.ndarray) -> np.ndarray:
    """Numba compiles a function again for each mix of writable and read-only arrays."""
    view = array.view()
    view.flags.writeable = False
    return view


@compiled
def weight_at(edges: Edges, eid: int) -> float:
    return edges.weights[eid] if len(edges.weights) else 1.0


@compiled
def degree(edges: Edges, node: int) -> int:
    return edges.indptr[node + 1] - edges.indptr[node]


@inlined
def neighbours(edges: Edges, node: int) -> Array:
    return edges.indices[edges.indptr[node] : edges.indptr[node + 1]]


@compiled
def spread(edges: Edges, source: int, amount: float, sums: Sums, count: int) -> int:
    """Add a weighted amount to the source's neighbours. `count` nodes have been reached so far."""
    for eid in range(edges.indptr[source], edges.indptr[source + 1]):
        node = sums.reached[count] = edges.indices[eid]
        count += sums.values[node] == 0
        sums.values[node] += max(amount * weight_at(edges, eid), TINY)
    return count


@compiled
def two_steps(graph: Edges, rows: Edges, row: int, discount: float, work: int, sums: Sums) -> int:
    """Sum the paths through a row's neighbours, each over its strength to the power `discount`.

    Hubs are left out until about `work` edges remain. Returns how many nodes were reached.
    """
    largest, total = 2 * work, work + 1
    while total > work and largest > 16:
        largest, total = largest // 2, 0
        for via in neighbours(rows, row):
            total += degree(graph, via) * (degree(graph, via) <= largest)
    count = 0
    for eid in range(rows.indptr[row], rows.indptr[row + 1]):
        via = rows.indices[eid]
        if 0 < degree(graph, via) <= min(largest, work):
            work -= degree(graph, via)
            amount = weight_at(rows, eid) / graph.strength[via] ** discount
            count = spread(graph, via, amount, sums, count)
    return count


@compiled
def take_best(sums: Sums, count: int, best: Array, values: Array) -> None:
    """Fill `best` and `values` with the highest positive sums, in order, and clear the sums."""
    for place in range(len(best)):
        best[place], values[place] = END, 0
    for node in sums.reached[:count]:
        value, sums.values[node] = sums.values[node], 0
        if value > values[-1]:
            place = len(best) - 1
            while place and value > values[place - 1]:
                best[place], values[place] = best[place - 1], values[place - 1]
                place -= 1
            best[place], values[place] = node, value


@compiled
def find_common(few: Array, many: Array, stride: int, places: Array) -> int:
    """Note in `places` where two sorted lists agree, looking at every `stride`-th of the first."""
    count = i = j = 0
    if stride == 1 and len(many) <= 6 * len(few):  # a merge with no branch to mispredict
        while i < len(few) and j < len(many) and few[i] != END:
            a, b = few[i], many[j]
            places[count, 0], places[count, 1] = i, j
            count += a == b
            i += a <= b
            j += b <= a
        return count
    for i in range(0, len(few), stride):
        if few[i] == END:
            break
        size = len(many) - j
        while size > 1:
            half = size >> 1
            j += half * (many[j + half] <= few[i])
            size -= half
        places[count, 0], places[count, 1] = i, j
        count += many[j] == few[i]
    return count

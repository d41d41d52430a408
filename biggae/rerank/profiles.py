"""Two short lists per node that sum up its surroundings, so that no pair needs a walk.

similar    the nodes whose neighbours are most like its own, by a cosine that discounts hubs
near       where a random walk with restarts spends its time: personalised PageRank
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba.cpython.unsafe import numbers

from biggae.graph import Adjacency, Nodes
from biggae.kernels import in_threads
from biggae.kernels.compiled import Array, compiled
from biggae.rerank.walks import (
    END,
    TINY,
    Edges,
    Sums,
    degree,
    neighbours,
    read_only,
    take_best,
    two_steps,
    weight_at,
)

LENGTH = 32
FACTS = 9
WORK, LEAST_WORK = 4_000_000_000, 4096  # edges read for the graph's lists, and for one node's
RIDGE, RIDGE_PER_NEIGHBOUR = 3.0, 0.1
RESTART, PUSHED_FROM = 0.15, 1e-3  # a node passes its mass on if it has this much per edge
MOST_PUSHES = int(2 / (RESTART * PUSHED_FROM))

lowest_bit: Any = numbers.trailing_zeros


class Profiles(NamedTuple):
    """A row per node. Lists are sorted by node, and padded with END."""

    similar: np.ndarray
    cosines: np.ndarray
    ranks: np.ndarray  # from 0, by cosine
    coefficients: np.ndarray  # of the ridge regression of its neighbours on the similar nodes'
    near: np.ndarray
    visits: np.ndarray
    facts: np.ndarray


Allocate = Callable[[str, tuple[int, int], Any], np.ndarray]


def in_memory(name: str, shape: tuple[int, int], dtype: Any) -> np.ndarray:
    return np.zeros(shape, dtype)


def row_norms(graph: Adjacency, rows: Adjacency) -> np.ndarray:
    """The lengths that the cosine divides by."""
    squares = np.zeros(rows.num_nodes, np.float32)
    _add_squares(Edges.of(graph), Edges.of(rows), squares)
    return np.sqrt(squares.clip(min=1e-18))


def most_similar(
    graph: Adjacency, norms: np.ndarray, rows: Adjacency, ids: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each of the `rows`, whose nodes are `ids`, the similar nodes and cosines, best first."""
    nodes, cosines = (np.empty((len(ids), LENGTH), dtype) for dtype in (np.int32, np.float32))
    edges, sums = (Edges.of(graph), Edges.of(rows)), Sums.over(graph.num_nodes)
    _find_similar(*edges, ids, read_only(norms), _work(graph), sums, nodes, cosines)
    return nodes, cosines / row_norms(graph, rows)[:, None]


def blank_profiles(count: int, allocate: Allocate = in_memory) -> Profiles:
    dtypes = {"similar": np.int32, "near": np.int32, "ranks": np.uint8}
    shapes = {name: (count, FACTS if name == "facts" else LENGTH) for name in Profiles._fields}
    return Profiles(*(allocate(key, shapes[key], dtypes.get(key, np.float32)) for key in shapes))


def profiles_of(
    graph: Adjacency,
    norms: np.ndarray,
    rows: Adjacency,
    ids: np.ndarray,
    into: Profiles | None = None,
) -> Profiles:
    """`rows` are the graph's own, or a history's edges into it. A new node's id is -1."""
    whole = into or blank_profiles(len(ids))

    def fill(at: slice) -> None:
        part, block = Profiles(*(array[at] for array in whole)), rows.chunk(at)
        edges, count = (Edges.of(graph), Edges.of(block)), graph.num_nodes
        best = most_similar(graph, norms, block, ids[at])
        part.ranks[:] = _sorted_into(part.similar, part.cosines, *best)
        scratch = Sums.over(count, np.int64), np.empty((LENGTH + 1, LENGTH + 1))
        _regress(*edges, part.similar, _work(graph), *scratch, part.coefficients)
        queue = np.zeros(count, np.float32), np.empty(MOST_PUSHES, np.int64)
        _push(*edges, ids[at], Sums.over(count), *queue, part.near, part.visits)
        _sorted_into(part.near, part.visits, part.near, part.visits)
        _describe_neighbours(*edges, part.facts)
        part.facts[:, 4:] = np.column_stack(
            [f(values, axis=1) for values in (part.cosines, part.visits) for f in (np.max, np.sum)]
            + [(part.near != END).sum(axis=1)]  # short of LENGTH in a small component
        )

    in_threads(fill, len(ids), max(256, len(ids) // 64))  # each chunk clears arrays over all nodes
    return whole


def _work(graph: Adjacency) -> int:
    return max(LEAST_WORK, WORK // graph.num_nodes)


def _sorted_into(
    nodes: Nodes, values: np.ndarray, best: np.ndarray, best_values: np.ndarray
) -> np.ndarray:
    order = np.argsort(best, kind="stable")
    nodes[:], values[:] = (np.take_along_axis(array, order, 1) for array in (best, best_values))
    return order


@compiled
def _add_squares(graph: Edges, rows: Edges, squares: Array) -> None:
    for row in range(len(squares)):
        for eid in range(rows.indptr[row], rows.indptr[row + 1]):
            if degree(graph, rows.indices[eid]):
                squares[row] += weight_at(rows, eid) ** 2 / graph.strength[rows.indices[eid]] ** 0.5


@compiled
def _find_similar(
    graph: Edges,
    rows: Edges,
    ids: Array,
    norms: Array,
    work: int,
    sums: Sums,
    similar: Array,
    products: Array,
) -> None:
    for row in range(len(ids)):
        count = two_steps(graph, rows, row, 0.5, work, sums)
        for node in sums.reached[:count]:
            sums.values[node] *= (node != ids[row]) / norms[node]
        take_best(sums, count, similar[row], products[row])


@compiled
def _regress(
    graph: Edges,
    rows: Edges,
    similar: Array,
    work: int,
    masks: Sums,
    gram: Array,
    coefficients: Array,
) -> None:
    """Bit i of a node's mask marks a neighbour of the i-th similar node. The last is the row's."""
    for row in range(len(similar)):
        size = count = 0
        while size < LENGTH and similar[row, size] != END:
            size += 1
        for bit in range(size + 1):
            marked = neighbours(graph, similar[row, bit]) if bit < size else neighbours(rows, row)
            for node in marked[: len(marked) * (8 * len(marked) <= work)]:
                masks.reached[count] = node
                count += masks.values[node] == 0
                masks.values[node] |= 1 << bit
            for other in range(size + 1):
                gram[bit, other] = (bit == other) * (
                    RIDGE + RIDGE_PER_NEIGHBOUR * degree(rows, row)
                )
        for node in masks.reached[:count]:
            while masks.values[node]:
                rest = mask = masks.values[node]
                while rest:
                    gram[lowest_bit(mask), lowest_bit(rest)] += 1
                    rest &= rest - 1
                masks.values[node] = mask & (mask - 1)
        _solve(gram, size, coefficients[row])


@compiled
def _solve(upper: Array, size: int, solution: Array) -> None:
    """Eliminate in the upper triangle of a symmetric system, whose right side is column `size`."""
    for pivot in range(size):
        for row in range(pivot + 1, size):
            factor = upper[pivot, row] / upper[pivot, pivot]
            for column in range(row, size + 1):
                upper[row, column] -= factor * upper[pivot, column]
    for row in range(size - 1, -1, -1):
        for column in range(row + 1, size):
            upper[row, size] -= upper[row, column] * solution[column]
        solution[row] = upper[row, size] / upper[row, row]


@compiled
def _push(
    graph: Edges,
    rows: Edges,
    ids: Array,
    sums: Sums,
    waiting: Array,
    queue: Array,
    near: Array,
    visits: Array,
) -> None:
    """Andersen, Chung and Lang's push, which reads at most 1 / (RESTART · PUSHED_FROM) edges."""
    for row in range(len(ids)):
        edges, node, mass = rows, row, 1.0
        count = taken = queued = 0
        while 0 < degree(rows, row) * PUSHED_FROM <= 1:
            for eid in range(edges.indptr[node], edges.indptr[node + 1]):
                other = sums.reached[count] = edges.indices[eid]
                share = (1 - RESTART) * mass * weight_at(edges, eid) / edges.strength[node]
                share = max(share, TINY)
                count += sums.values[other] == 0
                sums.values[other] += share
                before, queue[queued] = waiting[other], other
                waiting[other] += share
                queued += before < PUSHED_FROM * degree(graph, other) <= waiting[other]
            if taken == queued:
                break
            edges, node, taken = graph, queue[taken], taken + 1
            mass, waiting[node] = waiting[node], 0
        for node in sums.reached[:count]:
            waiting[node] = 0
            sums.values[node] *= (node != ids[row]) / max(graph.strength[node], 0.01) ** 0.5
        take_best(sums, count, near[row], visits[row])


@compiled
def _describe_neighbours(graph: Edges, rows: Edges, facts: Array) -> None:
    for row in range(len(facts)):
        facts[row, 0], facts[row, 1] = degree(rows, row), rows.strength[row]
        for node in neighbours(rows, row):
            facts[row, 2] += np.log(max(degree(graph, node), 1)) / degree(rows, row)
            facts[row, 3] += 1 / max(degree(graph, node), 1) / degree(rows, row)

"""Why an answer: the neighbours from which the shortest paths lead to it, and the strongest path.

A path's strength is the product of its edges' weights, over the root of each inner node's summed
weights, so that a hub counts for little. A neighbour's is the sum over the paths through it.
"""

from typing import NamedTuple

import numpy as np

from biggae.graph import Adjacency, Nodes, Schema
from biggae.kernels import in_threads
from biggae.kernels.compiled import Array, compiled
from biggae.rerank.walks import END, TINY, Edges, Sums, degree, neighbours, take_best, weight_at

REASONS, LONGEST = 3, 3  # neighbours, and edges of a path
HUB = 4096  # edges. A path through a node with more is looked for only if there is no other


class Reasons(NamedTuple):
    """A row per answer, padded with -1."""

    neighbours: np.ndarray
    nodes: np.ndarray  # of the path, after the query
    etypes: np.ndarray  # that lead to each of them


class _Around(NamedTuple):
    """Of one answer, for every node."""

    one: Sums  # the weight of its edges to the answer
    two: Sums  # the strength of its paths of two edges, which avoid hubs


def find_reasons(
    schema: Schema,
    graph: Adjacency,
    edges: Adjacency,
    rows: np.ndarray,
    queries: Nodes,
    answers: Nodes,
) -> Reasons:
    """Each answer's query has this row of `edges`: the graph's own, or a history's."""
    order = np.argsort(answers, kind="stable")  # so that each is walked from once
    best, eids = np.empty((len(rows), REASONS), np.int64), np.full((len(rows), LONGEST), -1)

    def fill(at: slice) -> None:
        one, two, own = (Sums.over(graph.num_nodes) for _ in range(3))
        asked = order[at], rows, queries, answers
        scratch = _Around(one, two), own, np.empty(REASONS, np.float32)
        _find(Edges.of(graph), Edges.of(edges), *asked, *scratch, best, eids)

    in_threads(fill, len(rows), max(4096, len(rows) // 16))
    there, nodes = eids >= 0, np.full(eids.shape, -1)
    etypes = np.where(there, 0, -1)
    for hop, holder in enumerate([edges, graph, graph]):
        found = eids[there[:, hop], hop]
        nodes[there[:, hop], hop] = holder.indices[found]
        etypes[there[:, hop], hop] = 0 if holder.etypes is None else holder.etypes[found]
    # The last of several edges is known by its id in the answer's row.
    longer = np.flatnonzero(there[:, 1])
    last = longer, there[longer].sum(axis=1) - 1
    nodes[last], etypes[last] = answers[longer], schema.reverse(etypes[last])
    return Reasons(np.where(best == END, -1, best), nodes, etypes)


@compiled
def _find(
    graph: Edges,
    edges: Edges,
    order: Array,
    rows: Array,
    queries: Array,
    answers: Array,
    around: _Around,
    own: Sums,
    values: Array,
    best: Array,
    eids: Array,
) -> None:
    one, two = around
    answer, near, far = -1, 0, 0
    for at in order:
        if answers[at] != answer:
            one.values[one.reached[:near]] = two.values[two.reached[: max(far, 0)]] = 0
            answer, far = answers[at], -1
            near = _add_row(graph, answer, 1.0, answer, one, 0)
        row, query = rows[at], queries[at]
        eids[at, 0] = _heaviest(edges, row, answer)
        count, hops = _onwards(graph, edges, row, query, one.values, own), 2
        if not count and eids[at, 0] < 0:
            if far < 0:
                far = _two_steps(graph, answer, one, near, two)
            count, hops = _onwards(graph, edges, row, query, two.values, own), 3
            count = count or _through_hubs(graph, edges, row, one.values, own)
        take_best(own, count, best[at], values)
        if count and eids[at, 0] < 0:
            via = best[at, 0]
            eids[at, 0] = _heaviest(edges, row, via)
            if hops == 3:
                eids[at, 1] = _strongest(graph, via, one.values)
                via = graph.indices[eids[at, 1]]
            eids[at, hops - 1] = _heaviest(graph, answer, via)


@compiled
def _add(sums: Sums, count: int, node: int, amount: float) -> int:
    sums.reached[count] = node
    count += sums.values[node] == 0
    sums.values[node] += max(amount, TINY)
    return count


@compiled
def _add_row(graph: Edges, row: int, factor: float, but: int, sums: Sums, count: int) -> int:
    for eid in range(graph.indptr[row], graph.indptr[row + 1]):
        if graph.indices[eid] != but:
            count = _add(sums, count, graph.indices[eid], factor * weight_at(graph, eid))
    return count


@compiled
def _two_steps(graph: Edges, answer: int, one: Sums, near: int, two: Sums) -> int:
    count = 0
    for via in one.reached[:near]:
        if degree(graph, via) <= HUB:
            factor = one.values[via] / graph.strength[via] ** 0.5
            count = _add_row(graph, via, factor, answer, two, count)
    return count


@compiled
def _onwards(graph: Edges, edges: Edges, row: int, query: int, rest: Array, own: Sums) -> int:
    """Sum, for each of the row's neighbours, the paths whose `rest` from there is known."""
    count = 0
    for eid in range(edges.indptr[row], edges.indptr[row + 1]):
        via = edges.indices[eid]
        if rest[via] and via != query:
            strength = weight_at(edges, eid) * rest[via] / graph.strength[via] ** 0.5
            count = _add(own, count, via, strength)
    return count


@compiled
def _through_hubs(graph: Edges, edges: Edges, row: int, last: Array, own: Sums) -> int:
    """From the query's side, where a hub beside the answer needs no walk."""
    count = 0
    for first in range(edges.indptr[row], edges.indptr[row + 1]):
        via = edges.indices[first]
        for eid in range(graph.indptr[via], graph.indptr[via + 1] * (degree(graph, via) <= HUB)):
            hub = graph.indices[eid]
            if last[hub]:
                strength = weight_at(edges, first) * weight_at(graph, eid) * last[hub]
                strength /= (graph.strength[via] * graph.strength[hub]) ** 0.5
                count = _add(own, count, via, strength)
    return count


@compiled
def _strongest(graph: Edges, node: int, last: Array) -> int:
    """The edge by which the node's strongest path of two begins."""
    found, most = -1, 0.0
    for eid in range(graph.indptr[node], graph.indptr[node + 1]):
        via = graph.indices[eid]
        if last[via]:
            strength = weight_at(graph, eid) * last[via] / graph.strength[via] ** 0.5
            if found < 0 or strength > most:
                found, most = eid, strength
    return found


@compiled
def _heaviest(edges: Edges, row: int, node: int) -> int:
    """Of the row's edges to that node, or -1."""
    found = -1
    for place, other in enumerate(neighbours(edges, row)):
        eid = edges.indptr[row] + place
        if other == node and (found < 0 or weight_at(edges, eid) > weight_at(edges, found)):
            found = eid
    return found

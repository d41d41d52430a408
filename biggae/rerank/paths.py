"""What the graph says of a pair: common neighbours and longer paths, at a bounded cost."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from biggae.config import EdgeSet
from biggae.graph import Adjacency, Arrays, Graph, Nodes, sorted_set
from biggae.io.spill import allocate
from biggae.kernels import in_threads
from biggae.kernels.compiled import Array, compiled
from biggae.rerank.profiles import FACTS, LENGTH, Profiles, blank_profiles, profiles_of, row_norms
from biggae.rerank.walks import (
    END,
    Edges,
    Sums,
    degree,
    find_common,
    neighbours,
    read_only,
    spread,
    take_best,
    two_steps,
    weight_at,
)

MOST_COMPARED = 1024  # of a pair's neighbours; past that, evenly spaced ones stand for the rest
PROPOSAL_WORK = 16_384  # edges read per query and kind of path
VOTERS = (1, 3, 10, LENGTH)  # how many of a node's most similar vote on a link
PER_END, SHARED = FACTS + 9, 9
WIDTH = 2 * PER_END + SHARED


class Ends(NamedTuple):
    """Nodes that can be one end of a pair: the graph's own, or histories."""

    edges: Edges
    profiles: Profiles
    ids: np.ndarray
    slots: np.ndarray  # each one's row of the profiles

    @classmethod
    def of(cls, rows: Adjacency, profiles: Profiles, ids: np.ndarray) -> "Ends":
        return cls(Edges.of(rows), Profiles(*map(read_only, profiles)), ids, np.arange(len(ids)))


def _write(folder: Path, graph: Adjacency) -> None:
    np.save(folder / "norms.npy", norms := row_norms(graph, graph))
    ids = np.arange(graph.num_nodes)
    files = blank_profiles(len(ids), lambda name, *form: allocate(folder / f"{name}.npy", *form))
    profiles_of(graph, norms, graph, ids, files)


class Paths:
    def __init__(self, graph: Adjacency, arrays: Arrays) -> None:
        self.graph = graph
        self.arrays = {name: arrays[name] for name in (*Profiles._fields, "norms")}
        profiles = Profiles(*map(arrays.__getitem__, Profiles._fields))
        self.nodes = Ends.of(graph, profiles, np.arange(graph.num_nodes))

    @classmethod
    def of(cls, graph: Graph, edges: EdgeSet) -> "Paths":
        adjacency, name = graph.adjacency(edges).untyped(), f"paths-{graph.distinct(edges)}"
        return cls(adjacency, graph.derived.get(name, lambda folder, _: _write(folder, adjacency)))

    def __reduce__(self) -> tuple:
        return Paths, (self.graph, self.arrays)  # so that a copy holds each array once

    def of_histories(self, rows: Adjacency, ids: np.ndarray) -> Ends:
        """Nodes with these edges into the graph, whose own lists stay as they are."""
        return Ends.of(rows, profiles_of(self.graph, self.arrays["norms"], rows, ids), ids)

    def describe(self, ends: Ends, rows: np.ndarray, nodes: Nodes, into: np.ndarray) -> None:
        """For each pair of a row of `ends` and a node: `PER_END` numbers of each, then `SHARED`.

        An end's first number is its degree. `into` must hold zeros.
        """

        def fill(at: slice) -> None:
            places = np.empty((MOST_COMPARED + 1, 2), np.int64)
            _describe_pairs(ends, self.nodes, rows[at], nodes[at], places, into[at])

        in_threads(fill, len(into), 4096)

    def proposals(
        self, ends: Ends, rows: np.ndarray, allowed: np.ndarray, excluded: Adjacency, each: int
    ) -> np.ndarray:
        """For each row, its best `allowed` nodes by two steps and by three, but the `excluded`."""
        found = np.empty((len(rows), 2, each), np.int32)

        def fill(at: slice) -> None:
            scratch = Sums.over(len(allowed)), np.empty(each, np.float32)
            skipped = Edges.of(excluded.chunk(at))
            _propose(self.nodes.edges, ends, rows[at], allowed, skipped, *scratch, found[at])

        in_threads(fill, len(found), 256)
        return found.reshape(len(rows), 2 * each).astype(np.int64)


class SomePaths(Paths):
    """For training, which meets a bounded number of nodes: a profile is made when it is needed."""

    def __init__(self, graph: Adjacency, most_nodes: int) -> None:
        self._profiles, self._used = blank_profiles(min(most_nodes, graph.num_nodes)), 0
        super().__init__(graph, self._profiles._asdict() | {"norms": row_norms(graph, graph)})
        self.nodes.slots[:] = -1

    def describe(self, ends: Ends, rows: np.ndarray, nodes: Nodes, into: np.ndarray) -> None:
        self._add(np.append(rows, nodes))
        super().describe(ends, rows, nodes, into)

    def proposals(
        self, ends: Ends, rows: np.ndarray, allowed: np.ndarray, excluded: Adjacency, each: int
    ) -> np.ndarray:
        self._add(rows)
        return super().proposals(ends, rows, allowed, excluded, each)

    def _add(self, nodes: Nodes) -> None:
        new = sorted_set(nodes[self.nodes.slots[nodes] < 0])
        room = slice(self._used, self._used + len(new))
        assert room.stop <= len(self._profiles.facts)
        into = Profiles(*(array[room] for array in self._profiles))
        profiles_of(self.graph, self.arrays["norms"], self.graph.at(new), new, into)
        self.nodes.slots[new], self._used = np.r_[room], room.stop


@compiled
def _find_listed(listed: Array, nodes: Array, places: Array) -> int:
    """`find_common` for a profile's list, which vector instructions search all at once."""
    if len(nodes) > 8 * LENGTH:
        return find_common(listed, nodes, 1, places)
    count = 0
    for j in range(len(nodes)):
        node, found = np.int32(nodes[j]), np.int32(0)
        for i in range(LENGTH):
            found = np.int32(found | (i + 1 if listed[i] == node else 0))
        places[count, 0], places[count, 1] = found - 1, j
        count += (found > 0) & (node != END)
    return count


@compiled
def _describe_end(
    graph: Edges, profiles: Profiles, u: int, other: Edges, v: int, places: Array, into: Array
) -> None:
    """The facts in slot u, and how v's neighbours figure in its lists."""
    for column in range(FACTS):
        into[column] = profiles.facts[u, column]
    targets, first, into = neighbours(other, v), other.indptr[v], into[FACTS:]
    for at in range(_find_listed(profiles.similar[u], targets, places)):
        place, eid = places[at, 0], first + places[at, 1]
        cosine = profiles.cosines[u, place]
        for column in range(len(VOTERS)):
            into[column] += (profiles.ranks[u, place] < VOTERS[column]) / VOTERS[column]
        into[4] = max(into[4], cosine)
        into[5] += cosine * cosine
        into[6] += cosine * weight_at(other, eid) / np.sqrt(graph.strength[other.indices[eid]])
        into[7] += profiles.coefficients[u, place]
    for at in range(_find_listed(profiles.near[u], targets, places)):
        place, eid = places[at, 0], first + places[at, 1]
        strength = max(graph.strength[other.indices[eid]], 0.01)
        into[8] += profiles.visits[u, place] * weight_at(other, eid) / np.sqrt(strength)


@compiled
def _listed(nodes: Array, values: Array, node: int) -> float:
    for place in range(LENGTH):
        if nodes[place] == node:
            return values[place]
    return 0.0


@compiled
def _add_common_neighbours(
    graph: Edges, few: Edges, u: int, many: Edges, v: int, places: Array, into: Array
) -> None:
    stride = max(1, -(-degree(few, u) // MOST_COMPARED))
    for at in range(find_common(neighbours(few, u), neighbours(many, v), stride, places)):
        from_u, from_v = few.indptr[u] + places[at, 0], many.indptr[v] + places[at, 1]
        via = few.indices[from_u]
        into[0] += stride
        into[1] += stride / np.sqrt(degree(graph, via))
        into[2] += stride * weight_at(few, from_u) * weight_at(many, from_v) / graph.strength[via]
    into[3] = into[0] / max(1, degree(few, u))
    into[4] = into[0] / max(1, degree(few, u) + degree(many, v) - into[0])


@compiled
def _describe_pairs(
    ends: Ends, nodes: Ends, us: Array, vs: Array, places: Array, into: Array
) -> None:
    graph, a, b = nodes.edges, ends.profiles, nodes.profiles
    for pair in range(len(us)):
        u, v, shared = us[pair], vs[pair], into[pair, 2 * PER_END :]
        i, j = ends.slots[u], nodes.slots[v]
        _describe_end(graph, a, i, graph, v, places, into[pair, :PER_END])
        _describe_end(graph, b, j, ends.edges, u, places, into[pair, PER_END : 2 * PER_END])
        for at in range(_find_listed(a.similar[i], b.similar[j], places)):
            shared[0] += a.cosines[i, places[at, 0]] * b.cosines[j, places[at, 1]]
        for at in range(_find_listed(a.near[i], b.near[j], places)):
            shared[1] += a.visits[i, places[at, 0]] * b.visits[j, places[at, 1]]
        # Both measures are symmetric, so either end's list will do.
        shared[2] = max(
            _listed(a.similar[i], a.cosines[i], v), _listed(b.similar[j], b.cosines[j], ends.ids[u])
        )
        shared[3] = max(
            _listed(a.near[i], a.visits[i], v) * np.sqrt(ends.edges.strength[u]),
            _listed(b.near[j], b.visits[j], ends.ids[u]) * np.sqrt(graph.strength[v]),
        )
        if (degree(ends.edges, u), ends.ids[u]) < (degree(graph, v), v):
            _add_common_neighbours(graph, ends.edges, u, graph, v, places, shared[4:])
        else:
            _add_common_neighbours(graph, graph, v, ends.edges, u, places, shared[4:])


@compiled
def _propose(
    graph: Edges,
    ends: Ends,
    rows: Array,
    allowed: Array,
    excluded: Edges,
    sums: Sums,
    values: Array,
    into: Array,
) -> None:
    for place in range(2 * len(rows)):
        row, count = rows[place // 2], 0
        similar, cosines = (
            ends.profiles.similar[ends.slots[row]],
            ends.profiles.cosines[ends.slots[row]],
        )
        if place % 2:
            for at, voter in enumerate(similar):
                if voter != END and 4 * degree(graph, voter) <= PROPOSAL_WORK:
                    count = spread(graph, voter, cosines[at] ** 2.0, sums, count)
        else:
            count = two_steps(graph, ends.edges, row, 1.0, PROPOSAL_WORK, sums)
        for node in neighbours(excluded, place // 2):
            sums.values[node] = 0
        for node in sums.reached[:count]:
            sums.values[node] *= allowed[node] and node != ends.ids[row]
        take_best(sums, count, into[place // 2, place % 2], values)

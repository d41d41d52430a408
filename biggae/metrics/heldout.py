"""A split's edges, and what they are compared with.

A node is warm if it has a training edge. A cold one may be in the graph only because it has a
held-out edge, and then its degree gives that edge away. So warm pairs meet warm negatives, and
cold pairs meet negatives that are cold at the same ends.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from biggae.graph import (
    CANDIDATES,
    Candidates,
    Graph,
    NodeType,
    locate,
    mix,
    pack_unordered,
    sorted_set,
    unpack,
    were_trained_on,
)
from biggae.metrics.estimates import within_etypes
from biggae.metrics.next_events import first_events
from biggae.scoring import Scorer

SPLITS = ("val", "test")
DRAWS = 8  # rounds of drawing before a nearly complete graph is left with fewer negatives


class Comparison(NamedTuple):
    """Edges, and the negatives that they should beat."""

    edges: np.ndarray  # 3 × n
    negatives: np.ndarray  # 3 × m, or 3 × n × c where each edge has its own

    @classmethod
    def given(cls, edges: np.ndarray, negatives: np.ndarray, kept: np.ndarray) -> Self:
        """The user's negatives for the `kept` edges."""
        if (per_edge := _by_edge(edges, negatives)) is not None:
            return cls(edges[:, kept], per_edge[:, kept])
        return cls(edges[:, kept & np.isin(edges[2], negatives[2])], negatives)

    def sample(self, most: int) -> Self:
        return type(self)(*(pairs[:, sample_of(pairs.shape[1], most)] for pairs in self))

    def scores(self, scorer: Scorer) -> list[np.ndarray]:
        """Of the edges and of the negatives, such that any two compare."""
        return within_etypes([scorer.pairs(*pairs) for pairs in self], self)

    def __bool__(self) -> bool:
        return bool(self.edges.size and self.negatives.size)


@dataclass(frozen=True)
class HeldOut:
    all_edges: np.ndarray
    warm: Comparison
    cold: Comparison
    direction: Comparison  # warm edges that run one way, and their opposites
    given: Comparison | None  # the user's negatives, and every edge, as benchmarks define it
    candidates: np.ndarray  # sorted uniform warm nodes, to rank against
    left_out: int  # edges that an earlier run trained on
    times: np.ndarray | None  # of `all_edges`

    @classmethod
    def of(cls, graph: Graph, split: str, inherited: np.ndarray | None = None) -> Self:
        schema, draw = graph.schema, _Negatives(graph, split, inherited)
        edges, negatives = graph.edges(split), graph.edges(f"{split}_negatives")
        if f"{split}_edges" not in graph.manifest["given"]:  # so that the order of ids has no say
            turned = (np.arange(edges.shape[1]) % 2 == 1) & schema.is_symmetric(edges[2])
            edges[:, turned] = schema.reversed(edges[:, turned])
        times = graph.times(split) if graph.timed else None
        fresh, given = ~were_trained_on(graph, edges, inherited, times), None
        if f"{split}_negatives" in graph.manifest["given"]:
            given = Comparison.given(edges, negatives, fresh)
            negatives = given.negatives.reshape(3, -1)

        edges = edges[:, fresh]
        is_warm = draw.warm[edges[:2]].all(axis=0)
        warm = edges[:, is_warm]
        if schema.has_etypes or graph.groups is not None:  # `prepare` drew these among warm nodes
            matched = edges[:, graph.etype_degrees("train").are_warm(edges) | (given is not None)]
            negatives = negatives[:, ~were_trained_on(graph, negatives, inherited)]
        else:
            matched, negatives = warm, draw.usable(negatives)
            negatives = negatives if given is not None else draw.exactly(warm.shape[1], negatives)
        one_way = warm[
            :, schema.is_directed(warm[2]) & ~graph.adjacency("all").contains(*warm[[1, 0, 2]])
        ]
        candidates = draw.candidates()
        direction = Comparison(one_way, one_way[[1, 0, 2]])
        compared = Comparison(matched, negatives), draw.matched(edges[:, ~is_warm]), direction
        times = None if times is None else times[fresh]
        return cls(edges, *compared, given, candidates, int((~fresh).sum()), times)

    def first(self, graph: Graph, most: int) -> np.ndarray:
        """Each warm query's first so many edges, in a graph with times."""
        assert self.times is not None
        edges = first_events(graph.schema, self.all_edges, self.times, most)
        return edges[:, graph.adjacency("train").degrees_of(edges[0]) > 0]


class _Negatives:
    """Fixed draws that stand in for the stored ones which a cold node or an earlier run spoils."""

    def __init__(self, graph: Graph, split: str, inherited: np.ndarray | None) -> None:
        self.warm = graph.adjacency("train").degrees > 0
        self._graph, self._split, self._inherited = graph, SPLITS.index(split), inherited
        self._rng = np.random.default_rng([int(graph.hash[:15], 16), self._split])

    def usable(self, pairs: np.ndarray) -> np.ndarray:
        seen = were_trained_on(self._graph, pairs, self._inherited)
        return pairs[:, self.warm[pairs[:2]].all(axis=0) & ~seen]

    def exactly(self, count: int, stored: np.ndarray) -> np.ndarray:
        if stored.shape[1] >= count:
            return stored[:, :count]
        graph, found = self._graph, np.empty(0, np.int64)
        ends = [self._nodes(ntype, warm=True) for ntype in graph.schema.ends(0)]
        loaded = graph.schema.loaded
        taken = np.hstack([graph.pairs(f"{split}_negatives") for split in SPLITS])
        taken = np.sort(pack_unordered(*taken))
        wanted = count - stored.shape[1]
        for _ in range(DRAWS):
            pairs = loaded([self._rng.choice(nodes, 4 * wanted + 64) for nodes in ends])
            keys = pack_unordered(*self.usable(pairs[:, self._are_non_edges(pairs)])[:2])
            ours = mix(keys.view(np.uint64)) % np.uint64(2) == self._split  # the splits share none
            found = sorted_set(np.append(found, keys[ours & (locate(taken, keys) < 0)]))
            if len(found) >= wanted:
                break
        return np.hstack([stored, loaded(unpack(self._rng.permutation(found)[:wanted]))])

    def matched(self, edges: np.ndarray) -> Comparison:
        """For each cold edge, a pair that keeps a cold end and has a uniform node for the other."""
        negatives = edges.copy()
        place = np.where(self.warm[edges[0]], 0, 1), np.arange(edges.shape[1])
        replaced = edges[place]
        drawn = replaced.copy()
        schema = self._graph.schema
        kept, _, etypes = np.where(place[0], edges, schema.reversed(edges))
        for warm in (False, True):
            nodes = Candidates(schema, np.flatnonzero(self.warm == warm), self._graph.groups)
            alike = self.warm[replaced] == warm
            drawn[alike] = nodes.draw(kept[alike], etypes[alike], self._rng)
        negatives[place] = drawn
        return Comparison(edges, negatives[:, self._are_non_edges(negatives)])

    def candidates(self) -> np.ndarray:
        stored = self._graph.candidates()
        if self.warm[stored].all():
            return stored
        nodes = self._nodes(self._graph.schema.dst, warm=True)
        return np.sort(self._rng.choice(nodes, min(CANDIDATES, len(nodes)), replace=False))

    def _nodes(self, ntype: NodeType, warm: bool) -> np.ndarray:
        return np.flatnonzero(self.warm[ntype.start : ntype.stop] == warm) + ntype.start

    def _are_non_edges(self, pairs: np.ndarray) -> np.ndarray:
        return (pairs[0] != pairs[1]) & ~self._graph.adjacency("all").contains(*pairs)


def _by_edge(edges: np.ndarray, negatives: np.ndarray) -> np.ndarray | None:
    """Each edge's negatives, if they come as the same number c ≥ 2 for every edge's source."""
    each, rest = divmod(negatives.shape[1], max(edges.shape[1], 1))
    if rest or each < 2 or not edges.size:
        return None
    by_edge, by_negative = (np.lexsort(ends[::2]) for ends in (edges, negatives))  # src, etype
    grouped = negatives[:, by_negative].reshape(len(edges), -1, each)[:, np.argsort(by_edge)]
    return grouped if (grouped[::2] == edges[::2, :, None]).all() else None


def sample_of(count: int, most: int) -> np.ndarray:
    """A fixed sample of positions, in random order."""
    return np.random.default_rng(0).permutation(count)[:most]

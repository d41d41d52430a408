"""A split's edges, and what they are compared with.

A node is warm if it has a training edge. A cold one may be in the graph only because it has a
held-out edge, and then its degree gives that edge away. So warm pairs meet warm negatives, and
cold pairs meet negatives that are cold at the same ends.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from biggae.graph.adjacency import Adjacency
from biggae.graph.folder import Graph, Side
from biggae.graph.ids import mix
from biggae.graph.lineage import were_trained_on
from biggae.graph.pairs import locate, pack_unordered, unpack
from biggae.graph.split import CANDIDATES, sorted_set

SPLITS = ("val", "test")
DRAWS = 8  # rounds of drawing before a nearly complete graph is left with fewer negatives


class Contest(NamedTuple):
    edges: np.ndarray  # 2 × n: the node that asks, and the node that it should find
    negatives: np.ndarray  # 2 × m, or 2 × n × c where each edge has its own

    @classmethod
    def given(cls, edges: np.ndarray, negatives: np.ndarray, kept: np.ndarray) -> "Contest":
        """The user's negatives for the `kept` edges. A third row has the relations."""
        if (own := _own_negatives(edges, negatives)) is not None:
            return cls(edges[:, kept], own[:, kept])
        if len(edges) == 3:  # scores compare only within a relation
            kept = kept & np.isin(edges[2], negatives[2])
        return cls(edges[:, kept], negatives)

    def describe(self) -> str:
        each = "per edge" if self.negatives.ndim == 3 else "non-edges"
        return f"{self.negatives.shape[-1]:,} given {each}, for all {self.edges.shape[1]:,} edges"


@dataclass(frozen=True)
class HeldOut:
    edges: np.ndarray  # the warm ones
    negatives: np.ndarray
    candidates: np.ndarray  # sorted uniform warm nodes, to rank against
    cold: Contest
    given: Contest | None  # the user's own negatives, and every edge, as benchmarks define it
    left_out: int  # edges that an earlier run trained on

    @classmethod
    def of(cls, graph: Graph, split: str, inherited: np.ndarray | None = None) -> Self:
        edges, negatives = graph.pairs(split), graph.pairs(f"{split}_negatives")
        if not graph.bipartite and f"{split}_edges" not in graph.manifest["given"]:
            edges[:, 1::2] = edges[::-1, 1::2].copy()  # so that the order of ids has no say
        fresh, given = ~were_trained_on(graph, edges, inherited), None
        if f"{split}_negatives" in graph.manifest["given"]:
            given = Contest.given(edges, negatives, fresh)
            negatives = given.negatives.reshape(2, -1)

        draw = _Negatives(graph, split, inherited)
        edges, negatives = edges[:, fresh], draw.usable(negatives)
        warm = draw.warm[edges].all(axis=0)
        return cls(
            edges[:, warm],
            negatives if given else draw.exactly(int(warm.sum()), negatives),
            draw.candidates(),
            draw.matched(edges[:, ~warm]),
            given,
            int((~fresh).sum()),
        )

    def __len__(self) -> int:
        return self.edges.shape[1]


class _Negatives:
    """Fixed draws that stand in for the stored ones which a cold node or an earlier run spoils."""

    def __init__(self, graph: Graph, split: str, inherited: np.ndarray | None) -> None:
        self.warm = graph.adjacency("train").degrees > 0
        self._graph, self._split, self._inherited = graph, SPLITS.index(split), inherited
        self._rng = np.random.default_rng([int(graph.hash[:15], 16), self._split])

    def usable(self, pairs: np.ndarray) -> np.ndarray:
        seen = were_trained_on(self._graph, pairs, self._inherited)
        return pairs[:, self.warm[pairs].all(axis=0) & ~seen]

    def exactly(self, count: int, stored: np.ndarray) -> np.ndarray:
        if stored.shape[1] >= count:
            return stored[:, :count]
        graph, found = self._graph, np.empty(0, np.int64)
        sides = [self._nodes(side, warm=True) for side in (graph.sides[0], graph.sides[-1])]
        taken = np.hstack([graph.pairs(f"{split}_negatives") for split in SPLITS])
        taken = np.sort(pack_unordered(*taken))
        wanted = count - stored.shape[1]
        for _ in range(DRAWS):
            pairs = np.stack([self._rng.choice(nodes, 4 * wanted + 64) for nodes in sides])
            keys = pack_unordered(*self.usable(pairs[:, self._are_non_edges(pairs)]))
            own = mix(keys.view(np.uint64)) % np.uint64(2) == self._split  # the splits share none
            found = sorted_set(np.append(found, keys[own & (locate(taken, keys) < 0)]))
            if len(found) >= wanted:
                break
        return np.hstack([stored, unpack(self._rng.permutation(found)[:wanted])])

    def matched(self, edges: np.ndarray) -> Contest:
        """For each cold edge, a pair that keeps a cold end and has a uniform node for the other."""
        negatives = edges.copy()
        place = np.where(self.warm[edges[0]], 0, 1), np.arange(edges.shape[1])
        replaced = edges[place]
        drawn = replaced.copy()
        for side in self._graph.sides:
            for warm in (False, True):
                alike = (side.start <= replaced) & (replaced < side.stop)
                alike &= self.warm[replaced] == warm
                drawn[alike] = self._rng.choice(self._nodes(side, warm), alike.sum())
        negatives[place] = drawn
        return Contest(edges, negatives[:, self._are_non_edges(negatives)])

    def candidates(self) -> np.ndarray:
        stored = self._graph.candidates()
        if self.warm[stored].all():
            return stored
        nodes = self._nodes(self._graph.sides[-1], warm=True)
        return np.sort(self._rng.choice(nodes, min(CANDIDATES, len(nodes)), replace=False))

    def _nodes(self, side: Side, warm: bool) -> np.ndarray:
        return np.flatnonzero(self.warm[side.start : side.stop] == warm) + side.start

    def _are_non_edges(self, pairs: np.ndarray) -> np.ndarray:
        return (pairs[0] != pairs[1]) & ~self._graph.adjacency("all").contains(*pairs)


def _own_negatives(edges: np.ndarray, negatives: np.ndarray) -> np.ndarray | None:
    """Each edge's negatives, if they come as the same number c ≥ 2 for every edge's source."""
    each, rest = divmod(negatives.shape[1], max(edges.shape[1], 1))
    if rest or each < 2 or not edges.size:
        return None
    by_edge, by_negative = (np.lexsort(ends[::2]) for ends in (edges, negatives))  # src, relation
    own = negatives[:, by_negative].reshape(len(edges), -1, each)[:, np.argsort(by_edge)]
    return own if (own[::2] == edges[::2, :, None]).all() else None


def sample_of(count: int, most: int) -> np.ndarray:
    """A fixed sample of positions, in random order."""
    return np.random.default_rng(0).permutation(count)[:most]


class KnownCandidates:
    """Which of some fixed candidates are a node itself or its neighbours.

    It reads the candidates' edges, once, so a hub that asks many times costs nothing more.
    """

    def __init__(self, known: Adjacency, candidates: np.ndarray) -> None:
        self._candidates = candidates
        self._by_node = known.rows(candidates).astype(bool).T.tocsr()

    def __call__(self, askers: np.ndarray) -> np.ndarray:
        return self._by_node[askers].toarray() | (askers[:, None] == self._candidates)

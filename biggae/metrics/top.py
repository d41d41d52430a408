"""A quick estimate of NDCG over the whole ranking, for validation to steer by."""

from collections.abc import Callable

import numpy as np

from biggae.graph.adjacency import Adjacency
from biggae.graph.folder import Graph
from biggae.graph.pairs import locate, pack, unpack
from biggae.graph.split import sorted_set
from biggae.metrics.heldout import sample_of

TOP = 20
ASKERS, TRAINING_EDGES_PER_ASKER = (1200, 5000), 200  # so that it stays a sliver of an epoch
ALL_CANDIDATES_TO = 50_000  # on a larger side they are near nodes and a uniform sample
NEAR_CANDIDATES, WALKS, UNIFORM_CANDIDATES = 12, 256, 4000


class TopOfRanking:
    """Some askers with held-out edges, and the warm candidates that they rank."""

    def __init__(self, graph: Graph, edges: np.ndarray) -> None:
        train, side = graph.adjacency("train"), graph.sides[-1]
        both_ways = edges if graph.bipartite else np.hstack([edges, edges[::-1]])
        self._targets = sorted_set(pack(*both_ways))
        owners, wanted = unpack(self._targets)
        askers, relevant = np.unique(owners, return_counts=True)
        whole = len(side) <= ALL_CANDIDATES_TO
        affordable = whole * graph.summary["train_edges"] // TRAINING_EDGES_PER_ASKER
        chosen = sample_of(len(askers), np.clip(affordable, *ASKERS))
        self.askers = askers[chosen]
        self._ideal = _gain(np.arange(1, TOP + 1)).cumsum()[relevant[chosen].clip(max=TOP) - 1]

        near, uniform = np.arange(side.start, side.stop), np.empty(0, np.int64)
        if not whole:
            rng = np.random.default_rng(0)
            visited = _most_visited(train, self.askers, 3 if graph.bipartite else 2, rng)
            near = np.append(wanted[np.isin(owners, self.askers)], visited)
            uniform = rng.integers(side.start, side.stop, UNIFORM_CANDIDATES)
        candidates = sorted_set(np.append(near, uniform))
        self.candidates = candidates[train.degrees_of(candidates) > 0]
        self._stands_for = np.where(
            np.isin(self.candidates, near), 1, len(side) / UNIFORM_CANDIDATES
        )

    def judge(self, listed: np.ndarray, real: np.ndarray) -> Callable[[np.ndarray], float]:
        """The NDCG of any scores for a list per asker. A target that is not listed is missed."""
        keys = pack(self.askers.repeat(listed.shape[1]), listed.ravel())
        hits = real & (locate(self._targets, keys) >= 0).reshape(listed.shape)
        rows, columns = hits.nonzero()
        counts = real * np.where(hits, 1, self._stands_for[self.candidates.searchsorted(listed)])
        counts = counts[rows].astype(np.float32)

        def ndcg(scores: np.ndarray) -> float:
            ranks = (counts * (scores[rows] >= scores[rows, columns, None])).sum(axis=1)
            return float((_gain(ranks.clip(min=1)) / self._ideal[rows]).sum() / len(self.askers))

        return ndcg


def _gain(ranks: np.ndarray) -> np.ndarray:
    return (ranks <= TOP) / np.log2(1 + ranks)


def _most_visited(
    train: Adjacency, askers: np.ndarray, hops: int, rng: np.random.Generator
) -> np.ndarray:
    """For each asker, the non-neighbours at which short random walks end most often."""
    starts = askers.repeat(WALKS)
    keys, visits = np.unique(pack(starts, train.walk(starts, hops, rng)), return_counts=True)
    owners, nodes = unpack(keys[np.lexsort([-visits, keys >> 32])])
    new = ~train.contains(owners, nodes)
    owners, nodes = owners[new], nodes[new]
    return nodes[np.arange(len(owners)) - owners.searchsorted(owners) < NEAR_CANDIDATES]

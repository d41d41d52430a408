"""A quick estimate of NDCG over the whole ranking, for validation to steer by."""

from collections.abc import Callable
from functools import partial

import numpy as np

from biggae.graph import Adjacency, Graph, Nodes, pack, sorted_set, unpack
from biggae.metrics.heldout import sample_of
from biggae.metrics.targets import Targets

TOP = 20
QUERIES, TRAINING_EDGES_PER_QUERY = (1200, 5000), 200  # so that it stays a sliver of an epoch
ALL_CANDIDATES_TO = 50_000  # past this they are near nodes and a uniform sample
NEAR_CANDIDATES, WALKS, UNIFORM_CANDIDATES = 12, 256, 4000


class TopOfRanking:
    """Some queries with held-out edges, and the warm candidates that they rank."""

    def __init__(self, graph: Graph, edges: np.ndarray) -> None:
        train = graph.adjacency("train")
        ntype = graph.schema.dst
        targets = Targets(graph.schema, edges)
        whole = len(ntype) <= ALL_CANDIDATES_TO
        affordable = whole * graph.summary["train_edges"] // TRAINING_EDGES_PER_QUERY
        chosen = targets.by_etype(sample_of(len(targets), np.clip(affordable, *QUERIES)))
        self.queries, self.etypes = targets.nodes[chosen], targets.etypes[chosen]
        self._hits = partial(targets.hits, chosen)
        self._ideal = _gain(np.arange(TOP) + 1).cumsum()[targets.counts[chosen].clip(max=TOP) - 1]

        near, uniform = ntype.nodes, np.empty(0, np.int64)
        if not whole:
            rng, starts = np.random.default_rng(0), self.queries[train.degrees_of(self.queries) > 0]
            visited = _most_visited(train, starts, 2 + graph.schema.bipartite, rng)
            near = np.append(targets.wanted(chosen), visited)
            uniform = rng.integers(ntype.start, ntype.stop, UNIFORM_CANDIDATES)
        candidates = sorted_set(np.append(near, uniform))
        self.candidates = candidates[train.degrees_of(candidates) > 0]
        is_near = np.isin(self.candidates, near)
        self._stands_for = np.where(is_near, 1, len(ntype) / UNIFORM_CANDIDATES)

    def judge(self, listed: np.ndarray, real: np.ndarray) -> Callable[[np.ndarray], float]:
        """The NDCG of any scores for a list per query. A target that is not listed is missed."""
        hits = real & self._hits(listed)
        rows, columns = hits.nonzero()
        counts = real * np.where(hits, 1, self._stands_for[self.candidates.searchsorted(listed)])
        counts = counts[rows].astype(np.float32)

        def ndcg(scores: np.ndarray) -> float:
            ranks = (counts * (scores[rows] >= scores[rows, columns, None])).sum(axis=1)
            return float((_gain(ranks.clip(min=1)) / self._ideal[rows]).sum() / len(self.queries))

        return ndcg


def _gain(ranks: np.ndarray) -> np.ndarray:
    return (ranks <= TOP) / np.log2(1 + ranks)


def _most_visited(
    train: Adjacency, queries: Nodes, hops: int, rng: np.random.Generator
) -> np.ndarray:
    """For each query, the non-neighbours at which short random walks end most often."""
    starts = queries.repeat(WALKS)
    keys, visits = np.unique(pack(starts, train.walk(starts, hops, rng)), return_counts=True)
    sources, nodes = unpack(keys[np.lexsort([-visits, keys >> 32])])
    new = ~train.contains(sources, nodes)
    sources, nodes = sources[new], nodes[new]
    return nodes[np.arange(len(sources)) - sources.searchsorted(sources) < NEAR_CANDIDATES]

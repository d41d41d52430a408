"""A quick estimate of NDCG over the whole ranking, for validation to steer by.

In a small graph it is exact. In a large one a query ranks its own near nodes, the largest hubs,
and a uniform sample that stands for the rest. That reads a little high, since rivals are missed.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from biggae.graph import Adjacency, Candidates, Graph, Nodes, pack, sorted_set, unpack
from biggae.kernels import in_threads
from biggae.metrics.heldout import sample_of
from biggae.metrics.targets import Targets
from biggae.metrics.team import ALONE, Team
from biggae.scoring import Scorer

TOP = 20
QUERIES, TRAINING_EDGES_PER_QUERY = (1200, 5000), 200  # so that it stays a sliver of an epoch
ALL_CANDIDATES_TO = 50_000
SHORTLIST = 50  # of the candidates that all queries share
# With far fewer near nodes or uniform ones, it would favour a blurred model.
NEAR, NEAR_TARGETS, HUBS, UNIFORM = 64, 16, 2000, 30_000
WALKS, HOPS, GOING_ON = 256, 12, 0.8
WALKED_TOGETHER = 64  # queries
NONE = -1


class TopOfRanking:
    """Some queries with held-out edges, and the warm nodes that they rank."""

    def __init__(self, graph: Graph, edges: np.ndarray, team: Team = ALONE) -> None:
        """Each member of the team has its own queries. Together they have the same in any team."""
        train, self._known = graph.adjacency("train"), graph.not_offered("train")
        allowed = graph.warm_candidates()
        targets = Targets(graph.schema, edges, src_asks=bool(graph.recency.gains))
        affordable = graph.summary["train_edges"] // TRAINING_EDGES_PER_QUERY
        every = targets.by_etype(sample_of(len(targets), np.clip(affordable, *QUERIES)))
        self._team, self._count, own = team, len(every), team.share(len(every))
        chosen = every[own]
        self.queries, self.etypes = targets.nodes[chosen], targets.etypes[chosen]
        self._hits = partial(targets.hits, chosen)
        self._ideal = _gain(np.arange(TOP) + 1).cumsum()[targets.counts[chosen].clip(max=TOP) - 1]

        self.candidates = allowed.of(targets.nodes[every], targets.etypes[every])
        self.near = np.empty((len(chosen), 0), np.int64)
        self._stands_for = np.ones(len(self.candidates), np.float32)
        self.is_sampled = len(self.candidates) > ALL_CANDIDATES_TO
        if self.is_sampled:
            rng, warm = np.random.default_rng(0), self.candidates
            first = own.start - own.start % WALKED_TOGETHER

            def near(at: slice) -> np.ndarray:
                start = first + at.start
                asking = every[start : start + WALKED_TOGETHER]
                rng = np.random.default_rng([1, start])
                return _near_nodes(train, self._known, targets, asking, allowed, rng)

            found = in_threads(near, max(1, own.stop - first), WALKED_TOGETHER)
            self.near = np.vstack(found)[own.start - first : own.stop - first]
            hubs = warm[np.argpartition(train.degrees_of(warm), -HUBS)[-HUBS:]]
            ntypes = graph.schema.ntypes_of(warm)  # a sample would all but miss a small type
            hubs = np.append(hubs, warm[np.bincount(ntypes)[ntypes] <= HUBS])
            self.candidates = sorted_set(np.append(hubs, rng.choice(warm, UNIFORM, False)))
            self._stands_for = np.where(np.isin(self.candidates, hubs), 1, len(warm) / UNIFORM)
        self._shared = allowed.among(self.candidates)

    @staticmethod
    def most_nodes(edges: int, members: int) -> int:
        return NEAR * min(QUERIES[1], 2 * edges) // members + UNIFORM * bool(edges)

    @property
    def nodes(self) -> Nodes:
        """All that a scorer is asked about."""
        return np.hstack([self.queries, self.candidates, self.near[self.near != NONE]])

    def shortlists(self, scorer: Scorer) -> tuple[np.ndarray, Callable[[np.ndarray], float]]:
        """3 × n pairs that may be at the top, and the NDCG of any scores for them.

        A target that is not among them is missed.
        """
        known = self._known.neighbours
        shared = scorer.top_among(self.queries, self._shared, known, SHORTLIST, self.etypes)
        listed = np.hstack([self.near, shared.nodes])
        real = np.hstack([self.near != NONE, np.isfinite(shared.scores)])
        real[:, self.near.shape[1] :] &= ~(shared.nodes[..., None] == self.near[:, None]).any(
            axis=2
        )
        counts = np.ones(listed.shape, np.float32)
        places = self.candidates.searchsorted(np.where(shared.scores > -np.inf, shared.nodes, 0))
        counts[:, self.near.shape[1] :] = self._stands_for[places]
        hits = real & self._hits(listed.clip(min=0))
        rows, columns = hits.nonzero()
        counts = (real * np.where(hits, 1, counts))[rows]

        def ndcg(scores: np.ndarray) -> float:
            table = np.zeros(listed.shape, np.float32)
            table[real] = scores
            rivals, own = table[rows], table[rows, columns, None]
            beaten = (rivals > own) + np.float32(0.5) * (rivals == own)  # a tie counts half
            ranks = 0.5 + (counts * beaten).sum(axis=1)
            gains = _gain(ranks) * np.isfinite(own[:, 0]) / self._ideal[rows]
            return float(self._team.joined(gains).sum() / self._count)

        owners = real.nonzero()[0]
        return np.stack([self.queries[owners], listed[real], self.etypes[owners]]), ndcg

    def ndcg_of_counts(self, scorer: Scorer) -> float:
        """For a count of paths, which misses a target that no path leads to."""
        pairs, ndcg = self.shortlists(scorer)
        counts = scorer.pairs(*pairs)
        return ndcg(np.where(counts > 0, counts, -np.inf))


def _gain(ranks: np.ndarray) -> np.ndarray:
    return (ranks <= TOP) / np.log2(1 + ranks)


def _near_nodes(
    train: Adjacency,
    known: Adjacency,
    held: Targets,
    asking: np.ndarray,
    allowed: Candidates,
    rng: np.random.Generator,
) -> np.ndarray:
    """A row per query: some of its targets, and the non-neighbours that its walks visit most."""
    queries, etypes, targets = held.nodes[asking], held.etypes[asking], held.of(asking)
    rows = np.flatnonzero(train.degrees_of(queries)).repeat(WALKS)
    nodes, visited, worth = train.walk(queries[rows], 1, rng), [], []
    for hop in range(1, HOPS):
        nodes = train.walk(nodes, 1, rng)
        visited.append(pack(rows, nodes)[allowed.allows(queries[rows], nodes, etypes[rows])])
        worth.append(np.full(len(visited[-1]), 0.5**hop))
        going = rng.random(len(rows)) < GOING_ON
        rows, nodes = rows[going], nodes[going]
    first = (_places(targets[0]) < NEAR_TARGETS) & (train.degrees_of(targets[1]) > 0)
    visited.append(pack(*targets)[first])
    worth.append(np.full(first.sum(), WALKS))
    keys, places = np.unique(np.concatenate(visited), return_inverse=True)
    # Ties are broken at random, since a node's number may follow its degree or its place.
    visits = np.bincount(places, np.concatenate(worth)) + 0.5**HOPS * rng.random(len(keys))
    order = np.argsort((keys >> 32) * 3.0 * WALKS - visits)
    rows, nodes = unpack(keys[order])
    new = (nodes != queries[rows]) & ~known.contains(queries[rows], nodes, etypes[rows])
    rows, nodes = rows[new], nodes[new]
    near, columns = np.full((len(queries), NEAR), NONE), _places(rows)
    near[rows[columns < NEAR], columns[columns < NEAR]] = nodes[columns < NEAR]
    return near


def _places(rows: np.ndarray) -> np.ndarray:
    """Of each entry within its row. The rows are sorted."""
    return np.arange(len(rows)) - rows.searchsorted(rows)

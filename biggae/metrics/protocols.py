"""What test edges are compared with. Every scorer meets the same pairs."""

import numpy as np

from biggae.evaluation.scorers import Scorer
from biggae.graph.folder import Graph
from biggae.graph.pairs import locate, pack
from biggae.graph.split import sorted_set
from biggae.io.spill import chunks
from biggae.metrics import estimates
from biggae.metrics.estimates import Estimate
from biggae.metrics.heldout import HeldOut, known_places, sample_of
from biggae.ops.search import exact_top

HARD_EDGES = 1000
HARD_WALKS = 1000
RETRIEVAL_SCORES = 200_000_000  # sets how many nodes are searched for, within the next bounds
RETRIEVAL_ASKERS = (200, 2000)
DEGREE_BANDS = (0, 1, 2, 4, 8, 16, 64)
TIE = 1e-6  # a product computed twice, in two ways, agrees only this closely


class Protocols:
    def __init__(self, graph: Graph, held: HeldOut, split: str) -> None:
        self.graph, self.held = graph, held
        self.given = f"{split}_negatives" in graph.manifest["given"]
        self._all, self._train = graph.adjacency("all"), graph.adjacency("train")
        self._candidates = graph.candidates()
        self._known = [
            (part, known_places(self._all, held.edges[0, part], self._candidates))
            for part in chunks(len(held), 4096)
        ]
        self._hard: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
        self._askers = np.empty(0, np.int64)
        src, dst = held.edges
        both_ways = np.hstack([held.edges, held.edges[::-1]]) if not graph.bipartite else (src, dst)
        self._targets = sorted_set(pack(*both_ways))

    def add_costly(self) -> None:
        """Also draw hard negatives, and the nodes to search the whole graph for."""
        rng = np.random.default_rng(0)
        sample = sample_of(len(self.held), HARD_EDGES)
        for part in chunks(len(sample), 32):
            edges = self.held.edges[:, sample[part]]
            self._hard.append((edges, *self._walk(edges[0], rng)))
        askers = sorted_set(self._targets >> 32)
        count = np.clip(RETRIEVAL_SCORES // len(self.graph.sides[-1]), *RETRIEVAL_ASKERS)
        self._askers = askers[sample_of(len(askers), int(count))]

    def _walk(self, askers: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Rows and distinct ends of random walks, to the nearest nodes that could be neighbours."""
        train = self._train
        rows = np.repeat(np.flatnonzero(train.degrees_of(askers)), HARD_WALKS)
        nodes = askers[rows]
        for _ in range(3 if self.graph.bipartite else 2):
            nodes = train.indices[train.indptr[nodes] + rng.integers(train.degrees_of(nodes))]
        keys = sorted_set(pack(rows, nodes))
        rows, nodes = keys >> 32, keys & 0xFFFFFFFF
        new = (nodes != askers[rows]) & ~self._all.contains(askers[rows], nodes)
        return rows[new], nodes[new]

    def describe(self) -> dict[str, str]:
        """Each protocol's negatives, in words."""
        count, side = self.held.negatives.shape[1], len(self.graph.sides[-1])
        described = {
            "auc": f"{count:,} {'given' if self.given else 'uniform'} non-edges",
            "uniform": f"{len(self._candidates):,} fixed uniform nodes, known neighbours left out",
        }
        if self.given:
            own = self.held.negatives_per_edge
            each = (
                f"{count:,} given non-edges" if own is None else f"{own.shape[1]:,} given per edge"
            )
            described["given"] = each
        if edges := sum(len(np.unique(rows)) for _, rows, _ in self._hard):
            mean = sum(len(rows) for _, rows, _ in self._hard) / edges
            hops = "three" if self.graph.bipartite else "two"
            described["hard"] = (
                f"{mean:,.0f} non-neighbours {hops} hops away on average, for {edges:,} edges"
            )
        if len(self._askers):
            described["all"] = (
                f"all {side:,} nodes but known neighbours, for {len(self._askers):,} nodes"
            )
        return described

    def judge(self, scorer: Scorer, ks: list[int]) -> dict:
        held = self.held
        positive, negative = scorer.pairs(*held.edges), scorer.pairs(*held.negatives)
        ranks = self._uniform_ranks(scorer, positive)
        found: dict[str, Estimate] = {}
        if len(negative):
            found["auc"] = estimates.auc(positive, negative)
            found["ap"] = estimates.average_precision(positive, negative)
        uniform = estimates.ranking_metrics(ranks, ks)
        found |= {"mrr": uniform.pop("mrr")} | _named(uniform, "uniform")
        if self.given and len(negative):
            found |= _named(self._against_given(scorer, positive, negative, ks), "given")
        if len(hard := self._hard_ranks(scorer)):
            found |= _named(estimates.ranking_metrics(hard, ks), "hard")
        if len(self._askers):
            found |= _named(self._retrieval(scorer, ks), "all")
        return {"auc": None, "ap": None} | reported(found) | {
            "by_degree": self._by_degree(positive, negative, ranks)
        }  # fmt: skip

    def _uniform_ranks(self, scorer: Scorer, positive: np.ndarray) -> np.ndarray:
        ranks = np.empty(len(self.held))
        for part, known in self._known:
            rivals = scorer.matrix(self.held.edges[0, part], self._candidates).numpy()
            rivals[known] = -np.inf
            ranks[part] = estimates.ranks(positive[part], rivals, TIE)
        return ranks

    def _against_given(
        self, scorer: Scorer, positive: np.ndarray, negative: np.ndarray, ks: list[int]
    ) -> dict[str, Estimate]:
        own = self.held.negatives_per_edge
        if own is None:
            return estimates.pooled_ranking_metrics(positive, negative, ks)
        rivals = scorer.pairs(self.held.edges[0].repeat(own.shape[1]), own.ravel())
        return estimates.ranking_metrics(estimates.ranks(positive, rivals.reshape(own.shape)), ks)

    def _hard_ranks(self, scorer: Scorer) -> np.ndarray:
        """Ranks of the edges that have a hard negative."""
        ranks = [np.empty(0)]
        for (askers, targets), rows, nodes in self._hard:
            candidates, columns = np.unique(np.append(targets, nodes), return_inverse=True)
            scores = scorer.matrix(askers, candidates).numpy()
            positive = scores[np.arange(len(askers)), columns[: len(askers)]]
            rivals = np.full_like(scores, -np.inf)
            rivals[rows, columns[len(askers) :]] = scores[rows, columns[len(askers) :]]
            found = estimates.ranks(positive, rivals, TIE)
            ranks.append(found[np.unique(rows)])
        return np.concatenate(ranks)

    def known_before(self, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Neighbours by any edge but those being judged."""
        rows, neighbours = self._all.neighbours(nodes)
        known = ~self.are_targets(nodes[rows], neighbours)
        return rows[known], neighbours[known]

    def are_targets(self, src: np.ndarray, dst: np.ndarray) -> np.ndarray:
        return locate(self._targets, pack(src, dst)) >= 0

    def _retrieval(self, scorer: Scorer, ks: list[int]) -> dict[str, Estimate]:
        askers, side = self._askers, self.graph.sides[-1]
        top = exact_top(
            scorer.matrix, askers, np.arange(side.start, side.stop), self.known_before, max(ks)
        )
        hits = self.are_targets(askers.repeat(top.nodes.shape[1]), top.nodes.ravel())
        first, last = self._targets.searchsorted([askers << 32, (askers + 1) << 32])
        return estimates.retrieval_metrics(hits.reshape(top.nodes.shape), last - first, ks)

    def _by_degree(
        self, positive: np.ndarray, negative: np.ndarray, ranks: np.ndarray
    ) -> list[dict]:
        """By the lower training degree of an edge's two ends, against the same negatives."""
        lower = np.minimum(*map(self._train.degrees_of, self.held.edges))
        bands = []
        for low, high in zip(DEGREE_BANDS, (*DEGREE_BANDS[1:], np.inf), strict=True):
            if (inside := (low <= lower) & (lower < high)).any():
                name = {low + 1: f"{low}", np.inf: f"{low}+"}.get(high, f"{low}–{high - 1}")
                found = {"mrr": estimates.mean(1 / ranks[inside])}
                if len(negative):
                    found["auc"] = estimates.auc(positive[inside], negative)
                bands.append({"degree": name, "edges": int(inside.sum())} | reported(found))
        return bands


def _named(found: dict[str, Estimate], protocol: str) -> dict[str, Estimate]:
    return {f"{name}_{protocol}": estimate for name, estimate in found.items()}


def reported(found: dict[str, Estimate]) -> dict:
    intervals = {name: [estimate.low, estimate.high] for name, estimate in found.items()}
    return {name: estimate.value for name, estimate in found.items()} | {"ci95": intervals}

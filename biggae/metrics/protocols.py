"""What test edges are compared with. Every scorer meets the same pairs."""

from collections.abc import Callable

import numpy as np

from biggae.graph.folder import Graph
from biggae.graph.pairs import locate, pack
from biggae.graph.split import sorted_set
from biggae.io.spill import chunks
from biggae.metrics import estimates
from biggae.metrics.estimates import Estimate
from biggae.metrics.heldout import Contest, HeldOut, KnownCandidates, sample_of
from biggae.ops.search import Scorer, Top

HARD_EDGES = 1000
HARD_WALKS = 1000
RETRIEVAL_SCORES = 200_000_000  # sets how many nodes are searched for, within the next bounds
RETRIEVAL_ASKERS = (200, 2000)
DEGREE_BANDS = (1, 2, 4, 8, 16, 64)
TIE = 1e-6  # a product computed twice, in two ways, agrees only this closely


class Protocols:
    def __init__(self, graph: Graph, held: HeldOut, most_ranked: int | None = None) -> None:
        self.graph, self.held = graph, held
        self._ranked = np.sort(
            sample_of(len(held), most_ranked or len(held))
        )  # against uniform nodes
        self._all, self._train = graph.adjacency("all"), graph.adjacency("train")
        self._known = KnownCandidates(self._all, held.candidates)
        self._hard: tuple[np.ndarray, np.ndarray] = np.empty(0, np.int64), np.empty(0, np.int64)
        self._askers = self._cold_askers = np.empty(0, np.int64)
        edges = np.hstack([held.edges, held.cold.edges])
        edges = edges if graph.bipartite else np.hstack([edges, edges[::-1]])
        self._targets = sorted_set(pack(*edges[:, self._train.degrees_of(edges[1]) > 0]))

    def add_costly(self) -> None:
        """Also draw hard negatives, and the nodes to search the whole graph for."""
        sample = sample_of(len(self.held), HARD_EDGES)
        rows, nodes = self._walk(self.held.edges[0, sample], np.random.default_rng(0))
        self._hard = sample[rows], nodes  # an edge's position, and one of its negatives
        askers = sorted_set(self._targets >> 32)
        count = np.clip(RETRIEVAL_SCORES // len(self.graph.sides[-1]), *RETRIEVAL_ASKERS)
        warm = self._train.degrees_of(askers) > 0
        self._askers, self._cold_askers = (
            own[sample_of(len(own), int(count))] for own in (askers[warm], askers[~warm])
        )

    def warm_nodes(self, side: int) -> np.ndarray:
        own = self.graph.sides[side]
        return np.flatnonzero(self._train.degrees[own.start : own.stop]) + own.start

    def _walk(self, askers: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Rows and distinct ends of random walks, to the nearest nodes that could be neighbours."""
        train = self._train
        rows = np.repeat(np.flatnonzero(train.degrees_of(askers)), HARD_WALKS)
        nodes = train.walk(askers[rows], 3 if self.graph.bipartite else 2, rng)
        keys = sorted_set(pack(rows, nodes))
        rows, nodes = keys >> 32, keys & 0xFFFFFFFF
        new = (nodes != askers[rows]) & ~self._all.contains(askers[rows], nodes)
        return rows[new], nodes[new]

    def describe(self) -> dict[str, str]:
        """Each protocol's negatives, in words."""
        held = self.held
        described = {
            "auc": f"{held.negatives.shape[1]:,} {'given' if held.given else 'uniform'} non-edges",
            "uniform": f"{len(held.candidates):,} fixed uniform nodes, known neighbours left out",
        }
        if len(self._ranked) < len(held):
            described["uniform"] += f", for {len(self._ranked):,} edges"
        if held.given:
            described["given"] = held.given.describe()
        if edges := len(np.unique(self._hard[0])):
            mean, hops = len(self._hard[0]) / edges, "three" if self.graph.bipartite else "two"
            described["hard"] = (
                f"{mean:,.0f} non-neighbours {hops} hops away on average, for {edges:,} edges"
            )
        if len(self._askers):
            described["all"] = (
                f"all {len(self.warm_nodes(-1)):,} warm nodes but known neighbours, for "
                f"{len(self._askers):,} nodes"
            )
        return described

    def judge(self, scorer: Scorer, ks: list[int]) -> dict:
        held = self.held
        positive, negative = scorer.pairs(*held.edges), scorer.pairs(*held.negatives)
        ranks = self._uniform_ranks(scorer, positive)
        found = separation(positive, negative)
        if len(ranks):
            uniform = estimates.ranking_metrics(ranks[self._ranked], ks)
            found |= {"mrr": uniform.pop("mrr")} | _named(uniform, "uniform")
        found |= against_given(lambda pairs: scorer.pairs(*pairs), held.given, ks)
        if len(self._hard[0]):
            found |= _named(
                estimates.ranking_metrics(self._hard_ranks(scorer, positive), ks), "hard"
            )
        cold, lists = separation(*(scorer.pairs(*pairs) for pairs in held.cold)), {}
        if len(self._askers):
            top = self._top(scorer, self._askers, ks)
            found, lists = found | self._retrieval(self._askers, top, ks), self._variety(top, ks)
        if len(self._cold_askers):
            cold |= self._retrieval(self._cold_askers, self._top(scorer, self._cold_askers, ks), ks)
        lower = np.minimum(*map(self._train.degrees_of, held.edges))
        return dict.fromkeys(["auc", "ap", "mrr"]) | reported(found) | lists | {
            "by_degree": by_degree(lower, positive, negative, lower, ranks),
            "cold": {"edges": held.cold.edges.shape[1], "auc": None, "ap": None} | reported(cold),
        }  # fmt: skip

    def _uniform_ranks(self, scorer: Scorer, positive: np.ndarray) -> np.ndarray:
        """NaN for an edge outside the sample."""
        ranks = np.full(len(self.held), np.nan)
        by_asker = self._ranked[np.argsort(self.held.edges[0, self._ranked])]
        for part in chunks(len(by_asker), 4096):
            edges = by_asker[part]
            askers, rows = np.unique(self.held.edges[0, edges], return_inverse=True)
            negative = scorer.matrix(askers, self.held.candidates).numpy()
            negative[self._known(askers)] = -np.inf
            ranks[edges] = estimates.ranks(positive[edges], negative[rows], TIE)
        return ranks

    def _hard_ranks(self, scorer: Scorer, positive: np.ndarray) -> np.ndarray:
        """Ranks of the edges that have a hard negative."""
        edges, nodes = self._hard
        negative = scorer.pairs(self.held.edges[0, edges], nodes)
        beaten_by = estimates.ranks(positive[edges], negative[:, None], TIE) - 1
        return 1 + np.bincount(edges, beaten_by)[np.unique(edges)]

    def known_before(self, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Neighbours by any edge but those being judged."""
        rows, neighbours = self._all.neighbours(nodes)
        known = ~self.are_targets(nodes[rows], neighbours)
        return rows[known], neighbours[known]

    def are_targets(self, src: np.ndarray, dst: np.ndarray) -> np.ndarray:
        return locate(self._targets, pack(src, dst)) >= 0

    def recall(self, scorer: Scorer, k: int) -> float:
        """`judge`'s Recall@k of warm nodes, with no other work."""
        top = self._top(scorer, self._askers, [k])
        return self._retrieval(self._askers, top, [k])[f"recall@{k}_all"].value

    def _top(self, scorer: Scorer, askers: np.ndarray, ks: list[int]) -> Top:
        return scorer.top(askers, self.warm_nodes(-1), self.known_before, max(ks))

    def _retrieval(self, askers: np.ndarray, top: Top, ks: list[int]) -> dict[str, Estimate]:
        hits = self.are_targets(askers.repeat(top.nodes.shape[1]), top.nodes.ravel())
        first, last = self._targets.searchsorted([askers << 32, (askers + 1) << 32])
        return _named(
            estimates.retrieval_metrics(hits.reshape(top.nodes.shape), last - first, ks), "all"
        )

    def _variety(self, top: Top, ks: list[int]) -> dict[str, float]:
        """The share of the catalogue that the lists hold, and their nodes' mean training degree."""
        found, catalogue = {}, len(self.warm_nodes(-1))
        for k in ks:
            nodes = top.nodes[:, :k][top.scores[:, :k] > -np.inf]
            found[f"coverage@{k}"] = len(sorted_set(nodes)) / catalogue
            found[f"popularity@{k}"] = float(
                self._train.degrees_of(nodes).sum() / max(1, len(nodes))
            )
        return found


def by_degree(
    degrees: np.ndarray,
    positive: np.ndarray,
    negative: np.ndarray,
    ranked_degrees: np.ndarray,
    ranks: np.ndarray,
) -> list[dict]:
    """By the lower training degree of an edge's two ends, against the same negatives."""
    bands = []
    for low, high in zip(DEGREE_BANDS, (*DEGREE_BANDS[1:], np.inf), strict=True):
        if (inside := (low <= degrees) & (degrees < high)).any():
            name = {low + 1: f"{low}", np.inf: f"{low}+"}.get(high, f"{low}–{high - 1}")
            ranked = ranks[(low <= ranked_degrees) & (ranked_degrees < high) & ~np.isnan(ranks)]
            found = {"mrr": estimates.mean(1 / ranked)} if len(ranked) else {}
            if len(negative):
                found["auc"] = estimates.auc(positive[inside], negative)
            bands.append({"degree": name, "edges": int(inside.sum())} | reported(found))
    return bands


def separation(positive: np.ndarray, negative: np.ndarray) -> dict[str, Estimate]:
    if not (len(positive) and len(negative)):
        return {}
    return {
        "auc": estimates.auc(positive, negative),
        "ap": estimates.average_precision(positive, negative),
    }


def against_given(
    scores: Callable[[np.ndarray], np.ndarray], given: Contest | None, ks: list[int]
) -> dict[str, Estimate]:
    if not (given and given.edges.size and given.negatives.size):
        return {}
    positive, negative = (scores(pairs.reshape(len(pairs), -1)) for pairs in given)
    if given.negatives.ndim == 2:
        relations = [pairs[2] if len(pairs) == 3 else 0 for pairs in given]
        return _named(estimates.pooled_ranking_metrics(positive, negative, ks, relations), "given")
    ranks = estimates.ranks(positive, negative.reshape(len(positive), -1))
    return _named(estimates.ranking_metrics(ranks, ks), "given")


def _named(found: dict[str, Estimate], protocol: str) -> dict[str, Estimate]:
    return {f"{name}_{protocol}": estimate for name, estimate in found.items()}


def reported(found: dict[str, Estimate]) -> dict:
    intervals = {name: [estimate.low, estimate.high] for name, estimate in found.items()}
    return {name: estimate.value for name, estimate in found.items()} | {"ci95": intervals}

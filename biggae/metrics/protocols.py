"""What test edges are compared with. Every scorer meets the same pairs."""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from biggae.graph import Etypes, Graph, Nodes, Schema, pack, sorted_set, unpack
from biggae.metrics import estimates
from biggae.metrics.estimates import Estimate, reported
from biggae.metrics.heldout import Comparison, HeldOut, sample_of
from biggae.metrics.next_events import NextEvents
from biggae.metrics.ranks import TIE, FilteredRanks
from biggae.metrics.targets import Targets
from biggae.metrics.team import ALONE, Team
from biggae.scoring import Scorer, Top

HARD_EDGES = 1000
HARD_WALKS = 1000
RETRIEVAL_SCORES = 4_000_000_000  # sets how many nodes are searched for, within the next bounds
RETRIEVAL_QUERIES = (4000, 10_000)  # at the least, two scorers that are 2% apart can be told apart
DEGREE_BANDS = (1, 2, 4, 8, 16, 64)
RELATION_HITS = [1, 3, 10]
# How many scores the ranks may take. Past that, a sample of the edges is ranked.
RANKED_SCORES, COSTLY_RANKED_SCORES, COSTLY_RANKED_EDGES = 4_000_000_000, 20_000_000, 2000

ByQuery = dict[str, np.ndarray]


class Judged(NamedTuple):
    figures: dict[str, Any]
    by_query: ByQuery  # the figures among all nodes, before their mean is taken

    def gain_over(self, other: "Judged") -> dict[str, Any]:
        pairs = ((key, values, other.by_query[key]) for key, values in self.by_query.items())
        return reported({key: estimates.difference(*both) for key, *both in pairs})


class Protocols:
    def __init__(
        self, graph: Graph, held: HeldOut, costly: bool = False, team: Team = ALONE
    ) -> None:
        """A `costly` scorer takes microseconds a pair."""
        self.schema, self.held, self._team = graph.schema, held, team
        self._all, self._train = graph.adjacency("all"), graph.adjacency("train")
        self._not_offered = graph.not_offered("all")
        limits = (COSTLY_RANKED_SCORES, COSTLY_RANKED_EDGES) if costly else (RANKED_SCORES, 2**62)
        self.ranks = FilteredRanks.of(graph, held, *limits, team=team)
        self.targets = Targets(self.schema, held.all_edges, self._train.degrees > 0)
        self._allowed, none = graph.warm_candidates(), np.empty(0, np.int64)
        self._catalogue = self._allowed.of(self.targets.nodes, self.targets.etypes)
        self._hard, self._queries, self._cold_queries = (none, none), none, none
        self._graph, self._next = graph, NextEvents(graph, held.all_edges[:, :0], team)

    def add_costly(self) -> None:
        """Also draw hard negatives, and the queries to search the whole graph for."""
        train, rng, edges = self._train, np.random.default_rng(0), self.held.warm.edges
        sample = sample_of(edges.shape[1], HARD_EDGES)
        src, _, etypes = edges[:, sample]
        rows = np.repeat(np.flatnonzero(train.degrees_of(src)), HARD_WALKS)
        ends, across = train.walk(src[rows], 2, rng), self.schema.is_across(etypes[rows])
        ends[across] = train.walk(ends[across], 1, rng)  # as near as a new edge can be
        rows, nodes = unpack(sorted_set(pack(rows, ends)))
        new = (nodes != src[rows]) & ~self._all.contains(src[rows], nodes, etypes[rows])
        new &= self._allowed.allows(src[rows], nodes, etypes[rows])
        self._hard = sample[rows[new]], nodes[new]  # an edge's position, and one of its negatives

        count = retrieval_queries(self.schema)
        if self.held.times is not None:
            first = self.held.first(self._graph, 1)
            first = first[:, sample_of(first.shape[1], count)]
            self._next = NextEvents(self._graph, first, self._team)
        warm = train.degrees_of(self.targets.nodes) > 0
        self._queries, self._cold_queries = (
            self.targets.by_etype(queries[sample_of(len(queries), count)])
            for queries in map(np.flatnonzero, (warm, ~warm))
        )

    def describe(self) -> dict[str, Any]:
        """The number of edges that the figures are of, and each protocol's negatives in words."""
        held, ranked = self.held, self.ranks.edges.shape[1]
        edges, negatives = (pairs.shape[1] for pairs in held.warm)
        drawn = "given non-edges" if held.given is not None else "uniform non-edges"
        if self.schema.relations and held.given is None:
            drawn = "non-edges that the same relations could take"
        own = [" type"] * self.schema.has_ntypes + [" group"] * (self._allowed.groups is not None)
        own_kind = f" of the right{' and'.join(own)}" * bool(own)
        found = {"auc": f"{negatives:,} {drawn}"}
        if self.ranks.both_ends:
            found["auc"] += f", for {edges:,} edges"
            edges, one_way = held.all_edges.shape[1], held.direction.edges.shape[1]
            found["direction"] = f"their reverses, for {one_way:,} edges that run one way"
            rivals = f"all nodes{own_kind} but known answers"
            found["filtered"] = f"{rivals}, at both ends, for {ranked:,} edges"
        else:
            fixed = f"{len(held.candidates):,} fixed uniform nodes"
            rivals = f"all warm nodes{own_kind}" if own else fixed
            found["uniform"] = f"{rivals}, known neighbours left out"
            found["uniform"] += f", for {ranked:,} edges" * (ranked < edges)
        if held.given is not None:
            (_, count), (*inner, each) = (pairs.shape for pairs in held.given)
            form = "per edge" if inner[1:] else "non-edges"
            found["given"] = f"{each:,} given {form}, for all {count:,} edges"
        if count := len(np.unique(self._hard[0])):
            across = set(self.schema.is_across(held.warm.edges[2]).tolist())
            mean = len(self._hard[0]) / count
            hops = " or ".join(["two", "three"][n] for n in sorted(across))
            away = f"{mean:,.0f} non-neighbours {hops} hops away on average"
            found["hard"] = f"{away}, for {count:,} edges"
        if count := len(self._queries):
            warm = f"warm nodes{own_kind}" if own else f"{len(self._catalogue):,} warm nodes"
            warm += " but known neighbours" * (not self._graph.repeats)
            found["all"] = f"all {warm}, for {count:,} queries"
        return {"edges": edges, "negatives": found | self._next.describe()}

    def judge(self, scorer: Scorer, ks: list[int]) -> Judged:
        held, ranks = self.held, self.ranks(scorer)
        found = separation(*(scores := held.warm.scores(scorer)))
        if held.direction:
            found["auc_direction"] = estimates.auc(*held.direction.scores(scorer))
        if ranks.size and self.ranks.both_ends:
            found |= estimates.ranking_metrics(ranks, sorted({*RELATION_HITS, *ks}))
        elif ranks.size:
            uniform = estimates.ranking_metrics(ranks, ks)
            found |= {"mrr": uniform.pop("mrr")} | _named(uniform, "uniform")
        if held.given:
            found |= _named(against_given(scorer, held.given, ks), "given")
        if len(self._hard[0]):
            found |= _named(estimates.ranking_metrics(self._hard_ranks(scorer), ks), "hard")
        cold, variety, by_query = separation(*held.cold.scores(scorer)), {}, ByQuery()
        if len(self._queries):
            by_query, top = self._retrieval(scorer, self._queries, ks)
            found, variety = found | _means(by_query), self._variety(top, ks)
        if len(self._cold_queries):
            cold |= _means(self._retrieval(scorer, self._cold_queries, ks)[0])
        found |= _means(of_next := self._next(scorer, ks))
        figures = dict.fromkeys(["auc", "ap", "mrr"]) | reported(found) | variety | {
            "by_relation": self._by_relation(ranks, scores, by_query),
            "by_degree": self._by_degree(scores[0], scores[1], ranks),
            "cold": {"edges": held.cold.edges.shape[1], "auc": None, "ap": None} | reported(cold),
        }  # fmt: skip
        return Judged(figures, by_query | of_next)

    def known_before(self, nodes: Nodes, etypes: Etypes) -> tuple[np.ndarray, np.ndarray]:
        """Neighbours by any edge but those being judged. With --repeats, none."""
        etypes = np.broadcast_to(etypes, len(nodes))
        rows, neighbours = self._not_offered.neighbours(nodes, etypes)
        known = ~self.targets.contains(nodes[rows], neighbours, etypes[rows])
        return rows[known], neighbours[known]

    def recall(self, scorer: Scorer, k: int) -> float:
        """`judge`'s Recall@k of warm nodes, with no other work."""
        return float(self._retrieval(scorer, self._queries, [k])[0][f"recall@{k}_all"].mean())

    def _hard_ranks(self, scorer: Scorer) -> np.ndarray:
        """Ranks of the edges that have a hard negative."""
        (places, nodes), edges = self._hard, self.held.warm.edges
        negative = scorer.pairs(edges[0, places], nodes, edges[2, places])
        beaten_by = estimates.ranks(scorer.pairs(*edges)[places], negative[:, None], TIE) - 1
        return 1 + np.bincount(places, beaten_by)[np.unique(places)]

    def _retrieval(self, scorer: Scorer, queries: Nodes, ks: list[int]) -> tuple[ByQuery, Top]:
        own = queries[self._team.share(len(queries))]
        nodes, etypes = self.targets.nodes[own], self.targets.etypes[own]
        top = scorer.top_among(nodes, self._allowed, self.known_before, max(ks), etypes)
        top = Top(*map(self._team.joined, top))
        hits, counts = self.targets.hits(queries, top.nodes), self.targets.counts[queries]
        return _named(estimates.retrieval_metrics(hits, counts, ks), "all"), top

    def _variety(self, top: Top, ks: list[int]) -> dict[str, float]:
        """The share of the catalogue that the lists hold, and their nodes' mean training degree."""
        found = {}
        for k in ks:
            nodes = top.nodes[:, :k][top.scores[:, :k] > -np.inf]
            found[f"coverage@{k}"] = len(sorted_set(nodes)) / max(1, len(self._catalogue))
            found[f"popularity@{k}"] = int(self._train.degrees_of(nodes).sum()) / max(1, len(nodes))
        return found

    def _by_relation(
        self, ranks: np.ndarray, scores: list[np.ndarray], by_query: ByQuery
    ) -> list[dict]:
        schema, found = self.schema, []
        etypes = [pairs[2] for pairs in (self.ranks.edges, *self.held.warm)]
        etypes.append(self.targets.etypes[self._queries])
        for number, name in enumerate(schema.relations):
            ranked, *compared, asked = (schema.edge_type(own) == number for own in etypes)
            if ranked.any():
                figures = estimates.ranking_metrics(ranks[:, ranked], RELATION_HITS)
                figures |= separation(*map(np.compress, compared, scores))
                figures |= _means({key: v[asked] for key, v in by_query.items() if asked.any()})
                src, _, dst = schema.triplets[number]
                ends = {"src_type": src, "dst_type": dst} if schema.has_ntypes else {}
                row = {"relation": name, **ends, "edges": int(ranked.sum())}
                found.append(row | reported(figures))
        return found

    def _by_degree(
        self, positive: np.ndarray, negative: np.ndarray, ranks: np.ndarray
    ) -> list[dict]:
        """By the lower training degree of an edge's two ends, against the same negatives."""
        bands, groups = [], (self.held.warm.edges, self.ranks.edges)
        degrees = [self._train.degrees_of(edges[:2]).min(axis=0) for edges in groups]
        for low, high in pairwise([*DEGREE_BANDS, np.inf]):
            inside, ranked = ((low <= lower) & (lower < high) for lower in degrees)
            if inside.any():
                name = {low + 1: f"{low}", np.inf: f"{low}+"}.get(high, f"{low}–{high - 1}")
                inverse = 1 / ranks[:, ranked].ravel()
                found = {"mrr": estimates.mean(inverse)} if len(inverse) else {}
                if len(negative):
                    found["auc"] = estimates.auc(positive[inside], negative)
                bands.append({"degree": name, "edges": int(inside.sum())} | reported(found))
        return bands


def retrieval_queries(schema: Schema) -> int:
    return int(np.clip(RETRIEVAL_SCORES // len(schema.dst), *RETRIEVAL_QUERIES))


def separation(positive: np.ndarray, negative: np.ndarray) -> dict[str, Estimate]:
    if not (len(positive) and len(negative)):
        return {}
    precision = estimates.average_precision(positive, negative)
    return {"auc": estimates.auc(positive, negative), "ap": precision}


def against_given(scorer: Scorer, given: Comparison, ks: list[int]) -> dict[str, Estimate]:
    positive, negative = (scorer.pairs(*pairs.reshape(3, -1)) for pairs in given)
    if given.negatives.ndim == 2:
        return estimates.pooled_ranking_metrics(positive, negative, ks, [p[2] for p in given])
    ranks = estimates.ranks(positive, negative.reshape(len(positive), -1))
    return estimates.ranking_metrics(ranks, ks)


def _means(by_query: ByQuery) -> dict[str, Estimate]:
    return {name: estimates.mean(values) for name, values in by_query.items()}


def _named(found: dict[str, Any], protocol: str) -> dict[str, Any]:
    return {f"{name}_{protocol}": estimate for name, estimate in found.items()}

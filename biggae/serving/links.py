"""New links: each node's best, and the best of the whole graph."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np

from biggae.console import log, progress
from biggae.graph import Nodes, pack
from biggae.graph.candidates import by_group
from biggae.io.spill import chunks
from biggae.scoring import ApproximateSearch, DotScorer, Excluded, ModelScorer, Top

EXACT_TO_SCORES = 50_000**2
FEW_QUERIES = 8
# The best pairs of all are close ones. Tuned for every node's recall, FAISS would scan most of its
# lists where the vectors are noise, as a star's leaves are.
OVERALL_LISTS = 12
TIE = 1e-5  # a pair that can at best tie with the last one is not looked for
RESULTS_AT_ONCE = 1 << 18


class Links(NamedTuple):
    src: np.ndarray
    dst: np.ndarray
    scores: np.ndarray

    def at(self, places: np.ndarray) -> "Links":
        return Links(*(column[places] for column in self))

    @staticmethod
    def of(queries: Nodes, top: Top) -> "Links":
        real = top.scores > -np.inf
        return Links(np.repeat(queries, real.sum(axis=1)), top.nodes[real], top.scores[real])

    @staticmethod
    def joined(parts: "list[Links]") -> "Links":
        none = Links(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, np.float32))
        return Links(*map(np.concatenate, zip(none, *parts, strict=True)))


class LinkSearch:
    """Exact search, or FAISS where that would take long. `recall` is the lowest it measured."""

    def __init__(
        self,
        scorer: ModelScorer,
        excluded: Excluded,
        etype: int = 0,
        exact: bool = False,
        groups: np.ndarray | None = None,
    ) -> None:
        """`groups` has that of each node and query, with --within."""
        self.scorer, self.etype, self._exact, self.groups = scorer, etype, exact, groups
        self.retriever = scorer.first_stage.retriever(etype)
        self.excluded: Excluded = lambda queries, _: excluded(queries, etype)
        self.recall: float | None = None
        self.shortlisted = False  # whether a second stage saw only some candidates

    def top(
        self, queries: Nodes, candidates: Nodes, k: int, most_lists: int | None = None
    ) -> Iterator[Links]:
        """Each query's k best links, best first. With groups, the queries come group by group."""
        found, count = self._by_group(queries, candidates, k, most_lists), 0
        if len(queries) <= FEW_QUERIES:  # a bar would cost more than the search
            yield Links.joined([Links.of(*part) for part in found])
            return
        waiting: list[Links] = []
        with progress("search", len(queries), "nodes") as bar:
            for nodes, top in found:
                waiting.append(Links.of(nodes, top))
                bar.update(len(nodes))
                if (count := count + top.nodes.size) >= RESULTS_AT_ONCE // 8:
                    yield Links.joined(waiting)
                    waiting, count = [], 0
        yield Links.joined(waiting)

    def _by_group(
        self, queries: Nodes, candidates: Nodes, k: int, most_lists: int | None
    ) -> Iterator[tuple[Nodes, Top]]:
        if self.groups is None:
            yield from self._in_chunks(queries, candidates, k, most_lists)
            return
        for places, nodes in by_group(self.groups, queries, candidates):
            yield from self._in_chunks(queries[places], nodes, k, most_lists)

    def _in_chunks(
        self, queries: Nodes, candidates: Nodes, k: int, most_lists: int | None
    ) -> Iterator[tuple[Nodes, Top]]:
        k, scorer = min(k, len(candidates)), self.scorer
        fetched = scorer.shortlist(k, len(candidates))
        self.shortlisted |= scorer is not scorer.first_stage and fetched < len(candidates)
        retrieve = self._approximate(queries, candidates, fetched, most_lists, k) or partial(
            self.retriever.top, candidates=candidates, excluded=self.excluded, k=fetched
        )
        at_once = max(1 + (1 << 22) // max(fetched, 4096), RESULTS_AT_ONCE // max(fetched, 16))
        for nodes in map(queries.__getitem__, chunks(len(queries), at_once)):
            top = scorer.rerank(retrieve(nodes), nodes, candidates, self.excluded, k, self.etype)
            yield nodes, top

    def _approximate(
        self, queries: Nodes, candidates: Nodes, k: int, most_lists: int | None, judged: int
    ) -> ApproximateSearch | None:
        dot, few = self.retriever, len(queries) * len(candidates) <= EXACT_TO_SCORES
        if self._exact or few or dot.device.type != "cpu" or not isinstance(dot, DotScorer):
            return None
        if find_spec("faiss") is None:
            log.warning("searching exactly, which is slow at this size; install faiss-cpu")
            return None
        search = ApproximateSearch(dot, queries, candidates, self.excluded, k, most_lists, judged)
        log.info(
            f"FAISS searches {search.share_searched:.1%} of its index: recall {search.recall:.3f} "
            f"against exact search on {search.sampled:,} nodes"
        )
        self.recall = min(search.recall, self.recall or 1)
        return search

    def overall(self, queries: Nodes, candidates: Nodes, count: int, symmetric: bool) -> Links:
        """The `count` best distinct pairs, best first."""
        keep = partial(best_distinct, count=count, symmetric=symmetric)
        dot = self.retriever
        if self.scorer is not self.scorer.first_stage or not isinstance(dot, DotScorer):
            return self._overall(queries, candidates, count, keep)
        # No score exceeds the product of two norms, so the longest vectors rule most nodes out.
        norms = dot.bounds()[queries], dot.bounds(dot.z)[candidates]
        longest = queries[np.argsort(-norms[0])[:2000]], candidates[np.argsort(-norms[1])[:2000]]
        best = self._overall(np.sort(longest[0]), np.sort(longest[1]), count, keep)
        if len(longest[0]) == len(queries) and len(longest[1]) == len(candidates):
            return best
        bar = best.scores[-1] + TIE * abs(best.scores[-1]) if len(best.scores) == count else -np.inf
        left = queries[norms[0] * norms[1].max() > bar], candidates[norms[1] * norms[0].max() > bar]
        return keep(Links.joined([best, self._overall(*left, count, keep)]))

    def _overall(
        self, queries: Nodes, candidates: Nodes, count: int, keep: Callable[[Links], Links]
    ) -> Links:
        best, k = Links.joined([]), min(10, count)
        while len(queries) and len(candidates):
            lowest = np.full(len(self.retriever.z), -np.inf, np.float32)
            for links in self.top(queries, candidates, k, OVERALL_LISTS):
                full = np.flatnonzero(link_ranks(links) == k)
                lowest[links.src[full]] = links.scores[full]
                best = keep(Links.joined([best, links]))
            if k >= min(count, len(candidates)):
                break
            # A query whose k-th link made the list may have more that would.
            bar = best.scores[-1] if len(best.scores) == count else -np.inf
            queries, k = queries[lowest[queries] > bar], 4 * k
        return best


def link_ranks(links: Links) -> np.ndarray:
    """Each link's place, from 1, among those of its query."""
    places = np.arange(len(links.src))
    starts = np.where(np.diff(links.src, prepend=-1) != 0, places, 0)
    return places - np.maximum.accumulate(starts) + 1


def best_distinct(links: Links, symmetric: bool, count: int | None = None) -> Links:
    """Each link once, and the best first. A symmetric one has its lower node first."""
    if symmetric:
        links = Links(np.minimum(*links[:2]), np.maximum(*links[:2]), links.scores)
    links = links.at(np.unique(pack(links.src, links.dst), return_index=True)[1])
    return links.at(np.argsort(-links.scores, kind="stable")[:count])

"""New links: each node's best, and the best of the whole graph."""

from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np

from biggae.console import progress, say, warn
from biggae.graph.pairs import pack_unordered
from biggae.io.spill import chunks
from biggae.ops.approximate import ApproximateSearch
from biggae.ops.search import InnerProduct, Known, Searchable, Top

EXACT_TO_SCORES = 50_000**2
FEW_ASKERS = 8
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
    def of(askers: np.ndarray, top: Top) -> "Links":
        real = top.scores > -np.inf
        return Links(np.repeat(askers, real.sum(axis=1)), top.nodes[real], top.scores[real])

    @staticmethod
    def joined(parts: "list[Links]") -> "Links":
        none = Links(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, np.float32))
        return Links(*map(np.concatenate, zip(none, *parts, strict=True)))


class LinkSearch:
    """Exact search, or FAISS where that would take long. `recall` is the lowest it measured."""

    def __init__(self, scorer: Searchable, known: Known, exact: bool = False) -> None:
        self.scorer, self.z, self.known, self._exact = scorer, scorer.retriever.z, known, exact
        self.recall: float | None = None
        self.shortlisted = False  # whether a second stage saw only some candidates

    def top(
        self, askers: np.ndarray, candidates: np.ndarray, k: int, most_lists: int | None = None
    ) -> Iterator[Links]:
        """Each asker's k best links, best first."""
        k, scorer = min(k, len(candidates)), self.scorer
        fetched = scorer.shortlist(k, len(candidates))
        self.shortlisted |= scorer is not scorer.retriever and fetched < len(candidates)
        retrieve = self._approximate(askers, candidates, fetched, most_lists, k) or partial(
            scorer.retriever.top, candidates=candidates, known=self.known, k=fetched
        )

        def search(asking: np.ndarray) -> Top:
            return scorer.rerank(asking, retrieve(asking), candidates, self.known, k)

        if len(askers) <= FEW_ASKERS:  # a bar would cost more than the search
            yield Links.of(askers, search(askers))
            return
        with progress("search", len(askers), "nodes") as bar:
            for part in chunks(
                len(askers),
                max(1 + (1 << 22) // max(fetched, 4096), RESULTS_AT_ONCE // max(fetched, 16)),
            ):
                yield Links.of(askers[part], search(askers[part]))
                bar.update(part.stop - part.start)

    def _approximate(
        self,
        askers: np.ndarray,
        candidates: np.ndarray,
        k: int,
        most_lists: int | None,
        judged: int,
    ) -> ApproximateSearch | None:
        on_gpu = self.scorer.retriever.device.type != "cpu"
        if self._exact or on_gpu or len(askers) * len(candidates) <= EXACT_TO_SCORES:
            return None
        if find_spec("faiss") is None:
            warn("searching exactly, which is slow at this size; install faiss-cpu")
            return None
        search = ApproximateSearch(
            self.scorer.retriever, askers, candidates, self.known, k, most_lists, judged
        )
        say(
            f"FAISS searches {search.share_searched:.1%} of its index: recall {search.recall:.3f} "
            f"against exact search on {search.sampled:,} nodes"
        )
        self.recall = min(search.recall, self.recall or 1)
        return search

    def overall(self, askers: np.ndarray, candidates: np.ndarray, count: int) -> Links:
        """The `count` best distinct pairs, best first."""
        if not isinstance(self.scorer, InnerProduct):
            return self._overall(askers, candidates, count)
        # No score exceeds the product of two norms, so the longest vectors rule most nodes out.
        norms = self.scorer.bounds()
        longest = [
            np.sort(nodes[np.argsort(-norms[nodes])[:2000]]) for nodes in (askers, candidates)
        ]
        best = self._overall(longest[0], longest[1], count)
        if len(longest[0]) == len(askers) and len(longest[1]) == len(candidates):
            return best
        bar = best.scores[-1] + TIE * abs(best.scores[-1]) if len(best.scores) == count else -np.inf
        askers, candidates = (
            own[norms[own] * norms[other].max() > bar]
            for own, other in ((askers, candidates), (candidates, askers))
        )
        return best_distinct(Links.joined([best, self._overall(askers, candidates, count)]), count)

    def _overall(self, askers: np.ndarray, candidates: np.ndarray, count: int) -> Links:
        best, k = Links.joined([]), min(10, count)
        while len(askers) and len(candidates):
            lowest = np.full(len(self.z), -np.inf, np.float32)
            for links in self.top(askers, candidates, k, OVERALL_LISTS):
                full = np.flatnonzero(link_ranks(links) == k)
                lowest[links.src[full]] = links.scores[full]
                best = best_distinct(Links.joined([best, links]), count)
            if k >= min(count, len(candidates)):
                break
            # An asker whose k-th link made the list may have more that would.
            bar = best.scores[-1] if len(best.scores) == count else -np.inf
            askers, k = askers[lowest[askers] > bar], 4 * k
        return best


def link_ranks(links: Links) -> np.ndarray:
    """Each link's place, from 1, among those of its asker."""
    places = np.arange(len(links.src))
    starts = np.where(np.diff(links.src, prepend=-1) != 0, places, 0)
    return places - np.maximum.accumulate(starts) + 1


def best_distinct(links: Links, count: int | None = None) -> Links:
    """Each pair once, with its lower node first, and the best first."""
    links = links.at(np.unique(pack_unordered(links.src, links.dst), return_index=True)[1])
    links = Links(np.minimum(links.src, links.dst), np.maximum(links.src, links.dst), links.scores)
    return links.at(np.argsort(-links.scores, kind="stable")[:count])

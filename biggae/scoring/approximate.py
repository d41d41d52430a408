"""Top-k search through a FAISS index, tuned and measured against exact search."""

import math

import numpy as np

from biggae.graph import Nodes, pack
from biggae.io.spill import chunks
from biggae.scoring.base import Excluded, Top
from biggae.scoring.dot import DotScorer

TARGET_RECALL = 0.97
SAMPLE = 1000
LONGEST_PER_ROOT = 8  # of n candidates, this many times √n bypass the index
MOST_FETCHED = 512  # a query with more neighbours to skip than this is searched exactly


class ApproximateSearch:
    def __init__(
        self,
        retriever: DotScorer,
        queries: Nodes,
        candidates: Nodes,
        excluded: Excluded,
        k: int,
        most_lists: int | None = None,
        judged: int | None = None,
    ) -> None:
        """Recall is of the best `judged`, where the k are only a second stage's shortlist."""
        import faiss

        self._retriever = retriever
        self._candidates = candidates
        self._excluded = excluded
        self._k = k
        z = retriever.z
        # The longest vectors, those of hubs, are near the top for queries in every direction, and
        # an index would miss them in its distant lists. They are searched exactly.
        by_length = candidates[np.argsort(-z.norm(dim=1).numpy()[candidates], kind="stable")]
        longest = round(min(LONGEST_PER_ROOT * math.sqrt(len(candidates)), len(candidates) / 10))
        self._longest, self._indexed = map(np.sort, np.split(by_length, [longest]))
        vectors = z.numpy()[self._indexed]
        # A shift of all candidates changes no ranking, and centred ones cluster by direction.
        self._centre = vectors.mean(axis=0)
        vectors -= self._centre
        lists = max(1, min(round(2 * math.sqrt(len(vectors))), len(vectors) // 40))
        width = z.shape[1]
        self._index = faiss.IndexIVFFlat(
            faiss.IndexFlatIP(width), width, lists, faiss.METRIC_INNER_PRODUCT
        )
        self._index.cp.max_points_per_centroid = 64
        self._index.train(vectors)
        self._index.add(vectors)

        sample = np.random.default_rng(0).permutation(queries)[: 2 * SAMPLE]
        tuning, fresh = sample[::2], sample[1::2]
        self._judged = judged or k
        truth = self._exact(tuning)
        self._index.nprobe = 2
        most = min(lists, most_lists or lists)
        while self._recall(tuning, truth) < TARGET_RECALL and self._index.nprobe < most:
            self._index.nprobe = min(most, math.ceil(1.5 * self._index.nprobe))
        self.recall = self._recall(fresh, self._exact(fresh))
        self.sampled = len(fresh)
        self.share_searched = min(1, self._index.nprobe / lists)

    def __call__(self, queries: Nodes) -> Top:
        k = self._k
        shape = len(queries), k
        found = Top(np.zeros(shape, np.int64), np.full(shape, -np.inf, np.float32))
        skipped = np.bincount(self._excluded(queries, 0)[0], minlength=len(queries)) + 1
        fetch = 2 ** np.ceil(np.log2(k + skipped)).astype(int)
        for count in np.unique(fetch[fetch <= max(MOST_FETCHED, 4 * k)]):
            group = np.flatnonzero(fetch == count)
            for part in chunks(len(group), 16_384):
                rows = group[part]
                found.nodes[rows], found.scores[rows] = self._fetch(queries[rows], int(count))
        short = np.flatnonzero(found.scores[:, -1] == -np.inf)
        found.nodes[short], found.scores[short] = self._exact(queries[short])
        return found

    def _fetch(self, queries: Nodes, count: int) -> Top:
        vectors = self._retriever.query_vectors(queries)
        scores, places = self._index.search(vectors, count)
        nodes = self._indexed[places]
        keys = pack(np.broadcast_to(np.arange(len(queries))[:, None], nodes.shape), nodes)
        skipped = np.isin(keys, pack(*self._excluded(queries, 0)))
        skipped |= (places < 0) | (nodes == queries[:, None])
        scores = np.where(skipped, -np.inf, scores + (vectors @ self._centre)[:, None])
        hubs = self._retriever.top(queries, self._longest, self._excluded, self._k)
        nodes, scores = np.hstack([nodes, hubs.nodes]), np.hstack([scores, hubs.scores])
        order = np.argsort(-scores, axis=1, kind="stable")[:, : self._k]
        return Top(np.take_along_axis(nodes, order, 1), np.take_along_axis(scores, order, 1))

    def _exact(self, queries: Nodes) -> Top:
        return self._retriever.top(queries, self._candidates, self._excluded, self._k)

    def _recall(self, queries: Nodes, truth: Top) -> float:
        """The share of the exact results that it finds. A node that ties with one counts as it."""
        found, truth = (Top(*(a[:, : self._judged] for a in top)) for top in (self(queries), truth))
        same = (found.nodes[:, :, None] == truth.nodes[:, None, :]).any(axis=2)
        return float((same | (found.scores >= truth.scores[:, -1:])).mean())

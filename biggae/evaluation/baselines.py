"""Ways to score a pair that need no training."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from biggae.graph import Adjacency, Etypes, Graph, Nodes, NodeType
from biggae.io.spill import chunks
from biggae.kernels import in_threads, sum_over_common
from biggae.rerank.profiles import LENGTH, most_similar, row_norms
from biggae.rerank.walks import END
from biggae.scoring import DotScorer, Scorer, degree_baselines

DENSE_FROM = 0.05  # the share of non-zeros at which a dense product is quicker


def heuristics(graph: Graph) -> Iterator[tuple[str, Scorer]]:
    train, schema = graph.adjacency("train"), graph.schema
    if schema.has_etypes:
        yield from degree_baselines(graph.etype_degrees("train")).items()
        return
    if schema.bipartite:  # nodes of two types share no neighbour
        yield "item_neighbours", ItemNeighbours(train, schema.dst)
    else:
        yield "adamic_adar", AdamicAdar(train)
    yield "preferential_attachment", preferential_attachment(train)


def preferential_attachment(train: Adjacency) -> DotScorer:
    """The product of the degrees. Any query, even one without an edge, gets the most popular."""
    return DotScorer(torch.from_numpy(train.degrees.astype(np.float32).clip(min=0.5))[:, None])


class ItemNeighbours(Scorer):
    """The summed cosines of those among an item's most similar that the query has."""

    def __init__(self, train: Adjacency, items: NodeType) -> None:
        self._train, self._first = train, items.start
        norms = row_norms(train, train)
        self._similar = np.empty((len(items), LENGTH), np.int32)
        self._cosines = np.empty((len(items), LENGTH), np.float32)

        def fill(at: slice) -> None:
            chunk = slice(items.start + at.start, items.start + at.stop)
            found = most_similar(train, norms, train.chunk(chunk), np.r_[chunk])
            self._similar[at], self._cosines[at] = np.where(found[0] == END, 0, found[0]), found[1]

        in_threads(fill, len(items), max(256, len(items) // 64))

    def pairs(self, src: Nodes, dst: Nodes, etypes: Etypes = 0) -> np.ndarray:
        scores = np.zeros(len(src), np.float32)
        order = np.argsort(src)
        for part in map(order.__getitem__, chunks(len(src), 1 << 15)):
            queries, places = np.unique(src[part], return_inverse=True)
            rows = dst[part] - self._first
            owned = self._train.rows(queries)[places.repeat(LENGTH), self._similar[rows].ravel()]
            scores[part] = (self._cosines[rows] * owned.reshape(-1, LENGTH)).sum(
                axis=1, dtype=np.float64
            )
        return scores

    def matrix(self, queries: Nodes, candidates: Nodes, etypes: Etypes = 0) -> Tensor:
        from scipy.sparse import csr_array

        rows, offsets = candidates - self._first, np.arange(len(candidates) + 1) * LENGTH
        entries = self._cosines[rows].ravel().astype(float), self._similar[rows].ravel(), offsets
        votes = csr_array(entries, (len(rows), self._train.num_nodes))
        return torch.from_numpy((self._train.rows(queries) @ votes.T).astype(np.float32).toarray())


class AdamicAdar(Scorer):
    """The sum of 1 / log degree over shared neighbours."""

    def __init__(self, train: Adjacency) -> None:
        self._train = train
        self._rarity = (1 / np.log(train.degrees.clip(min=2))).astype(np.float32)

    def pairs(self, src: Nodes, dst: Nodes, etypes: Etypes = 0) -> np.ndarray:
        return sum_over_common(self._train, self._rarity, src, dst).astype(np.float32)

    def matrix(self, queries: Nodes, candidates: Nodes, etypes: Etypes = 0) -> Tensor:
        from scipy.sparse import csr_array

        # Only the queries' neighbours can be shared, so the product is as narrow as they are few.
        rows, neighbours = self._train.neighbours(queries)
        middle, columns = np.unique(neighbours, return_inverse=True)
        first = csr_array((self._rarity[neighbours], (rows, columns)), (len(queries), len(middle)))
        second = self._train.rows(candidates)[:, middle].T
        if second.nnz > DENSE_FROM * np.prod(second.shape):
            return torch.from_numpy(first.astype(np.float64) @ second.toarray()).float()
        return torch.from_numpy((first.astype(np.float64) @ second).astype(np.float32).toarray())

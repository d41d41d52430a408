"""Ways to score a pair that need no training."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from biggae.graph import Adjacency, Etypes, Events, Graph, Nodes, NodeType, locate, sorted_set
from biggae.io.spill import chunks
from biggae.kernels import in_threads, sum_over_common
from biggae.kernels.compiled import Array, compiled
from biggae.rerank.profiles import LENGTH, most_similar, row_norms
from biggae.rerank.walks import END, Edges, Sums, neighbours, spread, take_best
from biggae.scoring import DotScorer, Excluded, Scorer, Top, degree_baselines

DENSE_FROM = 0.05  # the share of non-zeros at which a dense product is quicker


def heuristics(graph: Graph) -> Iterator[tuple[str, Scorer]]:
    train, schema = graph.adjacency("train"), graph.schema
    if graph.repeats:
        yield "most_recent", Again(train, graph.events("train"), by_count=False)
        yield "most_frequent", Again(train, graph.events("train"), by_count=True)
    if schema.has_etypes:
        yield from degree_baselines(graph.etype_degrees("train")).items()
        return
    if schema.bipartite:  # nodes of two types share no neighbour
        yield "item_neighbours", ItemNeighbours(train, schema.dst)
    else:
        yield "adamic_adar", AdamicAdar(train)
    yield "preferential_attachment", preferential_attachment(train)


def path_counts(graph: Graph) -> list[Scorer]:
    """What a model must beat to be worth its training. None knows of etypes or repeats."""
    train, schema = graph.adjacency("train"), graph.schema
    if schema.has_etypes or graph.repeats:
        return []
    if schema.bipartite:
        return [ItemNeighbours(train, schema.dst)]
    return [AdamicAdar(train), ResourceAllocation(train)]


def preferential_attachment(train: Adjacency) -> DotScorer:
    """The product of the degrees. Any query, even one without an edge, gets the most popular."""
    return DotScorer(torch.from_numpy(train.degrees.astype(np.float32).clip(min=0.5))[:, None])


class Again(Scorer):
    """A query's own neighbours, by their last event or by their number of events and then that.

    After them come the other nodes, by degree.
    """

    def __init__(self, train: Adjacency, events: Events, by_count: bool) -> None:
        self._train, self._popularity = train, train.degrees / np.float32(train.degrees.max() + 1)
        facts = (events.by_pair(nodes)[:2] for nodes in events.chunks())
        scores = [(counts if by_count else 1) + 1 / np.log(3 + ages) for counts, ages in facts]
        self._scores = np.concatenate(scores, dtype=np.float32)

    def pairs(self, src: Nodes, dst: Nodes, etypes: Etypes = 0) -> np.ndarray:
        eids = self._train.find(src, dst, etypes)
        return np.where(eids < 0, self._popularity[dst], self._scores[eids]).astype(np.float32)

    def matrix(self, queries: Nodes, candidates: Nodes, etypes: Etypes = 0) -> Tensor:
        scores = np.tile(self._popularity[candidates].astype(np.float32), (len(queries), 1))
        train, (rows, eids) = self._train, self._train.eids(queries)
        own = (columns := locate(candidates, train.indices[eids])) >= 0
        if train.etypes is not None:
            own &= train.etypes[eids] == np.broadcast_to(etypes, len(queries))[rows]
        scores[rows[own], columns[own]] = self._scores[eids[own]]
        return torch.from_numpy(scores)


class ItemNeighbours(Scorer):
    """The summed cosines of those among an item's most similar that the query has."""

    def __init__(self, train: Adjacency, items: NodeType) -> None:
        self._train, self._first, self._norms = train, items.start, row_norms(train, train)
        self._similar = np.empty((len(items), LENGTH), np.int32)
        self._cosines = np.empty((len(items), LENGTH), np.float32)
        self._listed = np.zeros(len(items), bool)

    def _rows_of(self, items: Nodes) -> np.ndarray:
        """Their most similar are found when they are first asked for."""
        train, rows = self._train, items - self._first
        new = sorted_set(rows[~self._listed[rows]])

        def fill(at: slice) -> None:
            nodes = new[at] + self._first
            similar, self._cosines[new[at]] = most_similar(
                train, self._norms, train.at(nodes), nodes
            )
            self._similar[new[at]] = np.where(similar == END, 0, similar)

        in_threads(fill, len(new), max(256, len(new) // 64))
        self._listed[new] = True
        return rows

    def pairs(self, src: Nodes, dst: Nodes, etypes: Etypes = 0) -> np.ndarray:
        scores = np.zeros(len(src), np.float32)
        order, items = np.argsort(src), self._rows_of(dst)
        for part in map(order.__getitem__, chunks(len(src), 1 << 15)):
            queries, places = np.unique(src[part], return_inverse=True)
            rows = items[part]
            owned = self._train.rows(queries)[places.repeat(LENGTH), self._similar[rows].ravel()]
            scores[part] = (self._cosines[rows] * owned.reshape(-1, LENGTH)).sum(
                axis=1, dtype=np.float64
            )
        return scores

    def matrix(self, queries: Nodes, candidates: Nodes, etypes: Etypes = 0) -> Tensor:
        from scipy.sparse import csr_array

        rows, offsets = self._rows_of(candidates), np.arange(len(candidates) + 1) * LENGTH
        entries = self._cosines[rows].ravel().astype(float), self._similar[rows].ravel(), offsets
        votes = csr_array(entries, (len(rows), self._train.num_nodes))
        return torch.from_numpy((self._train.rows(queries) @ votes.T).astype(np.float32).toarray())


class AdamicAdar(Scorer):
    """The sum of 1 / log degree over shared neighbours."""

    def __init__(self, train: Adjacency) -> None:
        self._train = train
        self._rarity = self.rarity(train.degrees.clip(min=2)).astype(np.float32)

    @staticmethod
    def rarity(degrees: np.ndarray) -> np.ndarray:
        return 1 / np.log(degrees)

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

    def top(
        self, queries: Nodes, candidates: Nodes, excluded: Excluded, k: int, etypes: Etypes = 0
    ) -> Top:
        """Only of those that share a neighbour, so that the cost follows the paths."""
        k, train = min(k, len(candidates)), Edges.of(replace(self._train, weights=None))
        found = Top(np.empty((len(queries), k), np.int64), np.empty((len(queries), k), np.float32))
        skipped = Adjacency.of(len(queries), *excluded(queries, etypes))
        allowed = np.zeros(len(self._rarity), bool)
        allowed[candidates] = True

        def fill(at: slice) -> None:
            asked = queries[at], allowed, Edges.of(skipped.chunk(at)), Sums.over(len(allowed))
            _most_shared(train, self._rarity, *asked, found.nodes[at], found.scores[at])

        in_threads(fill, len(queries), 1024)
        real = found.nodes != END
        nodes = np.where(real, found.nodes, queries[:, None])
        return Top(nodes, np.where(real, found.scores, -np.inf))


class ResourceAllocation(AdamicAdar):
    """The sum of 1 / degree over shared neighbours."""

    @staticmethod
    def rarity(degrees: np.ndarray) -> np.ndarray:
        return 1 / degrees


@compiled
def _most_shared(
    graph: Edges,
    rarity: Array,
    queries: Array,
    allowed: Array,
    skipped: Edges,
    sums: Sums,
    nodes: Array,
    scores: Array,
) -> None:
    for row, query in enumerate(queries):
        count = 0
        for via in neighbours(graph, query):
            count = spread(graph, via, rarity[via], sums, count)
        for node in neighbours(skipped, row):
            sums.values[node] = 0
        for node in sums.reached[:count]:
            sums.values[node] *= allowed[node] and node != query
        take_best(sums, count, nodes[row], scores[row])

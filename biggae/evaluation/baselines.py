"""Ways to score a pair that need no training."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from biggae.graph.adjacency import Adjacency
from biggae.graph.folder import Graph
from biggae.ops.common_neighbours import sum_over_common
from biggae.ops.search import InnerProduct, Scorer

DENSE_FROM = 0.05  # the share of non-zeros at which a dense product is quicker


def heuristics(graph: Graph) -> Iterator[tuple[str, Scorer]]:
    if not graph.bipartite:  # nodes of two sides share no neighbour
        yield "adamic_adar", AdamicAdar(graph.adjacency("train"))
    yield "preferential_attachment", preferential_attachment(graph.adjacency("train"))


def preferential_attachment(train: Adjacency) -> InnerProduct:
    """The product of the degrees. For one asker, that recommends the most popular."""
    return InnerProduct(torch.from_numpy(train.degrees.astype(np.float32))[:, None])


class AdamicAdar(Scorer):
    """The sum of 1 / log degree over shared neighbours."""

    def __init__(self, train: Adjacency) -> None:
        self._train = train
        self._rarity = (1 / np.log(train.degrees.clip(min=2))).astype(np.float32)

    def pairs(self, src: np.ndarray, dst: np.ndarray) -> np.ndarray:
        return sum_over_common(self._train, self._rarity, src, dst).astype(np.float32)

    def matrix(self, askers: np.ndarray, candidates: np.ndarray) -> Tensor:
        from scipy.sparse import csr_array

        # Only the askers' neighbours can be shared, so the product is as narrow as they are few.
        rows, neighbours = self._train.neighbours(askers)
        middle, columns = np.unique(neighbours, return_inverse=True)
        first = csr_array((self._rarity[neighbours], (rows, columns)), (len(askers), len(middle)))
        second = self._train.rows(candidates)[:, middle].T
        if second.nnz > DENSE_FROM * np.prod(second.shape):
            return torch.from_numpy(first.astype(np.float64) @ second.toarray()).float()
        return torch.from_numpy((first.astype(np.float64) @ second).astype(np.float32).toarray())

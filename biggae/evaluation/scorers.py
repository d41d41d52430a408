"""Ways to score a pair: embeddings, and the baselines that need no training."""

from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from biggae.graph.adjacency import Adjacency
from biggae.io.spill import chunks
from biggae.ops.search import inner_products


class Scorer(Protocol):
    def pairs(self, src: np.ndarray, dst: np.ndarray) -> np.ndarray: ...

    def matrix(self, askers: np.ndarray, candidates: np.ndarray) -> Tensor: ...


class InnerProduct:
    def __init__(self, z: Tensor) -> None:
        self.z = z

    def pairs(self, src: np.ndarray, dst: np.ndarray) -> np.ndarray:
        z, scores = self.z.numpy(), np.empty(len(src), np.float32)
        for part in chunks(len(src), 8192):
            scores[part] = np.einsum("ij,ij->i", z[src[part]], z[dst[part]], dtype=np.float64)
        return scores

    def matrix(self, askers: np.ndarray, candidates: np.ndarray) -> Tensor:
        return inner_products(self.z)(askers, candidates)


def preferential_attachment(train: Adjacency) -> InnerProduct:
    """The product of the degrees. For one asker, that recommends the most popular."""
    return InnerProduct(torch.from_numpy(train.degrees.astype(np.float32))[:, None])


class AdamicAdar:
    """The sum of 1 / log degree over shared neighbours."""

    def __init__(self, train: Adjacency) -> None:
        self._train = train
        self._rarity = (1 / np.log(train.degrees.clip(min=2))).astype(np.float32)

    def pairs(self, src: np.ndarray, dst: np.ndarray) -> np.ndarray:
        scores = np.empty(len(src), np.float32)
        for part in chunks(len(src), 2048):
            shared = self._train.rows(src[part]).multiply(self._train.rows(dst[part]))
            scores[part] = shared @ self._rarity.astype(np.float64)
        return scores

    def matrix(self, askers: np.ndarray, candidates: np.ndarray) -> Tensor:
        from scipy.sparse import csr_array

        # Only the askers' neighbours can be shared, so the product is as narrow as they are few.
        rows, neighbours = self._train.neighbours(askers)
        middle, columns = np.unique(neighbours, return_inverse=True)
        first = csr_array((self._rarity[neighbours], (rows, columns)), (len(askers), len(middle)))
        own, theirs = self._train.neighbours(candidates)
        column_of = np.zeros(self._train.num_nodes, np.int32)
        column_of[middle] = np.arange(1, len(middle) + 1)
        shared = np.flatnonzero(places := column_of[theirs])
        entries = np.ones(len(shared), np.float32), (places[shared] - 1, own[shared])
        return torch.from_numpy(
            (first @ csr_array(entries, (len(middle), len(candidates)))).toarray()
        )

"""Scores of pairs, and exact top-k search by them, in blocks."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from copy import copy
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from biggae.graph.adjacency import Adjacency
from biggae.graph.pairs import locate
from biggae.io.spill import chunks
from biggae.ops.best import keep_best
from biggae.ops.devices import CPU
from biggae.ops.quantised import Quantised
from biggae.ops.sparse import take

ASKERS_AT_ONCE = 1024
CANDIDATES_AT_ONCE = 8192

Known = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]  # as Adjacency.neighbours


class Top(NamedTuple):
    """A row per asker, best first. Where candidates run out, the score is -inf."""

    nodes: np.ndarray
    scores: np.ndarray


class Scorer(ABC):
    device = CPU  # of exact search

    @abstractmethod
    def pairs(self, src: np.ndarray, dst: np.ndarray) -> np.ndarray:
        """The float32 score of each pair of nodes."""

    @abstractmethod
    def matrix(self, askers: np.ndarray, candidates: np.ndarray) -> Tensor:
        """The scores of all askers × candidates."""

    def _matrix_there(self, askers: np.ndarray, candidates: np.ndarray) -> Tensor:
        """The same, left on the device that made them."""
        return self.matrix(askers, candidates)

    def top(self, askers: np.ndarray, candidates: np.ndarray, known: Known, k: int) -> Top:
        """Each asker's best of the sorted candidates, but for itself and its known neighbours."""
        k = min(k, len(candidates))
        found = Top(np.empty((len(askers), k), np.int64), np.empty((len(askers), k), np.float32))
        for part in chunks(len(askers), ASKERS_AT_ONCE):
            asking = askers[part]
            rows, columns = _barred(asking, candidates, known)
            best: tuple[Tensor, Tensor] | None = None
            for block in chunks(len(candidates), max(CANDIDATES_AT_ONCE, k)):
                matrix = self._matrix_there(asking, candidates[block]).contiguous()
                barred = slice(*columns.searchsorted([block.start, block.stop]))
                cells = rows[barred] * matrix.shape[1] + columns[barred] - block.start
                matrix.view(-1).index_fill_(0, torch.from_numpy(cells).to(self.device), -np.inf)
                best = keep_best(best, matrix, block.start, k)
            assert best
            scores, places = (own.cpu().numpy() for own in best)
            found.nodes[part], found.scores[part] = candidates[places], scores
        return found


class Visitors(NamedTuple):
    """Askers that bring their own edges. Their numbers follow those of the graph's nodes."""

    edges: Adjacency  # a row each, into the graph
    ids: np.ndarray  # the node that each is, or -1 if it is new
    parts: Tensor  # the encoder's, side by side
    z: Tensor


class Searchable(Scorer):
    """A scorer whose best links lie among the best of an inner product, or near the asker."""

    retriever: "InnerProduct"

    @abstractmethod
    def asked(self, popularity: np.ndarray | float, visitors: Visitors | None) -> "Searchable":
        """With the degree term scaled, by one number or by one per visitor."""

    @abstractmethod
    def on(self, device: torch.device) -> "Searchable":
        """With its heavy work on that device. Answers still come to the host."""

    def exhaustive(self) -> "Searchable":
        """With every candidate on the shortlist."""
        return self

    def shortlist(self, k: int, candidates: int) -> int:
        """How many the retriever must find for a top k."""
        return k

    def rerank(
        self, askers: np.ndarray, found: Top, candidates: np.ndarray, known: Known, k: int
    ) -> Top:
        return found


class InnerProduct(Searchable):
    def __init__(self, z: Tensor) -> None:
        self.z, self._last_scale = z, 1.0  # of the askers' last coordinate, the degree term's
        self._there = z
        self._visitors: Tensor | None = None
        self._quantised: Quantised | None = None

    @property
    def retriever(self) -> "InnerProduct":  # type: ignore[override]
        return self

    def asked(self, popularity: np.ndarray | float, visitors: Visitors | None) -> "InnerProduct":
        asked = copy(self)
        if visitors is None:
            asked._last_scale = float(popularity)
        else:
            asked._visitors = visitors.z.clone()
            asked._visitors.numpy()[:, -1] *= popularity
        return asked

    def on(self, device: torch.device) -> "InnerProduct":
        moved = copy(self)
        moved.device, moved._there = device, self.z.to(device)
        return moved

    def queries(self, askers: np.ndarray) -> np.ndarray:
        if self._visitors is not None:
            return self._visitors.numpy()[askers - len(self.z)]
        vectors = self.z.numpy()[askers]
        vectors[:, -1] *= self._last_scale
        return vectors

    def bounds(self) -> np.ndarray:
        """A number per node. No score exceeds the product of its two ends'."""
        squares = torch.linalg.vector_norm(self.z[:, :-1], dim=1).square_()
        return squares.add_(self.z[:, -1].square(), alpha=self._last_scale).sqrt_().numpy()

    def pairs(self, src: np.ndarray, dst: np.ndarray) -> np.ndarray:
        z, scores = self.z.numpy(), np.empty(len(src), np.float32)
        for part in chunks(len(src), 2048):
            ends = self.queries(src[part]), z[dst[part]]
            scores[part] = np.einsum("ij,ij->i", *ends, dtype=np.float64)
        return scores

    def matrix(self, askers: np.ndarray, candidates: np.ndarray) -> Tensor:
        return self._matrix_there(askers, candidates).cpu()

    def _matrix_there(self, askers: np.ndarray, candidates: np.ndarray) -> Tensor:
        queries, rows = (
            torch.from_numpy(a).to(self.device) for a in (self.queries(askers), candidates)
        )
        return queries @ take(self._there, rows).T

    def serve(self) -> None:
        """Get ready for many requests of one asker each."""

        self._quantised = Quantised(self.z.numpy())

    def top(self, askers: np.ndarray, candidates: np.ndarray, known: Known, k: int) -> Top:
        if not (
            self._quantised
            and len(askers) == 1
            and candidates[-1] - candidates[0] < 8 * len(candidates)
        ):
            return super().top(askers, candidates, known, k)
        # Rough scores rule out all but a few candidates, and those get their exact ones.
        query, k, first = self.queries(askers)[0], min(k, len(candidates)), candidates[0]
        rough, error = self._quantised.scores(query, slice(first, candidates[-1] + 1))
        barred = np.append(known(askers)[1], askers) - first
        rough[barred[(barred >= 0) & (barred < len(rough))]] = -np.inf
        rough = rough if len(rough) == len(candidates) else rough[candidates - first]
        close = np.flatnonzero(rough >= np.partition(rough, -k)[-k] - 2 * error)
        scores = np.where(
            rough[close] > -np.inf, self.z.numpy()[candidates[close]] @ query, rough[close]
        )
        best = np.argsort(-scores, kind="stable")[:k]
        return Top(candidates[close[best]][None], scores[best][None])


def _barred(
    askers: np.ndarray, candidates: np.ndarray, known: Known
) -> tuple[np.ndarray, np.ndarray]:
    """Places in the askers × candidates matrix, sorted by column."""
    rows, neighbours = known(askers)
    rows, nodes = np.append(rows, np.arange(len(askers))), np.append(neighbours, askers)
    order = np.argsort(nodes)
    rows, columns = rows[order], locate(candidates, nodes[order])
    return rows[columns >= 0], columns[columns >= 0]

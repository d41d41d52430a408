"""The inner product of two embeddings. If there is a degree term, it is the last coordinate."""

from copy import copy
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from biggae.graph import EtypeDegrees, Etypes, Nodes
from biggae.io.spill import chunks
from biggae.kernels import take
from biggae.scoring.base import Excluded, Histories, ModelScorer, Top
from biggae.scoring.quantised import Quantised


class DotScorer(ModelScorer):
    offset = 0.0  # a large constant that all its scores hold
    etype_degrees: EtypeDegrees | None = None  # if its scores depend on them

    def __init__(self, z: Tensor) -> None:
        self.z = self._on_device = self._of_queries = z
        self._first_query, self._popularity = 0, 1.0
        self._quantised: Quantised | None = None

    @property
    def first_stage(self) -> "DotScorer":  # type: ignore[override]
        return self

    def vectors(self, nodes: Nodes, etype: int | None) -> Tensor:
        """Their products with those of the etype's reverse are the scores. None gives rows of z."""
        return take(self.z, torch.from_numpy(nodes))

    def retriever(self, etype: int) -> "DotScorer":
        """The same scores for one etype, with `z` as the candidates' vectors, to index."""
        return self

    def queried_by(self, vectors: Tensor, first: int = 0) -> Self:
        """With these as the vectors of the queries from number `first` on."""
        changed = copy(self)
        changed._of_queries, changed._first_query = vectors, first
        return changed

    def adjusted(self, etype: int, popularity: Any, histories: Histories | None) -> "DotScorer":
        if histories is None:
            changed = copy(self)
            changed._popularity = float(popularity)
            return changed
        z, ids = histories.z.numpy().copy(), histories.ids
        if z.shape[1] < self.z.shape[1]:  # a new node gets the degree term of a usual one
            last = self.z.numpy()[:, -1]
            usual = np.median(last[:: 1 + len(last) // 256])
            z = np.column_stack([z, np.where(ids < 0, usual, last[ids])])
        z[:, -1] *= popularity
        return self.queried_by(torch.from_numpy(z), len(self.z))

    def on(self, device: torch.device) -> Self:
        moved = copy(self)
        moved.device, moved._on_device = device, self.z.to(device)
        return moved

    def arrays(self) -> dict[str, Any]:
        return {"embeddings": self.z}

    def serve(self) -> None:
        """Get ready for many requests of one query each."""
        self._quantised = Quantised(self.z.numpy())

    def query_vectors(self, queries: Nodes, etypes: Etypes = 0) -> np.ndarray:
        """What the candidates' rows of `z` are multiplied with."""
        vectors = self._of_queries.numpy()[queries - self._first_query]
        vectors[:, -1] *= self._popularity
        return vectors

    def bounds(self, z: Tensor | None = None) -> np.ndarray:
        """A number per query, or per row of z. No score exceeds the product of its two ends'."""
        z = self._of_queries if z is None else z
        squares = torch.linalg.vector_norm(z[:, :-1], dim=1).square_()
        return squares.add_(z[:, -1].square(), alpha=self._popularity).sqrt_().numpy()

    def pairs(self, src: Nodes, dst: Nodes, etypes: Etypes = 0) -> np.ndarray:
        scores, etypes = np.empty(len(src), np.float32), np.broadcast_to(etypes, len(src))
        for part in chunks(len(src), 2048):
            ends = self.query_vectors(src[part], etypes[part]), self.z.numpy()[dst[part]]
            scores[part] = np.einsum("ij,ij->i", *ends, dtype=np.float64)
        return scores

    def matrix(self, queries: Nodes, candidates: Nodes, etypes: Etypes = 0) -> Tensor:
        vectors = torch.from_numpy(self.query_vectors(queries, etypes)).to(self.device)
        return vectors @ take(self._on_device, torch.from_numpy(candidates).to(self.device)).T

    def top(
        self, queries: Nodes, candidates: Nodes, excluded: Excluded, k: int, etypes: Etypes = 0
    ) -> Top:
        close_together = len(queries) == 1 and candidates[-1] - candidates[0] < 8 * len(candidates)
        if not (self._quantised and close_together):
            return super().top(queries, candidates, excluded, k, etypes)
        # Rough scores rule out all but a few candidates, and those get their exact ones.
        query, k, first = self.query_vectors(queries)[0], min(k, len(candidates)), candidates[0]
        rough, error = self._quantised.scores(query, slice(first, candidates[-1] + 1))
        skipped = np.append(excluded(queries, etypes)[1], queries) - first
        rough[skipped[(skipped >= 0) & (skipped < len(rough))]] = -np.inf
        rough = rough if len(rough) == len(candidates) else rough[candidates - first]
        close = np.flatnonzero(rough >= np.partition(rough, -k)[-k] - 2 * error)
        exact = self.z.numpy()[candidates[close]] @ query
        scores = np.where(rough[close] > -np.inf, exact, rough[close])
        best = np.argsort(-scores, kind="stable")[:k]
        return Top(candidates[close[best]][None], scores[best][None])

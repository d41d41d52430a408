"""The inner product of two embeddings."""

import numpy as np
import torch
from torch import Tensor

from biggae.graph import Etypes, Nodes
from biggae.kernels import CPU, as_tensor, in_tiles, product, take
from biggae.scoring.base import Excluded, Top
from biggae.scoring.embeddings import EmbeddingScorer, rows_at
from biggae.scoring.quantised import Quantised


class DotScorer(EmbeddingScorer):
    """Search may index, quantise and bound it, so a subclass must stay an inner product."""

    is_dense = True
    _quantised: Quantised | None = None

    def serve(self) -> None:
        self._quantised = Quantised(self.z.numpy())

    def bounds(self, z: Tensor | None = None) -> np.ndarray:
        """A number per query, or per row of z. No score exceeds the product of its two ends'."""
        z = self._of_queries if z is None else z
        squares = torch.linalg.vector_norm(z[:, :-1], dim=1).square_()
        return squares.add_(z[:, -1].square(), alpha=self._popularity).sqrt_().numpy()

    def pairs(self, src: Nodes, dst: Nodes, etypes: Etypes = 0) -> np.ndarray:
        scores, etypes = np.empty(len(src), np.float32), np.broadcast_to(etypes, len(src))

        def score(part: slice) -> None:
            ends = self._query_rows(src[part], etypes[part]), rows_at(self.z, dst[part])
            if self.z.device == CPU:
                scores[part] = np.einsum("ij,ij->i", *map(Tensor.numpy, ends), dtype=np.float64)
            else:
                scores[part] = ends[0].mul_(ends[1]).sum(1, dtype=torch.float64).cpu().numpy()

        in_tiles(score, len(src), self.z)
        return scores

    def matrix(self, queries: Nodes, candidates: Nodes, etypes: Etypes = 0) -> Tensor:
        vectors = self._query_rows(queries, etypes).to(self.device)
        return product(vectors, take(self._on_device, as_tensor(candidates, self.device)).T)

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

"""Path counting, with no training: exact, by sparse products."""

import numpy as np
import torch
from scipy.sparse import diags_array
from torch import Tensor

from biggae.graph.adjacency import Adjacency
from biggae.ops.search import Scorer


class PathCounts(Scorer):
    """Two steps give resource allocation, A D⁻¹ A. Three give (D^-½ A D^-½)³."""

    def __init__(self, graph: Adjacency, steps: int) -> None:
        a, degrees = graph.rows(np.arange(graph.num_nodes)), graph.degrees.clip(min=1)
        inverse, root = (diags_array(degrees.astype(np.float32) ** power) for power in (-1, -0.5))
        self._factors = (
            [a, (inverse @ a).tocsr()] if steps == 2 else [(root @ a @ root).tocsr()] * 3
        )
        self._latest = b"", np.empty((0, 0))

    def rows(self, askers: np.ndarray) -> np.ndarray:
        if self._latest[0] != askers.tobytes():
            paths = self._factors[0][askers] @ self._factors[1]
            dense = (
                paths.toarray() if len(self._factors) == 2 else paths.toarray() @ self._factors[2]
            )
            self._latest = askers.tobytes(), dense
        return self._latest[1]

    def pairs(self, src: np.ndarray, dst: np.ndarray) -> np.ndarray:
        askers, places = np.unique(src, return_inverse=True)
        return self.rows(askers)[places, dst]

    def matrix(self, askers: np.ndarray, candidates: np.ndarray) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(self.rows(askers)[:, candidates]))

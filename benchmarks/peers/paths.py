"""Path counting, with no training: exact, by sparse products."""

from typing import Any

import numpy as np
import torch
from scipy.sparse import diags_array
from torch import Tensor

from biggae.graph.adjacency import Adjacency
from biggae.scoring.base import Scorer

COUNTS_AT_ONCE = 1 << 27


class PathCounts(Scorer):
    """A product of the adjacency A, its mean D⁻¹A and its normalised form N = D^-½ A D^-½."""

    KINDS = {"resource allocation": "AM", "three-step paths": "ANN", "L3 paths": "ANA"}  # noqa: RUF012

    def __init__(self, graph: Adjacency, kind: str) -> None:
        a, degrees = graph.rows(np.arange(graph.num_nodes)), graph.degrees.clip(min=1)
        inverse, root = (diags_array(degrees.astype(np.float32) ** power) for power in (-1, -0.5))
        forms = {"A": a, "M": inverse @ a, "N": root @ a @ root}
        self._factors = [forms[letter].tocsr() for letter in self.KINDS[kind]]
        self._latest = b"", np.empty((0, 0))
        self.queries_at_once = 1 + COUNTS_AT_ONCE // graph.num_nodes  # each has a dense row

    def rows(self, queries: np.ndarray) -> np.ndarray:
        if self._latest[0] != queries.tobytes():
            paths = self._factors[0][queries] @ self._factors[1]
            dense = (
                paths.toarray() if len(self._factors) == 2 else paths.toarray() @ self._factors[2]
            )
            self._latest = queries.tobytes(), dense
        return self._latest[1]

    def pairs(self, src: np.ndarray, dst: np.ndarray, etypes: Any = 0) -> np.ndarray:
        queries, places = np.unique(src, return_inverse=True)
        return self.rows(queries)[places, dst]

    def matrix(self, queries: np.ndarray, candidates: np.ndarray, etypes: Any = 0) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(self.rows(queries)[:, candidates]))

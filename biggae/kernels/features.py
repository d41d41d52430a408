"""The feature rows that a block needs."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from biggae.graph import Features
from biggae.kernels.memory import as_tensor, held
from biggae.kernels.padding import PaddedRows
from biggae.kernels.sparse import Csr, fetch

SAMPLED_ROWS = 20_000


@dataclass(frozen=True)
class SparseRows:
    matrix: Csr
    transposed: Csr | None  # for the gradient
    chosen: Tensor | None = None  # the rows wanted, if the matrix has more


@dataclass(frozen=True)
class AllRows:
    """Dense features of the whole graph, for a kernel that gathers by itself."""

    matrix: Tensor


FeatureRows = Tensor | SparseRows | AllRows


class FeatureStore:
    def __init__(self, features: Features, device: torch.device | str = "cpu") -> None:
        (self.count, self.width), self._features = features.shape, features
        self.matrix: Tensor | Csr
        if isinstance(features, np.ndarray):
            self.matrix = as_tensor(features, device)
        else:
            parts = features.indptr, features.indices, features.data
            self.matrix = Csr(*(as_tensor(part, device) for part in parts))
            self._padded = PaddedRows(self.matrix.offsets)

    def rows(self, nodes: Tensor, present: Tensor | None = None) -> FeatureRows:
        """With `present`, as `PaddedRows` takes it, in a fixed shape."""
        if isinstance(self.matrix, Tensor):
            return fetch(self.matrix, nodes)
        if 4 * len(nodes) > self.count:  # multiplying all rows is quicker than transposing some
            return SparseRows(self.matrix, self._transposed, nodes)
        if present is None:
            rows = self.matrix.rows(nodes)
        else:
            rows = self._padded.of(self.matrix, self.width, nodes, present)
        return SparseRows(rows, rows.transposed(self.width))

    def sample(self) -> Features:
        """Evenly spaced rows, on the host."""
        return self._features[:: 1 + self.count // SAMPLED_ROWS]

    def whole(self) -> AllRows:
        assert isinstance(self.matrix, Tensor)
        return AllRows(self.matrix)

    def hold(self, dtype: torch.dtype) -> None:
        assert isinstance(self.matrix, Tensor)
        self.matrix = held(self.matrix, dtype)

    def chunk(self, nodes: slice) -> FeatureRows:
        """Consecutive rows, for inference."""
        if isinstance(self.matrix, Tensor):
            return self.matrix[nodes]
        return SparseRows(self.matrix.chunk(nodes), None)

    @cached_property
    def _transposed(self) -> Csr:
        assert isinstance(self.matrix, Csr)
        return self.matrix.transposed(self.width)

"""Scores from an embedding per node. If there is a degree term, it is the last coordinate."""

from copy import copy
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from biggae.graph import Adjacency, EtypeDegrees, Etypes, Nodes, Schema
from biggae.kernels import CPU, as_tensor, take
from biggae.scoring.base import Histories, ModelScorer, prefixed, unprefixed

OFFSET = 4.0  # c in that coordinate, c + term/c


class EmbeddingScorer(ModelScorer):
    """A decoder's. Only `pairs` must be written, from `query_vectors`, `z` and `weights`."""

    by_name: ClassVar[dict[str, type["EmbeddingScorer"]]] = {}  # as a MODEL names its own
    offset = 0.0  # a large constant that all its scores hold
    degree_in_z = True  # or else only `vectors` of an etype have that term
    etype_degrees: EtypeDegrees | None = None  # if its scores depend on them

    def __init_subclass__(cls) -> None:
        cls.by_name[cls.__name__] = cls

    def __init__(self, z: Tensor, **weights: np.ndarray) -> None:
        """A dense scorer works where z lies, as validation needs. Others bring it to the host."""
        self.z = self._on_device = self._of_queries = z if self.is_dense else z.cpu()
        self.device = self.z.device
        self.weights, self._first_query, self._popularity = weights, 0, 1.0

    @classmethod
    def from_arrays(cls, arrays: dict[str, Any], schema: Schema, known: Adjacency) -> Self:
        return cls(as_tensor(arrays["embeddings"]), **unprefixed("scorer", arrays))

    def arrays(self) -> dict[str, Any]:
        return {"embeddings": self.z} | prefixed("scorer", self.weights)

    @property
    def first_stage(self) -> "EmbeddingScorer":  # type: ignore[override]
        return self

    def vectors(self, nodes: Nodes, etype: int | None) -> Tensor:
        """Their products with those of the etype's reverse are the scores. None gives rows of z."""
        return rows_at(self.z, nodes)

    def without_degree(self, has_degree_term: bool) -> Tensor:
        """The other columns of z."""
        return self.z[:, :-1] if has_degree_term and self.degree_in_z else self.z

    def retriever(self, etype: int) -> "EmbeddingScorer":
        """The same scores for one etype, with `z` as the candidates' vectors, to index."""
        return self

    def queried_by(self, vectors: Tensor, first: int = 0) -> Self:
        """With these as the vectors of the queries from number `first` on."""
        changed = copy(self)
        changed._of_queries, changed._first_query = vectors, first
        return changed

    def adjusted(
        self, etype: int, popularity: Any, histories: Histories | None
    ) -> "EmbeddingScorer":
        if histories is None:
            changed = copy(self)
            changed._popularity = float(popularity)
            return changed
        z, ids = histories.z.numpy().copy(), histories.ids
        if z.shape[1] < self.z.shape[1]:  # a new node gets the degree term of a usual one
            last = np.where(ids < 0, self.usual_degree_coordinate(), self.z.numpy()[ids, -1])
            z = np.column_stack([z, last])
        z[:, -1] *= popularity
        return self.queried_by(torch.from_numpy(z), len(self.z))

    def usual_degree_coordinate(self) -> np.floating:
        """The median of a sample, which is cheap enough for each request."""
        return np.median(self.z.numpy()[:: 1 + len(self.z) // 256, -1])

    def on(self, device: torch.device) -> Self:
        moved = copy(self)
        moved.device, moved._on_device = device, self.z.to(device)
        return moved

    def query_vectors(self, queries: Nodes, etypes: Etypes = 0) -> np.ndarray:
        """What the candidates' rows of `z` are multiplied with."""
        return self._query_rows(queries, etypes).cpu().numpy()

    def _query_rows(self, queries: Nodes, etypes: Etypes) -> Tensor:
        vectors = rows_at(self._of_queries, queries - self._first_query)
        if self._popularity != 1:
            vectors[:, -1] *= self._popularity
        return vectors

    def serve(self) -> None:
        """Get ready for many requests of one query each."""


def rows_at(z: Tensor, nodes: Nodes) -> Tensor:
    if z.device == CPU:
        return torch.from_numpy(z.numpy()[nodes])
    return take(z, as_tensor(nodes, z.device))

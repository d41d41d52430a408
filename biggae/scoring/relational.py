"""Scores under an etype's operator on the query's vector, so that search stays an inner product."""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from biggae.graph import Adjacency, EtypeDegrees, Etypes, Nodes, Schema
from biggae.kernels import as_tensor
from biggae.scoring.base import Histories, prefixed, unprefixed
from biggae.scoring.degrees import OFFSET, LearnedDegrees
from biggae.scoring.dot import DotScorer
from biggae.scoring.embeddings import EmbeddingScorer, rows_at

T = TypeVar("T")


class Operators(NamedTuple):
    """a ↦ diagonal ∘ a + cross ∘ a[swap], with a row per etype."""

    diagonal: Tensor
    cross: Tensor
    swap: Tensor

    def __call__(self, rows: Tensor, etypes: Etypes) -> Tensor:
        etypes = as_tensor(np.array(etypes), rows.device)
        return rows * self.diagonal[etypes] + rows[:, self.swap] * self.cross[etypes]


class Latest(Generic[T]):
    """The last few values made, since each holds vectors for all nodes. Threads may share it."""

    def __init__(self, size: int) -> None:
        self._size, self._kept = size, dict[Any, T]()

    def get(self, key: Any, make: Callable[[], T]) -> T:
        kept = self._kept
        if key not in kept:
            kept = self._kept = dict([*kept.items(), (key, make())][-self._size :])
        return kept[key]


class RelationalScorer(DotScorer):
    """score = operator(a) · b + the degree term. Its `z` is what all etypes start from."""

    degree_in_z = False

    def __init__(self, z: Tensor, operators: Operators, degrees: LearnedDegrees | None) -> None:
        super().__init__(z)
        self.operators = Operators(*(part.to(z.device) for part in operators))
        self._operates = bool(operators.cross.any() or (operators.diagonal != 1).any())
        self.degrees, self._by_etype = degrees, Latest[DotScorer](8)
        if degrees:
            self.offset, self.etype_degrees = OFFSET**2 * degrees.weight, degrees.degrees

    @classmethod
    def from_arrays(cls, arrays: dict[str, Any], schema: Schema, known: Adjacency) -> Self:
        found = {name: as_tensor(a) for name, a in unprefixed("relations", arrays).items()}
        counts = EtypeDegrees(schema, known, unprefixed("roles", arrays))
        degrees = LearnedDegrees(counts, found["slopes"], *found["blend"].tolist())
        operators = Operators(*(found[name] for name in Operators._fields))
        return cls(as_tensor(arrays["embeddings"]), operators, degrees)

    def arrays(self) -> dict[str, Any]:
        term = self._learned
        stored = {"slopes": term.slopes, "blend": [term.weight, term.contrast]}
        stored = prefixed("relations", stored | self.operators._asdict())
        return super().arrays() | stored | prefixed("roles", term.degrees.arrays)

    def _query_rows(self, queries: Nodes, etypes: Etypes) -> Tensor:
        rows = rows_at(self.z, queries)
        return self.operators(rows, etypes) if self._operates else rows

    def pairs(self, src: Nodes, dst: Nodes, etypes: Etypes = 0) -> np.ndarray:
        scores = super().pairs(src, dst, etypes)
        return scores + self.degrees.pairs(src, dst, etypes) if self.degrees else scores

    def matrix(self, queries: Nodes, candidates: Nodes, etypes: Etypes = 0) -> Tensor:
        scores = super().matrix(queries, candidates, etypes)
        return self.degrees.add_to(scores, queries, candidates, etypes) if self.degrees else scores

    def vectors(self, nodes: Nodes, etype: int | None) -> Tensor:
        if etype is None:
            return super().vectors(nodes, etype)
        last = torch.from_numpy(self._learned.coordinate(nodes, etype))
        return torch.column_stack([self._operated(super().vectors(nodes, etype), etype), last])

    def retriever(self, etype: int) -> DotScorer:
        candidates = self._at(self._learned.degrees.schema.reverse(etype))
        return candidates.queried_by(self._at(etype).z)

    def adjusted(self, etype: int, popularity: Any, histories: Histories | None) -> EmbeddingScorer:
        if histories:
            ntype, last = self._learned.degrees.schema.ends(etype)[0], self._at(etype).z[:, -1]
            usual, ids = last[ntype.start : ntype.stop].median(), torch.from_numpy(histories.ids)
            z = [self._operated(histories.z, etype), torch.where(ids < 0, usual, last[ids])]
            histories = histories._replace(z=torch.column_stack(z))
        return self.retriever(etype).adjusted(etype, popularity, histories)

    def serve(self) -> None:
        """An etype's vectors are made when it is first asked for."""

    @property
    def _learned(self) -> LearnedDegrees:
        assert self.degrees
        return self.degrees

    def _at(self, etype: int) -> DotScorer:
        def make() -> DotScorer:
            return DotScorer(self.vectors(np.arange(len(self.z)), etype)).on(self.device)

        return self._by_etype.get((etype, self.device), make)

    def _operated(self, rows: Tensor, etype: int) -> Tensor:
        """The src end takes the whole operator, or without a direction each end takes its root."""
        schema = self._learned.degrees.schema
        if schema.is_symmetric(etype):
            return rows * self.operators.diagonal[etype].sqrt()
        return rows if schema.is_reverse(etype) else self.operators(rows, etype)

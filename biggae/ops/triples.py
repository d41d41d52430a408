"""Scores of triples. A relation is an operator on the asker's vector, so search stays a product."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from biggae.graph.types import EdgeTypes
from biggae.io.spill import chunks

Coordinate = Callable[[np.ndarray, Any], np.ndarray]  # of nodes, each at the end of a kind


@dataclass(frozen=True)
class TripleScorer:
    """score = (diagonal ∘ a + cross ∘ a[swap]) · b + the product of the ends' last coordinates"""

    types: EdgeTypes
    z: Tensor
    diagonal: Tensor  # a row per kind, for an asker at that end
    cross: Tensor
    swap: Tensor
    last: Coordinate | None
    nodes: np.ndarray | None = None  # those that `z` has rows for, sorted, unless it has all

    @classmethod
    def of_degrees(cls, types: EdgeTypes, last: Coordinate) -> Self:
        none = torch.empty(types.kinds, 0)
        return cls(types, torch.empty(types.nodes, 0), none, none, torch.arange(0), last)

    def part(self, columns: slice) -> Self:
        """The scores of these coordinates alone."""
        own = {name: getattr(self, name)[:, columns] for name in ("z", "diagonal", "cross")}
        return replace(self, **own, swap=self.swap[columns] - columns.start, last=None)

    def queries(self, nodes: np.ndarray, kinds: Any) -> Tensor:
        """Their products with the other end's rows of z are the scores, but for the last term."""
        rows = self._rows(nodes)
        return rows * self.diagonal[kinds] + rows[:, self.swap] * self.cross[kinds]

    def scores(self, edges: np.ndarray) -> np.ndarray:
        found = np.empty(edges.shape[1], np.float32)
        for part in chunks(len(found), 4096):
            src, dst, relations = edges[:, part]
            kinds = self.types.kind(relations, 0)
            found[part] = (self.queries(src, kinds) * self._rows(dst)).sum(dim=1).numpy()
            if self.last:
                found[part] += self.last(src, kinds) * self.last(dst, self.types.mirror(kinds))
        return found

    def matrix(self, askers: np.ndarray, kinds: np.ndarray, candidates: np.ndarray) -> Tensor:
        """Askers × candidates. The askers' kinds must be sorted."""
        scores = self.queries(askers, kinds) @ self._rows(candidates).T
        if self.last:
            own, firsts = (
                torch.from_numpy(self.last(askers, kinds)),
                np.flatnonzero(np.diff(kinds, prepend=-1)),
            )
            for rows in map(slice, firsts, [*firsts[1:], None]):
                others = self.last(candidates, self.types.mirror(kinds[rows.start]))
                scores[rows].addr_(own[rows], torch.from_numpy(others))
        return scores

    def vectors(self, nodes: np.ndarray, relation: int, end: int) -> Tensor:
        """Those whose inner products score a relation."""
        kind = self.types.kind(relation, end)
        assert self.last
        return torch.column_stack(
            [self.operated(nodes, kind), torch.from_numpy(self.last(nodes, kind))]
        )

    def operated(self, nodes: np.ndarray, kind: int) -> Tensor:
        """The src end takes the whole operator, or without a direction each end takes its root."""
        if not self.types.oriented:
            return self._rows(nodes) * self.diagonal[kind].sqrt()
        return self._rows(nodes) if kind % 2 else self.queries(nodes, kind)

    def _rows(self, nodes: np.ndarray) -> Tensor:
        rows = nodes if self.nodes is None else self.nodes.searchsorted(nodes)
        return self.z.index_select(0, torch.from_numpy(rows))

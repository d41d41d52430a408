"""The fitted map from a node table's columns to a feature matrix, stored as plain data."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from biggae.graph.terms import term_matrix
from biggae.io.source import Batch
from biggae.io.vectors import read_vectors

SPARSE_FROM_WIDTH = 128
SPARSE_TO_DENSITY = 0.15


@dataclass
class Column:
    name: str
    kind: Literal["number", "vector", "category", "tags", "text"]
    width: int = 1
    mean: float = 0.0
    scale: float = 1.0
    categories: list[str] = field(default_factory=list)  # or tags, or words
    rarity: list[float] = field(default_factory=list)  # of each word


def stays_sparse(width: int, density: float) -> bool:
    return width >= SPARSE_FROM_WIDTH and density <= SPARSE_TO_DENSITY


def transformed(batch: Batch, columns: list[Column], sparse: bool) -> Any:
    """Stored rows as features: numbers, then the other columns in order. Missing is 0."""
    numbers = [column for column in columns if column.kind == "number"]
    parts = [_standardised(batch, numbers)] if numbers else []
    for column in columns:
        if column.kind == "vector":
            parts.append(read_vectors(batch, column.name, column.width))
        elif column.kind == "category":
            parts.append(_one_hot(batch, column))
        elif column.kind != "number":
            parts.append(terms_of(batch.column(column.name), column))
    if not sparse:
        dense = np.hstack([p if isinstance(p, np.ndarray) else p.toarray() for p in parts])
        return np.nan_to_num(dense, copy=False)
    import scipy.sparse

    matrix = scipy.sparse.hstack(list(map(scipy.sparse.csr_array, parts)), format="csr")
    matrix.data = np.nan_to_num(matrix.data)
    matrix.eliminate_zeros()
    matrix.sort_indices()
    return matrix


def _standardised(batch: Batch, columns: list[Column]) -> np.ndarray:
    values = np.column_stack([batch.numbers(column.name) for column in columns])
    means, scales = np.array([(column.mean, column.scale) for column in columns]).T
    return ((values - means) / scales).astype(np.float32)


def terms_of(values: Any, column: Column) -> Any:
    return term_matrix(column.kind, column.categories, column.rarity, values)


def _one_hot(batch: Batch, column: Column) -> Any:
    from sklearn.preprocessing import OneHotEncoder

    known = np.array(column.categories, object)
    encoder = OneHotEncoder(categories=[known], handle_unknown="ignore", dtype=np.float32)
    values = batch.column(column.name).fill_null("").to_numpy(zero_copy_only=False)
    return encoder.fit(known[:, None]).transform(values[:, None])


class ScaleFitter:
    """Watches a table's numeric columns, and standardises them if their scales are unlike."""

    def __init__(self, columns: list[Column]) -> None:
        from sklearn.preprocessing import StandardScaler

        self._numbers = [column for column in columns if column.kind == "number"]
        self._has_others = len(self._numbers) < len(columns)
        self._scaler = StandardScaler()
        self._non_binary = np.zeros(len(self._numbers), bool)
        self._nonzeros = self._values = 0

    def watch(self, values: np.ndarray) -> None:
        with np.errstate(invalid="ignore", divide="ignore"):  # a column may be all missing
            self._scaler.partial_fit(values)
        self._non_binary |= ((values != 0) & (values != 1) & ~np.isnan(values)).any(axis=0)
        self._nonzeros += int(np.count_nonzero(values))
        self._values += values.size

    def fit(self) -> list[str]:
        """Set the columns' means and scales. Returns the names of those that are standardised."""
        scaled = np.flatnonzero(self._non_binary)
        # Centring a bag of words would make it dense.
        if not len(scaled) or stays_sparse(len(self._numbers), self._nonzeros / self._values):
            return []
        means, scales = self._scaler.mean_[scaled], self._scaler.scale_[scaled]
        unit = [1.0] if self._has_others or not self._non_binary.all() else []
        if max([*np.hypot(means, scales), *unit]) <= 5 * min([*scales, *unit]):
            return []
        for index, mean, scale in zip(scaled, means, scales, strict=True):
            # Rounded, so that the order of the rows does not show in the last bits.
            self._numbers[index].scale = float(np.float32(scale))
            self._numbers[index].mean = round(mean / scale, 6) * self._numbers[index].scale
        return [self._numbers[index].name for index in scaled]

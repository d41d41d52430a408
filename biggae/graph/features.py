"""The feature matrix in node order, derived from the stored columns."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from biggae.graph.nodes import NODE_COLUMN
from biggae.graph.transform import Column, transformed
from biggae.io.readers.tables import parquet_source
from biggae.io.spill import allocate

if TYPE_CHECKING:
    from scipy.sparse import csr_array

Features: TypeAlias = "np.ndarray | csr_array"  # over memory-mapped arrays


@dataclass(frozen=True)
class FeatureFile:
    path: Path
    first_node: int
    columns: list[Column]

    @property
    def width(self) -> int:
        return sum(column.width for column in self.columns)


def write_features(folder: Path, num_nodes: int, files: list[FeatureFile], sparse: bool) -> None:
    """Each side's features take columns of their own, which are zero for the other side."""

    def blocks() -> Iterator[tuple[np.ndarray, int, Any]]:
        first_column = 0
        for file in files:
            source = parquet_source(file.path, str(file.path))
            for batch in source.read([NODE_COLUMN, *(column.name for column in file.columns)]):
                nodes = batch.column(NODE_COLUMN).to_numpy().astype(np.int64) + file.first_node
                yield nodes, first_column, transformed(batch, file.columns, sparse)
            first_column += file.width

    if not sparse:
        shape = num_nodes, sum(file.width for file in files)
        matrix = allocate(folder / "matrix.npy", shape, np.float32)
        for nodes, first_column, block in blocks():
            matrix[nodes, first_column : first_column + block.shape[1]] = block
        return

    indptr = allocate(folder / "indptr.npy", (num_nodes + 1,), np.int64)
    for nodes, _, block in blocks():
        indptr[nodes + 1] = np.diff(block.indptr)
    np.cumsum(indptr, out=indptr)
    indices = allocate(folder / "indices.npy", (indptr[-1],), np.int64)
    values = allocate(folder / "values.npy", (indptr[-1],), np.float32)
    for nodes, first_column, block in blocks():
        shift = np.repeat(indptr[nodes] - block.indptr[:-1], np.diff(block.indptr))
        places = np.arange(block.nnz) + shift
        indices[places], values[places] = block.indices + first_column, block.data

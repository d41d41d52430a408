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
# {"sparse": bool, "sides": {type: [Column as a dict]}}, and perhaps "centring": {type: …}
Transform = dict[str, Any]


@dataclass(frozen=True)
class FeatureFile:
    path: Path
    first_node: int
    columns: list[Column]
    centring: dict[str, Any] | None = None  # from `fit_centring`

    @property
    def width(self) -> int:
        return sum(column.width for column in self.columns) + bool(self.centring)

    def blocks(self, sparse: bool) -> Iterator[tuple[np.ndarray, Any]]:
        """Some nodes at a time, with their features."""
        source = parquet_source(self.path, str(self.path))
        for batch in source.read([NODE_COLUMN, *(column.name for column in self.columns)]):
            nodes = batch.column(NODE_COLUMN).to_numpy().astype(np.int64) + self.first_node
            block = transformed(batch, self.columns, sparse and not self.centring)
            yield nodes, _centred(block, sparse, **self.centring) if self.centring else block


def feature_width(transform: Transform | None) -> int:
    columns = [c for side in transform["sides"].values() for c in side] if transform else []
    return sum(column["width"] for column in columns) + len((transform or {}).get("centring", ()))


def fit_centring(file: FeatureFile) -> dict[str, Any]:
    """For one type's dense features, so that no type's offset or scale bears on another's."""
    from sklearn.preprocessing import StandardScaler

    scaler = StandardScaler()
    for _, block in file.blocks(sparse=False):
        scaler.partial_fit(block.astype(np.float64))
    # Rounded, so that the order of the rows does not show in the last bits.
    spread = float(np.float32(scaler.var_.sum() ** 0.5)) or 1.0
    return {"centre": ((scaler.mean_ / spread).round(6) * spread).tolist(), "spread": spread}


def _centred(block: np.ndarray, sparse: bool, centre: list[float], spread: float) -> Any:
    """With a constant column for a bias, so that a row's size still counts at unit length."""
    from scipy.sparse import csr_array

    block = np.column_stack([(block - centre) / spread, np.full(len(block), 0.5)])
    return csr_array(block.astype(np.float32)) if sparse else block


def write_features(folder: Path, num_nodes: int, files: list[FeatureFile], sparse: bool) -> None:
    """Each node type's features take columns of their own, which are zero for the others."""

    def blocks() -> Iterator[tuple[np.ndarray, int, Any]]:
        first_column = 0
        for file in files:
            yield from ((nodes, first_column, block) for nodes, block in file.blocks(sparse))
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

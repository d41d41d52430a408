"""Adjacency and feature matrices."""

import re
from collections.abc import Iterator
from dataclasses import replace
from io import BytesIO
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from biggae.errors import UserError
from biggae.io.readers.base import File, numbered_nodes, reading
from biggae.io.readers.tables import BATCH_VALUES, delimited, row_locator
from biggae.io.source import LOCAL_NUMBER, Batch, Source, table_source
from biggae.io.vectors import ids_beside, to_arrow


def matrix_market(file: File) -> Source:
    import scipy.io
    import scipy.sparse

    with reading(file.name, "Matrix Market"):
        content = file.stream().read()
        *_, entries, _, _, symmetry = scipy.io.mminfo(BytesIO(content))
        if entries > len(content):
            raise ValueError(f"it declares {entries:,} entries")
        matrix = scipy.sparse.coo_array(scipy.io.mmread(BytesIO(content)))
    if symmetry != "general" and not file.bipartite:
        matrix = scipy.sparse.tril(matrix)  # scipy mirrors the half that the file holds
    source = matrix_source(matrix, file.name, "Matrix Market, ids from 1", file.bipartite, 1)
    return replace(source, undirected=symmetry != "general")


def text_matrix(file: File) -> Source:
    """Its shape and first cells say whether rows and columns have names, or count from 0."""
    from scipy.sparse import csr_array, vstack

    table = delimited(replace(file, settings=replace(file.settings, header=False)))
    corner, *top = (table.head.column(name)[0].as_py() for name in table.columns)
    side = [
        label for batch in table.read(table.columns) for label in batch.column("1").to_pylist()
    ][1:]
    header = file.settings.header
    if header is None:
        one_more = len(side) == len(table.columns) and not file.bipartite
        header = one_more or not all(
            re.match(LOCAL_NUMBER, cell) for cell in [corner, *filter(None, top)]
        )
    numeric = all(re.match(LOCAL_NUMBER, cell or "0") for cell in side)
    labelled = header and (not corner or len(side) == len(top) or not numeric)
    blocks, names = list[csr_array](), table.columns[labelled:]
    for batch in filter(len, table.read(table.columns)):
        rows = batch.after(1) if header and not blocks else batch
        values = np.column_stack([rows.numbers(name) for name in names])
        blocks.append(csr_array(np.nan_to_num(values)))  # an empty cell is no edge
    layout = "an adjacency matrix"
    if not header:
        return matrix_source(vstack(blocks), file.name, f"{layout}, ids from 0", file.bipartite)
    columns = top if labelled else [corner, *top]
    labels = side if labelled else list(map(str, range(len(side)))) if file.bipartite else columns
    if len(labels) != len(side):
        raise UserError(
            f"{file.name} has {len(side)} rows for {len(columns)} columns; is it whole?"
        )
    if not file.bipartite and set(labels) != set(columns):
        if columns != [f"V{label}" for label in labels]:  # as R names them
            raise UserError(
                f"the rows and columns of {file.name} have different names; give --bipartite if "
                "they are different kinds of node"
            )
        columns = labels
    entries, ends = vstack(blocks).tocoo(), (pa.array(labels, pa.string()), pa.array(columns))
    edges = {"src": ends[0].take(entries.row), "dst": ends[1].take(entries.col)}
    edges["weight"] = entries.data
    return replace(table_source(pa.table(edges), file.name, layout), untyped=True, lone_ids=ends)


def is_labelled_square(table: Source) -> bool:
    """Whether the first column repeats the header, as in a matrix that pandas or R wrote."""
    first, *rest = table.columns
    labels = table.head.column(first).to_pylist()
    whole = len(labels) == len(rest) or 20 <= len(labels) + 1 <= len(rest)  # the head may be cut
    return table.named and len(rest) > 2 and whole and labels == rest[: len(labels)]


def matrix_source(
    matrix: Any, name: str, layout: str, bipartite: bool, first_id: int = 0
) -> Source:
    """The entries of a sparse adjacency matrix. Every row and column is a node."""
    if matrix.shape[0] != matrix.shape[1] and not bipartite:
        raise UserError(
            f"{name} is a {matrix.shape[0]} × {matrix.shape[1]} matrix; give --bipartite if its "
            "rows and columns are different kinds of node"
        )
    entries = matrix.tocoo()
    stored = entries.data != 0
    src, dst = (end[stored].astype(np.int64) + first_id for end in (entries.row, entries.col))
    table = {"src": src, "dst": dst, "weight": entries.data[stored].real.astype(np.float64)}
    source = table_source(pa.table(table), name, layout)
    rows, columns = (numbered_nodes(size, first_id, entries.nnz, name) for size in matrix.shape)
    source.lone_ids = rows, columns
    return source


def load_array(file: File) -> Any:
    """A memory-mapped .npy array, or the sparse matrix in a .npz file."""
    if file.path.suffix.lower() != ".npz":
        with reading(file.name, "numeric .npy"):
            return np.load(file.path, mmap_mode="r")
    import scipy.sparse

    with reading(file.name, "scipy.sparse .npz"):
        return scipy.sparse.load_npz(file.path)


def with_ids_beside(array: Any, file: File) -> Any:
    """As a table, if `embed` wrote it: row i is then not id i."""
    if not ((path := ids_beside(file.path)) and path.exists()):
        return array
    with reading(str(path), "parquet"):
        ids = pq.read_table(path)
    if array.ndim != 2 or len(array) != len(ids):
        raise UserError(f"{path} has {len(ids):,} ids, which are not those of {file.name}; move it")
    ids = ids.drop_columns(list({"name"} & {*ids.column_names}))  # which is no feature
    return ids.append_column("embedding", to_arrow(array))


def feature_array_source(features: Any, name: str) -> Source:
    """A dense or sparse matrix whose row i belongs to the node with id i."""
    if features.ndim != 2 or features.dtype.kind not in "biuf" or 0 in features.shape:
        raise UserError(
            f"{name} has shape {features.shape} and type {features.dtype}; features need one row "
            "of numbers per node"
        )
    count, width = features.shape
    dense = isinstance(features, np.ndarray)
    features = features if dense else features.tocsr()
    rows = max(1, BATCH_VALUES // (width if dense else 1 + features.nnz // count))

    def read(columns: list[str]) -> Iterator[Batch]:
        for start in range(0, count, rows):
            table = {"id": pa.array(np.arange(start, min(start + rows, count)))}
            if "features" in columns:
                table["features"] = to_arrow(features[start : start + rows].astype(np.float64))
            yield Batch(pa.table(table), row_locator(name, start))

    return Source(name, "a matrix whose row i has id i", next(read(["id", "features"])), read)

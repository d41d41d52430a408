"""Readers for the formats that are not delimited text."""

import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from biggae.errors import UserError
from biggae.io.source import MAX_NODES, Batch, Source, table_source
from biggae.io.text import BLOCK, text_blocks
from biggae.io.vectors import to_arrow

BATCH_VALUES = 1 << 22
BUFFER_BYTES = 64 << 20


@contextmanager
def _reading(name: str, form: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (pa.ArrowException, OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise UserError(f"{name} is not a whole {form} file ({error}); save it again") from None


def parquet_source(path: Path, name: str) -> Source:
    with _reading(name, "parquet"):
        metadata = pq.read_metadata(path)

    def read(columns: list[str], most_rows: int = 1 << 20) -> Iterator[Batch]:
        start, buffer_size = 0, min(1 << 20, BUFFER_BYTES // max(len(columns), 1))  # per column
        with (
            _reading(name, "parquet"),
            pq.ParquetFile(path, buffer_size=buffer_size, pre_buffer=False) as file,
        ):
            rows = min(most_rows, max(1, int(BATCH_VALUES / _values_per_row(metadata, columns))))
            for batch in file.iter_batches(rows, columns=columns):
                yield Batch(pa.table(batch), _row_locator(name, start))
                start += batch.num_rows

    schema = metadata.schema.to_arrow_schema()
    empty = table_source(schema.empty_table(), name, "parquet").head
    return Source(name, "parquet", next(read(schema.names, 1000), empty), read)


def _row_locator(name: str, start: int) -> Callable[[int], str]:
    return lambda row: f"{name}, row {start + row + 1}"


def _values_per_row(metadata: pq.FileMetaData, columns: list[str]) -> float:
    if not metadata.num_rows:
        return 1
    group, wanted = metadata.row_group(0), set(columns)
    chunks = map(group.column, range(group.num_columns))
    values = sum(c.num_values for c in chunks if c.path_in_schema.split(".")[0] in wanted)
    return max(len(columns), values / max(group.num_rows, 1))


def matrix_market_source(path: Path, name: str, bipartite: bool) -> Source:
    import scipy.io
    import scipy.sparse

    with _reading(name, "Matrix Market"):
        symmetric = scipy.io.mminfo(path)[5] != "general"
        matrix = scipy.sparse.coo_array(scipy.io.mmread(path))
    if symmetric and not bipartite:
        matrix = scipy.sparse.tril(matrix)  # scipy mirrors the half that the file holds
    return matrix_source(matrix, name, "Matrix Market, ids from 1", bipartite, first_id=1)


def matrix_source(
    matrix: Any, name: str, layout: str, bipartite: bool, first_id: int = 0
) -> Source:
    """The entries of a sparse adjacency matrix. Every row and column is a node."""
    if matrix.shape[0] != matrix.shape[1] and not bipartite:
        raise UserError(
            f"{name} is a {matrix.shape[0]} × {matrix.shape[1]} matrix; give --bipartite if its "
            "rows and columns are different kinds of node"
        )
    if max(matrix.shape) > MAX_NODES:
        raise UserError(f"{name} declares {max(matrix.shape):,} nodes; the limit is {MAX_NODES:,}")
    entries = matrix.tocoo()
    stored = entries.data != 0
    table = {
        "src": entries.row[stored].astype(np.int64) + first_id,
        "dst": entries.col[stored].astype(np.int64) + first_id,
        "weight": entries.data[stored].real.astype(np.float64),
    }
    source = table_source(pa.table(table), name, layout)
    rows, columns = (pa.array(np.arange(size) + first_id) for size in matrix.shape)
    source.lone_ids = rows, columns
    return source


def sif_source(path: Path, name: str, encoding: str) -> Source:
    """Cytoscape's format: a node, an interaction type, then any number of targets."""
    blocks = [block for _, block in text_blocks(path, name, encoding, BLOCK)]
    lines = pc.utf8_trim_whitespace(pc.split_pattern(pa.array(blocks, pa.string()), "\n").flatten())
    lines = lines.filter(pc.invert(pc.match_substring_regex(lines, r"^([#%](\s|$)|$)")))
    tabbed = pc.any(pc.match_substring(lines, "\t")).as_py()  # then names may hold spaces
    fields = pc.split_pattern_regex(lines, r" *\t\s*" if tabbed else " +")
    if len(short := lines.filter(pc.equal(pc.list_value_length(fields), 2))):
        raise UserError(f"{name}: the line {short[0].as_py()[:80]!r} has no target; write A pp B")
    nodes, targets = pc.list_element(fields, 0), pc.list_slice(fields, 2)
    table = pa.table({"src": nodes.take(pc.list_parent_indices(targets)), "dst": targets.flatten()})
    source = table_source(table, name, "Cytoscape SIF")
    source.untyped, source.lone_ids = True, (nodes, nodes[:0])
    return source


def load_array(path: Path, name: str) -> Any:
    """A memory-mapped .npy array, or the sparse matrix in a .npz file."""
    if path.suffix.lower() == ".npy":
        with _reading(name, "numeric .npy"):
            return np.load(path, mmap_mode="r")
    import scipy.sparse

    with _reading(name, "scipy.sparse .npz"):
        return scipy.sparse.load_npz(path)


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
            yield Batch(pa.table(table), _row_locator(name, start))

    return Source(name, "a matrix whose row i has id i", next(read(["id", "features"])), read)

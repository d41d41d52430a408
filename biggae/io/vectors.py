"""Columns of vectors: between Arrow's forms and numpy or scipy matrices."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from biggae.io.source import Batch, is_number, is_text

if TYPE_CHECKING:
    from scipy.sparse import csr_array

MAX_FEATURES = 1 << 22
_SPARK_FIELDS = {"type", "size", "indices", "values"}


def is_vector(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return {field.name for field in kind} == _SPARK_FIELDS
    checks = (pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list)
    return any(check(kind) for check in checks) and is_number(kind.value_type)


def to_arrow(matrix: Any) -> pa.Array:
    """Dense rows become fixed-size lists, and sparse rows Spark ML's struct."""
    count, width = matrix.shape
    if isinstance(matrix, np.ndarray):
        return pa.FixedSizeListArray.from_arrays(pa.array(matrix.ravel()), width)
    offsets = pa.array(matrix.indptr, pa.int32())
    fields = {
        "type": pa.array(np.zeros(count, np.int8)),
        "size": pa.array(np.full(count, width, np.int32)),
        "indices": pa.ListArray.from_arrays(offsets, pa.array(matrix.indices, pa.int32())),
        "values": pa.ListArray.from_arrays(offsets, pa.array(matrix.data)),
    }
    return pa.StructArray.from_arrays(list(fields.values()), list(fields))


def read_vectors(batch: Batch, name: str, width: int | None = None) -> np.ndarray | csr_array:
    """A column as a float32 matrix. Missing rows and values are NaN."""
    column = batch.column(name)
    if is_text(column.type):
        column = _parse_lists(batch, name, column)
    if pa.types.is_struct(column.type):
        return _spark_vectors(batch, name, column, width)
    lengths = pc.list_value_length(column).fill_null(-1).to_numpy()
    width = _checked_width(batch, name, lengths, width)
    values = _floats(column.flatten()).reshape(-1, width)
    if not column.null_count:
        return values
    matrix = np.full((len(column), width), np.nan, np.float32)
    matrix[lengths >= 0] = values  # flatten() skips null rows
    return matrix


def _parse_lists(batch: Batch, name: str, text: pa.Array) -> pa.Array:
    """`[0.1, 0.2]`, as pandas writes a list to CSV."""
    inner = pc.utf8_trim(text, "[] ")
    words = pc.split_pattern_regex(pc.if_else(pc.equal(inner, ""), None, inner), r"[,\s]+")
    rows = pc.list_parent_indices(words).to_numpy()
    flat = Batch(pa.table({name: words.flatten()}), lambda at: batch.locate(int(rows[at])))
    return pa.ListArray.from_arrays(words.offsets, flat.numbers(name), mask=words.is_null())


def _checked_width(batch: Batch, name: str, lengths: np.ndarray, width: int | None) -> int:
    present = lengths[lengths >= 0]
    if width is None and not (len(present) and present[0]):
        batch.fail(
            0, name, "holds no numbers, so the feature width is unknown; start with a vector"
        )
    width = width or int(present[0])
    batch.refuse(lengths > MAX_FEATURES, name, f"is past the limit of {MAX_FEATURES:,} features")
    batch.refuse((lengths >= 0) & (lengths != width), name, f"is not {width} long like the rest")
    return width


def _spark_vectors(batch: Batch, name: str, column: pa.Array, width: int | None) -> csr_array:
    from scipy.sparse import csr_array

    kind, size, indices, values = (
        pc.struct_field(column, field) for field in ("type", "size", "indices", "values")
    )
    counts = pc.list_value_length(values).fill_null(0).to_numpy()
    absent = column.is_null().to_numpy(zero_copy_only=False)
    dense = kind.fill_null(0).to_numpy() == 1
    lengths = np.where(absent, -1, np.where(dense, counts, size.fill_null(0).to_numpy()))
    width = _checked_width(batch, name, lengths, width)
    index_counts = pc.list_value_length(indices).fill_null(0).to_numpy()
    batch.refuse(~dense & (index_counts != counts), name, "has unequal indices and values")

    rows = np.repeat(np.arange(len(column)), counts)
    positions = np.arange(len(rows)) - np.repeat(np.cumsum(counts) - counts, counts)
    positions[~dense[rows]] = indices.filter(pa.array(~dense)).flatten().fill_null(-1).to_numpy()
    outside = np.bincount(rows[(positions < 0) | (positions >= width)], minlength=len(column))
    batch.refuse(outside > 0, name, "has an index outside its size")
    holes = np.flatnonzero(absent)  # one NaN marks a missing row
    data = np.concatenate([_floats(values.flatten()), np.full(len(holes), np.nan, np.float32)])
    where = np.concatenate([rows, holes]), np.concatenate([positions, np.zeros_like(holes)])
    return csr_array((data, where), shape=(len(column), width))


def _floats(values: pa.Array) -> np.ndarray:
    return values.cast(pa.float32(), safe=False).to_numpy(zero_copy_only=False)


def ids_beside(path: Path) -> Path | None:
    """Where `embed` puts the ids of a bare matrix's rows."""
    return path.with_suffix(".ids.parquet") if path.suffix.lower() == ".npy" else None

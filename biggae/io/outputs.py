"""Output files: whole or absent, and never in place of a file that biggae did not write."""

from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from biggae.errors import UserError
from biggae.files import PathLike, local_path, new_file
from biggae.io.source import is_text

KIND_KEY = b"biggae.kind"
REPORT_MARK = '<meta name="generator" content="biggae">'
EMBEDDINGS, PAIRS, REPORT = "embeddings", "scored pairs", "a report"


def claim(given: PathLike, kind: str, overwrite: bool = False, inputs: Iterable = ()) -> Path:
    """Check, before any work is done, that an output of this kind may be written here."""
    path = local_path(given)
    if not path.exists():
        return path
    if path.is_dir():
        raise UserError(f"{path} is a folder; give the name of a file to write")
    if any(Path(read).exists() and path.samefile(read) for read in inputs):
        raise UserError(f"{path} is an input of this command; choose another output")
    found = kind_of(path)
    if found is None:
        raise UserError(
            f"{path} exists and biggae did not write it; move it or choose another name"
        )
    if found != kind and not overwrite:
        raise UserError(f"{path} holds {found}; choose another name, or give --overwrite")
    return path


def kind_of(path: Path) -> str | None:
    """What biggae wrote to this file, or None if it did not write it."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        head = file.read(512).decode(errors="replace")
    if head.startswith("PAR1"):
        try:
            return (pq.read_metadata(path).metadata or {}).get(KIND_KEY, b"").decode() or None
        except (pa.ArrowException, OSError):
            return None
    if head.startswith('\ufeff"src","dst","score"'):  # CSV has no metadata, but this is ours
        return PAIRS
    if head.startswith('\ufeff"id",') and '"embedding_0"' in head:
        return EMBEDDINGS
    return REPORT if REPORT_MARK in head else None


def write_tables(
    path: Path, kind: str, tables: Iterable[pa.Table], notes: dict[str, str] | None = None
) -> int:
    """Stream at least one table to parquet, or to CSV if the name ends so. Returns the rows."""
    as_csv = path.suffix.lower() == ".csv"
    metadata = {KIND_KEY: kind} | {f"biggae.{k}".encode(): v for k, v in (notes or {}).items()}
    rows, writer = 0, None
    with new_file(path) as partial, partial.open("wb") as file:
        if as_csv:
            file.write("\ufeff".encode())  # without it Excel garbles names
        try:
            for table in tables:
                table = _spreadsheet_safe(table) if as_csv else table
                writer = writer or _open_writer(file, table.schema.with_metadata(metadata), as_csv)
                writer.write_table(table)
                rows += table.num_rows
        finally:
            if writer:
                writer.close()
    return rows


def _open_writer(file: object, schema: pa.Schema, as_csv: bool) -> pq.ParquetWriter:
    if as_csv:
        return pyarrow.csv.CSVWriter(file, schema)
    # Vectors neither repeat nor compress, and trying doubles the time to write them.
    flat = [field.name for field in schema if not pa.types.is_nested(field.type)]
    codecs = dict.fromkeys(flat, "snappy")
    return pq.ParquetWriter(
        file, schema, use_dictionary=False, compression=codecs, write_statistics=flat
    )


def _spreadsheet_safe(table: pa.Table) -> pa.Table:
    """A column per coordinate, and an apostrophe before text that would run as a formula."""
    if "embedding" in table.column_names:
        vectors = table["embedding"].combine_chunks()
        matrix = vectors.flatten().to_numpy().reshape(-1, vectors.type.list_size)
        table = table.drop_columns("embedding")
        for index, coordinate in enumerate(matrix.T):
            table = table.append_column(f"embedding_{index}", [coordinate])
    columns = [
        pc.replace_substring_regex(column, r"^(\s*[=+\-@]|[\t\r])", r"'\1", max_replacements=1)
        if is_text(column.type)
        else column
        for column in table.columns
    ]
    return pa.table(columns, table.column_names)

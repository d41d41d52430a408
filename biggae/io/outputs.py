"""Output files: whole or absent, and never in place of a file that biggae did not write."""

import functools
import hashlib
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from biggae.console import log
from biggae.errors import UserError
from biggae.files import PathLike, local_path, new_file, read_json, without_credentials, write_json
from biggae.io import remote
from biggae.io.inputs import is_path
from biggae.io.parts import list_files
from biggae.io.source import is_text
from biggae.io.spelling import escaped
from biggae.io.vectors import ids_beside

REPORT_MARK = '<meta name="generator" content="biggae">'
EMBEDDINGS, PAIRS, OUTLIERS, REPORT = "embeddings", "scored pairs", "outliers", "a report"
# Arrow carries a schema's metadata into any table derived from it, but not the footer's own.
SEAL, SEALED = "biggae.seal", "sealed"
IDS = "the ids of embeddings"

Notes = dict[str, str]  # "kind", and whatever else a command records of its output


def write_output(
    given: PathLike,
    kind: str,
    overwrite: bool,
    inputs: Iterable,
    write: Callable[[Path], dict[str, Any]],
    what: str,
) -> dict[str, Any]:
    """Claim a file or an object, and have it written. `what` is formatted with the summary."""
    if remote.is_remote(given):
        name = without_credentials(str(given))
        read = map(without_credentials, filter(remote.is_remote, inputs))
        if any(remote.matches(name, pattern) for pattern in read):
            raise UserError(f"{name} is an input of this command; choose another output")
        with (
            TemporaryDirectory() as scratch,
            remote.mirrored(
                str(given), Path(scratch), functools.partial(_companions, kind)
            ) as path,
        ):
            check_replaceable(path, name, kind, overwrite)
            summary = write(path)
    else:
        name = str(path := local_path(given))
        if path.is_dir():
            raise UserError(f"{path} is a folder; give the name of a file to write")
        for file in (path, *_companions(kind, path)):
            protect_inputs(file, inputs)
        check_replaceable(path, name, kind, overwrite)
        summary = write(path)
    log.info(f"wrote {what.format(**summary)} to {name}")
    return {"output": name} | summary


def check_replaceable(path: Path, name: str, kind: str, overwrite: bool) -> None:
    found = kind_of(path) if path.exists() else kind
    if found is None:
        raise UserError(
            f"{name} exists and biggae did not write it; move it or choose another name"
        )
    if found != kind and not overwrite:
        raise UserError(f"{name} holds {found}; choose another name, or give --overwrite")
    if kind == EMBEDDINGS and (ids := ids_beside(path)):
        check_replaceable(ids, name.removesuffix(path.name) + ids.name, IDS, overwrite)


def _companions(kind: str, path: Path) -> list[Path]:
    return list(filter(None, [_receipt(path), ids_beside(path) if kind == EMBEDDINGS else None]))


def protect_inputs(output: Path, inputs: Iterable[Any]) -> None:
    """Refuse an output that is, or holds, a file that its command reads."""
    if not output.exists():
        return
    local = [given for given in inputs if is_path(given) and not remote.is_remote(given)]
    for file in (file for given in local for file in list_files(given)):
        if output.samefile(file):
            raise UserError(f"{output} is an input of this command; choose another output")
        if any(map(output.samefile, file.resolve().parents)):
            raise UserError(f"{output} holds {file}, an input of this command; choose another one")


def kind_of(path: Path) -> str | None:
    """What biggae wrote to this file, or None if it did not write it as it now is."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        head = file.read(512).decode(errors="replace")
    if head.startswith("<!doctype html>") and REPORT_MARK in head:
        return REPORT
    notes = notes_of(path)
    return None if SEALED in notes and "seal" not in notes else notes.get("kind")


def notes_of(path: Path) -> Notes:
    """What `write_tables` recorded of this file, or of the table that it was derived from."""
    if (receipts := read_json(_receipt(path))) and (notes := receipts.get(_checksum(path))):
        return notes
    try:
        stored = pq.read_metadata(path).metadata or {}
    except (pa.ArrowException, OSError):
        return {}
    ours = (item for item in stored.items() if item[0].startswith(b"biggae."))
    return {key.decode().removeprefix("biggae."): value.decode() for key, value in ours}


def write_tables(
    path: Path, kind: str, tables: Iterable[pa.Table], notes: Notes | None = None
) -> int:
    """Stream at least one table to parquet, or to CSV if the name ends so. Returns the rows."""
    as_csv, notes = path.suffix.lower() == ".csv", {"kind": kind} | (notes or {})
    metadata = {f"biggae.{key}": value for key, value in (notes | {SEALED: "yes"}).items()}
    rows, writer = 0, None
    with new_file(path) as partial:
        with partial.open("wb") as file:
            if as_csv:
                file.write("\ufeff".encode())  # without it Excel garbles names
            try:
                for table in tables:
                    table = _spreadsheet_safe(table) if as_csv else table
                    schema = table.schema.with_metadata(metadata)
                    writer = writer or _open_writer(file, schema, as_csv)
                    writer.write_table(table)
                    rows += table.num_rows
                if writer and not as_csv:
                    writer.add_key_value_metadata({SEAL: "yes"})
            finally:
                if writer:
                    writer.close()
        if as_csv:
            write_receipt(path, partial, notes)
    return rows


def write_receipt(path: Path, partial: Path, notes: Notes) -> None:
    """A file with no metadata has its notes beside it, under its checksum."""
    # The file being replaced stays listed, in case of a kill before the rename.
    earlier = {_checksum(path): notes_of(path)} if path.exists() else {}
    write_json(_receipt(path), earlier | {_checksum(partial): notes})


def _receipt(path: Path) -> Path:
    return path.with_name(f".{path.name}.biggae")


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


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
    """A column per coordinate, lists as JSON, and an apostrophe before text that is a formula."""
    for name in [field.name for field in table.schema if pa.types.is_fixed_size_list(field.type)]:
        vectors = table[name].combine_chunks()
        matrix = vectors.flatten().to_numpy().reshape(-1, vectors.type.list_size)
        table = table.drop_columns(name)
        for index, coordinate in enumerate(matrix.T):
            table = table.append_column(f"{name}_{index}", [coordinate])
    for place, field in enumerate(table.schema):
        if pa.types.is_list(field.type):
            lists = (json.dumps(items, ensure_ascii=False) for items in table[place].to_pylist())
            table = table.set_column(place, field.name, pa.array(lists, pa.string()))
    columns = [escaped(column) if is_text(column.type) else column for column in table.columns]
    return pa.table(columns, table.column_names)

"""Tables with typed columns: parquet, Arrow, JSON Lines, Delta Lake and spreadsheets."""

import csv
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from biggae.console import listed
from biggae.errors import UserError
from biggae.io.readers.base import File, from_extra, reading
from biggae.io.source import Batch, Source, table_source
from biggae.io.text import text_source

BATCH_VALUES = 1 << 22
BUFFER_BYTES = 64 << 20


def parquet_source(path: Path, name: str) -> Source:
    with reading(name, "parquet"):
        metadata = pq.read_metadata(path)

    def read(columns: list[str], most_rows: int = 1 << 20) -> Iterator[Batch]:
        start, buffer_size = 0, min(1 << 20, BUFFER_BYTES // max(len(columns), 1))  # per column
        with (
            reading(name, "parquet"),
            pq.ParquetFile(path, buffer_size=buffer_size, pre_buffer=False) as file,
        ):
            rows = min(most_rows, max(1, int(BATCH_VALUES / _values_per_row(metadata, columns))))
            for batch in file.iter_batches(rows, columns=columns):
                yield Batch(pa.table(batch), row_locator(name, start))
                start += batch.num_rows

    schema = metadata.schema.to_arrow_schema()
    empty = table_source(schema.empty_table(), name, "parquet").head
    return Source(name, "parquet", next(read(schema.names, 1000), empty), read)


def row_locator(name: str, start: int) -> Callable[[int], str]:
    return lambda row: f"{name}, row {start + row + 1}"


def _values_per_row(metadata: pq.FileMetaData, columns: list[str]) -> float:
    if not metadata.num_rows:
        return 1
    group, wanted = metadata.row_group(0), set(columns)
    chunks = map(group.column, range(group.num_columns))
    values = sum(c.num_values for c in chunks if c.path_in_schema.split(".")[0] in wanted)
    return max(len(columns), values / max(group.num_rows, 1))


def parquet(file: File) -> Source:
    return parquet_source(file.path, file.name)


def delimited(file: File) -> Source:
    mend = "give --header or --no-header" if file.role == "edges" else "add a header with 'id'"
    own = file.settings
    return text_source(file.path, file.name, own.sep, own.header, own.encoding, file.known, mend)


def arrow(file: File) -> Source:
    import pyarrow.feather

    with reading(file.name, "Arrow"), pa.memory_map(str(file.path)) as mapped:
        streamed = mapped.read_at(4, 0) == b"\xff" * 4
        table = (
            pa.ipc.open_stream(mapped).read_all()
            if streamed
            else pyarrow.feather.read_table(mapped)
        )
        table.validate(full=True)
    return table_source(table, file.name, "Arrow")


def json_lines(file: File) -> Source:
    import pyarrow.json

    with reading(file.name, "JSON Lines (one object a line)"):
        options = pyarrow.json.ReadOptions(block_size=BUFFER_BYTES)
        table = pyarrow.json.read_json(file.stream(), options)
        table.validate(full=True)
    return table_source(table, file.name, "JSON Lines")


def delta(file: File) -> Source:
    """Only its log says which of its parquet files are the table."""
    deltalake = from_extra("deltalake", "delta", f"the Delta Lake table {file.name}")
    with reading(file.name, "Delta Lake"):
        table = deltalake.DeltaTable(file.path)
        dataset = table.to_pyarrow_dataset()
        head = Batch(dataset.head(1000), row_locator(file.name, 0))

    def read(columns: list[str]) -> Iterator[Batch]:
        start = 0
        with reading(file.name, "Delta Lake"):
            for batch in dataset.to_batches(columns=columns):
                yield Batch(pa.table(batch), row_locator(file.name, start))
                start += batch.num_rows

    return Source(file.name, f"Delta Lake, version {table.version()}", head, read)


def spreadsheet(file: File) -> Source:
    """By way of CSV, since a sheet has the same titles, gaps and doubtful headers."""
    calamine = from_extra("python_calamine", "formats", file.name)
    with reading(file.name, "spreadsheet"):
        book = calamine.CalamineWorkbook.from_path(file.path)
        filled = [name for name in book.sheet_names if book.get_sheet_by_name(name).height]
        likely = [name for name in filled if re.search(file.role[:-1], name, re.IGNORECASE)]
        if len(filled) != 1 and len(likely) != 1:
            raise UserError(
                f"{file.name} has the sheets {listed(filled)}; call the right one {file.role!r}"
            )
        sheet = (likely or filled)[0]
        rows = book.get_sheet_by_name(sheet).to_python(skip_empty_area=True)
    path = Path(mkdtemp(dir=file.scratch), "sheet.csv")
    with path.open("w", newline="", encoding="utf-8") as output:
        csv.writer(output).writerows(map(_cell_text, row) for row in rows)
    source = delimited(
        replace(file, path=path, settings=replace(file.settings, sep=",", encoding="utf-8"))
    )
    return replace(source, layout=source.layout.replace("text split by commas", f"sheet {sheet!r}"))


def _cell_text(cell: Any) -> str:
    """A sheet has no integers. Past 2⁵³ digits are lost, and the float's own form shows it."""
    whole = isinstance(cell, float) and cell.is_integer() and abs(cell) <= 2**53
    return str(int(cell) if whole else cell)

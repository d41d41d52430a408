"""Tables with typed columns: parquet, Arrow, JSON Lines, Delta Lake and spreadsheets."""

import csv
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import dropwhile
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from biggae.console import listed, log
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
    mend = "give --header or --no-header" if file.holds == "edges" else "add a header with 'id'"
    asked = file.settings
    form = asked.sep, asked.header, asked.encoding
    return text_source(file.path, file.name, *form, file.known, mend)


def arrow(file: File) -> Source:
    import pyarrow.feather

    with reading(file.name, "Arrow"), pa.memory_map(str(file.path)) as mapped:
        streamed = mapped.read_at(4, 0) == b"\xff" * 4
        if streamed:
            table = pa.ipc.open_stream(mapped).read_all()
        else:
            table = pyarrow.feather.read_table(mapped)
        table.validate(full=True)
    return table_source(table, file.name, "Arrow")


def json_lines(file: File) -> Source:
    import pyarrow.json

    def read(types: dict[str, pa.DataType]) -> pa.Table:
        parsing = pyarrow.json.ParseOptions(explicit_schema=pa.schema(types))
        options = pyarrow.json.ReadOptions(block_size=BUFFER_BYTES)
        return pyarrow.json.read_json(file.stream(), options, parsing)

    with reading(file.name, "JSON Lines (one object a line)"):
        table = read({})
        table.validate(full=True)
        # Arrow takes text that looks like a date for one, and an integer past 2⁶³ for a float.
        exact = {}
        for name, column in zip(table.column_names, table.columns, strict=True):
            if pa.types.is_timestamp(column.type) and _may_hold_ids(file, name):
                exact[name] = pa.string()
            elif pa.types.is_floating(column.type) and pc.max(column).as_py() >= 2**63:
                with suppress(pa.ArrowInvalid):  # unless they are floats indeed
                    exact[name] = read({name: pa.uint64()})[name].type
        table = read(exact).select(table.column_names) if exact else table
    return table_source(table, file.name, "JSON Lines")


def _may_hold_ids(file: File, column: str) -> bool:
    time = getattr(file.settings, "time", None) or ""
    return file.known([column]) if file.holds == "nodes" else column.casefold() != time.casefold()


def delta(file: File) -> Source:
    """Only its log says which of its parquet files, and which of their rows, are the table."""
    deltalake = from_extra("deltalake", "delta", f"the Delta Lake table {file.name}")
    with reading(file.name, "Delta Lake"):
        table = deltalake.DeltaTable(file.path)
        if table.protocol().min_reader_version == 1:
            dataset = table.to_pyarrow_dataset()
        else:  # deletion vectors and column mapping need its query engine
            query = deltalake.QueryBuilder().register("given", table).execute("select * from given")
            dataset = _stored(pa.RecordBatchReader.from_stream(query), file.scratch)
        head = Batch(dataset.head(1000), row_locator(file.name, 0))

    def read(columns: list[str]) -> Iterator[Batch]:
        start = 0
        with reading(file.name, "Delta Lake"):
            for batch in dataset.to_batches(columns=columns):
                yield Batch(pa.table(batch), row_locator(file.name, start))
                start += batch.num_rows

    return Source(file.name, f"Delta Lake, version {table.version()}", head, read)


def _stored(batches: pa.RecordBatchReader, scratch: Path) -> Any:
    """A table is read more than once, and a query's rows come in another order each time."""
    import pyarrow.dataset

    folder = mkdtemp(dir=scratch)
    pyarrow.dataset.write_dataset(batches, folder, format="parquet")
    return pyarrow.dataset.dataset(folder, batches.schema)


def spreadsheet(file: File) -> Source:
    """By way of CSV, since a sheet has the same titles, gaps and doubtful headers."""
    calamine = from_extra("python_calamine", "formats", file.name)
    with reading(file.name, "spreadsheet"):
        book = calamine.CalamineWorkbook.from_path(file.path)
        shown = calamine.SheetVisibleEnum.Visible
        names = [sheet.name for sheet in book.sheets_metadata if sheet.visible == shown]
        filled = {name: sheet for name in names if (sheet := book.get_sheet_by_name(name)).height}
        sheet = _chosen_sheet(file, filled)
        rows = [list(map(_cell_text, row)) for row in filled[sheet].to_python()]
    path = Path(mkdtemp(dir=file.scratch), "sheet.csv")
    with path.open("w", newline="", encoding="utf-8") as output:
        csv.writer(output).writerows(rows)
    body = dropwhile(lambda row: sum(map(bool, row)) < min(2, len(row)), rows)  # past the titles
    if empty := sum(not any(row) for row in body):  # the library gives an error as an empty cell
        log.warning(
            f"skipping {empty:,} rows of {file.name} that are empty, or all errors such as #N/A"
        )
    source = delimited(
        replace(file, path=path, settings=replace(file.settings, sep=",", encoding="utf-8"))
    )
    return replace(source, layout=source.layout.replace("text split by commas", f"sheet {sheet!r}"))


def _chosen_sheet(file: File, sheets: dict[str, Any]) -> str:
    """The one called edges or nodes, or else the only one that its name or header speaks for."""

    def called(pattern: str) -> list[str]:
        spaced = {name: re.sub(r"(?<=[a-z])(?=[A-Z])|[\W\d_]+", " ", name) for name in sheets}
        return [name for name in sheets if re.search(pattern, spaced[name].lower())]

    def has_header(name: str) -> bool:
        top = sheets[name].to_python(nrows=10)
        return any(file.known([_cell_text(cell).strip() for cell in row]) for row in top)

    wanted, other = ("edge", "node") if file.holds == "edges" else ("node", "edge")
    word = r"\b{}(s|list)?\b".format
    found = called(rf"^{wanted}s? ?(list|table)?$")
    if not found:
        free = [name for name in sheets if name not in called(word(other))]
        longest = sorted(free, key=lambda name: -sheets[name].height)[:1]
        found = list({*called(word(wanted)), *filter(has_header, longest)})
        if not found or set(found) & set(called(r"\b(old|backup|copy|draft)\b")):
            found = list(sheets)
    if len(found) != 1:
        raise UserError(
            f"{file.name} has the sheets {listed(sheets)}; call the right one {file.holds!r}"
            if sheets
            else f"{file.name} has no rows on any sheet that is not hidden"
        )
    return found[0]


def _cell_text(cell: Any) -> str:
    """A sheet has no integers. Past 2⁵³ digits are lost, and the float's own form shows it."""
    whole = isinstance(cell, float) and cell.is_integer() and abs(cell) <= 2**53
    return str(int(cell) if whole else cell)

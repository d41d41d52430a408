"""Delimited text. Arrow parses it block by block, after comments and runs of spaces are tidied."""

import csv
import io
import itertools
import re
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial, reduce
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from biggae.errors import UserError
from biggae.io.dialect import COLONS, Dialect, Recogniser, is_split_by_colons, next_row, sniff
from biggae.io.source import Batch, Source
from biggae.io.spelling import unescaped

MAX_LINE = 1 << 23
MAX_COLUMNS = 100_000
BLOCK = 1 << 23  # at most MAX_LINE, so that only a block's last line can be too long
HEAD = 1 << 18
ARROW_TO_COLUMNS = 4096  # its CSV reader takes 10 kB or more for each
_UNMARKED_LINE = re.compile(r"(?m)^[ \t]*[^#%\s]")

_DECIMAL_COMMA = re.compile(r"(?m)(?:^|;)[^;,a-zA-Z\n]*+(?<=\d),\d[^;a-zA-Z\n]*+(?:;|$)")
_OWN_HEADER = re.compile(r'"src","dst","score"[,\n]|"id",.*"embedding_0"')


def text_blocks(path: Path, name: str, encoding: str, size: int) -> Iterator[tuple[int, str]]:
    """Whole lines, about `size` characters at a time, with the number of lines before them."""
    lines_before = 0
    try:
        codec = "utf-8-sig" if encoding == "utf-8" else encoding
        with io.TextIOWrapper(pa.input_stream(str(path)), encoding=codec) as stream:
            while block := stream.read(size) + stream.readline(MAX_LINE + 1):
                if len(block) - block.rfind("\n", 0, -1) > MAX_LINE + 2:
                    line = lines_before + block.count("\n", 0, -1) + 1
                    raise UserError(
                        f"{name}, line {line}: past the limit of {MAX_LINE:,} characters for a "
                        "line; is it a table with one row per line?"
                    )
                if block.count('"') % 2:
                    block += _rest_of_quote(stream)
                if "\0" in block:
                    raise UnicodeError("it holds NUL characters")
                yield lines_before, block
                lines_before += block.count("\n")
    except UnicodeError as error:
        raise UserError(
            f"{name} is not {encoding} text ({error}); give its --encoding, such as cp1252 or "
            "utf-16, or save it as CSV or parquet"
        ) from None
    except OSError as error:
        raise UserError(f"cannot read {name}: {error}") from None


def _rest_of_quote(stream: io.TextIOWrapper) -> str:
    """The lines that finish a quoted value which spans a block's end."""
    rest = ""
    while len(rest) < HEAD and (line := stream.readline(MAX_LINE)):
        rest += line
        if line.count('"') % 2:
            break
    return rest


def text_source(
    path: Path,
    name: str,
    sep: str | None,
    header: bool | None,
    encoding: str,
    known: Recogniser,
    header_mend: str = "give --header or --no-header",
) -> Source:
    head, line_in_file = _head(path, name, encoding)
    if sep == "::" or (sep is None and is_split_by_colons(head.split("\n"))):
        sep, head = COLONS, head.replace("::", COLONS)
    dialect = sniff(name, head.split("\n"), sep, header, known, header_mend)
    dialect = replace(dialect, escaped=_OWN_HEADER.match(head) is not None)
    if len(dialect.names) > MAX_COLUMNS:
        raise UserError(
            f"{name} has {len(dialect.names):,} columns, past the limit of {MAX_COLUMNS:,}; "
            "store wide features as a list column in parquet, or as .npz"
        )

    whole = replace(dialect, first_line=line_in_file(dialect.first_line))

    def read(columns: list[str]) -> Iterator[Batch]:
        for lines_before, block in text_blocks(path, name, encoding, BLOCK):
            yield _parse(name, whole, columns, lines_before, block)

    return Source(
        name,
        dialect.describe(),
        _parse(name, dialect, dialect.names, 0, head),
        read,
        untyped=True,
        named=dialect.header is not None,
        preamble=dialect.preamble,
        two_sided={"bip": True, "sym": False, "asym": False}.get(dialect.declared or ""),
        undirected=dialect.declared in ("sym", "Undirected"),
    )


def _head(path: Path, name: str, encoding: str) -> tuple[str, Callable[[int], int]]:
    """The text up to the first rows, less the middle of a long preamble, and each line's place."""
    head, gap, lines = "", 0, 0
    comments = ""  # the latest block that holds nothing else
    for _, block in text_blocks(path, name, encoding, HEAD):
        if lines >= 20 and not _UNMARKED_LINE.search(block):
            gap, comments = gap + comments.count("\n"), block
            continue
        if comments:
            head += comments + block
            break
        head, lines = head + block, lines + block.count("\n")
        if lines >= 20 and _UNMARKED_LINE.search(head):
            break
    return head, lambda line: line + gap * (line >= lines)


def _parse(name: str, dialect: Dialect, columns: list[str], before: int, block: str) -> Batch:
    if dialect.separator == COLONS:
        block = block.replace("::", COLONS)
    block = _tidy(name, dialect, before, block)
    records = partial(_records, dialect, before, block)

    def parsed(wanted: list[str]) -> pa.Table:
        if len(dialect.names) <= ARROW_TO_COLUMNS:
            return _arrow_table(name, dialect, wanted, before, block)
        return _wide_table(dialect, wanted, _of_full_width(name, dialect, records(strict=name)))

    table = parsed(columns)
    if len(kept := _without_fillers(table, dialect)) < len(table) and columns != dialect.names:
        # Whole rows decide, so that every choice of columns gets the same ones.
        kept = _without_fillers(parsed(dialect.names), dialect).select(columns)
    if dialect.escaped:
        kept = pa.table(list(map(unescaped, kept.columns)), columns)

    def locate(row: int) -> str:
        lines = (line for line, fields in records() if fields != dialect.header)
        return f"{name}, line {next(itertools.islice(lines, row, None), '?')}"

    commas = dialect.separator == ";" and "," in block and bool(_DECIMAL_COMMA.search(block))
    return Batch(kept, locate, decimal_commas=commas)


def _arrow_table(
    name: str, dialect: Dialect, columns: list[str], before: int, block: str
) -> pa.Table:
    quoted = '"' in block
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(block.encode() + b"\n"),
            pyarrow.csv.ReadOptions(column_names=dialect.names, block_size=4 * len(block) + 8),
            pyarrow.csv.ParseOptions(
                delimiter=dialect.separator,
                newlines_in_values=quoted,
                invalid_row_handler=lambda row: "error" if row.text.strip(" \t,;") else "skip",
            ),
            # As text, since inference would turn 007 into 7 and NA into null.
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(columns, pa.string()), include_columns=columns
            ),
        )
    except pa.ArrowInvalid as error:
        deque(_of_full_width(name, dialect, _records(dialect, before, block)), maxlen=0)
        raise UserError(f"{name}, after line {before}: {error}") from None
    if quoted and table.num_rows < len(re.findall(r"(?m)^.", block)):
        deque(_records(dialect, before, block, name), maxlen=0)  # an open quote swallows rows
    return pa.table([pc.utf8_trim_whitespace(column) for column in table.columns], columns)


def _wide_table(dialect: Dialect, columns: list[str], rows: Iterator[list[str]]) -> pa.Table:
    """The columns as slices of one array."""
    place = {name: at for at, name in enumerate(dialect.names)}
    cells = np.array(list(rows), object).reshape(-1, len(place))[:, [place[c] for c in columns]]
    flat, count = pa.array(cells.T.ravel(), pa.string()), len(cells)
    return pa.table([flat.slice(at * count, count) for at in range(len(columns))], columns)


def _of_full_width(
    name: str, dialect: Dialect, records: Iterator[tuple[int, list[str]]]
) -> Iterator[list[str]]:
    width = len(dialect.names)
    for line, fields in records:
        if len(fields) != width:
            raise UserError(
                f"{name}, line {line}: {len(fields)} fields where {width} are expected, in "
                f"{dialect.describe()}; mend the line, or give --sep. If each line is a node and "
                "its neighbours, give --format adjlist, and for users and their items --bipartite; "
                "METIS files take --format metis, NetworkX's --format edgelist, and R's row names "
                "need their quotes"
            )
        yield fields


def _tidy(name: str, dialect: Dialect, before: int, block: str) -> str:
    """Blank the preamble and comments, and leave one separator between fields."""
    if (skipped := dialect.first_line - before) > 0:
        if skipped > block.count("\n"):
            return ""
        block = "\n" * skipped + block.split("\n", skipped)[-1]

    def judge(found: re.Match[str]) -> str:
        verdict = dialect.is_comment(found[0])
        if verdict is None:
            line = before + block.count("\n", 0, found.start()) + 1
            raise UserError(
                f"{name}, line {line}: {found[0][:80]!r} could be a comment or a row; put a "
                "space after the marker if it is a comment, or quote the id"
            )
        return "" if verdict else found[0]

    if "#" in block or "%" in block:
        block = re.sub(r"(?m)^[ \t]*[#%].*", judge, block)
    if "\ufeff" in block:  # files joined end to end keep their byte-order marks
        block = block.replace("\ufeff", "")
    if dialect.separator != " ":
        if ' "' in block:  # Arrow sees a quote only right after the separator
            quoted = rf'(?m)(?:^|(?<={re.escape(dialect.separator)})) *("(?:[^"]|"")*+")'
            block = re.sub(quoted, r"\1", block)
        return block
    if '"' in block:
        block = re.sub(r'("[^"\n]*")|[ \t]+', lambda found: found[1] or " ", block)
    else:
        block = block.replace("\t", " ")
        while "  " in block:
            block = block.replace("  ", " ")
    return block.replace(" \n", "\n").replace("\n ", "\n").strip(" ")


def _without_fillers(table: pa.Table, dialect: Dialect) -> pa.Table:
    """Drop rows of empty cells, and the header where joined files repeat it."""
    fillers = [[""] * table.num_columns]
    if dialect.header:
        written = dict(zip(dialect.names, dialect.header, strict=True))
        fillers.append([written[column] for column in table.column_names])
    for filler in fillers:
        if pc.any(pc.equal(table.column(0), filler[0])).as_py():
            same = reduce(pc.and_, map(pc.equal, table.columns, filler))
            table = table.filter(pc.invert(same))
    return table


def _records(
    dialect: Dialect, before: int, block: str, strict: str | None = None
) -> Iterator[tuple[int, list[str]]]:
    """Rows with their line numbers. Slow, so for finding a fault; `strict` names the file."""
    reader = csv.reader(io.StringIO(block), delimiter=dialect.separator, strict=bool(strict))
    line = before + 1
    try:
        while (fields := next_row(reader)) is not None:
            if "".join(fields).strip(" \t,;"):
                yield line, [field.strip() for field in fields]
            line = before + reader.line_num + 1
    except csv.Error:
        raise UserError(f"{strict}, line {line}: a quote is left open; close it") from None

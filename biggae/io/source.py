"""What every reader returns: named columns in batches that can say where a row came from."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NoReturn
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from biggae.console import listed, log
from biggae.errors import UserError

MAX_NODES = 2**31 - 1
MAX_ID_BYTES = 4096
TYPE_SUFFIX = r":(token|float)(_seq)?$"  # of a column's name in RecBole's files
MISSING_WORDS = pa.array(["", "na", "n/a", "#n/a", "nan", "null", "none", "\\n"])
NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
THOUSANDS_SPACE = "[ \u00a0\u202f'\u2019]"
GROUPED_NUMBER = (
    rf"^[+-]?[1-9]\d{{0,2}}(({THOUSANDS_SPACE}\d{{3}})+([.,]\d+)?"
    r"|(\.\d{3})+,\d+|(,\d{3})+\.\d+)$"
)
LOCAL_NUMBER = rf"{NUMBER}|{GROUPED_NUMBER}|^[+-]?\d+,\d+$"


def is_text(dtype: pa.DataType) -> bool:
    return pa.types.is_string(dtype) or pa.types.is_large_string(dtype)


def is_number(dtype: pa.DataType) -> bool:
    checks = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean)
    return any(check(dtype) for check in checks)


def blank_to_null(text: pa.Array) -> pa.Array:
    return pc.if_else(pc.is_in(pc.utf8_lower(text), MISSING_WORDS), None, text)


@dataclass
class Batch:
    table: pa.Table
    locate: Callable[[int], str]  # a row's place, such as "edges.csv, line 7"
    decimal_commas: bool = False  # whether it is split by semicolons, and has a number with a comma

    def __len__(self) -> int:
        return self.table.num_rows

    def after(self, rows: int) -> "Batch":
        return replace(
            self, table=self.table.slice(rows), locate=lambda row: self.locate(row + rows)
        )

    def without(self, dropped: np.ndarray) -> "Batch":
        rows = np.flatnonzero(~dropped)
        return replace(self, table=self.table.take(rows), locate=lambda row: self.locate(rows[row]))

    def column(self, name: str) -> pa.Array:
        values = self.table[name].combine_chunks()
        if pa.types.is_dictionary(values.type):
            values = values.cast(pa.dictionary(values.type.index_type, _plain(values.type)))
            values = values.dictionary_decode()
        return values.cast(_plain(values.type))

    def refuse(self, wrong: pa.Array | np.ndarray, name: str, problem: str) -> None:
        """Raise for the first row that is `wrong`, if there is one."""
        if isinstance(wrong, pa.Array):
            wrong = wrong.fill_null(False).to_numpy(zero_copy_only=False)
        if wrong.any():
            self.fail(int(wrong.argmax()), name, problem)

    def fail(self, row: int, name: str, problem: str) -> NoReturn:
        value = self.table[name][row].as_py()
        shown = "null" if value is None else listed([value])
        raise UserError(f"{self.locate(row)}, column {name!r}: {shown} {problem}")

    def ids(self, name: str) -> pa.Array:
        ids = self.column(name)
        ids = ids.storage if isinstance(ids, pa.ExtensionArray) else ids
        self.refuse(ids.is_null(nan_is_null=True), name, "is no id; fill it in or drop the row")
        binary = pa.binary(), pa.large_binary(), pa.binary_view()
        if ids.type in binary or pa.types.is_fixed_size_binary(ids.type):
            ids = _binary_as_text(ids)
        if pa.types.is_floating(ids.type) or pa.types.is_decimal(ids.type):
            real = ids.cast(pa.float64()).to_numpy()
            exact = 2**24 if ids.type == pa.float32() else 2**53
            limit = 2**63 if pa.types.is_decimal(ids.type) else exact
            inexact = (real != np.floor(real)) | (np.abs(real) > limit)
            self.refuse(inexact, name, "is no exact integer; store ids as integers or text")
            return ids.cast(pa.int64())
        if is_text(ids.type):
            length = pc.binary_length(ids)
            self.refuse(pc.equal(length, 0), name, "is an empty id; fill it in or drop the row")
            problem = f"is past the limit of {MAX_ID_BYTES:,} bytes for an id; is a quote open?"
            self.refuse(pc.greater(length, MAX_ID_BYTES), name, problem)
        elif not pa.types.is_integer(ids.type) and len(ids):
            self.fail(0, name, f"has type {ids.type}; store ids as integers or text")
        return ids

    def numbers(self, name: str) -> np.ndarray:
        """A column as float64, with NaN where a value is missing."""
        values = self.column(name)
        if is_text(values.type):
            if self.decimal_commas:
                self._refuse_doubtful_points(values, name)
            try:
                return values.cast(pa.float64()).to_numpy(zero_copy_only=False)
            except pa.ArrowInvalid:
                values = self._with_decimal_points(blank_to_null(values), name)
            wrong = pc.invert(pc.match_substring_regex(values, NUMBER))
            self.refuse(wrong, name, "is not a number; write numbers like 1234.5")
        elif not (is_number(values.type) or pa.types.is_null(values.type)) and len(values):
            self.fail(0, name, "is not a number; choose a numeric column")
        return values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)

    def _refuse_doubtful_points(self, values: pa.Array, name: str) -> None:
        """`1.200` beside another column's `0,5`."""
        marked = pc.match_substring_regex(values, "[.,]")
        grouped = pc.match_substring_regex(values.filter(marked), r"^[+-]?[1-9]\d{0,2}\.\d{3}$")
        if pc.all(grouped).as_py():
            self.refuse(
                marked, name, "could have a decimal or a thousands point; write 1,2 or 1200"
            )

    def _with_decimal_points(self, values: pa.Array, name: str) -> pa.Array:
        """`1 000.5`, and where decimal commas are expected `1 000,5` and `1.000,5`."""
        grouped = pc.match_substring_regex(values, GROUPED_NUMBER)
        values = pc.if_else(
            grouped, pc.replace_substring_regex(values, THOUSANDS_SPACE, ""), values
        )
        commas = pc.match_substring(values, ",")
        if not (self.decimal_commas and pc.any(commas).as_py()):
            return values
        maybe_thousands = r"^[+-]?[1-9]\d{0,2},\d{3}$"
        if pc.all(pc.match_substring_regex(values.filter(commas), maybe_thousands)).as_py():
            self.refuse(
                commas, name, "could have a decimal or a thousands comma; write 1.234 or 1234"
            )
        points = pc.match_substring(values, ".")
        thousands = pc.match_substring_regex(values, r"^[+-]?[1-9]\d{0,2}(\.\d{3})+(,\d+)?$")
        problem = "has a point, among decimal commas; use one or the other"
        self.refuse(pc.and_not(points, thousands), name, problem)
        return pc.replace_substring(pc.replace_substring(values, ".", ""), ",", ".")


def _binary_as_text(ids: pa.Array) -> pa.Array:
    """A UUID's usual form, printable ASCII as it is, and other bytes in hexadecimal."""

    def text(value: bytes) -> str:
        if ids.type == pa.binary(16):
            return str(UUID(bytes=value))
        return value.decode() if re.fullmatch(rb"[ -~]*", value) else f"0x{value.hex()}"

    encoded = ids.cast(pa.large_binary()).dictionary_encode()
    return pa.array(map(text, encoded.dictionary.to_pylist()), pa.string()).take(encoded.indices)


def _plain(dtype: pa.DataType) -> pa.DataType:
    """The type of the values, in a form that Arrow's kernels take."""
    dtype = dtype.value_type if pa.types.is_dictionary(dtype) else dtype
    return pa.string() if pa.types.is_string_view(dtype) else dtype


@dataclass
class Source:
    name: str
    layout: str  # what was assumed, in words
    head: Batch  # the first rows
    read: Callable[[list[str]], Iterator[Batch]]
    untyped: bool = False  # text, in which "7" may be a number
    named: bool = True  # if not, the columns are called "1", "2", ...
    preamble: list[str] = field(default_factory=list)  # the last comment before the rows
    lone_ids: tuple[pa.Array, pa.Array] | None = None  # src and dst nodes that may have no edge
    two_sided: bool | None = None  # if the file says
    undirected: bool = False  # whether the file says so
    turned: bool = False  # whether only some edges were turned, to run from one side to the other
    relation: str | None = None  # the column of a graph's own edge types

    @cached_property
    def columns(self) -> list[str]:
        return self.head.table.column_names

    def find(self, wanted: str) -> str | None:
        """The column with this name, in any letter case, or at this position."""
        if wanted in self.columns:
            return wanted
        for column in self.columns:
            if wanted.casefold() in (column.casefold(), re.sub(TYPE_SUFFIX, "", column.casefold())):
                return column
        if wanted.isdecimal() and 1 <= int(wanted) <= len(self.columns):
            return self.columns[int(wanted) - 1]
        return None

    def require(self, wanted: str, flag: str) -> str:
        column = self.find(wanted)
        if column is None:
            raise UserError(
                f"{self.name} has no column {wanted!r}; give {flag} one of "
                f"{listed(self.columns, 20)}"
            )
        return column

    def edges(self, ends: tuple[str, str], others: Sequence[str] = ()) -> Iterator[Batch]:
        """Batches of an edge list, less the rows of text that have neither id, such as a total."""
        skipped = 0
        for batch in self.read(list(dict.fromkeys([*ends, *others]))):
            columns = [batch.table[name] for name in ends]
            if self.untyped and all(is_text(column.type) for column in columns):
                blank = pc.and_(*(pc.equal(ids, "") for ids in columns)).fill_null(False).to_numpy()
                skipped += blank.sum()
                batch = batch.without(blank) if blank.any() else batch
            if len(batch):
                yield batch
        if skipped:
            log.warning(f"{skipped:,} rows of {self.name} have no ids, and are skipped")

    def preview(self) -> str:
        """The first rows, for a message."""
        shown = self.head.table.select(self.columns[:12]).slice(0, 3)
        rows = [shown.column_names, *(row.values() for row in shown.to_pylist())]
        lines = [" | ".join(str(value)[:40] for value in row) for row in rows]
        return "\n".join(f"  {line[:400]}" for line in [*self.preamble, *lines])


def table_source(table: pa.Table, name: str, layout: str, batch_rows: int = 1 << 20) -> Source:
    if len(set(table.column_names)) < table.num_columns:
        raise UserError(f"{name} has two columns of one name; rename one")

    def batch(start: int, rows: int, columns: list[str]) -> Batch:
        part = table.select(columns).slice(start, rows)
        return Batch(part, lambda row: f"{name}, row {start + row + 1}")

    def read(columns: list[str]) -> Iterator[Batch]:
        for start in range(0, table.num_rows, batch_rows):
            yield batch(start, batch_rows, columns)

    return Source(name, layout, batch(0, 1000, table.column_names), read)

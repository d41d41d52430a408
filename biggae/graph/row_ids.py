"""A node table with no header may be a bare feature matrix, whose first column holds no ids."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from biggae.errors import UserError
from biggae.graph.ids import IdColumn, IdMap, find_ids
from biggae.io.source import LOCAL_NUMBER, Batch, Source
from biggae.io.spelling import are_integers, as_whole_numbers

ROW_ID = "row"


def with_ids(source: Source, linked: list[IdColumn]) -> tuple[Source, str]:
    """The table and its column of ids. `linked` are the edge list's ids."""
    first, *rest = source.columns
    values = source.head.column(first)
    if not (len(values) and pc.mean(pc.match_substring_regex(values, LOCAL_NUMBER)).as_py() > 0.5):
        return source, first
    whole = are_integers(as_whole_numbers(values))
    repeats = bool(rest) and 2 * len(values.unique()) <= len(values)
    if whole and not repeats:
        return source, first
    ids = IdMap(linked).ids
    if not repeats and (find_ids(values, ids) >= 0).mean() > 0.5:  # codes, such as 250.1
        return source, first
    count = sum(map(len, source.read([first])))
    fits = pa.types.is_integer(ids.type) and (ids[0].as_py(), ids[-1].as_py()) == (0, count - 1)
    if not fits or (whole and len(values.unique()) > max(2, len(values) // 10)):  # or repeated ids
        raise without_ids(source)
    return _numbered(source), ROW_ID


def without_ids(source: Source) -> UserError:
    return UserError(
        f"{source.name} has no header, and its first column does not hold the edge list's ids "
        "once each. If it is them, add a header with 'id'. If row i belongs to id i, save the "
        f"matrix with numpy.save and give that file. It begins:\n{source.preview()}"
    )


def _numbered(source: Source) -> Source:
    def numbered(batch: Batch, start: int) -> Batch:
        rows = pa.array(np.arange(start, start + len(batch)))
        return replace(batch, table=batch.table.append_column(ROW_ID, rows))

    def read(columns: list[str]) -> Iterator[Batch]:
        start = 0
        stored = [name for name in columns if name != ROW_ID]
        for batch in source.read(stored or source.columns[:1]):
            yield numbered(batch, start)
            start += len(batch)

    layout = f"{source.layout} and no ids, so row i has id i"
    return replace(source, layout=layout, head=numbered(source.head, 0), read=read)

"""A user's edge list: which columns it has, and its rows read onto disk."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from biggae.config import PrepareSettings, TableSettings, flag
from biggae.console import listed, log, progress
from biggae.errors import UserError
from biggae.graph.rows import EdgeRows
from biggae.graph.schema import Triplet
from biggae.graph.triplets import rows_by_triplet
from biggae.io.columns import end_columns, plain_name, type_column
from biggae.io.inputs import open_edges
from biggae.io.source import Batch, Source
from biggae.io.spill import spill
from biggae.io.times import has_day_first, read_times

MAX_WEIGHT = 1e290  # so that no sum of them overflows
GIVEN_EDGES = "val_edges", "test_edges"
GIVEN_PAIRS = *GIVEN_EDGES, "val_negatives", "test_negatives", "non_edges"


def read_edges(
    given: Any,
    settings: PrepareSettings,
    scratch: Path,
    usual: Triplet | None = None,
    optional: Sequence[str] = (),
    day_first: bool | None = None,
) -> list[EdgeRows]:
    """With node types, `usual` has the names that no column gives. It may lack `optional` ones."""
    source = _open(given, settings, usual, scratch)

    def column(name: str) -> str | None:
        wanted = getattr(settings, name)
        lacks = not wanted or (name in optional and not source.find(wanted))
        return None if lacks else source.require(wanted, flag(name))

    weight, time, *types = map(column, ("weight", "time", "src_type", "dst_type"))
    relation = None if usual and usual.relation else relation_column(source, settings.relation)
    extra = [name for name in (relation, weight, time, *types) if name]
    ends = end_columns(source, _for_ends(settings, usual), extra)
    for name, taken in zip(("relation", "src_type", "dst_type"), (relation, *types), strict=True):
        if taken in ends:
            raise UserError(
                f"{flag(name)} names column {taken!r} of {source.name}, which holds ids"
            )
    ends = ends_by_type(ends, settings, usual, types)
    unused = [name for name in source.columns if name not in (*ends, *extra)]
    log.info(
        f"{source.name}: {source.layout}; ids in columns {listed(ends)}"
        + (f"; unused: {listed(unused)}" if unused else "")
    )
    day_first = has_day_first(source, time, day_first) if time else None
    values: dict[str, Callable[[Batch], Any]] = {}
    if weight:
        values["weight"] = lambda batch: edge_weights(batch, weight, settings.min_weight)
    if time:
        values["time"] = lambda batch: read_times(batch, time, day_first)
    reading: dict[str, Any] = {"columns": source.columns[:100], "ends": ends, "weight": weight}
    reading |= {"min_weight": settings.min_weight, "relation": relation, "types": types}
    reading |= {"time": time, "day_first": day_first}
    return _read_rows(EdgeRows(source, ends, reading=reading), extra, values, usual, scratch)


def read_pairs(
    given: Any,
    settings: PrepareSettings,
    scratch: Path,
    relation: str | None = None,
    usual: Triplet | None = None,
    timed_like: EdgeRows | None = None,
) -> list[EdgeRows]:
    """Without weights. --src, --dst and the time of `timed_like` apply if it has such columns."""
    source = _open(given, settings, usual, scratch)
    types: list[str | None] = [None, None]
    if usual:
        relation = source.find(settings.relation or "relation") or source.find("relation")
        types = type_columns(source, (settings.src_type, settings.dst_type))
    elif relation:
        relation = relation_column(source, relation)
    known = timed_like.reading if timed_like else {}
    time = time_column(source, known.get("time"), known.get("columns", ()))
    extra = [name for name in (relation, *types, time) if name]
    if not all(source.find(name) for name in (settings.src, settings.dst) if name):
        settings = replace(settings, src=None, dst=None)
    ends = end_columns(source, _for_ends(settings, usual), extra)
    ends = ends_by_type(ends, settings, usual, types)
    rows = EdgeRows(source, ends, reading={"relation": relation, "types": types})
    values = {}
    if time:
        day_first = has_day_first(source, time, known["day_first"])
        values["time"] = partial(read_times, name=time, day_first=day_first)
    return _read_rows(rows, extra, values, Triplet() if relation and usual else usual, scratch)


def time_column(source: Source, known: str | None, columns: Sequence[str]) -> str | None:
    """The graph's own, which without a header needs a file with the same `columns`."""
    alike = source.columns == list(columns) or (source.named and not str(known).isdecimal())
    return source.find(known) if known and alike else None


def _open(given: Any, settings: PrepareSettings, usual: Triplet | None, scratch: Path) -> Source:
    names = [settings.src_type, settings.dst_type, *(usual[::2] if usual else ())]
    form = _for_ends(settings, usual).bipartite, settings.directed
    return open_edges(given, settings, *form, scratch, list(filter(None, names)))


def _for_ends(settings: PrepareSettings, usual: Triplet | None) -> PrepareSettings:
    """A file that joins two node types is read as one with two sides."""
    return replace(settings, bipartite=True) if usual and usual.src != usual.dst else settings


def ends_by_type(
    ends: tuple[str, str], settings: TableSettings, usual: Triplet | None, types: list[Any]
) -> tuple[str, str]:
    """Columns that are named after their types, or like their type columns, may come either way."""
    if not usual or settings.src or settings.dst:
        return ends
    names = [plain_name(name or "") for name in usual[::2]]
    by_name = names[0] != names[1] and list(map(plain_name, ends)) == names[::-1]
    by_column = all(types) and [type_column(types, end) for end in ends] == types[::-1]
    return (ends[1], ends[0]) if by_name or by_column else ends


def _read_rows(
    empty: EdgeRows,
    extra: list[str],
    values: Mapping[str, Callable[[Batch], Any]],
    usual: Triplet | None,
    scratch: Path,
) -> list[EdgeRows]:
    source, ends, (src_type, dst_type) = empty.source, empty.ends, empty.reading["types"]
    relation, found = empty.reading["relation"], dict[Triplet, EdgeRows]()
    ids = dict(zip(("src", "dst"), ends, strict=True))
    ids |= {"relation": relation} if relation and not usual else {}
    with progress("read", None, "rows") as bar:
        for batch in source.edges(ends, extra):
            columns = {name: batch.ids(column) for name, column in ids.items()}
            table = pa.table(columns | {name: read(batch) for name, read in values.items()})
            bar.update(len(batch))
            if not usual:
                empty.parts.append(spill(table, scratch))
                continue
            by_triplet = dict(rows_by_triplet(batch, (src_type, relation, dst_type), usual))
            table, start = spill(table.take(np.concatenate([*by_triplet.values()])), scratch), 0
            for triplet, rows in by_triplet.items():
                named = {"ntypes": triplet[::2], "name": triplet.relation}
                fresh = replace(empty, parts=[], reading=dict(empty.reading), **named)
                found.setdefault(triplet, fresh).parts.append(table.slice(start, len(rows)))
                start += len(rows)
    return list(found.values()) if usual else [replace(empty, relation=relation)]


def relation_column(source: Source, wanted: str | None) -> str | None:
    """A graph that has edge types of its own needs no flag."""
    declared = source.relation
    if wanted and (source.find(wanted) or not declared):
        return source.require(wanted, "--relation")
    return declared


def type_columns(source: Source, known: Sequence[str | None]) -> list[str | None]:
    """As in the graph's own file, or as in an answer."""
    for names in (known, ("src_type", "dst_type")):
        if source.named and all(found := [name and source.find(name) for name in names]):
            return found
    return [None, None]


def edge_weights(batch: Batch, name: str, least: float | None) -> np.ndarray:
    """Weights, with 0 for the rows to drop."""
    weights = batch.numbers(name)
    batch.refuse(~np.isfinite(weights), name, "is no weight; fill it in or drop the row")
    batch.refuse(weights > MAX_WEIGHT, name, f"is past the limit of {MAX_WEIGHT:g}; rescale them")
    if least is not None:
        weights = np.where(weights < least, 0, weights)
    batch.refuse(weights < 0, name, "is a negative weight; --min-weight 0 drops such rows")
    return weights

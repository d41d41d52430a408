"""A user's edge list: its rows read onto disk, then made into distinct edges."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from biggae.config import PrepareSettings, TableSettings
from biggae.console import listed, log, progress
from biggae.errors import UserError
from biggae.graph.ids import IdColumn, IdMap
from biggae.graph.pairs import locate
from biggae.graph.schema import Schema
from biggae.io.columns import end_columns
from biggae.io.inputs import open_edges
from biggae.io.source import Batch, Source
from biggae.io.spill import RUN_LENGTH, Appender, Sorter, scratch_array, spill
from biggae.io.times import has_day_first, read_times

MAX_WEIGHT = 1e290  # so that no sum of them overflows


@dataclass
class EdgeRows:
    source: Source
    ends: tuple[str, str]
    parts: list[pa.Table] = field(default_factory=list)  # src, dst; perhaps relation, weight, time
    relation: str | None = None  # its column

    def __len__(self) -> int:
        return sum(part.num_rows for part in self.parts)

    def ids(self, end: int) -> IdColumn:
        """Every id at one end, those of nodes without edges included."""
        chunks = _chunks(self.parts, end)
        if self.source.lone_ids:
            chunks.append(self.source.lone_ids[end])
        return IdColumn(chunks, self.source.untyped)

    def relations(self) -> IdColumn:
        return IdColumn(_chunks(self.parts, 2), self.source.untyped)

    def numbered(self, numbering: "Numbering") -> Iterator[dict[str, np.ndarray]]:
        """The rows in large chunks, with numbers for ids. The dst side follows the src's."""
        maps, relations, schema = numbering
        offset = len(maps[0]) if len(maps) == 2 else 0
        group: list[pa.Table] = []
        for count, part in enumerate(self.parts, 1):
            group.append(part)
            if count < len(self.parts) and sum(map(len, group)) < 2 * RUN_LENGTH:
                continue
            columns = {"src": maps[0].index(_chunks(group, 0))}
            columns["dst"] = maps[-1].index(_chunks(group, 1)) + np.int32(offset)
            if schema.has_etypes:
                untyped = np.zeros_like(columns["src"])
                columns["relation"] = relations.index(_chunks(group, 2)) if relations else untyped
            for name in part.column_names[2 + bool(relations) :]:
                columns[name] = np.concatenate([table[name].to_numpy() for table in group])
            yield columns
            group = []


class Numbering(NamedTuple):
    maps: list[IdMap]  # one per node type
    relations: IdMap | None
    schema: Schema


def _chunks(parts: list[pa.Table], column: int) -> list[pa.Array]:
    return [chunk for part in parts for chunk in part.column(column).chunks]


def read_edges(given: Any, settings: PrepareSettings, scratch: Path) -> EdgeRows:
    source = open_edges(given, settings, settings.bipartite, settings.directed, scratch)
    weight = settings.weight and source.require(settings.weight, "--weight")
    time = settings.time and source.require(settings.time, "--time")
    relation = relation_column(source, settings.relation)
    extra = [name for name in (relation, weight, time) if name]
    rows = EdgeRows(source, end_columns(source, settings, extra), relation=relation)
    if relation in rows.ends:
        raise UserError(f"--relation names column {relation!r} of {source.name}, which holds ids")
    unused = [name for name in source.columns if name not in (*rows.ends, *extra)]
    log.info(
        f"{source.name}: {source.layout}; ids in columns {listed(rows.ends)}"
        + (f"; unused: {listed(unused)}" if unused else "")
    )
    day_first = has_day_first(source, time) if time else None
    with progress("read", None, "rows") as bar:
        for batch in source.edges(rows.ends, extra):
            columns = {"src": batch.ids(rows.ends[0]), "dst": batch.ids(rows.ends[1])}
            if relation:
                columns["relation"] = batch.ids(relation)
            if weight:
                columns["weight"] = edge_weights(batch, weight, settings.min_weight)
            if time:
                columns["time"] = read_times(batch, time, day_first)
            rows.parts.append(spill(pa.table(columns), scratch))
            bar.update(len(batch))
    return rows


def relation_column(source: Source, wanted: str | None) -> str | None:
    """A graph that has edge types of its own needs no flag."""
    declared = source.relation
    if wanted and (source.find(wanted) or not declared):
        return source.require(wanted, "--relation")
    return declared


def read_pairs(
    given: Any, settings: PrepareSettings, scratch: Path, relation: str | None
) -> EdgeRows:
    """A small list of edges, kept in memory. --src and --dst apply if it has such columns."""
    source = open_edges(given, settings, settings.bipartite, settings.directed, scratch)
    named = all(source.find(name) for name in (settings.src, settings.dst) if name)
    extra = [name for name in [relation and relation_column(source, relation)] if name]
    rows = EdgeRows(source, end_columns(source, settings if named else TableSettings(), extra))
    names = [*rows.ends, *extra]
    for batch in source.edges(rows.ends, extra):
        rows.parts.append(
            pa.table(list(map(batch.ids, names)), ["src", "dst", "relation"][: len(names)])
        )
    return rows


def edge_weights(batch: Batch, name: str, least: float | None) -> np.ndarray:
    """Weights, with 0 for the rows to drop."""
    weights = batch.numbers(name)
    batch.refuse(~np.isfinite(weights), name, "is no weight; fill it in or drop the row")
    batch.refuse(weights > MAX_WEIGHT, name, f"is past the limit of {MAX_WEIGHT:g}; rescale them")
    if least is not None:
        weights = np.where(weights < least, 0, weights)
    batch.refuse(weights < 0, name, "is a negative weight; --min-weight 0 drops such rows")
    return weights


def distinct_pairs(
    rows: EdgeRows, numbering: Numbering, scratch: Path, with_sources: bool = False
) -> tuple[dict[str, np.ndarray], dict[str, int]]:
    """Sorted pair keys, with their summed weights and first times, and counts of what went."""
    counts = Counter(dict.fromkeys(["light_rows", "self_loops", "duplicates", "reciprocal"], 0))
    sorter, schema = Sorter(scratch), numbering.schema
    ends_seen = np.zeros((2, schema.num_nodes), bool)
    for columns in rows.numbered(numbering):
        src, dst, *_ = edges = list(map(columns.pop, schema.columns))
        ends_seen[0, src] = ends_seen[1, dst] = True
        heavy = columns["weight"] > 0 if "weight" in columns else np.ones(len(src), bool)
        kept = heavy & schema.are_edges(edges)
        counts.update(light_rows=int((~heavy).sum()), self_loops=int(heavy.sum() - kept.sum()))
        # The lowest bit keeps the direction, so that repeats and reverses are counted apart.
        columns["key"] = schema.pack(edges) << 1 | ((src > dst) & (not schema.directed))
        sorter.add({name: values[kept] for name, values in columns.items()})

    distinct = Appender(scratch)
    distinct.add({"key": np.empty(0, np.int64)})
    for columns in sorter.ranges():
        directed = columns["key"]
        keys = directed >> 1
        starts = np.flatnonzero(np.concatenate([[True], keys[1:] != keys[:-1]]))
        repeats = int((directed[1:] == directed[:-1]).sum())
        counts.update(duplicates=repeats, reciprocal=len(keys) - len(starts) - repeats)
        merged = {"key": keys[starts]}
        for name, combine in (("weight", np.add), ("time", np.minimum)):
            if name in columns:
                merged[name] = combine.reduceat(columns[name], starts)
        if with_sources:  # of a pair that is listed both ways, the lower node
            merged["source"] = np.where(directed[starts] & 1, *schema.unpack(merged["key"])[1::-1])
        distinct.add(merged)
    counts["ids_in_both_columns"] = int(ends_seen.all(axis=0).sum())
    return distinct.columns(), dict(counts)


def weights_before(
    rows: EdgeRows,
    numbering: Numbering,
    pairs: dict[str, np.ndarray],
    scratch: Path,
    cuts: np.ndarray,
) -> np.ndarray:
    """Each pair's weight without its rows from its cut on. Its first moment always counts."""
    weights = scratch_array(scratch, pairs["key"].shape, np.float64)
    for columns in rows.numbered(numbering):
        edges = [columns[name] for name in numbering.schema.columns]
        places = locate(pairs["key"], numbering.schema.pack(edges))
        times = columns["time"]
        past = (places >= 0) & ((times < cuts[places]) | (times == pairs["time"][places]))
        np.add.at(weights, places[past], columns["weight"][past])
    return weights

"""Pairs that come with a request, read as the graph's own edge lists were."""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from biggae.config import PairSettings, TableSettings
from biggae.console import listed, log
from biggae.errors import UserError
from biggae.graph import Reading, Schema, Triplet
from biggae.graph.edges import edge_weights, ends_by_type, time_column, type_columns
from biggae.graph.ids import respelt
from biggae.graph.triplets import find_edge_type, rows_by_triplet
from biggae.io.columns import end_columns, known_ends
from biggae.io.inputs import is_path, open_edges
from biggae.io.objects import with_times
from biggae.io.source import Batch, Source, is_text
from biggae.io.times import has_day_first, read_times
from biggae.serving.directory import Directory

MAX_RELATIVE_WEIGHT = 1e12  # so that a vector's squared length stays within float32


class EdgeList(NamedTuple):
    edges: np.ndarray  # 3 × n, as the rows run, with -1 for an unknown id
    unknown: np.ndarray  # 2 × n objects: such an id as text, or else None
    weights: np.ndarray  # on the graph's scale; 0 for a row that --min-weight drops
    times: np.ndarray  # NaN where they were not read

    def turned(self, schema: Schema, rows: np.ndarray) -> "EdgeList":
        edges = np.where(rows, schema.reversed(self.edges), self.edges)
        return self._replace(edges=edges, unknown=np.where(rows, self.unknown[::-1], self.unknown))


class _Columns(NamedTuple):
    ends: tuple[str, str]
    triplet: list[str | None]  # of the src's type, the relation and the dst's type
    weight: str | None
    side: str | None  # an answer's, which is "dst" where its query is the edge's dst


def read_pairs(
    directory: Directory, given: object, settings: PairSettings, all_known: bool = True
) -> np.ndarray:
    """From any form of edge list. Unless `all_known`, -1 marks an unknown id."""
    schema, asked = directory.schema, settings.relation
    columns = [directory.reading.of(place).relation for place in range(len(schema.edge_types))]
    named = asked is not None and (asked not in columns or asked in map(str, schema.relations))
    usual = directory.relation(asked) if named else schema.sole_target
    edges = read_edge_list(directory, given, settings, usual, all_known).edges
    if named and (schema.edge_type(edges[2]) != usual).any():
        raise UserError(f"the pairs have other relations than --relation {asked!r}; drop the flag")
    return edges


def read_edge_list(
    directory: Directory,
    given: object,
    settings: TableSettings,
    usual: int | None,
    all_known: bool = False,
    queries: int | None = None,
    timed: bool = False,
) -> EdgeList:
    """`usual` is the edge type of rows that name none.

    With the etype of some `queries` it is a history: weights count, and if it is `timed` so do
    times. A query may then be new, even if the other ends must be `all_known`.
    """
    schema, reading = directory.schema, directory.reading.of(usual or 0)
    parts = [EdgeList(np.empty((3, 0), np.int64), np.empty((2, 0), object), *np.empty((2, 0)))]
    with TemporaryDirectory() if is_path(given) else nullcontext("") as scratch:
        etype = schema.etype(usual or 0)
        given = with_times(given) if reading.time and queries is not None else given
        form = bool(schema.is_across(etype)), bool(schema.is_directed(etype))
        source = open_edges(given, settings, *form, Path(scratch), reading.ends)
        time = _time_column(source, settings, reading) if timed else None
        columns = _columns(source, settings, schema, reading, usual, queries is not None, time)
        day_first = has_day_first(source, time, reading.day_first) if time else None
        if is_path(given):
            log.info(f"{source.name}: {source.layout}; ids in columns {listed(columns.ends)}")
        others = list(filter(None, [*columns.triplet, columns.weight, time, columns.side]))
        if timed and not time and (unused := set(source.columns) - {*columns.ends, *others}):
            log.info(
                f"the rows count in their own order; --time could name {listed(sorted(unused))}"
            )
        for batch in source.edges(columns.ends, others):
            etypes = _etypes(batch, columns, schema, usual)
            required = np.full((2, len(batch)), all_known)
            if queries is not None:
                required &= _far_ends(batch, columns, schema, etypes, queries)
            nodes, unknown = _nodes(batch, columns, directory, etypes, required)
            weights = _weights(batch, columns.weight, directory.reading, schema.edge_type(etypes))
            times = read_times(batch, time, day_first) if time else np.full(len(batch), np.nan)
            parts.append(EdgeList(np.vstack([nodes, etypes]), unknown, weights, times))
    return EdgeList(*map(np.hstack, zip(*parts, strict=True)))


def starts_elsewhere(schema: Schema, etypes: np.ndarray, queries: int) -> np.ndarray:
    """Whether the query of a history's row is its second node."""
    own, from_dst = schema.far_types[schema.reverse(queries)], schema.is_reverse(queries)
    first, second = schema.far_types[schema.reverse(etypes)] == own, schema.far_types[etypes] == own
    from_dst &= ~schema.is_across(queries)
    return second & (~first | (schema.is_reverse(etypes) != from_dst))


def _time_column(source: Source, settings: TableSettings, reading: Reading) -> str | None:
    if asked := getattr(settings, "time", None):
        return source.require(asked, "--time")
    return time_column(source, reading.time, reading.columns) or source.find("time")


def _columns(
    source: Source,
    settings: TableSettings,
    schema: Schema,
    reading: Reading,
    usual: int | None,
    weighed: bool,
    time: str | None,
) -> _Columns:
    """As in the graph's own list, if it is alike."""
    columns = source.columns
    alike = source.named or (len(columns) > 2 and columns == list(reading.columns))
    weight = reading.weight if weighed and alike and reading.weight in columns else None
    relation = None
    types = type_columns(source, reading.types) if schema.has_ntypes else [None, None]
    if schema.relations:
        names = filter(None, [reading.relation, "relation"] if alike else [])
        relation = source.relation or next(filter(None, map(source.find, names)), None)
    if usual is None and not (relation or all(types)):
        column = reading.relation or "relation"
        raise UserError(f"the pairs need a column {column!r}, or give --relation for them all")
    answers = {"src", "dst", "side"} <= set(columns) and is_text(source.head.column("side").type)
    sides = set(source.head.column("side").unique().to_pylist()) if answers else {None}
    side = "side" if sides <= {"src", "dst"} else None
    usual_names = set(known_ends(columns) or ()) == set(reading.ends) and not schema.has_ntypes
    settled = settings.src or settings.dst or usual_names or side
    if alike and not settled and reading.ends and set(reading.ends) <= set(columns):
        settings = replace(settings, src=reading.ends[0], dst=reading.ends[1])
    ends = end_columns(source, settings, list(filter(None, [weight, time, relation, side, *types])))
    triplet = schema.triplets[usual] if schema.has_ntypes and usual is not None else None
    ends = ends_by_type(ends, settings, triplet, types)
    return _Columns(ends, [types[0], relation, types[1]], weight, side)


def _etypes(batch: Batch, columns: _Columns, schema: Schema, usual: int | None) -> np.ndarray:
    """That lead from each row's first node."""
    places, turned = np.full(len(batch), usual or 0), np.zeros(len(batch), bool)
    if named := [name for name in columns.triplet if name]:
        known = schema.triplets
        for triplet, rows in rows_by_triplet(batch, columns.triplet, Triplet()):
            try:
                places[rows], turned[rows] = find_edge_type(triplet, known, usual)
            except UserError as problem:
                batch.fail(int(rows[0]), columns.triplet[1] or named[0], str(problem))
    if columns.side:
        from_dst = batch.column(columns.side).cast(pa.string()).to_numpy(False) == "dst"
        typed = bool(columns.triplet[0]) & schema.is_across(schema.etype(places))
        turned = np.where(typed, turned, from_dst)
    return schema.etype(places, turned)


def _far_ends(
    batch: Batch, columns: _Columns, schema: Schema, etypes: np.ndarray, queries: int
) -> np.ndarray:
    """2 × n: which node of a history's row is not its query."""
    own, ntypes = schema.far_types[schema.reverse(queries)], schema.far_types
    strange = (ntypes[etypes] != own) & (ntypes[schema.reverse(etypes)] != own)
    name = schema.node_types[own].name
    batch.refuse(strange, columns.ends[0], f"is in an edge with no {name!r} node; drop the row")
    second = starts_elsewhere(schema, etypes, queries)
    return np.stack([second, ~second])


def _nodes(
    batch: Batch, columns: _Columns, directory: Directory, etypes: np.ndarray, required: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    schema = directory.schema
    nodes, unknown = np.empty((2, len(batch)), np.int64), np.full((2, len(batch)), None)
    for end, column in enumerate(columns.ends):
        ids, ntypes = batch.ids(column), schema.far_types[etypes if end else schema.reverse(etypes)]
        for number in np.flatnonzero(np.bincount(ntypes)):
            rows, ntype = np.flatnonzero(ntypes == number), schema.node_types[number]
            nodes[end, rows] = directory.find(ids.take(rows), ntype)
            if len(missing := rows[nodes[end, rows] < 0]):
                if len(wrong := missing[required[end, missing]]):
                    batch.fail(int(wrong[0]), column, directory.unknown(ids[wrong[0]], [ntype]))
                new = respelt(ids.take(missing).cast(pa.string()), directory.id_type(ntype))
                unknown[end, missing] = new.to_pylist()
    return nodes, unknown


def _weights(
    batch: Batch, column: str | None, graph: Reading, edge_types: np.ndarray
) -> np.ndarray:
    found = np.ones(len(batch))
    for place in np.unique(edge_types) if graph.edge_types else [0]:
        reading, rows = graph.of(place), edge_types == place if graph.edge_types else slice(None)
        if column and reading.weight:
            weights, mean = edge_weights(batch, column, reading.min_weight), reading.mean_weight
            problem = f"is over {MAX_RELATIVE_WEIGHT:g} times the graph's mean weight; rescale it"
            batch.refuse(weights / MAX_RELATIVE_WEIGHT > mean, column, problem)
            found[rows] = weights[rows] / mean
        elif not reading.weight:
            found[rows] = 1 / reading.mean_weight
    return found

"""`prepare --append-to`: a GRAPH's edges and one more edge list, read as that graph was."""

from collections.abc import Iterable
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from biggae.config import PrepareSettings, flag
from biggae.console import log
from biggae.errors import UserError
from biggae.files import local_path
from biggae.graph.folder import Graph, Reading
from biggae.graph.layout import Layout, layout_of
from biggae.graph.listings import Listings, read_untyped
from biggae.graph.nodes import NODE_COLUMN, NODE_FLAGS
from biggae.graph.rows import ABSENT, EdgeRows
from biggae.graph.schema import NodeType
from biggae.graph.typed_listings import read_typed
from biggae.io.inputs import open_nodes
from biggae.io.objects import edge_object_source, node_object_source
from biggae.io.source import Source
from biggae.io.spill import spill
from biggae.io.tables_by_type import split_by_type

_OF_THE_SPLIT = "val", "test", "target"
FAR_LATER = 100  # times the earlier graph's span
_SWITCHES = "bipartite", "directed", "repeats"
_NODE_INPUTS = {"node": "nodes", "src": "src_nodes", "dst": "dst_nodes"}


class Appending:
    """Flags that are not given are the earlier graph's, and nothing is held out unless asked."""

    def __init__(self, edges: Any, given: PrepareSettings) -> None:
        assert given.append_to is not None
        of_fit = local_path(given.append_to) / "graph"  # as a RUN from `fit` holds it
        self.earlier = earlier = Graph.open(of_fit if of_fit.is_dir() else given.append_to)
        self._edges, schema, own = edges, earlier.schema, given.given()
        stored = earlier.manifest["request"]["settings"].items()
        flags = {k: v for k, v in stored if k in given.declared() and k not in _OF_THE_SPLIT}
        flags |= {split: 0 for split in ("val", "test") if f"{split}_edges" not in own}
        if not schema.has_ntypes:
            flags |= {"bipartite": schema.bipartite, "one_side": not schema.bipartite}
            flags |= _columns(earlier.reading)
        flags["repeats"] = earlier.repeats
        self._check(own, flags)
        self.settings = PrepareSettings.build(flags | own)
        unset: dict[str, Any] = dict.fromkeys([*NODE_FLAGS, *_NODE_INPUTS.values()])
        self._of_edges = replace(self.settings, **unset)
        self.layout = self._layout()

    def _check(self, own: dict[str, Any], flags: dict[str, Any]) -> None:
        earlier = self.earlier
        had = {name: flags.get(name) for name in _SWITCHES}
        had |= {"weight": earlier.summary["weighted"], "time": earlier.timed}
        had |= {"relation": earlier.schema.relations, "within": earlier.groups is not None}
        had |= dict.fromkeys(["src_type", "dst_type"], earlier.schema.has_ntypes)
        if new := [name for name in own if not had.get(name, True)]:
            raise UserError(
                f"{earlier.path} was prepared without {flag(new[0])}; drop it, or prepare all the "
                "edges afresh"
            )
        if "target" in own:
            raise UserError(f"the targets are those of {earlier.path}; drop --target")

    def _layout(self) -> Layout | None:
        """With node types, a file that does not name them is of the sole target."""
        schema, layout = self.earlier.schema, layout_of(self._edges, self._of_edges)
        if layout and not schema.has_ntypes:
            raise UserError(f"{layout.name} has node types, and {self.earlier.path} has none")
        if layout or not schema.has_ntypes:
            return layout
        if (place := schema.sole_target) is None:
            raise UserError(
                f"{self.earlier.path} has several targets; name the new files and their types in "
                "a TOML file, or give --src-type and --dst-type"
            )
        names = dict(zip(("src_type", "relation", "dst_type"), schema.triplets[place], strict=True))
        entry = {"file": self._edges, **names, **_columns(self.earlier.reading.of(place))}
        entry = {key: value for key, value in entry.items() if not getattr(self.settings, key, "")}
        return layout_of({"edges": [entry]}, self._of_edges)

    def read(self, scratch: Path) -> Listings:
        earlier, schema = self.earlier, self.earlier.schema
        readings = map(earlier.reading.of, range(len(earlier.reading.edge_types) or 1))
        day_first = next((one.day_first for one in readings if one.day_first is not None), None)
        if self.layout:
            found = read_typed(self.layout, scratch, schema, day_first)
        else:
            found = read_untyped(self._edges, self._of_edges, scratch, day_first)
        before = self._edge_rows(scratch)
        for rows in filter(len, found.edges):
            _compare(rows, before[schema.relations.index(rows.name) if rows.name else 0])
        found.appended_rows = sum(map(len, found.edges))
        found.edges += before
        if earlier.summary.get("non_edges"):
            pairs = dict(zip(schema.columns, earlier.pairs("non_edges"), strict=True))
            found.given.setdefault("non_edges", []).extend(self._rows([pairs], scratch))
        self._open_tables(found, scratch)
        return found

    def _edge_rows(self, scratch: Path) -> list[EdgeRows]:
        found, earlier = self._rows(self.earlier.edge_chunks("all"), scratch), self.earlier
        for rows, edge in zip(found, earlier.schema.edge_types, strict=False):
            lone = tuple(earlier.ids(end).combine_chunks() for end in (edge.src, edge.dst))
            rows.source = replace(rows.source, lone_ids=(lone[0], lone[1]))
        return found

    def _rows(self, chunks: Iterable[dict[str, np.ndarray]], scratch: Path) -> list[EdgeRows]:
        """Under their ids again: one listing, or with node types one for each edge type."""
        earlier, schema = self.earlier, self.earlier.schema
        ids = {ntype: earlier.ids(ntype).combine_chunks() for ntype in schema.node_types}
        source = edge_object_source([], str(earlier.path), schema.bipartite)
        source.undirected = earlier.summary.get("declared_undirected", False)
        found = []
        for place, edge in enumerate(schema.edge_types[: None if schema.has_ntypes else 1]):
            reading = {k: v for k, v in asdict(earlier.reading.of(place)).items() if k in _READ}
            src, dst = [*reading["ends"], "src", "dst"][:2]
            rows = EdgeRows(
                source, (src, dst), ntypes=(edge.src.name, edge.dst.name), reading=reading
            )
            if schema.has_ntypes:
                rows.name = edge.relation
            elif schema.relations:
                rows.relation = "relation"
            found.append(rows)
        for chunk in chunks:
            for place, rows in enumerate(found):
                own = chunk["relation"] == place if schema.has_ntypes else slice(None)
                ends = zip(("src", "dst"), schema.ends(schema.etype(place)), strict=True)
                table = {end: ids[t].take(chunk[end][own] - t.start) for end, t in ends}
                if rows.relation:
                    table["relation"] = pa.array(schema.relations).take(chunk["relation"])
                for name in (name for name in ABSENT if name in chunk):
                    if not schema.has_ntypes or rows.reading[name]:
                        table[name] = chunk[name][own].astype(np.float64)
                rows.parts.append(spill(pa.table(table), scratch))
        return found

    def _open_tables(self, found: Listings, scratch: Path) -> None:
        """A node table that is given takes the place of the stored one."""
        earlier, settings = self.earlier, self.settings
        given = {ntype: getattr(settings, name) for ntype, name in _NODE_INPUTS.items()}
        if self.layout:
            given = {}
            if settings.nodes is not None:
                whole = open_nodes(settings.nodes, settings.encoding, [], scratch)
                given = split_by_type(whole, found.ntypes)
        for ntype in (ntype for ntype in earlier.node_types if ntype.name not in found.tables):
            if given.get(ntype.name) is not None:
                found.open_table(ntype.name, given[ntype.name], settings, scratch)
            elif stored := _stored_table(earlier, ntype):
                found.open_table(ntype.name, *stored, scratch)
                found.id_names[ntype.name] = earlier.reading.ids.get(ntype.name, "id")
        found.tables = {name: found.tables[name] for name in found.ntypes if name in found.tables}


_READ = {one.name for one in fields(Reading)} - {"ids", "within", "edge_types", "mean_weight"}


def _columns(reading: Reading) -> dict[str, Any]:
    """By their names, since a later file may have them in another order."""
    found: dict[str, Any] = dict(zip(("src", "dst"), reading.ends, strict=False))
    found |= {"weight": reading.weight, "min_weight": reading.min_weight, "time": reading.time}
    return {name: value for name, value in found.items() if value is not None}


def _compare(rows: EdgeRows, earlier: EdgeRows) -> None:
    for name in set(rows.attributes) ^ set(earlier.attributes):
        raise UserError(
            f"only one of {rows.source.name} and {earlier.source.name} has a column for {name}"
            f"{f' in {rows.name!r}' * bool(rows.name)}; give the new edges as the others were"
        )
    if "time" in rows.attributes and len(earlier):
        (first, last), (oldest, newest) = rows.time_span(), earlier.time_span()
        if first < oldest or last - newest > FAR_LATER * (newest - oldest) > 0:
            log.warning(
                f"{rows.source.name} has times from {first:.10g} to {last:.10g}, and "
                f"{earlier.source.name} from {oldest:.10g} to {newest:.10g}; see that they share a "
                "unit"
            )


def _stored_table(graph: Graph, ntype: NodeType) -> tuple[Source, PrepareSettings] | None:
    """And the settings that make the same features of it. New nodes get zeros."""
    table = graph.columns(ntype).drop_columns({graph.reading.ids.get(ntype.name, "id")} - {"id"})
    features = (graph.transform or {"sides": {}})["sides"].get(ntype.name, [])
    if features:
        vectors = [column["name"] for column in features if column["kind"] == "vector"]
        stored = graph.table(f"features-{ntype.stem}", [NODE_COLUMN, *vectors])
        table = table.take(stored[NODE_COLUMN])
        for name in vectors:
            table = table.append_column(name, stored[name])
    if table.num_columns == 1:
        return None

    def positions(*kinds: str) -> list[int] | None:
        names = (column["name"] for column in features if column["kind"] in kinds)
        return [1 + table.column_names.index(name) for name in names] or None

    flags = {"tags": positions("tags"), "text": positions("text"), "missing": "zero"}
    flags["features"] = positions("number", "vector", "category") or NODE_COLUMN  # which none has
    flags["names"] = "name" if "name" in graph.nodes(ntype).column_names else None
    flags["within"] = graph.reading.within.get(ntype.name)
    replaced_by = flag(_NODE_INPUTS.get(ntype.stem, "nodes"))
    name = f"the stored {ntype.name} table ({replaced_by} replaces it)"
    return node_object_source(table, name), PrepareSettings.build(flags)

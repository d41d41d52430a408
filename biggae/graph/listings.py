"""All of a user's tables, opened and read."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from biggae.config import PrepareSettings, flag
from biggae.console import log
from biggae.errors import UserError
from biggae.graph.edges import GIVEN_EDGES, GIVEN_PAIRS, read_edges, read_pairs
from biggae.graph.ids import IdColumn, IdMap
from biggae.graph.nodes import NODE_FLAGS, NodeTable, check_requested_columns, for_type
from biggae.graph.rows import EdgeRows
from biggae.graph.schema import MAX_RELATIONS, Schema
from biggae.graph.sides import check_node_types
from biggae.io.inputs import is_path


@dataclass
class Listings:
    name: str
    settings: PrepareSettings
    ntypes: list[str]
    edges: list[EdgeRows]
    given: dict[str, list[EdgeRows]]  # by the name of their flag
    edge_types: list[dict[str, Any]] = field(default_factory=list)  # if the nodes have types
    all_are_targets: bool = True  # since the user named none
    tables: dict[str, NodeTable] = field(default_factory=dict)
    id_names: dict[str, str] = field(default_factory=dict)  # that stored tables' ids once had
    appended_rows: int | None = None

    @property
    def naming_nodes(self) -> list[EdgeRows]:
        given = (group for name, group in self.given.items() if name != "non_edges")
        return [rows for group in (self.edges, *given) for rows in group]

    def ids(self, ntype: str) -> list[IdColumn]:
        found = [rows.ids(end) for rows, end in _ends_of(self.naming_nodes, ntype)]
        return found + ([self.tables[ntype].ids] if ntype in self.tables else [])

    def open_table(self, ntype: str, given: Any, settings: PrepareSettings, scratch: Path) -> None:
        ends = _ends_of(self.edges, ntype)
        names = [rows.ends[end] for rows, end in ends]
        names += [ntype, f"{ntype}_id"] if self.edge_types else []
        linked = [rows.ids(end) for rows, end in ends]
        chosen = for_type(settings, ntype, self.ntypes)
        self.tables[ntype] = NodeTable(given, chosen, names, linked, scratch)

    def schema(self, sizes: dict[str, int]) -> tuple[Schema, IdMap | None]:
        """And the map of a column of relations, if the rows still have one."""
        if self.edge_types:
            return Schema.with_ntypes(sizes, self.edge_types), None
        column = self.edges[0].relation
        relations = IdMap([rows.relations() for rows in self.naming_nodes]) if column else None
        if len(names := relations.ids if relations else pa.array([])) > MAX_RELATIONS:
            raise UserError(
                f"column {column!r} of {self.name} has {len(names):,} values; the limit for "
                f"--relation is {MAX_RELATIONS:,}"
            )
        return Schema.of(sizes, names.to_pylist(), self.settings.directed), relations


def _ends_of(listings: Iterable[EdgeRows], ntype: str) -> list[tuple[EdgeRows, int]]:
    return [(rows, end) for rows in listings for end in (0, 1) if rows.ntypes[end] == ntype]


def read_untyped(
    edges: Any, settings: PrepareSettings, scratch: Path, day_first: bool | None = None
) -> Listings:
    inputs = {"node": settings.nodes, "src": settings.src_nodes, "dst": settings.dst_nodes}
    require_tables(settings, any(given is not None for given in inputs.values()), "give --nodes")
    if settings.target:
        raise UserError("--target needs node types; give GRAPH.toml, or --src-type and --dst-type")
    (rows,) = read_edges(edges, settings, scratch, day_first=day_first)
    if rows.source.two_sided and not (settings.bipartite or settings.one_side):
        log.info(f"{rows.source.name} says that it has two sides; it is read as with --bipartite")
        settings = replace(settings, bipartite=True)
    if not settings.one_side:
        check_node_types(rows, settings.bipartite)
    given = {}
    for name in (name for name in GIVEN_PAIRS if getattr(settings, name) is not None):
        pairs, timed_like = getattr(settings, name), rows if name in GIVEN_EDGES else None
        reading = pair_settings(pairs, edges, settings)
        given[name] = read_pairs(pairs, reading, scratch, rows.relation, timed_like=timed_like)
    ntypes = ["src", "dst"] if settings.bipartite else ["node"]
    found = Listings(rows.source.name, settings, ntypes, [rows], given)
    for listing in (*found.naming_nodes, *given.get("non_edges", ())):
        listing.ntypes = ntypes[0], ntypes[-1]
    for ntype in (ntype for ntype in ntypes if inputs[ntype] is not None):
        found.open_table(ntype, inputs[ntype], settings, scratch)
    check_requested_columns(found.tables, settings)
    return found


def pair_settings(pairs: Any, edges: Any, settings: PrepareSettings) -> PrepareSettings:
    """--format also serves the split's files that are named like the edge list."""
    alike = is_path(pairs) and is_path(edges) and Path(pairs).suffix == Path(edges).suffix
    return settings if alike else replace(settings, format=None)


def require_tables(settings: PrepareSettings, has_some: bool, mend: str) -> None:
    if not has_some and (named := [name for name in NODE_FLAGS if getattr(settings, name)]):
        raise UserError(f"{flag(named[0])} names a column of the node table; {mend}")

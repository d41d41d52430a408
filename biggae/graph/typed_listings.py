"""The tables of a graph with node types: which edge types they hold, and which are targets."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from unicodedata import normalize

from biggae.config import flag
from biggae.console import listed, log, nearest
from biggae.errors import UserError
from biggae.graph.edges import GIVEN_EDGES, GIVEN_PAIRS, read_edges, read_pairs
from biggae.graph.layout import NAMES, Input, Layout
from biggae.graph.listings import Listings, pair_settings, require_tables
from biggae.graph.nodes import NODE_FLAGS, check_requested_columns
from biggae.graph.rows import EdgeRows
from biggae.graph.schema import MAX_NODE_TYPES, MAX_RELATIONS, Schema, Triplet
from biggae.graph.triplets import find_edge_type, name_edge_types
from biggae.io.inputs import open_nodes
from biggae.io.tables_by_type import split_by_type


def read_typed(
    layout: Layout, scratch: Path, earlier: Schema | None = None, day_first: bool | None = None
) -> Listings:
    """With --append-to, the types are those of the `earlier` graph."""
    settings = layout.settings
    has_tables = bool(layout.nodes) or settings.nodes is not None
    require_tables(settings, has_tables, "give --nodes, or a file under [nodes.TYPE]")
    read = [(one, rows) for one in layout.edges for rows in _read(one, scratch, day_first)]
    if not (read or earlier):
        raise UserError(f"{layout.name} has no edges")
    for name in () if earlier else ("weight", "time"):
        if getattr(settings, name) and not any(name in rows.attributes for _, rows in read):
            with layout.located():
                read[0][1].source.require(getattr(settings, name), flag(name))
    if earlier:
        edge_types, all_are_targets = earlier.as_json()["edge_types"], False
        ntypes = [ntype.name for ntype in earlier.node_types]
        _name([rows for _, rows in read], _finder(earlier.triplets, earlier.triplets))
    else:
        edge_types, all_are_targets = _edge_types(layout, read)
        ntypes = sorted({ntype for _, rows in read for ntype in rows.ntypes})
    _check_names(layout, ntypes)
    given = _given_pairs(layout, read, edge_types, scratch) if read else {}
    edges = [rows for _, rows in read]
    found = Listings(layout.name, settings, ntypes, edges, given, edge_types, all_are_targets)

    for ntype, one in layout.nodes.items():
        with one.located():
            found.open_table(ntype, one.given, one.settings, scratch)
            own: dict[str, Any] = {name: one.own.get(name) for name in NODE_FLAGS}
            check_requested_columns({ntype: found.tables[ntype]}, replace(one.settings, **own))
    if settings.nodes is not None and not layout.nodes:
        aliases = [name for rows in edges for name in rows.ends]
        whole = open_nodes(settings.nodes, settings.encoding, aliases, scratch)
        for ntype, source in split_by_type(whole, ntypes).items():
            found.open_table(ntype, source, settings, scratch)
    with layout.located():
        check_requested_columns(found.tables, settings)
    found.ntypes = sorted({*ntypes, *found.tables})
    found.tables = dict(sorted(found.tables.items()))
    return found


def _read(one: Input, scratch: Path, day_first: bool | None) -> list[EdgeRows]:
    with one.located():
        usual = Triplet(*map(one.name, NAMES))
        optional = [name for name in ("weight", "time") if name not in one.own]
        found = read_edges(one.given, one.settings, scratch, usual, optional, day_first)
        if not found:
            log.warning(f"the edge list of {listed(filter(None, usual))} is empty, and is left out")
        return found


def _edge_types(layout: Layout, read: list[tuple[Input, EdgeRows]]) -> tuple[list[dict], bool]:
    """It also turns and names the rows."""
    counts, directed = Counter[Triplet](), set[Triplet]()
    for one, rows in read:
        counts[rows.triplet] += len(rows)
        directed |= {rows.triplet} if one.settings.directed else set()
    named = name_edge_types(counts, directed)
    if len(distinct := sorted(set(named.values()))) > MAX_RELATIONS:
        raise UserError(
            f"{layout.name} has {len(distinct):,} edge types; the limit is {MAX_RELATIONS:,}"
        )
    said: dict[Triplet, dict[str, set]] = defaultdict(lambda: defaultdict(set))
    for one, rows in read:
        rows.become(named[rows.triplet])
        said[rows.triplet]["directed"].add(one.settings.directed)
        said[rows.triplet]["target"] |= {one.own.get("target")} - {None}
    for triplet, keys in said.items():
        if mixed := [key for key, values in keys.items() if len(values) > 1]:
            raise UserError(
                f"{layout.name}: the files of {triplet.relation!r} differ in {mixed[0]}; set it "
                "alike, or give each its own relation"
            )
    with layout.located():
        chosen = _named_targets(layout.settings.target, distinct)
    chosen = chosen or [one for one in distinct if True in said[one]["target"]]
    if not (targets := chosen or [one for one in distinct if False not in said[one]["target"]]):
        raise UserError(
            f"{layout.name} has no edges to predict; give target = true to an edge list"
        )
    symmetric = [
        one for one in distinct if one.src == one.dst and True not in said[one]["directed"]
    ]
    flags = ({"symmetric": one in symmetric, "target": one in targets} for one in distinct)
    return [one._asdict() | own for one, own in zip(distinct, flags, strict=True)], not chosen


def _named_targets(asked: str | None, triplets: list[Triplet]) -> list[Triplet]:
    """A name may hold a comma, so the list is searched and not split."""
    found = [one for one in triplets if f",{one.relation}," in f",{asked},"] if asked else []
    covered = {word for one in found for word in one.relation.split(",")}
    if unknown := [word for word in (asked or "").split(",") if word and word not in covered]:
        names = [one.relation for one in triplets]
        raise UserError(
            f"--target {unknown[0]!r:.200} is no relation; choose from "
            f"{listed(nearest(unknown[0], names) or names)}"
        )
    return found


def _check_names(layout: Layout, ntypes: list[str]) -> None:
    if len(ntypes) > MAX_NODE_TYPES:
        raise UserError(
            f"{layout.name} has {len(ntypes):,} node types; the limit is {MAX_NODE_TYPES:,}"
        )
    for ntype, one in layout.nodes.items():
        if ntype not in ntypes and (one.place or layout.settings.nodes is not None):
            with one.located():
                raise UserError(
                    f"no edge has the type {ntype!r}; write the same name in src-type or dst-type, "
                    f"which have {listed(nearest(ntype, ntypes) or ntypes)}"
                )
    alike = defaultdict(list)
    for ntype in ntypes:
        alike[normalize("NFKC", ntype).casefold().strip().removesuffix("s")].append(ntype)
    for names in (names for names in alike.values() if names[1:]):
        log.warning(f"{listed(names)} are different node types; if they are one, spell it one way")


def _given_pairs(
    layout: Layout, read: list[tuple[Input, EdgeRows]], edge_types: list[dict], scratch: Path
) -> dict[str, list[EdgeRows]]:
    """Unless they say, an entry's are of its edge type, and the graph's of the sole target."""
    known = [Triplet(edge["src"], edge["relation"], edge["dst"]) for edge in edge_types]
    targets = [triplet for triplet, edge in zip(known, edge_types, strict=True) if edge["target"]]
    first, like = next((both for both in read if both[1].triplet in targets), read[0])
    of_graph = {name: getattr(layout.settings, name) for name in GIVEN_PAIRS}
    shared = replace(first.settings, **of_graph)
    given = defaultdict[str, list[EdgeRows]](list)
    for one in (*layout.edges, replace(first, settings=shared, own={}, place="")):
        own = [rows for other, rows in read if other is one]
        usual = [rows.triplet for rows in own] or targets
        for name in (name for name in GIVEN_PAIRS if getattr(one.settings, name) is not None):
            with one.located():
                timed_like = [*own, like][0] if name in GIVEN_EDGES else None
                found = _pairs(getattr(one.settings, name), one, timed_like, scratch)
                _name(found, _finder(known, usual))
                context = [rows.triplet.relation for rows in found if rows.triplet not in targets]
                if context and name != "non_edges":
                    raise UserError(f"{flag(name)} has pairs of {context[0]!r}; make it a target")
            given[name] += found
    return dict(given)


def _finder(known: list[Triplet], usual: Sequence[Triplet]) -> Callable[[Triplet], Triplet]:
    place = None if usual[1:] else known.index(usual[0])
    return lambda asked: known[find_edge_type(asked, known, place)[0]]


def _pairs(pairs: Any, one: Input, timed_like: EdgeRows | None, scratch: Path) -> list[EdgeRows]:
    settings, usual = pair_settings(pairs, one.given, one.settings), Triplet(*map(one.name, NAMES))
    return read_pairs(pairs, settings, scratch, None, usual._replace(relation=None), timed_like)


def _name(listings: list[EdgeRows], find: Callable[[Triplet], Triplet]) -> None:
    for rows in listings:
        try:
            rows.become(find(rows.triplet))
        except UserError as error:
            raise UserError(f"a row of {rows.source.name} {error}") from None

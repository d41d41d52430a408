"""From a user's files to a GRAPH folder."""

import hashlib
import re
from collections.abc import Callable
from dataclasses import asdict, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from biggae.config import PrepareSettings, flag, given_value
from biggae.console import log
from biggae.errors import UserError
from biggae.files import (
    entries,
    exclusive,
    new_folder,
    read_manifest,
    refuse_strangers,
    restore_folder,
    scratch_folder,
    write_json,
)
from biggae.graph.edges import (
    EdgeRows,
    Numbering,
    distinct_pairs,
    read_edges,
    read_pairs,
    weights_before,
)
from biggae.graph.folder import FORMAT_VERSION, MANIFEST, Graph, Transform, digest
from biggae.graph.ids import IdMap, hash_ids, mix
from biggae.graph.nodes import NodeTable, check_requested_columns, for_side
from biggae.graph.schema import MAX_KEYS, MAX_RELATIONS, Schema
from biggae.graph.sides import check_first_row, check_node_types, check_one_side
from biggae.graph.split import Hashing
from biggae.graph.store import content_hash, write_negatives_by_etype, write_splits, write_table
from biggae.graph.summary import announce, degree_summary, warn_of_doubts, warn_of_odd_ids
from biggae.graph.transform import stays_sparse
from biggae.io import remote
from biggae.io.inputs import is_path
from biggae.io.outputs import protect_inputs
from biggae.io.parts import list_files
from biggae.io.source import MAX_NODES

_OWN_FILES = re.compile(
    r"graph\.json|derived|\.DS_Store"
    r"|(train|candidates|(val|test)(_negatives)?|(nodes|features|columns)-(node|src|dst))\.parquet"
)
_ALWAYS_WRITTEN = {"train.parquet", "test_negatives.parquet", "candidates.parquet"}
_GIVEN_PAIRS = ("val_edges", "test_edges", "val_negatives", "test_negatives")


def prepare_graph(
    edges: Any,
    output: Path,
    settings: PrepareSettings,
    overwrite: bool,
    check: Callable[[Graph], object] = lambda _: None,
) -> Graph:
    """`check` may refuse a new graph before it replaces anything."""
    inputs = {"edges": edges} | settings.inputs()
    request = _request(inputs, settings)
    protect_inputs(output, inputs.values())
    place = output.resolve()
    if not (overwrite or None in request["inputs"].values()) and _reuses(output, request):
        return _announced(output)  # with no lock, so that a read-only graph will do
    with exclusive(place.with_name(f".{place.name}.lock"), f"another job is preparing {output}"):
        existing = _existing_manifest(output, overwrite)
        with scratch_folder(place) as scratch, new_folder(output, _is_own) as folder:
            graph = _build(edges, folder, settings, scratch)
            # Objects in memory have no fingerprint, so they are compared by what they give.
            if existing and not overwrite and existing["hash"] != graph.hash:
                raise UserError(f"{output} holds another graph; give --overwrite to replace it")
            write_json(folder / MANIFEST, graph.manifest | {"request": request})
            check(graph)
            warn_of_doubts(graph)
    return _announced(output)


def _announced(output: Path) -> Graph:
    graph = Graph.open(output)
    announce(graph)
    return graph


def _is_own(path: Path) -> bool:
    return _OWN_FILES.fullmatch(path.name) is not None


def _request(inputs: dict[str, Any], settings: PrepareSettings) -> dict[str, Any]:
    """The settings, and a fingerprint of each input file."""
    names = [field.name for field in fields(settings) if field.metadata["value_type"] is not object]
    fingerprints = {name: _fingerprint(given) for name, given in inputs.items()}
    return {"settings": {name: getattr(settings, name) for name in names}, "inputs": fingerprints}


def _fingerprint(given: Any) -> str | None:
    if not is_path(given):
        return None
    if remote.is_remote(given):
        return digest([[info.path, info.size, info.mtime_ns] for info in remote.listing(given)[1]])
    whole = hashlib.sha256()
    for path in list_files(given):
        with path.open("rb") as file:
            whole.update(hashlib.file_digest(file, "sha256").digest())
        whole.update("/".join(part for part in path.parent.parts if "=" in part).encode())
    return whole.hexdigest()


def _existing_manifest(output: Path, overwrite: bool) -> dict[str, Any] | None:
    restore_folder(output)
    manifest = read_manifest(output / MANIFEST, "graph", FORMAT_VERSION)
    damaged = not manifest and set(entries(output)) >= _ALWAYS_WRITTEN
    refuse_strangers(output, "a GRAPH", lambda path: (manifest or damaged) and _is_own(path))
    if damaged and not overwrite:
        raise UserError(
            f"{output / MANIFEST} is missing or is damaged; give --overwrite to make it again"
        )
    return manifest


def _reuses(output: Path, now: dict[str, Any]) -> bool:
    """Whether this very graph is already there. Another one is refused."""
    if (existing := _existing_manifest(output, overwrite=False)) is None:
        return False
    before = existing["request"]
    changed = [
        "the edge list" if name == "edges" else flag(name)
        for group in ("inputs", "settings")
        for name in before[group] | now[group]
        if name != "one_side"
        and given_value(before[group].get(name)) != given_value(now[group].get(name))
    ]
    if changed:
        raise UserError(
            f"{output} was prepared with other input or settings ({', '.join(changed)}); choose "
            "another output, or give --overwrite to replace it"
        )
    log.info(f"{output} was made from the same input and settings; reusing it")
    if existing["version"] < 3:
        log.warning(
            f"{output} is from a biggae that misread some files, such as those with ids like 3.0; "
            "--overwrite reads them again"
        )
    return True


def _build(edges: Any, folder: Path, settings: PrepareSettings, scratch: Path) -> Graph:
    rows = read_edges(edges, settings, scratch)
    if rows.source.two_sided and not (settings.bipartite or settings.one_side):
        log.info(f"{rows.source.name} says that it has two sides; it is read as with --bipartite")
        settings = replace(settings, bipartite=True)
    if not settings.one_side:
        check_node_types(rows, settings.bipartite)
    given = {
        name: read_pairs(split_file, _reading(split_file, edges, settings), scratch, rows.relation)
        for name in _GIVEN_PAIRS
        if (split_file := getattr(settings, name)) is not None
    }
    sides = {"src": [0], "dst": [1]} if settings.bipartite else {"node": [0, 1]}
    tables = _open_node_tables(sides, rows, settings, scratch)
    listings, maps = (rows, *given.values()), {}
    for side, ends in sides.items():
        columns = [listing.ids(end) for listing in listings for end in ends]
        maps[side] = IdMap(columns + ([tables[side].ids] if side in tables else []))
    for id_map in maps.values():
        warn_of_odd_ids(id_map.ids)
    sizes = [len(id_map) for id_map in maps.values()]
    if sum(sizes) > MAX_NODES:
        raise UserError(f"{rows.source.name} has {sum(sizes):,} nodes; the limit is {MAX_NODES:,}")
    relations = IdMap([listing.relations() for listing in listings]) if rows.relation else None
    if len(names := relations.ids if relations else pa.array([], pa.string())) > MAX_RELATIONS:
        raise UserError(
            f"column {rows.relation!r} of {rows.source.name} has {len(names):,} values; the limit "
            f"for --relation is {MAX_RELATIONS:,}"
        )
    schema = Schema.of(dict(zip(maps, sizes, strict=True)), names.to_pylist(), settings.directed)
    if schema.has_etypes and schema.num_nodes**2 * schema.num_etypes >= MAX_KEYS:
        raise UserError(
            f"{rows.source.name} has {schema.num_nodes:,} nodes; with these edge types the limit "
            f"is {int((MAX_KEYS / schema.num_etypes) ** 0.5):,}"
        )
    numbering = Numbering(list(maps.values()), relations, schema)
    pairs, counts = distinct_pairs(rows, numbering, scratch, bool(settings.split_by))
    if not len(pairs["key"]):
        raise UserError(
            f"{rows.source.name} has no edges: {len(rows):,} rows, {counts['self_loops']:,} of "
            f"them self loops and {counts['light_rows']:,} dropped for their weight"
        )

    if settings.header is None:
        check_first_row(rows, sum(sizes))
    if not (settings.bipartite or settings.one_side or rows.source.relation):
        check_one_side(rows, counts["ids_in_both_columns"], sum(sizes), len(pairs["key"]))
    transform, feature_summary = _write_nodes(folder, maps, tables)
    id_hashes = np.concatenate(
        [hash_ids(pa.chunked_array([id_map.ids])) for id_map in maps.values()]
    )
    salts = mix(np.array([2 * settings.split_seed, 2 * settings.split_seed + 1], np.uint64))
    node_hashes = mix(id_hashes ^ np.repeat(salts[: len(sizes)], sizes))
    numbered = {name: _numbered(listing, numbering) for name, listing in given.items()}
    past = partial(weights_before, rows, numbering, pairs, scratch)
    hashing = Hashing(node_hashes, hash_ids(pa.chunked_array([names])), schema)
    splits = write_splits(folder, pairs, numbered, hashing, settings, past)
    summary = {"nodes": sum(sizes), **splits, **feature_summary, "rows": len(rows), **counts}
    summary |= {"weighted": "weight" in pairs, "bipartite": settings.bipartite}
    summary |= {"directed": settings.directed, "relations": len(names)}
    summary |= {"declared_undirected": rows.source.undirected}
    manifest = {
        "format": "biggae.graph",
        "version": FORMAT_VERSION,
        **schema.as_json(),
        "given": sorted(given),
        "summary": summary,
        "transform": transform,
        "reading": {
            "columns": rows.source.columns[:100],
            "ends": rows.ends,
            "ids": {side: table.id for side, table in tables.items() if table.source.named},
            "weight": settings.weight and rows.source.find(settings.weight),
            "min_weight": settings.min_weight,
            "relation": rows.relation,
            "mean_weight": float(pairs["weight"].mean()) if "weight" in pairs else 1,
        },
    }
    graph = Graph(folder, manifest)
    summary |= degree_summary(graph)
    if schema.has_etypes:
        summary |= write_negatives_by_etype(graph, settings.split_seed)
    manifest["hash"] = content_hash(graph, id_hashes)
    return graph


def _reading(pairs: Any, edges: Any, settings: PrepareSettings) -> PrepareSettings:
    """--format also serves the split's files that are named like the edge list."""
    alike = is_path(pairs) and is_path(edges) and Path(pairs).suffix == Path(edges).suffix
    return settings if alike else replace(settings, format=None)


def _open_node_tables(
    sides: dict[str, list[int]], rows: EdgeRows, settings: PrepareSettings, scratch: Path
) -> dict[str, NodeTable]:
    inputs = {"node": settings.nodes, "src": settings.src_nodes, "dst": settings.dst_nodes}
    tables = {
        side: NodeTable(inputs[side], for_side(settings, side), rows, ends, scratch)
        for side, ends in sides.items()
        if inputs[side] is not None
    }
    check_requested_columns(list(tables.values()), settings)
    return tables


def _numbered(listing: EdgeRows, numbering: Numbering) -> np.ndarray:
    names = numbering.schema.columns
    parts = [np.stack([part[name] for name in names]) for part in listing.numbered(numbering)]
    return np.concatenate([np.empty((len(names), 0), np.int64), *parts], axis=1)


def _write_nodes(
    folder: Path, maps: dict[str, IdMap], tables: dict[str, NodeTable]
) -> tuple[Transform | None, dict[str, int]]:
    counts = []
    for side, id_map in maps.items():
        columns = {"id": id_map.ids}
        if side in tables:
            attributes, others = tables[side].attributes(id_map)
            columns |= attributes
            if others:
                write_table(pa.table(others), folder / f"columns-{side}.parquet")
            counts.append(tables[side].store_features(folder / f"features-{side}.parquet", id_map))
        write_table(pa.table(columns), folder / f"nodes-{side}.parquet")
    width = sum(column.width for table in tables.values() for column in table.features)
    summary = {
        "features": width,
        "feature_nonzeros": sum(count["nonzeros"] for count in counts),
        "missing_feature_rows": sum(count["missing_rows"] for count in counts),
        "missing_feature_values": sum(count["missing_values"] for count in counts),
    }
    if not width:
        return None, summary
    density = summary["feature_nonzeros"] / (width * sum(map(len, maps.values())))
    fitted = {side: list(map(asdict, t.features)) for side, t in tables.items() if t.features}
    return {"sparse": stays_sparse(width, density), "sides": fitted}, summary

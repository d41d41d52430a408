"""From tables that have been read to the files of a GRAPH folder."""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from biggae.console import listed, log
from biggae.errors import UserError
from biggae.graph.balance import edge_weights
from biggae.graph.candidates import SHARED
from biggae.graph.distinct import distinct_pairs, weights_before
from biggae.graph.features import FeatureFile, Transform, feature_width, fit_centring
from biggae.graph.folder import FORMAT_VERSION, Graph
from biggae.graph.ids import IdMap, hash_ids, mix
from biggae.graph.listings import Listings
from biggae.graph.mirrors import Mirrors, count_edges, find_mirrors, with_dated_twins
from biggae.graph.nodes import NodeTable
from biggae.graph.pairs import sorted_set
from biggae.graph.rows import Numbering
from biggae.graph.schema import MAX_KEYS, Schema
from biggae.graph.sides import check_first_row, check_one_side
from biggae.graph.split import Hashing, are_eligible
from biggae.graph.store import (
    SPLITS,
    Columns,
    content_hash,
    count_twins,
    timed_hash,
    write_splits,
    write_table,
    write_warm_negatives,
)
from biggae.graph.summary import degree_summary, warn_of_odd_ids
from biggae.graph.transform import stays_sparse
from biggae.io.source import MAX_NODES
from biggae.io.spill import chunks


def build_graph(read: Listings, folder: Path, scratch: Path) -> Graph:
    settings, timed = read.settings, any("time" in rows.attributes for rows in read.edges)
    if settings.repeats and not timed and any(map(len, read.edges)):
        raise UserError("--repeats tells a pair's events apart by their times; give --time")
    numbering, by_source = _numbering(read), bool(settings.split_by)
    pairs, counts = distinct_pairs(read.edges, numbering, scratch, by_source, settings.repeats)
    _check_rows(read, numbering.schema, len(pairs["key"]), counts)
    given = _given_pairs(read, numbering)
    mirrors = _mirrors(numbering.schema, pairs["key"], given, settings.repeats)
    if timed:
        pairs["time"] = with_dated_twins(numbering.schema, mirrors, pairs["key"], pairs["time"])
    schema = _without_copies(numbering.schema, mirrors if read.all_are_targets else [])
    transform, summary = _write_nodes(folder, schema, numbering.maps, read.tables)
    sizes = count_edges(schema, pairs["key"]) if schema.has_ntypes else None
    reading, described = _reading(read, schema, pairs, sizes), schema.as_json()
    if sizes is not None:
        _check_times(read, schema)
        sized = zip(described["edge_types"], sizes.tolist(), strict=True)
        summary["edge_types"] = [edge | {"edges": size} for edge, size in sized]
        summary["node_types"] = described["sides"]
    groups = _write_groups(folder, schema, numbering.maps, read.tables)
    if schema.has_ntypes or groups is not None:
        pairs["eligible"] = are_eligible(schema, pairs["key"], groups)
    if groups is not None:
        summary |= _of_groups(schema, pairs, groups)

    id_hashes = np.hstack([hash_ids(pa.chunked_array([m.ids])) for m in numbering.maps.values()])
    salts = mix(np.uint64(2 * settings.split_seed) + schema.type_hashes)
    names = hash_ids(pa.chunked_array([list(map(str, schema.relations))], pa.string()))
    hashing = Hashing(mix(id_hashes ^ np.repeat(salts, schema.sizes)), names, schema)
    past = partial(weights_before, read.edges, numbering, pairs, scratch)
    own = (split for split in SPLITS if f"{split}_edges" in given)
    times = {split: numbering.times(read.given[f"{split}_edges"]) for split in own}
    splits = write_splits(folder, pairs, given, times, hashing, settings, past, mirrors)
    summary = {"nodes": schema.num_nodes, **splits, **summary}
    summary |= {"rows": sum(map(len, read.edges)), **counts}
    summary |= {"weighted": "weight" in pairs, "bipartite": schema.bipartite}
    summary["directed"] = settings.directed or schema.directed
    summary["relations"] = len(schema.relations)
    summary |= {"timed": timed, "repeats": settings.repeats}
    summary |= {} if read.appended_rows is None else {"appended_rows": read.appended_rows}
    summary |= {"declared_undirected": all(rows.source.undirected for rows in read.edges)}
    manifest = {
        "format": "biggae.graph",
        "version": FORMAT_VERSION,
        **described,
        "mirrors": mirrors,
        "given": sorted(given),
        "summary": summary,
        "transform": transform,
        "reading": reading,
    }
    graph = Graph(folder, manifest)
    summary |= degree_summary(graph)
    if schema.has_etypes or groups is not None:
        summary |= write_warm_negatives(graph, settings.split_seed)
    if schema.has_etypes and not settings.repeats:
        summary["test_edges_with_reverse_in_training"] = count_twins(graph)
    manifest["hash"] = content_hash(graph, id_hashes)
    if timed:
        manifest["hash_without_times"] = manifest["hash"]
        manifest["hash"] = timed_hash(graph, graph.hash)
    return graph


def _numbering(read: Listings) -> Numbering:
    maps = {ntype: IdMap(read.ids(ntype)) for ntype in read.ntypes}
    for id_map in maps.values():
        warn_of_odd_ids(id_map.ids)
    if (nodes := sum(map(len, maps.values()))) > MAX_NODES:
        raise UserError(f"{read.name} has {nodes:,} nodes; the limit is {MAX_NODES:,}")
    schema, relations = read.schema({ntype: len(id_map) for ntype, id_map in maps.items()})
    if schema.has_etypes and nodes**2 * schema.num_etypes >= MAX_KEYS:
        raise UserError(
            f"{read.name} has {nodes:,} nodes; with these edge types the limit is "
            f"{int((MAX_KEYS / schema.num_etypes) ** 0.5):,}"
        )
    return Numbering(maps, relations, schema)


def _given_pairs(read: Listings, numbering: Numbering) -> dict[str, np.ndarray]:
    given = {name: numbering.edges(rows, name != "non_edges") for name, rows in read.given.items()}
    if "non_edges" in given and (unknown := (given["non_edges"] < 0).any(axis=0)).any():
        log.warning(f"{unknown.sum():,} of the --non-edges have an unknown id; it skips them")
        given["non_edges"] = given["non_edges"][:, ~unknown]
    return given


def _mirrors(
    schema: Schema, keys: np.ndarray, given: dict[str, np.ndarray], repeats: bool
) -> Mirrors:
    """The user's own held-out edges count, since a mirror may well hold them."""
    if not schema.has_ntypes:
        return []
    held = [schema.pack(given[name]) for name in ("val_edges", "test_edges") if name in given]
    return find_mirrors(schema, sorted_set(np.hstack([keys, *held])) if held or repeats else keys)


def _check_rows(read: Listings, schema: Schema, edges: int, counts: dict[str, int]) -> None:
    settings, first = read.settings, read.edges[0]
    if not edges:
        raise UserError(
            f"{read.name} has no edges: {sum(map(len, read.edges)):,} rows, "
            f"{counts['self_loops']:,} of them self loops and {counts['light_rows']:,} dropped for "
            "their weight"
        )
    if schema.has_ntypes or settings.append_to:
        return
    if settings.header is None:
        check_first_row(first, schema.num_nodes)
    if not (settings.bipartite or settings.one_side or first.source.relation):
        check_one_side(first, counts["ids_in_both_columns"], schema.num_nodes, edges)


def _without_copies(schema: Schema, mirrors: Mirrors) -> Schema:
    """Of targets that give each other away, as PyG's reverse edge types do, one is enough."""
    if not mirrors:
        return schema
    told = {(place, schema.edge_type(etype)) for place, etype in mirrors}
    edges = schema.edge_types
    order = [(edge.relation.startswith("rev"), edge.relation) for edge in edges]
    copies = {b for a, b in told if (b, a) in told and order[a] < order[b] and edges[a].target}
    kept = [edge._replace(target=edge.target and n not in copies) for n, edge in enumerate(edges)]
    return Schema(schema.node_types, kept, has_ntypes=True)


def _check_times(read: Listings, schema: Schema) -> None:
    targets = [schema.relations[place] for place in schema.targets]
    untimed = [rows.name for rows in read.edges if "time" not in rows.attributes]
    lacking = [name for name in untimed if name in targets]
    if lacking and len(untimed) < len(read.edges):
        raise UserError(
            f"{read.name} is split by time, and the target {lacking[0]!r} has none; give it a "
            "column for time, or make only edge types with times the targets"
        )
    spans = [(rows.name, *rows.time_span()) for rows in read.edges if "time" in rows.attributes]
    of_targets = [time for name, *span in spans if name in targets for time in span]
    for name, first, last in spans:
        if last < min(of_targets) or first > max(of_targets):
            log.warning(f"no time of {name!r} is among the targets'; see that they share a unit")


def _reading(
    read: Listings, schema: Schema, pairs: Columns, counts: np.ndarray | None
) -> dict[str, Any]:
    """The fields of `Reading`. With node types, `counts` has each type's edges."""
    ids = {ntype: table.id for ntype, table in read.tables.items() if table.source.named}
    within = {ntype: table.within for ntype, table in read.tables.items() if table.within}
    of_nodes = {"ids": ids | read.id_names, "within": within}
    if counts is None:
        mean = float(pairs["weight"].mean()) if "weight" in pairs else 1
        return read.edges[0].reading | of_nodes | {"mean_weight": mean}
    keys, width = pairs["key"], len(schema.edge_types)
    by_weight = sorted(read.edges, key=lambda rows: bool(rows.reading["weight"]))
    by_name = {rows.name: rows.reading for rows in by_weight}
    means = np.ones(width)
    if "weight" in pairs:
        sums = [
            np.bincount(keys[at] % width, pairs["weight"][at], width) for at in chunks(len(keys))
        ]
        weighted = np.array([bool(by_name[name]["weight"]) for name in schema.relations])
        np.divide(np.sum(sums, axis=0), counts, out=means, where=weighted & (counts > 0))
    scales = zip(schema.relations, (means / edge_weights(schema, counts)).tolist(), strict=True)
    return of_nodes | {"edge_types": [by_name[name] | {"mean_weight": s} for name, s in scales]}


def _write_nodes(
    folder: Path, schema: Schema, maps: dict[str, IdMap], tables: dict[str, NodeTable]
) -> tuple[Transform | None, dict[str, Any]]:
    counts, centring, nonzeros = [], {}, 0
    for ntype in schema.node_types:
        id_map, columns = maps[ntype.name], {"id": maps[ntype.name].ids}
        if table := tables.get(ntype.name):
            attributes, others = table.attributes(id_map)
            columns |= attributes
            if others:
                write_table(pa.table(others), folder / f"columns-{ntype.stem}.parquet")
            file = FeatureFile(folder / f"features-{ntype.stem}.parquet", 0, table.features)
            counts.append(table.store_features(file.path, id_map))
            filled, cells = counts[-1]["nonzeros"], file.width * len(ntype)
            if schema.has_ntypes and cells and not stays_sparse(file.width, filled / cells):
                centring[ntype.name], filled = fit_centring(file), cells + len(ntype)
            nonzeros += filled
        write_table(pa.table(columns), folder / f"nodes-{ntype.stem}.parquet")
    fitted = {name: list(map(asdict, t.features)) for name, t in tables.items() if t.features}
    transform: Transform = {"sides": fitted} | ({"centring": centring} if centring else {})
    summary = {
        "features": feature_width(transform) - len(centring),
        "feature_nonzeros": nonzeros,
        "missing_feature_rows": sum(count["missing_rows"] for count in counts),
        "missing_feature_values": sum(count["missing_values"] for count in counts),
    }
    if not (width := feature_width(transform)):
        return None, summary
    sparse = stays_sparse(width, nonzeros / (width * schema.num_nodes))
    return {"sparse": sparse} | transform, summary


def _write_groups(
    folder: Path, schema: Schema, maps: dict[str, IdMap], tables: dict[str, NodeTable]
) -> np.ndarray | None:
    """For --within."""
    if not (values := {name: table.groups() for name, table in tables.items() if table.within}):
        return None
    ends = [(edge.src.name, edge.dst.name) for edge in schema.edge_types if edge.target]
    if not any(src in values and dst in values for src, dst in ends):
        lacking = [name for name in ends[0] if name not in values]
        raise UserError(f"--within needs its column at both ends; add it to the {lacking[0]} nodes")
    numbers, groups = IdMap(list(values.values())), np.full(schema.num_nodes, SHARED, np.int32)
    for ntype in (ntype for ntype in schema.node_types if ntype.name in values):
        own, table, id_map = groups[ntype.start : ntype.stop], tables[ntype.name], maps[ntype.name]
        own[id_map.index(table.ids.chunks)] = numbers.index(values[ntype.name].chunks)
        if len(absent := np.flatnonzero(own == SHARED)):
            some = listed(id_map.ids.take(absent[:5]).to_pylist())
            raise UserError(
                f"--within needs a row for every node, and {table.source.name} lacks "
                f"{len(absent):,}, such as {some}; add them"
            )
    write_table(pa.table({"group": groups}), folder / "groups.parquet")
    return groups


def _of_groups(schema: Schema, pairs: Columns, groups: np.ndarray) -> dict[str, int]:
    within, targets = pairs["eligible"].sum(), are_eligible(schema, pairs["key"], None).sum()
    if not within:
        raise UserError("no edge joins two nodes with the same value of --within; check the column")
    if 2 * within < targets:
        log.warning("most edges join two groups of --within, and no answer can be such an edge")
    return {"groups": int(groups.max()) + 1, "edges_across_groups": int(targets - within)}

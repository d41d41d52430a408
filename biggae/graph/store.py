"""Write the splits of a GRAPH folder, and hash what the folder means."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from biggae.config import PrepareSettings
from biggae.console import log
from biggae.errors import UserError
from biggae.graph.folder import WHOLE_WEIGHT, Graph, digest
from biggae.graph.held import Held, count_edges, cuts_of
from biggae.graph.mirrors import Mirrors, later_twins, twin_keys
from biggae.graph.pairs import locate, pack, sorted_set, unpack
from biggae.graph.schema import Schema
from biggae.graph.split import (
    Hashing,
    draw_candidates,
    draw_non_edges,
    first_of_each_source,
    first_to_hold_out,
    split_size,
)
from biggae.io.spill import chunks

SPLITS = ("test", "val")  # test first, so that it does not depend on --val
Columns = dict[str, np.ndarray]


def write_table(table: pa.Table, path: Path) -> None:
    pq.write_table(table, path, use_dictionary=False, write_page_checksum=True)


def write_splits(
    folder: Path,
    pairs: Columns,
    given: dict[str, np.ndarray],
    given_times: dict[str, np.ndarray],
    hashing: Hashing,
    settings: PrepareSettings,
    weights_before: Callable[[np.ndarray], np.ndarray],
    mirrors: Mirrors,
) -> dict[str, Any]:
    """Write each split and its negatives.

    `given` holds the user's own as stored, and `given_times` those of its edges by split, or NaN.
    """
    keys, schema = pairs["key"], hashing.schema
    given_keys = {key: sorted_set(schema.pack(e)[schema.are_edges(e)]) for key, e in given.items()}
    given_edges = sorted_set(np.hstack([given_keys.get(f"{s}_edges", keys[:0]) for s in SPLITS]))
    own = {
        split: Held.given(split, pairs, schema, given[f"{split}_edges"], times, settings.repeats)
        for split, times in given_times.items()
    }
    taken = sorted_set(np.hstack([keys[:0], *(held.places for held in own.values())]))
    taken, given_count = taken[taken >= 0], count_edges(own.values(), schema, settings.repeats)
    edges = len(keys) + given_count - len(taken)
    summary: dict[str, Any] = {"edges": edges, "overlap_with_training": len(taken)}

    eligible, counts = pairs.get("eligible"), dict.fromkeys(SPLITS, 0)
    free = len(keys) - len(taken)  # to hold out or to train on
    if eligible is not None:
        free = int(eligible.sum() - eligible[taken].sum())
    edges = free + given_count
    for split in (split for split in SPLITS if f"{split}_edges" not in given):
        counts[split] = split_size(split, getattr(settings, split), edges)
    nothing_left = UserError(
        f"the split leaves none of the {edges:,} edges for training; hold out fewer, or give "
        "--val 0 --test 0"
    )
    if free <= sum(counts.values()):
        raise nothing_left
    choose = first_of_each_source if settings.split_by else first_to_hold_out
    drawn = choose(pairs, hashing, sum(counts.values()), taken)
    if len(drawn) < sum(counts.values()):
        raise UserError(
            f"--split-by source leaves each source an edge, so it can hold out only {len(drawn):,} "
            f"of the {edges:,}; lower --val and --test"
        )
    sources = pairs.pop("source", None)
    pairs.pop("eligible", None)
    if "time" in pairs and pairs["time"].min() == pairs["time"].max():
        log.warning(f"all times in column {settings.time!r} are equal, so the split is random")
    held_out, training = np.sort(np.concatenate([taken, drawn])), pairs
    parts = zip(SPLITS, np.split(drawn, [counts["test"]]), strict=True)
    splits = {split: Held.drawn(pairs, schema, places) for split, places in parts} | own
    cuts = cuts_of(splits.values(), sources, len(keys), schema) if "time" in pairs else None
    if "weight" in pairs and cuts is not None and not settings.repeats:
        training = pairs | {"weight": weights_before(cuts), WHOLE_WEIGHT: pairs["weight"]}
    if eligible is not None:
        held_keys = np.hstack([schema.pack(held.ends) for held in splits.values()])
        if settings.repeats:
            times = np.hstack([held.times for held in splits.values()])
            twins = later_twins(schema, mirrors, (keys, pairs["time"]), (held_keys, times))
        else:
            twins = locate(keys, twin_keys(schema, mirrors, held_keys))
        late = keys[:0] if cuts is None else np.flatnonzero(~eligible & (pairs["time"] > cuts))
        withheld = sorted_set(np.append(twins[twins >= 0], late))
        withheld = withheld[locate(held_out, withheld) < 0]
        table = _edge_table(schema.unpack(keys[withheld]), _attributes(pairs, withheld))
        write_table(table, folder / "withheld.parquet")
        held_out = sorted_set(np.append(held_out, withheld))
        summary["withheld_edges"] = len(withheld)
        summary["target_train_edges"] = int(eligible.sum() - eligible[held_out].sum())
        if not summary["target_train_edges"]:
            raise nothing_left
    summary["train_edges"] = len(keys) - len(held_out)
    _write_training_edges(folder / "train.parquet", training, held_out, schema)
    if "non_edges" in given_keys:
        wanted = given_keys["non_edges"]
        kept = wanted[(locate(keys, wanted) < 0) & (locate(given_edges, wanted) < 0)]
        write_table(_edge_table(schema.unpack(kept), {}), folder / "non_edges.parquet")
        summary |= {"non_edges": len(kept), "non_edges_that_are_edges": len(wanted) - len(kept)}

    rng = np.random.default_rng(settings.split_seed)
    candidates = draw_candidates(schema.sizes, rng)
    write_table(pa.table({"node": candidates}), folder / "candidates.parquet")
    excluded = [keys, *given_keys.values()]
    for split, (ends, places, times) in splits.items():
        attributes = _attributes(pairs, places) | ({"time": times} if "time" in pairs else {})
        held = _edge_table(ends, attributes)
        write_table(held, folder / f"{split}.parquet")
        negatives = given.get(f"{split}_negatives")
        if negatives is None and (schema.has_etypes or eligible is not None):
            negatives = ends[:, :0]  # until `write_warm_negatives`
        elif negatives is None:
            non_edges = draw_non_edges(held.num_rows, schema.sizes, excluded, rng)
            excluded.append(np.sort(non_edges))
            negatives = np.stack(unpack(non_edges))
        else:
            wanted = given_keys[f"{split}_negatives"]
            found = [locate(known, wanted) >= 0 for known in (keys, given_edges)]
            summary[f"{split}_negatives_that_are_edges"] = int(np.any(found, axis=0).sum())
        write_table(_edge_table(negatives, {}), folder / f"{split}_negatives.parquet")
        summary |= {f"{split}_edges": held.num_rows, f"{split}_negatives": negatives.shape[1]}
    if len(own) == len(SPLITS):
        apart = sum(count_edges([held], schema, settings.repeats) for held in own.values())
        summary["overlap_of_val_and_test"] = apart - given_count
    return summary


def write_warm_negatives(graph: Graph, seed: int) -> dict[str, int]:
    """With etypes or groups they need the training edges. Returns their counts."""
    rng, degrees, summary = np.random.default_rng(seed), graph.etype_degrees("train"), {}
    for split in SPLITS:
        if (name := f"{split}_negatives") not in graph.manifest["given"]:
            drawn = degrees.non_edges(graph.edges(split), graph.adjacency("all"), rng, graph.groups)
            write_table(_edge_table(graph.schema.stored(drawn), {}), graph.path / f"{name}.parquet")
            summary[name] = drawn.shape[1]
    return summary


def count_twins(graph: Graph) -> int:
    """The test edges that have their reverse in training, or without a direction their pair."""
    src, dst, etypes = graph.edges("test")
    twins, either = np.zeros(len(src), bool), ~graph.schema.is_directed(etypes)
    for chunk in graph.edge_chunks("train"):
        keys = pack(chunk["src"], chunk["dst"])
        twins |= (locate(keys, pack(dst, src)) >= 0) | either & (locate(keys, pack(src, dst)) >= 0)
    return int(twins.sum())


def _attributes(pairs: Columns, positions: np.ndarray) -> Columns:
    """Weights and times of pairs. One that the edge list lacks has the mean weight."""
    found: Columns = {name: pairs[name][positions] for name in ("weight", "time") if name in pairs}
    if "weight" in found:
        found["weight"] = np.where(positions >= 0, found["weight"], pairs["weight"].mean())
    return found


def _edge_table(ends: Any, attributes: Columns) -> pa.Table:
    columns = zip(("src", "dst", "relation"), ends, strict=False)
    return pa.table({name: column.astype(np.int32) for name, column in columns} | attributes)


def _write_training_edges(path: Path, pairs: Columns, held: np.ndarray, schema: Schema) -> None:
    def table(part: slice) -> pa.Table:
        kept = np.ones(part.stop - part.start, bool)
        kept[held[slice(*held.searchsorted([part.start, part.stop]))] - part.start] = False
        columns = {name: values[part][kept] for name, values in pairs.items()}
        return _edge_table(schema.unpack(columns.pop("key")), columns)

    encodings = dict.fromkeys(["src", "dst"], "DELTA_BINARY_PACKED")
    fields = table(slice(0, 0)).schema
    with pq.ParquetWriter(
        path, fields, use_dictionary=False, column_encoding=encodings, write_page_checksum=True
    ) as writer:
        for part in chunks(len(pairs["key"])):
            writer.write_table(table(part))


def content_hash(graph: Graph, id_hashes: np.ndarray) -> str:
    """A hash of the ids, splits and features, whatever file or row order they came in."""
    train = graph.adjacency("train")
    arrays = [id_hashes, train.indptr, train.indices, graph.candidates()]
    arrays += [graph.pairs(split + suffix) for split in SPLITS for suffix in ("", "_negatives")]
    if train.weights is not None:
        arrays.append(train.weights)
    if train.etypes is not None:
        arrays += [train.etypes, graph.relation_hashes]
    if graph.transform:
        x = graph.features(graph.transform)
        arrays += [x] if isinstance(x, np.ndarray) else [x.indptr, x.indices, x.data]
    arrays += [] if graph.groups is None else [graph.groups]
    optional = {"withheld": "withheld_edges", "non_edges": "non_edges"}
    arrays += [graph.pairs(name) for name, count in optional.items() if graph.summary.get(count)]
    parts = [hashlib.sha256(array.ravel().data).hexdigest() for array in arrays]
    return digest([graph.manifest["sides"], parts, *graph.manifest.get("edge_types", ())])


def timed_hash(graph: Graph, content: str) -> str:
    """`content_hash`, and the times of all edges."""
    times = hashlib.sha256()
    for chunk in graph.edge_chunks("all"):
        times.update(chunk["time"].data)
    return digest([content, times.hexdigest(), graph.repeats])

"""A MODEL folder, which answers by itself. docs/formats.md describes what is in it."""

import re
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from biggae.config import ModelSettings
from biggae.console import log
from biggae.errors import UserError
from biggae.files import (
    PathLike,
    local_path,
    new_folder,
    read_manifest,
    refuse_strangers,
    restore_folder,
    write_json,
)
from biggae.graph import STEMS, Adjacency, Events, Graph, Reading, Recency, Schema, checked_parquet
from biggae.graph.derived import file_checksum, list_arrays, map_checked
from biggae.graph.store import write_table
from biggae.kernels import fitting_device
from biggae.metrics.calibration import Calibration
from biggae.rerank.scorer import PairScorer
from biggae.scoring import EmbeddingScorer, ModelScorer, prefixed, unprefixed
from biggae.serving.directory import Directory
from biggae.serving.model import TrainedModel
from biggae.serving.sums import NeighbourSums

if TYPE_CHECKING:
    from biggae.runs.embedding import EmbeddingCache

FORMAT_VERSION = 6  # earlier ones lack some files, and need no migration
MANIFEST = "model.json"
_ALWAYS_WRITTEN = "messages.npy", "edges-indptr.npy"
_FILES_OF_SUMS = {"messages": "messages", "lengths": "lengths"}
_FILES_OF_SUMS["etype_scales"] = "relations-messages"
_OWN_FILES = re.compile(
    rf"(model|arrays)\.json|(nodes|columns)-{STEMS}\.parquet"
    r"|(embeddings|messages|lengths|parts|surprisals|groups)\.npy"
    r"|(edges|non_edges|events|past|paths|words|ranker|scorer|roles|relations)-[a-z0-9._]+\.npy"
)


def open_model(
    given: PathLike,
    settings: ModelSettings,
    calibrated: bool = False,
    detailed: bool = False,
    whole: bool = False,
) -> TrainedModel:
    """From a RUN or a MODEL, which is always `whole`."""
    path = local_path(given)
    if not is_exported(path):
        cache, edges = open_cache(given, settings), settings.edges
        if whole:
            return TrainedModel.whole(cache, edges)
        return TrainedModel.of(cache, edges, calibrated, detailed)
    if settings.edges != "all" or settings.graph:
        raise UserError(
            f"{path} has one graph's embeddings; --edges train and --graph need the RUN"
        )
    model = _read(path)
    return model.on(fitting_device(settings.device, model.z.nbytes))


def open_cache(given: PathLike, settings: ModelSettings) -> "EmbeddingCache":
    """The imports are here, since a MODEL answers without the encoder."""
    from biggae.runs.embedding import EmbeddingCache
    from biggae.runs.folder import Run

    run = Run.open(given, settings.encoder)
    other = None if settings.graph is None else Graph.open(settings.graph)
    return EmbeddingCache(run, other, settings.device)


def is_exported(path: Path) -> bool:
    """Whether it is a MODEL, whole or not."""
    restore_folder(path)
    return bool(_manifest(path)) or all((path / name).exists() for name in _ALWAYS_WRITTEN)


def export_run(cache: "EmbeddingCache", output: Path, overwrite: bool) -> dict[str, Any]:
    ours = is_exported(output)
    refuse_strangers(output, "a MODEL", lambda path: ours and _is_own(path))
    if ours and not overwrite:
        raise UserError(
            f"{output} holds a model, which may be in use; give --overwrite to replace it"
        )
    model = TrainedModel.whole(cache)
    sums = dict(vars(model.sums))
    arrays = model.scorer.arrays() | prefixed("edges", model.known.arrays())
    arrays |= {file: sums.pop(name) for name, file in _FILES_OF_SUMS.items()}
    arrays |= {"surprisals": model.surprisals, "groups": model.groups}
    arrays |= prefixed("non_edges", model.non_edges.arrays() if model.non_edges else {})
    arrays |= prefixed("events", vars(model.events) if model.events else {})
    manifest = {
        "format": "biggae.model",
        "version": FORMAT_VERSION,
        **model.schema.as_json(),
        "space": model.space,
        "repeats": model.repeats,
        "recency": asdict(model.recency),
        "scorer": type(model.scorer.first_stage).__name__,
        "has_degree_term": model.has_degree_term,
        "dropped_rows": model.dropped_rows,
        "calibration": model.calibration and model.calibration._asdict(),
        "sums": sums,
        "reading": asdict(model.directory.reading),
    }
    with new_folder(output, _is_own) as folder:
        for prefix, tables in {"nodes": model.directory.tables, "columns": model.columns}.items():
            for ntype in model.schema.node_types:
                write_table(tables[ntype.name], folder / f"{prefix}-{ntype.stem}.parquet")
        for name, array in arrays.items():
            if array is not None:
                np.save(folder / f"{name}.npy", np.asarray(array))
        list_arrays(folder)
        stored = {path.name: file_checksum(path) for path in sorted(folder.glob("*.parquet"))}
        write_json(folder / MANIFEST, manifest | {"tables": stored})
    log.info(f"wrote a model of {len(model.z):,} nodes to {output}, in the space {model.space}")
    sizes = {"nodes": len(model.z), "dim": model.z.shape[1]}
    return {"output": str(output), **sizes, "space": model.space}


def _is_own(path: Path) -> bool:
    return _OWN_FILES.fullmatch(path.name) is not None


def _manifest(path: Path) -> dict[str, Any] | None:
    return read_manifest(path / MANIFEST, "model", FORMAT_VERSION)


def _read(path: Path) -> TrainedModel:
    manifest, arrays = _manifest(path), map_checked(path)
    damaged = UserError(f"{path} is damaged; copy it again, or export it again")
    if not (manifest and arrays):
        raise damaged

    def table(name: str) -> pa.Table:
        with checked_parquet(path / name, "copy it again, or export it again") as file:
            if manifest.get("tables", {}).get(name) not in (None, file_checksum(path / name)):
                raise damaged
            return file.read()

    schema, of_sums = Schema.from_json(manifest), manifest["sums"]
    nodes, columns = (
        {ntype.name: table(f"{prefix}-{ntype.stem}.parquet") for ntype in schema.node_types}
        for prefix in ("nodes", "columns")
    )
    directory = Directory(schema, nodes, path, Reading(**manifest.get("reading", {})))
    known = Adjacency.from_arrays(unprefixed("edges", arrays), schema)
    if "own_weight" in of_sums:  # its name before MODEL 3
        of_sums["self_weight"] = of_sums.pop("own_weight")
    of_sums |= {name: arrays.get(file) for name, file in _FILES_OF_SUMS.items()}
    sums = NeighbourSums(**of_sums)
    name = manifest.get("scorer", "RelationalScorer" if schema.has_etypes else "DotScorer")
    if name not in EmbeddingScorer.by_name:
        raise UserError(f"{path} needs the scorer {name!r:.80}, which this biggae lacks")
    first = EmbeddingScorer.by_name[name].from_arrays(arrays, schema, known)
    scorer: ModelScorer = first
    if "parts" in arrays:
        scorer = PairScorer.from_arrays(arrays, first, schema, known, sums.part_widths)
    calibration = manifest["calibration"] and Calibration(**manifest["calibration"])
    facts = manifest["has_degree_term"] or schema.has_etypes, manifest["dropped_rows"]
    model = TrainedModel(directory, scorer, known, *facts, calibration, sums, columns)
    model.surprisals, model.groups = arrays.get("surprisals"), arrays.get("groups")
    if non_edges := unprefixed("non_edges", arrays):
        model.non_edges = Adjacency.from_arrays(non_edges, schema)
    if events := unprefixed("events", arrays):
        model.events = Events(**events)
    model.repeats, model.space = manifest.get("repeats", False), manifest.get("space")
    model.recency = Recency(**manifest.get("recency", {}))
    return model

"""A MODEL folder, which answers by itself. docs/formats.md describes what is in it."""

import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from biggae.config import ModelSettings
from biggae.console import listed, say
from biggae.errors import UserError
from biggae.files import (
    PathLike,
    entries,
    local_path,
    new_folder,
    read_manifest,
    restore_folder,
    write_json,
)
from biggae.graph.adjacency import Adjacency
from biggae.graph.derived import Arrays, file_checksum, list_arrays, map_checked
from biggae.graph.folder import Graph, Reading, types_of
from biggae.graph.roles import Roles
from biggae.graph.store import write_table
from biggae.nn.decoders.relational import DegreeCoordinate
from biggae.ops.devices import fitting_device
from biggae.ops.memory import as_tensor
from biggae.ops.search import InnerProduct, Searchable
from biggae.ops.triples import TripleScorer
from biggae.runs.embedding import EmbeddingCache
from biggae.runs.folder import Run
from biggae.serving.calibration import Calibration
from biggae.serving.model import TrainedModel
from biggae.serving.naming import Directory
from biggae.serving.sums import NeighbourSums
from biggae.serving.typed import TypedModel, model_of

FORMAT_VERSION = 2  # version 1 lacks the checksums and `lengths`, and needs no migration
MANIFEST = "model.json"
_ALWAYS_WRITTEN = "messages.npy", "edges-indptr.npy"
_OWN_FILES = re.compile(
    r"(model|arrays)\.json|(nodes|columns)-(node|src|dst)\.parquet"
    r"|(embeddings|messages|lengths|parts)\.npy"
    r"|(edges|paths|words|ranker|roles|relations)-[a-z0-9._]+\.npy"
)


def open_model(
    given: PathLike, settings: ModelSettings, calibrated: bool = False, detailed: bool = False
) -> TrainedModel:
    """From a RUN or a MODEL."""
    path = local_path(given)
    if not is_exported(path):
        run, other = (
            Run.open(given, settings.encoder),
            settings.graph and Graph.open(settings.graph),
        )
        return model_of(
            EmbeddingCache(run, other or None, settings.device),
            settings.edges,
            calibrated,
            detailed,
        )
    if settings.edges != "all" or settings.graph:
        raise UserError(
            f"{path} has one graph's embeddings; --edges train and --graph need the RUN"
        )
    model = _read(path)
    return model.on(fitting_device(settings.device, model.z.nbytes))


def is_exported(path: Path) -> bool:
    """Whether it is a MODEL, whole or not."""
    restore_folder(path)
    return bool(_manifest(path)) or all((path / name).exists() for name in _ALWAYS_WRITTEN)


def export_run(run: Run, output: Path, overwrite: bool) -> dict[str, Any]:
    ours = is_exported(output)
    if strangers := [name for name in entries(output) if not (ours and _is_own(output / name))]:
        raise UserError(
            f"{output} holds {listed(strangers, 3)}, which is no part of a MODEL; choose a new or "
            "empty folder"
        )
    if ours and not overwrite:
        raise UserError(
            f"{output} holds a model, which may be in use; give --overwrite to replace it"
        )
    model = model_of(EmbeddingCache(run), calibrated=True, detailed=True)
    assert model.sums
    sums = dict(vars(model.sums))
    arrays = {"embeddings": model.z.numpy(), "messages": sums.pop("messages")}
    arrays |= _prefixed("edges", vars(model.known) | {"types": None})
    scales, lengths = sums.pop("kind_scales"), sums.pop("lengths")
    arrays |= {} if lengths is None else {"lengths": lengths}
    if isinstance(model, TypedModel):
        triples: Any = model.triples
        operators = {name: getattr(triples, name) for name in ("diagonal", "cross", "swap")}
        degree_terms = {
            "slopes": triples.last.slopes,
            "blend": [triples.last.weight, triples.last.contrast],
        }
        arrays |= _prefixed("relations", operators | degree_terms | {"messages": scales})
        arrays |= _prefixed("roles", vars(triples.last.roles) | {"types": None})
    if run.plan.decoder == "pair":
        pair: Any = model.scorer
        arrays |= {"parts": model.parts} | _prefixed("ranker", run.ranker())
        arrays |= _prefixed("paths", pair.paths.arrays)
        arrays |= _prefixed("words", pair.words._asdict() if pair.words else {})
    manifest = {
        "format": "biggae.model",
        "version": FORMAT_VERSION,
        "sides": {side.name: len(side) for side in model.directory.sides},
        "directed": run.types.directed,
        "relations": model.directory.relations,
        "has_degree_term": model.has_degree_term,
        "dropped_rows": model.dropped_rows,
        "calibration": model.calibration and model.calibration._asdict(),
        "sums": sums,
        "reading": asdict(model.directory.reading),
    }
    with new_folder(output, _is_own) as folder:
        for kind, tables in {"nodes": model.directory.tables, "columns": model.columns}.items():
            for side, table in tables.items():
                write_table(table, folder / f"{kind}-{side}.parquet")
        for name, array in arrays.items():
            np.save(folder / f"{name}.npy", array)
        list_arrays(folder)
        stored = {path.name: file_checksum(path) for path in sorted(folder.glob("*.parquet"))}
        write_json(folder / MANIFEST, manifest | {"tables": stored})
    say(f"wrote a model of {len(model.z):,} nodes to {output}")
    return {"output": str(output), "nodes": len(model.z), "dim": model.z.shape[1]}


def _prefixed(group: str, arrays: dict[str, Any]) -> Arrays:
    return {f"{group}-{name}": np.asarray(a) for name, a in arrays.items() if a is not None}


def _group(group: str, arrays: Arrays) -> Arrays:
    return {name.partition("-")[2]: a for name, a in arrays.items() if name.startswith(f"{group}-")}


def _is_own(path: Path) -> bool:
    return _OWN_FILES.fullmatch(path.name) is not None


def _manifest(path: Path) -> dict[str, Any] | None:
    return read_manifest(path / MANIFEST, "model", FORMAT_VERSION)


def _read(path: Path) -> TrainedModel:
    manifest, arrays = _manifest(path), map_checked(path)
    damaged = UserError(f"{path} is damaged; copy it again, or export it again")
    if not (manifest and arrays):
        raise damaged
    try:
        if any(
            file_checksum(path / name) != own for name, own in manifest.get("tables", {}).items()
        ):
            raise damaged
        nodes, columns = (
            {side: _table(path / f"{kind}-{side}.parquet") for side in manifest["sides"]}
            for kind in ("nodes", "columns")
        )
    except PermissionError:
        raise
    except (OSError, pa.ArrowException):
        raise damaged from None
    types, of_relations = types_of(manifest), _group("relations", arrays)
    directory = Directory(
        nodes,
        path,
        Reading(**manifest.get("reading", {})),
        manifest.get("relations", []),
        types.directed,
    )
    known, z = Adjacency(**_group("edges", arrays), types=types), as_tensor(arrays["embeddings"])
    sums = NeighbourSums(
        arrays["messages"],
        **manifest["sums"],
        kind_scales=of_relations.get("messages"),
        lengths=arrays.get("lengths"),
    )
    scorer: Searchable = InnerProduct(z)
    if "parts" in arrays:
        from biggae.nn.decoders.pair import PairDecoder
        from biggae.ops.paths import Paths
        from biggae.ops.words import Words

        ranker = {name: as_tensor(array) for name, array in _group("ranker", arrays).items()}
        parts, paths = as_tensor(arrays["parts"]), Paths(known, _group("paths", arrays))
        words = Words(**_group("words", arrays)) if _group("words", arrays) else None
        scorer = PairDecoder(z, parts, sums.widths, paths, words, directory.sides, ranker)
    calibration = manifest["calibration"] and Calibration(**manifest["calibration"])
    facts = manifest["has_degree_term"], manifest["dropped_rows"]
    fields: Any = directory, scorer, known, *facts, calibration, sums, columns
    if not types:
        return TrainedModel(*fields)
    own = {name: as_tensor(array) for name, array in of_relations.items()}
    weight, contrast = own["blend"].tolist()
    roles = Roles(**_group("roles", arrays), types=types)
    last = DegreeCoordinate(own["slopes"], weight, contrast, roles, known.degrees)
    triples = TripleScorer(types, z, own["diagonal"], own["cross"], own["swap"], last)
    return TypedModel(*fields, triples=triples)


def _table(path: Path) -> pa.Table:
    return pq.ParquetFile(path, page_checksum_verification=True).read()

"""A MODEL folder, which answers by itself. docs/formats.md describes what is in it."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from biggae.config import EdgeSet
from biggae.console import listed, say
from biggae.errors import UserError
from biggae.files import (
    PathLike,
    entries,
    is_broken_json,
    local_path,
    new_folder,
    read_manifest,
    restore_folder,
    write_json,
)
from biggae.graph.adjacency import Adjacency
from biggae.graph.derived import LISTING, list_arrays, map_checked
from biggae.graph.store import write_table
from biggae.ops.memory import as_tensor
from biggae.runs.folder import Run
from biggae.serving.calibration import Calibration
from biggae.serving.embedding import EmbeddingCache
from biggae.serving.model import TrainedModel
from biggae.serving.naming import Directory

FORMAT_VERSION = 1
MANIFEST = "model.json"
_OWN_FILES = re.compile(
    r"(model|arrays)\.json|nodes-(node|src|dst)\.parquet|(embeddings|indptr|indices|strength|weights)\.npy"
)


def open_model(
    given: PathLike, edges: EdgeSet, encoder: Any, calibrated: bool = False
) -> TrainedModel:
    """From a RUN or a MODEL."""
    path = local_path(given)
    if not is_exported(path):
        return TrainedModel.of(EmbeddingCache(Run.open(given, encoder)), edges, calibrated)
    if edges != "all":
        raise UserError(f"{path} holds embeddings over all edges; --edges train needs the RUN")
    return _read(path)


def is_exported(path: Path) -> bool:
    restore_folder(path)
    return (path / MANIFEST).exists() and (path / LISTING).exists()


def export_run(run: Run, output: Path, overwrite: bool) -> dict[str, Any]:
    ours = is_exported(output) and (is_broken_json(output / MANIFEST) or _manifest(output))
    if strangers := [name for name in entries(output) if not (ours and _is_own(output / name))]:
        raise UserError(
            f"{output} holds {listed(strangers, 3)}, which is no part of a MODEL; choose a new or "
            "empty folder"
        )
    if ours and not overwrite:
        raise UserError(
            f"{output} holds a model, which may be in use; give --overwrite to replace it"
        )
    model = TrainedModel.of(EmbeddingCache(run), calibrated=True)
    sides = {side.name: len(side) for side in model.directory.sides}
    with new_folder(output, _is_own) as folder:
        for side, table in model.directory.tables.items():
            write_table(table, folder / f"nodes-{side}.parquet")
        for name, array in ({"embeddings": model.z.numpy()} | vars(model.known)).items():
            if array is not None:
                np.save(folder / f"{name}.npy", array)
        list_arrays(folder)
        manifest = {"format": "biggae.model", "version": FORMAT_VERSION, "sides": sides}
        calibration = model.calibration and model.calibration._asdict()
        write_json(folder / MANIFEST, manifest | {"calibration": calibration})
    say(f"wrote a model of {len(model.z):,} nodes to {output}")
    return {"output": str(output), "nodes": len(model.z), "dim": model.z.shape[1]}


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
        tables = {
            side: pq.ParquetFile(
                path / f"nodes-{side}.parquet", page_checksum_verification=True
            ).read()
            for side in manifest["sides"]
        }
    except PermissionError:
        raise
    except (OSError, pa.ArrowException):
        raise damaged from None
    z, calibration = as_tensor(arrays.pop("embeddings")), manifest["calibration"]
    return TrainedModel(
        Directory(tables, path), z, Adjacency(**arrays), calibration and Calibration(**calibration)
    )

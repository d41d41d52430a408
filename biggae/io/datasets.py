"""Graphs to try biggae on, written as edges.parquet and nodes.parquet."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from biggae.config import SyntheticSettings, flag
from biggae.console import log
from biggae.errors import UserError
from biggae.io import planetoid
from biggae.io.outputs import check_replaceable, write_tables
from biggae.io.synthetic import Communities


def write_dataset(name: str, folder: Path, settings: dict[str, Any]) -> dict[str, Any]:
    if name != "synthetic" and name not in planetoid.SHAPES:
        raise UserError(f"there is no dataset {name!r}; choose cora, citeseer, pubmed or synthetic")
    if given := [
        key for key, value in settings.items() if value is not None and name != "synthetic"
    ]:
        raise UserError(f"{flag(given[0])} applies to the synthetic dataset only")
    if folder.is_file():
        raise UserError(f"{folder} is a file, and a folder is needed; choose another output")
    paths = {part: folder / f"{part}.parquet" for part in ("edges", "nodes")}
    for path in paths.values():
        check_replaceable(path, str(path), "a dataset", overwrite=False)
    rows = {
        part: write_tables(path, "a dataset", tables)
        for (part, path), tables in zip(paths.items(), _tables(name, settings), strict=True)
    }
    log.info(f"wrote {paths['edges']} and {paths['nodes']}")
    files = {f"{part}_file": str(path) for part, path in paths.items()}
    return {"nodes": rows["nodes"], "rows": rows["edges"], **files}


def _tables(name: str, settings: dict[str, Any]) -> list[Iterable[pa.Table]]:
    if name == "synthetic":
        graph = Communities(SyntheticSettings.build(settings))
        return [graph.edges(), graph.nodes()]
    if root := os.environ.get("BIGGAE_DATA"):
        copies = [Path(root, name, f"{part}.parquet") for part in ("edges", "nodes")]
        if all(path.is_file() for path in copies):
            log.info(f"copying {name} from {root}")
            return [[pq.read_table(path)] for path in copies]
    return [[table] for table in planetoid.download(name)]

"""A GRAPH folder is built once, and never in place of anything else."""

import hashlib
import re
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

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
from biggae.graph.build import build_graph
from biggae.graph.folder import FORMAT_VERSION, MANIFEST, Graph, digest
from biggae.graph.layout import layout_of
from biggae.graph.listings import read_untyped
from biggae.graph.schema import STEMS
from biggae.graph.summary import announce, warn_of_doubts
from biggae.graph.typed_listings import read_typed
from biggae.io import remote
from biggae.io.inputs import is_path
from biggae.io.outputs import protect_inputs
from biggae.io.parts import list_files

_OWN_FILES = re.compile(
    r"graph\.json|derived|\.DS_Store|(train|candidates|withheld|non_edges|groups"
    rf"|(val|test)(_negatives)?|(nodes|features|columns)-{STEMS})\.parquet"
)
_ALWAYS_WRITTEN = {"train.parquet", "test_negatives.parquet", "candidates.parquet"}


def prepare_graph(
    edges: Any,
    output: Path,
    settings: PrepareSettings,
    overwrite: bool,
    check: Callable[[Graph], object] = lambda _: None,
) -> Graph:
    """`check` may refuse a new graph before it replaces anything."""
    layout = layout_of(edges, settings)
    inputs = {"edges": edges} | (layout or settings).inputs()
    request = _request(inputs, settings)
    protect_inputs(output, inputs.values())
    place = output.resolve()
    if not (overwrite or None in request["inputs"].values()) and _reuses(output, request):
        return _announced(output)  # with no lock, so that a read-only graph will do
    with exclusive(place.with_name(f".{place.name}.lock"), f"another job is preparing {output}"):
        existing = _existing_manifest(output, overwrite)
        with scratch_folder(place) as scratch, new_folder(output, _is_own) as folder:
            read = read_typed(layout, scratch) if layout else read_untyped(edges, settings, scratch)
            graph = build_graph(read, folder, scratch)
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
        "the edge list" if name == "edges" else name if " " in name else flag(name)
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

"""A GRAPH folder is built once, and never in place of anything else."""

import hashlib
import re
from collections.abc import Callable
from dataclasses import fields
from functools import cache, partial
from pathlib import Path
from typing import Any

from biggae.config import PrepareSettings, flag, given_value
from biggae.console import listed, log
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
from biggae.graph.appending import Appending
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
REMEMBERED_FILES = 1000
_ALWAYS_WRITTEN = {"train.parquet", "test_negatives.parquet", "candidates.parquet"}


def prepare_graph(
    edges: Any,
    output: Path,
    settings: PrepareSettings,
    overwrite: bool,
    check: Callable[[Graph], object] = lambda _: None,
) -> Graph:
    """`check` may refuse a new graph before it replaces anything."""
    appending = Appending(edges, settings) if settings.append_to else None
    layout = appending.layout if appending else layout_of(edges, settings)
    inputs = {"edges": edges} | (layout or settings).inputs()
    inputs |= settings.inputs() if appending else {}
    fingerprint = partial(_fingerprint, of_file=cache(_file_digest))
    request = _request(inputs, appending.settings if appending else settings, fingerprint)
    lists = [one.given for one in layout.edges] if layout else [edges]
    files = {str(file): str(fingerprint(file))[:16] for given in lists for file in _files(given)}
    protect_inputs(output, inputs.values())
    known = _files_in(appending.earlier, output) if appending else []
    request["inputs"] |= {"append_to": appending.earlier.hash} if appending else {}
    request["files"] = [*known, *files.values()][-REMEMBERED_FILES:]
    place = output.resolve()
    if not (overwrite or None in request["inputs"].values()) and _reuses(output, request):
        return _announced(output)  # with no lock, so that a read-only graph will do
    with exclusive(place.with_name(f".{place.name}.lock"), f"another job is preparing {output}"):
        existing = _existing_manifest(output, overwrite)
        with scratch_folder(place) as scratch, new_folder(output, _is_own) as folder:
            if appending:
                read = appending.read(scratch)
                _doubt_repeats(files, known if read.appended_rows else [], appending.earlier)
            elif layout:
                read = read_typed(layout, scratch)
            else:
                read = read_untyped(edges, settings, scratch)
            graph = build_graph(read, folder, scratch)
            # Objects in memory have no fingerprint, so they are compared by what they give.
            if existing and not overwrite and not graph.is_known_by(existing["hash"]):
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


def _request(
    inputs: dict[str, Any], settings: PrepareSettings, fingerprint: Callable[[Any], str | None]
) -> dict[str, Any]:
    """The settings, and a fingerprint of each input."""
    names = [field.name for field in fields(settings) if field.metadata["value_type"] is not object]
    fingerprints = {name: fingerprint(given) for name, given in inputs.items()}
    return {"settings": {name: getattr(settings, name) for name in names}, "inputs": fingerprints}


def _files(given: Any) -> list[Any]:
    return [] if not is_path(given) else [given] if remote.is_remote(given) else list_files(given)


def _files_in(earlier: Graph, output: Path) -> list[str]:
    """The fingerprints of the latest edge files that went into a graph for --append-to."""
    if output.resolve() == earlier.path.resolve():
        raise UserError("--append-to names the output, which its runs need; choose a new folder")
    before = earlier.manifest["request"]
    return before.get("files", [str(before["inputs"]["edges"])[:16]])


def _doubt_repeats(files: dict[str, str], known: list[str], earlier: Graph) -> None:
    again = [name for name, fingerprint in files.items() if fingerprint in known]
    if again and len(again) == len(files):
        raise UserError(f"{earlier.path} already holds {listed(again)}; give the new edges")
    if again and earlier.summary["weighted"]:
        log.warning(f"{earlier.path} already holds {listed(again)}, so any weights there add up")


def _fingerprint(given: Any, of_file: Callable[[Path], bytes]) -> str | None:
    if not is_path(given):
        return None
    if remote.is_remote(given):
        return digest([[info.path, info.size, info.mtime_ns] for info in remote.listing(given)[1]])
    whole = hashlib.sha256()
    for path in list_files(given):
        whole.update(of_file(path))
        whole.update("/".join(part for part in path.parent.parts if "=" in part).encode())
    return whole.hexdigest()


def _file_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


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

"""Open a user's edge list or node table, wherever it lies and in however many parts."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from biggae.config import TableSettings
from biggae.errors import UserError
from biggae.files import local_path, without_credentials
from biggae.io import remote
from biggae.io.columns import known_ends, known_id
from biggae.io.formats import read_file
from biggae.io.objects import edge_object_source, node_object_source
from biggae.io.parts import ARCHIVE, DELTA_LOG, check_alike, extract_member, join_parts, list_files
from biggae.io.readers.base import File
from biggae.io.readers.tables import delta
from biggae.io.source import Batch, Source, is_text


def is_path(given: Any) -> bool:
    return isinstance(given, str | os.PathLike)


def open_edges(
    given: Any,
    settings: TableSettings,
    bipartite: bool,
    directed: bool,
    scratch: Path,
    aliases: Sequence[str] = (),
) -> Source:
    """`aliases` are names, beside the usual ones, that mark its header."""
    asked = {name.casefold() for name in (settings.src, settings.dst, *aliases) if name}
    asked = {name for name in asked if not name.isdecimal()}

    def known(fields: Sequence[str]) -> bool:
        return known_ends(fields) is not None or bool(asked & {f.casefold() for f in fields})

    if is_path(given):
        place = _located(given, scratch)
        source = _open(File(*place, scratch, settings, known, "edges", bipartite, directed))
    else:
        source = edge_object_source(given, f"the {type(given).__name__}", bipartite)
    source.undirected |= _is_undirected_for_gephi(source)
    if directed and source.undirected:
        raise UserError(
            f"{source.name} has edges that it says have no direction, so it cannot serve "
            "--directed; drop the flag, or list each edge from its source to its target"
        )
    if directed and source.turned:
        raise UserError(
            f"{source.name} has edges in both directions between its two sides, and all would run "
            "from src to dst; drop --directed, or keep them apart by a column for --relation"
        )
    return source


def _is_undirected_for_gephi(source: Source) -> bool:
    """Its edge tables have a column that says so for each row. One such row is enough."""
    column = source.find("Type") or ""

    def words(batch: Batch) -> set[str]:
        return {str(value).lower() for value in batch.column(column).unique().to_pylist()}

    if not (column and is_text(source.head.column(column).type)):
        return False
    rows = source.read([column]) if words(source.head) <= {"directed", "undirected"} else ()
    return any("undirected" in words(batch) for batch in rows)


def open_nodes(given: Any, encoding: str, aliases: Sequence[str], scratch: Path) -> Source:
    """Open a node table. `aliases` are names, beside the usual ones, that mark its header."""
    if isinstance(given, Source):
        return given
    if not is_path(given):
        return node_object_source(given, f"the {type(given).__name__} of nodes")

    def known(fields: Sequence[str]) -> bool:
        named = any(alias in fields for alias in aliases if not alias.isdecimal())
        return named or known_id(fields) is not None

    return _open(
        File(*_located(given, scratch), scratch, TableSettings(encoding=encoding), known, "nodes")
    )


def _located(given: Any, scratch: Path) -> tuple[Path, str]:
    if remote.is_remote(given):
        return remote.download(given, scratch), without_credentials(given)
    return local_path(given), str(given)


def _open(whole: File) -> Source:
    def open_part(path: Path) -> Source:
        name = whole.name if path == whole.path else str(path)
        if path.is_relative_to(whole.scratch) and path != whole.path:  # a copy of a remote part
            name = f"{whole.name}: {path.relative_to(whole.path)}"
        if ARCHIVE.search(path.name):
            path, member = extract_member(path, name, whole.holds, whole.scratch)
            name += f":{member}"
        return read_file(replace(whole, path=path, name=name))

    if (whole.path / DELTA_LOG).is_dir():
        return delta(whole)
    files = list_files(whole.path)
    if files == [whole.path]:
        return open_part(whole.path)
    filled = [path for path in files if path.stat().st_size or path.suffix == ".parquet"]
    parts = {path: open_part(path) for path in filled or files}
    if whole.holds == "edges" and not (whole.settings.src and whole.settings.dst):
        check_alike(whole.name, parts)
    return join_parts(whole.name, parts)

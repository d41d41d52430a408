"""Open a user's edge list or node table with the reader that it needs."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from biggae.config import TableSettings
from biggae.errors import UserError
from biggae.io import formats
from biggae.io.columns import known_ends, known_id
from biggae.io.objects import edge_object_source, node_object_source
from biggae.io.parts import ARCHIVE, extract_member, join_parts, list_files
from biggae.io.source import Source
from biggae.io.text import text_source


def is_path(given: Any) -> bool:
    return isinstance(given, str | os.PathLike)


def open_edges(given: Any, settings: TableSettings, bipartite: bool, scratch: Path) -> Source:
    if not is_path(given):
        return edge_object_source(given, f"the {type(given).__name__}", bipartite)
    asked = {name.casefold() for name in (settings.src, settings.dst) if name}
    asked = {name for name in asked if not name.isdecimal()}

    def known(fields: Sequence[str]) -> bool:
        return known_ends(fields) is not None or bool(asked & {f.casefold() for f in fields})

    def open_file(path: Path, name: str) -> Source:
        suffix = _suffix(path)
        if suffix == ".mtx":
            return formats.matrix_market_source(path, name, bipartite)
        if suffix == ".sif":
            return formats.sif_source(path, name, settings.encoding)
        if suffix in (".npy", ".npz"):
            return edge_object_source(formats.load_array(path, name), name, bipartite)
        return text_source(path, name, settings.sep, settings.header, settings.encoding, known)

    return _open_path(given, "edges", scratch, open_file)


def open_nodes(given: Any, encoding: str, aliases: Sequence[str], scratch: Path) -> Source:
    """Open a node table. `aliases` are names, beside the usual ones, that mark its header."""
    if not is_path(given):
        return node_object_source(given, f"the {type(given).__name__} of nodes")

    def known(fields: Sequence[str]) -> bool:
        named = any(alias in fields for alias in aliases if not alias.isdecimal())
        return named or known_id(fields) is not None

    def open_file(path: Path, name: str) -> Source:
        if _suffix(path) in (".npy", ".npz"):
            return formats.feature_array_source(formats.load_array(path, name), name)
        return text_source(path, name, None, None, encoding, known, "add a header with 'id'")

    return _open_path(given, "nodes", scratch, open_file)


def _open_path(
    given: Any, role: str, scratch: Path, open_file: Callable[[Path, str], Source]
) -> Source:
    def open_part(path: Path) -> Source:
        name = str(path)
        if ARCHIVE.search(path.name):
            path, name = extract_member(path, role, scratch)
        with path.open("rb") as file:
            magic = file.read(4)
        if magic == b"PAR1" or _suffix(path) in (".parquet", ".pq"):
            return formats.parquet_source(path, name)
        if _suffix(path) in (".xlsx", ".xls", ".json", ".jsonl", ".gml", ".graphml", ".gexf"):
            raise UserError(f"{name}: {_suffix(path)} files are not read; export CSV or parquet")
        return open_file(path, name)

    files = list_files(given)
    if files == [Path(given).expanduser()]:
        return open_part(files[0])
    filled = [path for path in files if path.stat().st_size or _suffix(path) == ".parquet"]
    return join_parts(str(given), {path: open_part(path) for path in filled or files})


def _suffix(path: Path) -> str:
    return Path(re.sub(r"\.(gz|bz2|zst|lz4)$", "", path.name.lower())).suffix

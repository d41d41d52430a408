"""The files behind a path: itself, a glob, a folder of parts, or a member of an archive."""

import glob
import re
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from biggae.console import listed, log
from biggae.errors import UserError
from biggae.files import PathLike, local_path
from biggae.io.source import Batch, Source

ARCHIVE = re.compile(r"\.(zip|tgz|tar(\.(gz|bz2|xz))?)$", re.IGNORECASE)
DELTA_LOG = "_delta_log"
_NUMBERING = re.compile(r"[0-9a-f]{8}[-0-9a-f]*|[-_\d]")  # in the names of parts
MEMBER_NAMES = {"edges": r"\.cites$|edge|^out\.|\.mtx$", "nodes": r"\.content$|node"}


def list_files(given: PathLike) -> list[Path]:
    path = local_path(given)
    if path.is_file():
        return [path]
    if path.is_dir():
        # Spark and Hive keep their markers under names that start with "_" or ".".
        found = [
            file
            for file in path.rglob("*")
            if not any(part.startswith(("_", ".")) for part in file.relative_to(path).parts)
        ]
    elif path.exists():
        raise UserError(f"{given} is a pipe or device, and is read more than once; save it first")
    else:
        found = list(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    files = sorted(file for file in found if file.is_file() and not _is_readme(file.name))
    for folder in {parent for file in files for parent in file.absolute().parents}:
        if (folder / DELTA_LOG).is_dir():
            if folder != path.absolute():
                raise UserError(
                    f"{given} reaches into the Delta Lake table {folder}; name that folder"
                )
            files += sorted((folder / DELTA_LOG).glob("*.json"))
    if not files:
        problem = "holds no files" if path.is_dir() else "does not exist"
        raise UserError(f"{given} {problem}; check the path")
    return files


def _is_readme(name: str) -> bool:
    return re.match(r"(readme|licen[cs]e|meta)(\.|$)", name, re.IGNORECASE) is not None


def extract_member(path: Path, name: str, holds: str, scratch: Path) -> tuple[Path, str]:
    """Copy out the archive's one table of edges or nodes. Returns its path and its name there."""

    def choose(members: list[str]) -> str:
        names = {member: PurePosixPath(member).name for member in members}
        tables = [m for m, base in names.items() if not _is_readme(base) and base[0] != "."]
        likely = [m for m in tables if re.search(MEMBER_NAMES[holds], names[m], re.IGNORECASE)]
        if len(tables) != 1 and len(likely) != 1:
            raise UserError(
                f"{name} holds {listed(tables)}; unpack it and name the file of {holds}"
            )
        return (likely or tables)[0]

    def copy(member: str, stream: Any) -> tuple[Path, str]:
        target = Path(tempfile.mkdtemp(dir=scratch)) / PurePosixPath(member).name
        with target.open("wb") as output:
            shutil.copyfileobj(stream, output)
        return target, member

    try:
        if path.suffix.lower() == ".zip":
            with zipfile.ZipFile(path) as zipped:
                member = choose([info.filename for info in zipped.infolist() if not info.is_dir()])
                return copy(member, zipped.open(member))
        with tarfile.open(path) as tarred:
            member = choose([info.name for info in tarred if info.isfile()])
            return copy(member, tarred.extractfile(member))
    except (zipfile.BadZipFile, tarfile.TarError, EOFError, zlib.error, RuntimeError) as error:
        raise UserError(f"{name} is not a whole archive ({error}); fetch it again") from None


def _partition_values(path: Path) -> dict[str, str]:
    folders = (folder.partition("=") for folder in path.parent.parts)
    return {unquote(key): unquote(value) for key, equals, value in folders if equals}


def check_alike(name: str, parts: dict[Path, Source]) -> None:
    """Several edge lists in one folder may each have their own kinds of node, whose ids collide."""
    filled = [part for part in parts.values() if len(part.head)]
    mend = "If they are parts of one edge list, give --src and --dst; else name one file"
    for part in filled[1:]:
        for first, second in ((part, filled[0]), (filled[0], part)):
            if lacking := [column for column in second.columns if column not in first.columns]:
                raise UserError(
                    f"{first.name} has no column {lacking[0]!r}, which {second.name} has. {mend}"
                )
    stems = {_NUMBERING.sub("", path.name.partition(".")[0]): path.name for path in parts}
    if len(stems) > 1:
        log.warning(
            f"{name} holds {listed(stems.values(), 3)}, and an id that is in several of them "
            f"becomes one node. {mend}"
        )


def join_parts(name: str, parts: dict[Path, Source]) -> Source:
    """One source over all the parts. Hive's `key=value` folders become columns."""
    hive = {path: _partition_values(path) for path in parts}

    def completed(batch: Batch, path: Path, columns: Collection[str]) -> Batch:
        table = batch.table
        for key, value in hive[path].items():
            if key in columns and key not in table.column_names:
                table = table.append_column(key, pa.repeat(value, len(batch)))
        return replace(batch, table=table)

    def read(columns: list[str]) -> Iterator[Batch]:
        for path, part in parts.items():
            if lacking := [c for c in columns if c not in part.columns and c not in hive[path]]:
                raise UserError(
                    f"{part.name} has no column {lacking[0]!r}, which the other parts have; mend "
                    "it or move it away"
                )
            for batch in part.read([c for c in columns if c in part.columns] or part.columns[:1]):
                yield completed(batch, path, columns)

    path, first = next((item for item in parts.items() if len(item[1].head)), min(parts.items()))
    head = completed(first.head, path, hive[path])
    layout = f"{len(parts):,} parts of {first.layout}"
    lone = [
        part.lone_ids for part in parts.values() if part.lone_ids and part.layout == first.layout
    ]
    ends = [pa.concat_arrays(list(ids)) for ids in zip(*lone, strict=True)]
    undirected = any(part.undirected for part in parts.values())
    whole = replace(first, name=name, layout=layout, head=head, read=read, undirected=undirected)
    whole.turned = any(part.turned for part in parts.values())
    return replace(whole, lone_ids=(ends[0], ends[1]) if lone else None)

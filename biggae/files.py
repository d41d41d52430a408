"""Writing that survives a kill or a full disk: a temporary name, a sync, then a rename."""

import glob
import json
import os
import re
import shutil
import socket
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
from filelock import FileLock, Timeout

from biggae.console import listed
from biggae.errors import UserError

PathLike = str | os.PathLike[str]
CHECKSUM = "crc32"
CHECKSUM_FROM = {"graph": 3, "run": 3, "model": 2}  # the first format versions that have one


def local_path(path: PathLike) -> Path:
    if "://" in os.fspath(path):
        raise UserError(
            f"{without_credentials(os.fspath(path))} is a URL, and this needs a file system; only "
            "tables and reports may be on s3:// or gs://"
        )
    return Path(path).expanduser()


def without_credentials(url: str) -> str:
    return re.sub(r"(?<=://)[^/:]*:.*@|\?.*", "", url) if "://" in url else url


@contextmanager
def new_file(target: Path) -> Iterator[Path]:
    """Yield a path to write to. It becomes `target` only if the block succeeds."""
    with _partial(target) as partial:
        yield partial
        _sync(partial)
        partial.replace(target)
        _sync(target.parent)


@contextmanager
def new_folder(target: Path, is_own: Callable[[Path], bool] = lambda _: True) -> Iterator[Path]:
    """Yield a folder to fill. It replaces `target` only if the block succeeds.

    Whatever came to lie in `target` meanwhile and fails `is_own` stays there.
    """
    target = target.resolve()
    with _partial(target) as partial:
        partial.mkdir()
        yield partial
        for path in [*partial.rglob("*"), partial]:
            _sync(path)
        previous = _previous(target)
        _discard(previous, target, is_own)
        try:
            if target.exists():
                target.rename(previous)
            partial.rename(target)
        finally:
            restore_folder(target)
        _sync(target.parent)
        _discard(previous, target, is_own)


def _discard(previous: Path, target: Path, is_own: Callable[[Path], bool]) -> None:
    if previous.exists():
        for name in entries(previous):
            if not is_own(previous / name):
                (previous / name).rename(target / name)
        # NFS keeps a folder whose files are still mapped, so its name is freed first.
        with scratch_folder(target) as scratch:
            previous.rename(scratch / target.name)


@contextmanager
def scratch_folder(beside: Path) -> Iterator[Path]:
    """A temporary folder on the disk of `beside`. What a kill or NFS leaves goes the next time."""
    with _partial(beside.with_name(f"{beside.name}.scratch")) as folder:
        folder.mkdir(exist_ok=True)
        yield Path(tempfile.mkdtemp(dir=folder))


@contextmanager
def exclusive(lock_file: Path, busy: str) -> Iterator[None]:
    """Keep other jobs out. The system drops the lock with its process, however that ends."""
    lock = FileLock(lock_file)
    try:
        lock.acquire(timeout=2)  # a restarted job may overlap the last moment of its forerunner
    except Timeout:
        raise UserError(f"{busy}; wait for it, or stop it") from None
    try:
        yield
    finally:
        lock_file.unlink(missing_ok=True)
        lock.release()


def restore_folder(target: Path) -> None:
    """Put back a folder whose replacement was killed between its two renames."""
    previous = _previous(target.resolve())
    if previous.exists() and not target.exists():
        previous.rename(target)


def write_json(path: Path, content: dict[str, Any]) -> None:
    with new_file(path) as partial:
        partial.write_text(json.dumps(content | {CHECKSUM: _checksum(content)}, indent=1) + "\n")


def read_json(path: Path) -> dict[str, Any] | None:
    """What `write_json` wrote, or None if it is missing or damaged. Old files have no checksum."""
    return _verified(_parsed(path))


def read_manifest(path: Path, form: str, version: int) -> dict[str, Any] | None:
    """The manifest of a `form` folder, or None if `path` is not one, or is damaged."""
    manifest = _parsed(path) or {}
    if manifest.get("format") != f"biggae.{form}" or not isinstance(manifest.get("version"), int):
        return None
    if manifest["version"] > version:
        raise UserError(
            f"{path.parent} has {form} format {manifest['version']}, from a newer biggae; this "
            f"one reads up to {version}. Upgrade biggae to open it"
        )
    unguarded = CHECKSUM not in manifest and manifest["version"] >= CHECKSUM_FROM[form]
    return None if unguarded else _verified(manifest)


def _parsed(path: Path) -> dict[str, Any] | None:
    try:
        content = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    return content if isinstance(content, dict) else None


def _verified(content: dict[str, Any] | None) -> dict[str, Any] | None:
    if content and CHECKSUM in content and content.pop(CHECKSUM) != _checksum(content):
        return None
    return content


def _checksum(content: dict[str, Any]) -> int:
    """Of the values in their order, so that line ends and indentation may change."""
    return zlib.crc32(json.dumps(content).encode())


def entries(folder: Path) -> list[str]:
    """Names in an output folder, apart from what an interrupted write or NFS left."""
    if not folder.exists():
        return []
    if not folder.is_dir():
        raise UserError(f"{folder} is a file, and a folder is needed; choose another output")
    paths = (path for path in folder.iterdir() if not path.name.startswith(".nfs"))
    return sorted(path.name for path in paths if not path.match(".*.partial"))


def refuse_strangers(folder: Path, whole: str, is_own: Callable[[Path], object]) -> None:
    """Before a folder is replaced."""
    if strangers := [name for name in entries(folder) if not is_own(folder / name)]:
        raise UserError(
            f"{folder} holds {listed(strangers, 3)}, which is no part of {whole}; choose a new or "
            "empty folder"
        )


@contextmanager
def _partial(target: Path) -> Iterator[Path]:
    target.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{target.name}.{socket.gethostname()}."
    for leftover in target.parent.glob(f"{glob.escape(prefix)}*.partial"):
        writer = leftover.name.split(".")[-2]
        if writer.isdigit() and (int(writer) == os.getpid() or not psutil.pid_exists(int(writer))):
            _remove(leftover)
    partial = target.with_name(f"{prefix}{os.getpid()}.partial")
    try:
        yield partial
    finally:
        _remove(partial)


def _previous(target: Path) -> Path:
    return target.with_name(f".{target.name}.biggae-previous")


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

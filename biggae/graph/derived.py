"""Arrays that are derived from a GRAPH, kept beside it, and built again if they are not whole."""

import os
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from filelock import FileLock

from biggae.console import log
from biggae.files import new_folder, read_json, scratch_folder, write_json

LISTING = "arrays.json"
ALWAYS_CHECKED_BYTES = 256 << 20  # a larger file is read through only when it has been touched

Arrays = dict[str, Any]
Builder = Callable[[Path, Path], None]  # writes .npy files to a folder, and may use a scratch one


class DerivedArrays:
    def __init__(self, root: Path, prefix: str = "") -> None:
        self._root, self._prefix = root, prefix
        self._mapped: dict[str, Arrays] = {}
        self._spare: TemporaryDirectory[str] | None = None

    def get(self, name: str, build: Builder) -> Arrays:
        if (name := self._prefix + name) not in self._mapped:
            self._mapped[name] = map_checked(self._root / name) or self._built(name, build)
        return self._mapped[name]

    def _built(self, name: str, build: Builder) -> Arrays:
        root = self._root
        if not os.access(root if root.exists() else root.parent, os.W_OK):
            self._spare = self._spare or TemporaryDirectory(
                prefix="biggae-", ignore_cleanup_errors=True
            )
            root = Path(self._spare.name)
        root.mkdir(exist_ok=True)
        with FileLock(root / f"{name}.lock"):  # one process builds, and the others wait for it
            if not map_checked(root / name):
                if (root / name).exists():
                    log.warning(f"{root / name} is damaged, or has no checksums; building it again")
                with scratch_folder(root / name) as scratch, new_folder(root / name) as folder:
                    build(folder, scratch)
                    list_arrays(folder)
        return map_checked(root / name)


def list_arrays(folder: Path) -> None:
    """Record the checksum of each .npy file, for `map_checked`."""
    files = sorted(folder.glob("*.npy"))
    listing = {path.stem: {"crc32": file_checksum(path), "checked": _stamp(path)} for path in files}
    write_json(folder / LISTING, listing)


def map_checked(folder: Path) -> Arrays:
    """The listed arrays, memory-mapped, or none if one is missing or has changed."""
    try:
        listing = read_json(folder / LISTING) or {}
        return {name: _mapped(folder, name, listing) for name in listing}
    except (FileNotFoundError, ValueError, TypeError, KeyError):
        return {}


def _mapped(folder: Path, name: str, listing: dict) -> np.ndarray:
    path, facts = folder / f"{name}.npy", listing[name]
    stamp, small = _stamp(path), path.stat().st_size <= ALWAYS_CHECKED_BYTES
    if small or facts["checked"] != stamp:
        if facts["crc32"] != file_checksum(path):
            raise ValueError(f"{path} has changed")
        if not small:
            facts["checked"] = stamp
            with suppress(OSError):  # a read-only copy is checked each time
                write_json(folder / LISTING, listing)
    return np.asarray(np.load(path, mmap_mode="r"))


def _stamp(path: Path) -> list[int]:
    """Any write moves the change time, which no program can set back."""
    status = path.stat()
    return [status.st_size, status.st_ctime_ns]


def file_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return checksum

"""Arrays on disk, for work that may not fit in memory."""

import itertools
import mmap
import os
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

RUN_LENGTH = 1 << 22  # values sorted in memory at once


def chunks(count: int, size: int = 1 << 21) -> Iterator[slice]:
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def allocate(path: Path, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """A new zeroed .npy file, mapped for writing."""
    array = np.lib.format.open_memmap(path, "w+", dtype, tuple(map(int, shape)))
    with path.open("r+b") as file:
        _reserve(file.fileno())
    return np.asarray(array)


def scratch_array(
    folder: Path | None, shape: tuple[int, ...], dtype: DTypeLike, huge_pages: bool = False
) -> np.ndarray:
    """Zeros, backed by a file that has no name and vanishes with the array.

    Huge pages are ten times as quick to rewrite, but once paged out a random read loads 2 MB.
    """
    with tempfile.TemporaryFile(dir=folder) as file:
        array: Any = np.memmap(file, dtype, "w+", shape=shape)
        _reserve(file.fileno())
    if huge_pages:
        with suppress(AttributeError, OSError):  # only Linux has them, and not every build
            array.base.madvise(mmap.MADV_HUGEPAGE)
    return np.asarray(array)


def _reserve(descriptor: int) -> None:
    if hasattr(os, "posix_fallocate"):  # else a full disk would show as a bus error
        os.posix_fallocate(descriptor, 0, os.fstat(descriptor).st_size)


def spill(table: pa.Table, scratch: Path) -> pa.Table:
    """The same table, backed by a file."""
    descriptor, path = tempfile.mkstemp(dir=scratch)
    with os.fdopen(descriptor, "wb") as file, pa.ipc.new_file(file, table.schema) as writer:
        writer.write_table(table)
    with pa.memory_map(path) as mapped:
        return pa.ipc.open_file(mapped).read_all()


class Appender:
    """Columns that grow on disk."""

    def __init__(self, scratch: Path) -> None:
        self._folder = Path(tempfile.mkdtemp(dir=scratch))
        self._types: dict[str, np.dtype] = {}

    def add(self, columns: dict[str, np.ndarray]) -> None:
        for name, values in columns.items():
            self._types[name] = values.dtype
            with (self._folder / name).open("ab") as file:
                file.write(np.ascontiguousarray(values).data)

    def columns(self) -> dict[str, np.ndarray]:
        """Map the columns. Their files vanish with the last reference."""
        mapped = {}
        for name, dtype in self._types.items():
            path = self._folder / name
            filled = path.stat().st_size > 0
            mapped[name] = np.asarray(np.memmap(path, dtype, "r")) if filled else np.empty(0, dtype)
            path.unlink()
        return mapped


class Sorter:
    """An external sort by the column "key": sorted runs on disk, merged range by range."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._runs: list[dict[str, np.ndarray]] = []

    def add(self, columns: dict[str, np.ndarray]) -> None:
        for part in chunks(len(columns["key"]), RUN_LENGTH):
            run = Appender(self._scratch)
            run.add(_sorted({name: values[part] for name, values in columns.items()}))
            self._runs.append(run.columns())

    def ranges(self) -> Iterator[dict[str, np.ndarray]]:
        """The rows in order. Keys that differ in their lowest bit alone come together."""
        if len(self._runs) <= 1:
            yield from self._runs
            return
        stride = max(1, RUN_LENGTH // 256)
        marks = np.sort(np.concatenate([run["key"][::stride] for run in self._runs]))
        cuts = np.unique(marks[256::256]) & ~1
        bounds = [[0, *np.searchsorted(run["key"], cuts), len(run["key"])] for run in self._runs]
        for spans in zip(*map(itertools.pairwise, bounds), strict=True):
            parts = [(run, slice(*span)) for run, span in zip(self._runs, spans, strict=True)]
            merged = {
                name: np.concatenate([run[name][span] for run, span in parts])
                for name in self._runs[0]
            }
            if len(merged["key"]):
                yield _sorted(merged, "stable")  # timsort, which merges runs


def _sorted(
    columns: dict[str, np.ndarray], kind: Literal["stable"] | None = None
) -> dict[str, np.ndarray]:
    keys = columns["key"]
    if (keys[1:] >= keys[:-1]).all():
        return columns
    if len(columns) == 1:
        return {"key": np.sort(keys, kind=kind)}
    order = np.argsort(keys, kind=kind)
    return {name: values[order] for name, values in columns.items()}

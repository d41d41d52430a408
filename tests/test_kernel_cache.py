"""Whatever befalls Numba's cache costs a recompilation, and no more."""

import importlib
import os
import sys
from pathlib import Path

import pytest
from numba.core.caching import IndexDataCacheFile

from biggae.kernels import kernel_cache
from tests.helpers import files_cut_at, finish, start

KERNEL = """
import sys
from biggae.kernels.compiled import compiled

STEP = sys.kernel_step  # as a constant from another file

@compiled
def advanced(x):
    return x + STEP
"""
MOVED_ROWS = """
import torch
from biggae.kernels.relaxation import move_towards

rows, aims, moved = torch.randn(3, 1000, 16, generator=torch.Generator().manual_seed(0))
move_towards(rows, aims, 1 / 3, moved)
print(moved.numpy().tobytes().hex())
"""


@pytest.fixture
def fresh(tmp_path, monkeypatch):
    """The kernel as a new process finds it."""
    (tmp_path / "own_kernel.py").write_text(KERNEL)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "kernel_step", 1, raising=False)

    def fresh():
        sys.modules.pop("own_kernel", None)
        return importlib.import_module("own_kernel").advanced

    return fresh


def was_loaded(kernel):
    return bool(kernel.stats.cache_hits) and not kernel.stats.cache_misses


def cached(kernel, suffix):
    return list(Path(kernel.stats.cache_path).glob(f"*.{suffix}"))


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:40], lambda b: b[:-30] + bytes(9) + b[-21:]]
)
def test_a_damaged_file_is_written_again(fresh, suffix, damage):
    kernel = fresh()
    assert kernel(1) == 2
    (path,) = cached(kernel, suffix)
    path.write_bytes(damage(path.read_bytes()))
    for loaded in (False, True):
        kernel = fresh()
        assert kernel(1) == 2 and was_loaded(kernel) == loaded


def test_two_ranks_that_save_at_once_keep_their_own_code(fresh, monkeypatch):
    """One has found the index empty, and the other saves a signature before it writes."""
    first, second, save_index = fresh(), fresh(), IndexDataCacheFile._save_index

    def overtaken(file, overloads):
        monkeypatch.setattr(IndexDataCacheFile, "_save_index", save_index)
        second(0.5)
        save_index(file, overloads)

    monkeypatch.setattr(IndexDataCacheFile, "_save_index", overtaken)
    first(1)
    kernel = fresh()
    assert (kernel(0.5), kernel(1)) == (1.5, 2) and was_loaded(kernel)


def test_a_kernel_that_calls_another_gives_the_same_bytes_when_compiled_and_when_loaded(tmp_path):
    env = os.environ | {"NUMBA_CACHE_DIR": tmp_path}
    compiled = finish(start("-c", MOVED_ROWS, env=env)).stdout
    assert list(tmp_path.rglob("*.nbc"))
    assert finish(start("-c", MOVED_ROWS, env=env)).stdout == compiled


def test_a_full_disk(fresh):
    kernel = fresh()
    with files_cut_at(2000):
        assert kernel(1) == 2
    assert not cached(kernel, "nbc") and fresh()(1) == 2


def test_an_edit_to_a_helper_compiles_again(fresh, monkeypatch):
    assert fresh()(1) == 2
    monkeypatch.setattr(sys, "kernel_step", 5)
    assert fresh()(1) == 2
    helpers = Path(kernel_cache.__file__).with_name("lanes.py")
    read = Path.read_bytes
    with monkeypatch.context() as edited:
        edited.setattr(Path, "read_bytes", lambda path: read(path) + b"#" * (path == helpers))
        digest = kernel_cache._digest_of_helpers()
    monkeypatch.setattr(kernel_cache, "_HELPERS", digest)
    kernel = fresh()
    assert kernel(1) == 6 and len(cached(kernel, "nbc")) == 1

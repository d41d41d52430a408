"""How this process gets its memory and threads."""

import ctypes
import os
import platform
import warnings
from functools import cache

import numpy as np
import torch
from torch import Tensor

from biggae.limits import processor_quota

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@cache
def tune_process() -> None:
    reuse_freed_buffers()
    if (quota := processor_quota()) and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(quota, torch.get_num_threads()))


def reuse_freed_buffers() -> None:
    """Have glibc keep freed blocks. Faulting fresh pages in would take half of each step."""
    if platform.system() == "Linux" and platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that older versions accept
        libc.mallopt(_M_MMAP_THRESHOLD, 256 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 512 << 20)


def as_tensor(array: np.ndarray, device: torch.device | str = "cpu") -> Tensor:
    """Share a memory-mapped array with torch. It must never be written to."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(array).to(device)


def large_matrix(rows: int, width: int, device: torch.device | str = "cpu") -> Tensor:
    """Uninitialised float32. numpy asks for huge pages, which make random rows quicker to reach."""
    if torch.device(device).type != "cpu":
        return torch.empty(rows, width, device=device)
    flat = torch.from_numpy(np.empty(rows * width + 16, np.float32))
    start = -flat.data_ptr() % 64 // 4  # so that a row spans as few cache lines as it can
    return flat[start : start + rows * width].view(rows, width)

"""Where large arrays lie."""

import warnings
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from biggae.io.spill import scratch_array

SPILL_BYTES = 400 << 20


def as_tensor(array: np.ndarray, device: torch.device | str = "cpu") -> Tensor:
    """Share a memory-mapped array with torch. It must never be written to."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(array).to(device)


def large_matrix(
    rows: int, width: int, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32
) -> Tensor:
    """Uninitialised. numpy asks for huge pages, which make random rows quicker to reach."""
    if torch.device(device).type != "cpu":
        return torch.empty(rows, width, device=device, dtype=dtype)
    size = rows * width * dtype.itemsize
    flat = torch.from_numpy(np.empty(size + 64, np.uint8))
    start = -flat.data_ptr() % 64  # so that a row spans as few cache lines as it can
    return flat[start : start + size].view(dtype).view(rows, width)


def held(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A copy in huge pages, if that is cheap. A mapped file's small ones are slow to reach."""
    dtype = dtype or tensor.dtype
    if tensor.device.type != "cpu" or tensor.numel() * dtype.itemsize > SPILL_BYTES // 2:
        return tensor
    return large_matrix(tensor.numel(), 1, dtype=dtype).view(tensor.shape).copy_(tensor)


def spare_like(tensor: Tensor, scratch: Path | None) -> Tensor:
    """Room on the host for a copy."""
    if tensor.ndim != 2:
        return torch.empty_like(tensor, device="cpu")
    return spilling_matrix(len(tensor), tensor.shape[1], scratch, tensor.dtype, huge_pages=True)


def spilling_matrix(
    rows: int,
    width: int,
    scratch: Path | None,
    dtype: torch.dtype = torch.float32,
    huge_pages: bool = False,
) -> Tensor:
    """On the host. A large one is backed by a file in `scratch`, so the system can page it out."""
    if rows * width * dtype.itemsize <= SPILL_BYTES:
        return large_matrix(rows, width, dtype=dtype)
    shape = rows, width * dtype.itemsize
    return torch.from_numpy(scratch_array(scratch, shape, np.uint8, huge_pages)).view(dtype)

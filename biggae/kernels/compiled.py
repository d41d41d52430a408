"""Loops that numpy cannot express. Numba compiles each on first use, and keeps it on disk."""

import os
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from types import ModuleType
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from biggae.kernels.kernel_cache import KernelCache

Array = np.ndarray  # as kernels take them


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """It cannot allocate. Counting references to arrays would cost more than the loops do."""
    options: dict[str, Any] = {"nogil": True, "_nrt": False, "error_model": "numpy"}
    options["fastmath"] = {"reassoc", "contract"}  # vector instructions, in a fixed order
    # A kernel that another calls is compiled twice, to other roundings. A call would reach
    # whichever copy was loaded first, so a job that compiles would differ from one that does not.
    options["forceinline"] = True
    kernel: Any = numba.njit(function, **options)
    with suppress(RuntimeError):  # neither the package's folder nor the user's cache can be written
        kernel._cache = KernelCache(function)  # where `cache=True` puts Numba's own
    return kernel


def inlined(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a helper of compiled loops that returns a view, or whose call would cost too much."""
    return numba.njit(function, inline="always")


def compiles(tensor: Tensor) -> bool:
    """Whether Numba's kernels can work on it. Elsewhere Triton's do, or twins in plain torch."""
    return tensor.device.type == "cpu"


def wants_triton() -> bool:
    return os.environ.get("BIGGAE_TRITON") == "1"


def triton_for(tensor: Tensor) -> ModuleType | None:
    """The kernels for a GPU, if the user has asked for them."""
    wanted = not compiles(tensor) and wants_triton()
    return import_module("biggae.kernels.gpu") if wanted else None


def arrays(*tensors: Tensor) -> list[np.ndarray]:
    """As kernels take them. numpy has no bfloat16, so they get its bits."""
    plain = [t.view(torch.uint16) if t.dtype is torch.bfloat16 else t for t in tensors]
    return [(t.detach() if t.requires_grad else t).contiguous().numpy() for t in plain]

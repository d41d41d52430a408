"""Loops that numpy cannot express, compiled by Numba on first use."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import torch

from biggae.io.spill import chunks


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """It cannot allocate. Counting references to arrays would cost more than the loops do."""
    options: dict[str, Any] = {"nogil": True, "_nrt": False, "error_model": "numpy"}
    options["fastmath"] = {"reassoc"}  # lets sums use vector instructions, in a fixed order
    try:
        return numba.njit(function, cache=True, **options)
    except RuntimeError:  # neither the package's folder nor the user's cache can be written
        return numba.njit(function, **options)


def inlined(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a helper of compiled loops that returns a view."""
    return numba.njit(function, inline="always")


def in_threads(work: Callable[[slice], None], count: int, at_once: int) -> None:
    """Run a compiled loop over chunks, on as many threads as torch has. Each fills its own rows."""
    if count <= at_once:
        work(slice(0, count))
        return
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(work, chunks(count, at_once)))

"""Binary searches."""

import numpy as np
import torch
from torch import Tensor, searchsorted, where

from biggae.kernels.compiled import Array, arrays, compiled, compiles
from biggae.kernels.formulas import formula, take

SEARCHES_AT_ONCE = 64


def last_up_to(values: Tensor, wanted: Tensor, low: Tensor, sizes: Tensor, depth: int) -> Tensor:
    """In each sorted run of `values`, the place of the last that is at most `wanted`.

    No run is longer than 2 to the `depth`. It may spoil the runs' starts and sizes.
    """
    if not compiles(values):
        return halving(values, wanted, low, sizes, depth)
    _search(*arrays(values, wanted, low, sizes))
    return low


def halving(values: Tensor, wanted: Tensor, low: Tensor, sizes: Tensor, depth: int) -> Tensor:
    for _ in range(depth):
        half = sizes >> 1
        middle = low + half
        low, sizes = where(take(values, middle) <= wanted, middle, low), sizes - half
    return low


def places_in(values: Tensor, wanted: Tensor) -> Tensor:
    """Of the last sorted value that is at most each `wanted`. The first must be."""
    if not compiles(values):
        return searchsorted(values[1:], wanted, right=True)
    low, sizes = torch.zeros_like(wanted), torch.full_like(wanted, len(values))
    return last_up_to(values, wanted, low, sizes, len(values).bit_length())


@formula(torch.int64)
def starts_in(wanted: Tensor, values: Tensor) -> Tensor:
    """How many of the sorted values are less than each."""
    return searchsorted(values, wanted)


@compiled
def _search(values: Array, wanted: Array, low: Array, sizes: Array) -> None:
    """Many binary searches take each step together, so that their reads wait together."""
    for first in range(0, len(low), SEARCHES_AT_ONCE):
        searching = True
        while searching:
            searching = False
            for at in range(np.uint64(first), np.uint64(min(first + SEARCHES_AT_ONCE, len(low)))):
                half = sizes[at] >> 1
                low[at] += half * (values[np.uint64(low[at] + half)] <= wanted[at])
                sizes[at] -= half
                searching |= sizes[at] > 1

"""Binary searches."""

import numpy as np
import torch
from torch import Tensor, clamp_max, searchsorted, where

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


def first_from(
    node: Tensor,
    etype: Tensor,
    other: Tensor,
    indptr: Tensor,
    indices: Tensor,
    etypes: Tensor,
    depth: int,
) -> Tensor:
    """The id of a node's first edge that does not sort before one of this etype to `other`."""
    if not compiles(node):
        return halving_by_etype(node, etype, other, indptr, indices, etypes, depth)
    found = torch.empty_like(node)
    _search_by_etype(*arrays(node, etype, other, indptr, indices, etypes, found))
    return found


def halving_by_etype(
    node: Tensor,
    etype: Tensor,
    other: Tensor,
    indptr: Tensor,
    indices: Tensor,
    etypes: Tensor,
    depth: int,
) -> Tensor:
    low, high = take(indptr, node), take(indptr, node + 1)
    for _ in range(depth):
        middle = clamp_max((low + high) >> 1, len(indices) - 1)
        found = take(etypes, middle)
        before = (low < high) & where(found == etype, take(indices, middle) < other, found < etype)
        low, high = where(before, middle + 1, low), where(before, high, clamp_max(middle, high))
    return low


def places_in(values: Tensor, wanted: Tensor) -> Tensor:
    """Of the last sorted value that is at most each `wanted`. The first must be."""
    if not compiles(values):
        return searchsorted(values[1:], wanted, right=True)
    low, sizes = torch.zeros_like(wanted), torch.full_like(wanted, len(values))
    return last_up_to(values, wanted, low, sizes, len(values).bit_length())


def how_many_below(values: Tensor, wanted: Tensor) -> Tensor:
    """`searchsorted`, which on the host is several times slower."""
    if not (compiles(values) and len(values)):
        return searchsorted(values, wanted)
    return places_in(values, wanted - 1) + (values[0] < wanted)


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


@compiled
def _search_by_etype(
    nodes: Array,
    wanted: Array,
    others: Array,
    indptr: Array,
    indices: Array,
    etypes: Array,
    into: Array,
) -> None:
    for at, node in enumerate(nodes):
        low, size = indptr[node], indptr[node + 1] - indptr[node]
        key = wanted[at] << 32 | others[at]
        while size:
            half = size >> 1
            middle = np.uint64(low + half)
            before = (np.int64(etypes[middle]) << 32 | indices[middle]) < key
            low, size = low + before * (half + 1), half - before * (1 - size % 2)
        into[at] = low

"""Random numbers as a hash of a key and a counter, so that all back ends draw the same ones."""

from typing import Any

import torch
from numba.extending import register_jitable
from torch import Tensor

from biggae.kernels.compiled import Array, arrays, compiled, compiles, triton_for
from biggae.kernels.formulas import formula, only

# SplitMix64's multipliers, as int64.
GOLDEN, FIRST, SECOND = -0x61C8864680B583EB, -0x40A7B892E31B1A47, -0x6B2FB644ECCEEE15


@register_jitable
def hashed(key: Any, counter: Any) -> Any:
    """53 random bits."""
    x = counter * GOLDEN ^ key
    x = (x ^ x >> 32) * FIRST
    return (x ^ x >> 29) * SECOND >> 11 & 0x1FFFFFFFFFFFFF


@register_jitable
def below(bits: Any, limit: Any) -> Any:
    """A uniform number under a limit of at most 2³¹, with no division."""
    return (bits >> 21 & 0xFFFFFFFF) * limit >> 32


def random_bits(key: Tensor, count: int) -> Tensor:
    if not compiles(key):
        return _random_bits(range(count), key)
    _fill_bits(int(key), *arrays(bits := torch.empty(count, dtype=torch.int64)))
    return bits


@formula(torch.int64)
def _random_bits(at: Tensor, key: Tensor) -> Tensor:
    return hashed(only(key), at)


@compiled
def _fill_bits(key: int, into: Array) -> None:
    for at in range(len(into)):
        into[at] = hashed(key, at)


def subsets(indptr: Tensor, nodes: Tensor, fanout: int, key: Tensor) -> Tensor:
    """By Floyd's algorithm, `fanout` distinct uniform edge ids of each node that has so many."""
    eids = nodes.new_empty(len(nodes), fanout)
    if compiles(nodes):
        _fill_subsets(*arrays(indptr, nodes, eids), int(key))
    elif gpu := triton_for(nodes):
        gpu.subsets(indptr, nodes, key, eids)
    else:
        draws, nodes = torch.arange(fanout, device=nodes.device), nodes[:, None]
        starts = indptr[nodes]
        tops = indptr[nodes + 1] - fanout + draws
        eids = starts + below(hashed(key, nodes * fanout + draws), tops - starts + 1)
        for draw in range(1, fanout):
            repeated = (eids[:, :draw] == eids[:, draw, None]).any(dim=1)
            torch.where(repeated, tops[:, draw], eids[:, draw], out=eids[:, draw])
    return eids.flatten()


@compiled
def _fill_subsets(indptr: Array, nodes: Array, eids: Array, key: int) -> None:
    fanout = eids.shape[1]
    for row, node in enumerate(nodes):
        start, stop = indptr[node], indptr[node + 1]
        for draw in range(fanout):
            top, repeated = stop - fanout + draw, False
            eid = start + below(hashed(key, node * fanout + draw), top - start + 1)
            for earlier in range(draw):
                repeated |= eids[row, earlier] == eid
            eids[row, draw] = top if repeated else eid

"""Floyd's algorithm, with a node's draws side by side."""

import triton
import triton.language as tl
from torch import Tensor

from biggae.kernels import hashing
from biggae.kernels.gpu.formulas import translated
from biggae.kernels.gpu.launch import items, launch_on_rows, store_rows

_hashed, _below = translated(hashing.hashed), translated(hashing.below)


def subsets(indptr: Tensor, nodes: Tensor, key: Tensor, into: Tensor) -> None:
    launch_on_rows(_subsets, into, into.shape[1], indptr, nodes.contiguous(), key, into)


@triton.jit
def _subsets(indptr, nodes, key, into, width, count, WIDTH: tl.constexpr, AT_ONCE: tl.constexpr):
    at, wanted = items(count, AT_ONCE)
    node, draws = tl.load(nodes + at, wanted, 0)[:, None], tl.arange(0, WIDTH)[None, :]
    start, tops = tl.load(indptr + node), tl.load(indptr + node + 1) - width + draws
    eids = start + _below(_hashed(tl.load(key), node * width + draws), tops - start + 1)
    for draw in range(1, width):
        drawn = tl.sum(tl.where(draws == draw, eids, 0), 1)[:, None]
        repeated = tl.max(tl.where((draws < draw) & (eids == drawn), 1, 0), 1)[:, None]
        eids = tl.where((draws == draw) & (repeated == 1), tops, eids)
    store_rows(into, at, wanted, eids, width, WIDTH)

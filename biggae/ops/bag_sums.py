"""Sums of rows that are each scaled, coordinate by coordinate, by the vector of their kind."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import Function

from biggae.ops.a_hat import Bags
from biggae.ops.compiled import arrays, compiled, compiles
from biggae.ops.kernels import TILE_ROWS, summed
from biggae.ops.lanes import LANES, filled, load, store
from biggae.ops.sparse import take
from biggae.ops.threads import in_threads


def bag_sums(rows: Tensor, bags: Bags, scales: Tensor) -> Tensor:
    """For each node, the sum of `rows * scales[bags.kinds]` over its bags."""
    if compiles(rows):
        return _BagSums.apply(rows, scales, bags)
    owners = torch.repeat_interleave(bags.offsets.diff(), output_size=len(rows))
    sums = rows.new_zeros(len(bags.offsets) - 1, rows.shape[1])
    return sums.index_add(0, owners, rows * take(scales, bags.kinds))


class _BagSums(Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, scales: Tensor, bags: Bags) -> Tensor:
        result = torch.empty(len(bags.offsets) - 1, rows.shape[1])
        ctx.save_for_backward(bags.offsets, bags.kinds, rows, scales)
        offsets, *given, sums = arrays(bags.offsets, bags.kinds, rows, scales, result)
        in_threads(
            lambda at: _sum(offsets[at.start :], *given, sums[at]), len(sums), TILE_ROWS // 4
        )
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        offsets, kinds, rows, scales, grad = arrays(*ctx.saved_tensors, grads[0])
        of_rows = torch.empty(rows.shape)

        def tile(at: slice) -> Tensor:
            of_scales = torch.zeros(scales.shape)
            _spread(offsets[at.start :], kinds, rows, scales, grad[at], *arrays(of_rows, of_scales))
            return of_scales

        return of_rows, summed(in_threads(tile, len(grad), max(TILE_ROWS // 2, len(scales)))), None


@compiled
def _sum(
    offsets: np.ndarray, kinds: np.ndarray, rows: np.ndarray, scales: np.ndarray, into: np.ndarray
) -> None:
    for node in range(len(into)):
        for at in range(0, into.shape[1], LANES):
            sums = filled(0)
            for bag in range(offsets[node], offsets[node + 1]):
                sums += load(rows[bag], at) * load(scales[kinds[bag]], at)
            store(into[node], at, sums)


@compiled
def _spread(
    offsets: np.ndarray,
    kinds: np.ndarray,
    rows: np.ndarray,
    scales: np.ndarray,
    grad: np.ndarray,
    of_rows: np.ndarray,
    of_scales: np.ndarray,
) -> None:
    for node in range(len(grad)):
        for bag in range(offsets[node], offsets[node + 1]):
            scale, sums = scales[kinds[bag]], of_scales[kinds[bag]]
            for at in range(0, grad.shape[1], LANES):
                own = load(grad[node], at)
                store(of_rows[bag], at, own * load(scale, at))
                store(sums, at, load(sums, at) + own * load(rows[bag], at))

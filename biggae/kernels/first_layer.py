"""The paper's first layer on precomputed features, from the gather to the sum over neighbours."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import Function

from biggae.kernels.compiled import Array, arrays, compiled
from biggae.kernels.functional import padded, product_type, summed
from biggae.kernels.lanes import LANES, filled, load, positive, relu, store, where
from biggae.kernels.rows import Entries, gather
from biggae.kernels.sparse import Csr
from biggae.kernels.threads import in_threads

ROWS_AT_ONCE = 256  # whose neighbours' features stay in the cache


def rectified_sums(matrix: Csr, x: Tensor, weight: Tensor) -> Tensor:
    """`dense(matrix) @ relu(x @ weight)`, on the host. It reads only the rows that it needs."""
    return _RectifiedSums.apply(weight, matrix, x)


class _RectifiedSums(Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, matrix: Csr, x: Tensor) -> Tensor:
        result, weight = torch.empty(matrix.height, weight.shape[1]), weight.to(product_type())
        entries, (features, sums) = matrix.in_parts(), arrays(x, result)

        def tile(at: slice) -> tuple[Tensor, np.ndarray]:
            block = entries(at)
            nodes = block.columns[block.offsets[0] : block.offsets[-1]]
            rows = padded(len(nodes), x.shape[1], weight.dtype)
            gather(features, nodes, *arrays(rows))
            active = np.empty((len(nodes), -(-weight.shape[1] // LANES)), np.uint32)
            _sum_rectified(block, *arrays(rows @ weight), active, sums[at])
            return rows, active

        ctx.entries, ctx.tiles = entries, in_threads(tile, matrix.height, ROWS_AT_ONCE)
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (grad,) = arrays(grads[0])

        def tile(at: slice) -> Tensor:
            rows, active = ctx.tiles[at.start // ROWS_AT_ONCE]
            of_h = padded(len(active), grad.shape[1], rows.dtype)
            _spread_back(ctx.entries(at), active, grad[at], *arrays(of_h))
            return rows.T @ of_h

        return summed(in_threads(tile, len(grad), ROWS_AT_ONCE)), None, None


@compiled
def _sum_rectified(matrix: Entries, h: Array, active: Array, into: Array) -> None:
    """`h` has a row per entry. Only its signs are kept for the gradient, as bits."""
    for row in range(len(into)):
        for at in range(0, h.shape[1], LANES):
            sums = filled(0)
            for entry in range(matrix.offsets[row], matrix.offsets[row + 1]):
                place = np.uint64(entry - matrix.offsets[0])
                lanes = load(h[place], at)
                active[place, at // LANES] = positive(lanes)
                sums += relu(lanes) * matrix.values[np.uint64(entry)]
            store(into[row], at, sums)


@compiled
def _spread_back(matrix: Entries, active: Array, grad: Array, into: Array) -> None:
    for row in range(len(grad)):
        for at in range(0, grad.shape[1], LANES):
            lanes = load(grad[row], at)
            for entry in range(matrix.offsets[row], matrix.offsets[row + 1]):
                place, value = np.uint64(entry - matrix.offsets[0]), matrix.values[np.uint64(entry)]
                store(into[place], at, where(active[place, at // LANES], lanes * value))

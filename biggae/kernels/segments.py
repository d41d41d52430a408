"""Sums of rows that are each scaled, coordinate by coordinate, by the vector of their etype."""

from typing import Any

import torch
from torch import Tensor, where
from torch.autograd import Function

from biggae.kernels.a_hat import Segments
from biggae.kernels.compiled import Array, arrays, compiled, compiles, triton_for
from biggae.kernels.formulas import formula, take
from biggae.kernels.functional import TILE_ROWS, summed
from biggae.kernels.lanes import LANES, filled, load, store
from biggae.kernels.padding import row_of
from biggae.kernels.threads import in_threads


def etype_sums(rows: Tensor, segments: Segments, scales: Tensor) -> Tensor:
    """For each node, the sum of `rows * scales[segments.etypes]` over its segments."""
    if compiles(rows) or triton_for(rows):
        return _EtypeSums.apply(rows, scales, segments)
    sums = rows.new_zeros(len(segments.offsets) - 1, rows.shape[1])
    owners = _owners(range(len(rows)), segments.offsets)
    return sums.index_add_(0, owners, rows * take(scales, segments.etypes))


@formula(torch.int64)
def _owners(at: Tensor, offsets: Tensor) -> Tensor:
    """Empty segments are dealt out to all nodes, since a GPU adds to one row slowly."""
    owner, is_real = row_of(at, offsets)
    return where(is_real, owner, at % (len(offsets) - 1))


class _EtypeSums(Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, scales: Tensor, segments: Segments) -> Tensor:
        result = rows.new_empty(len(segments.offsets) - 1, rows.shape[1])
        ctx.save_for_backward(segments.offsets, segments.etypes, rows, scales)
        if gpu := triton_for(rows):
            gpu.etype_sums(segments.offsets, segments.etypes, rows, scales, result)
            return result
        offsets, *given, sums = arrays(segments.offsets, segments.etypes, rows, scales, result)
        in_threads(
            lambda at: _sum(offsets[at.start :], *given, sums[at]), len(sums), TILE_ROWS // 4
        )
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if gpu := triton_for(grads[0]):
            return *gpu.etype_sums_back(*ctx.saved_tensors, grads[0]), None
        offsets, etypes, rows, scales, grad = arrays(*ctx.saved_tensors, grads[0])
        of_rows = torch.empty(rows.shape)

        def tile(at: slice) -> Tensor:
            of_scales = torch.zeros(scales.shape)
            into = arrays(of_rows, of_scales)
            _spread(offsets[at.start :], etypes, rows, scales, grad[at], *into)
            return of_scales

        return of_rows, summed(in_threads(tile, len(grad), max(TILE_ROWS // 2, len(scales)))), None


@compiled
def _sum(offsets: Array, etypes: Array, rows: Array, scales: Array, into: Array) -> None:
    for node in range(len(into)):
        for at in range(0, into.shape[1], LANES):
            sums = filled(0)
            for segment in range(offsets[node], offsets[node + 1]):
                sums += load(rows[segment], at) * load(scales[etypes[segment]], at)
            store(into[node], at, sums)


@compiled
def _spread(
    offsets: Array,
    etypes: Array,
    rows: Array,
    scales: Array,
    grad: Array,
    of_rows: Array,
    of_scales: Array,
) -> None:
    for node in range(len(grad)):
        for segment in range(offsets[node], offsets[node + 1]):
            scale, sums = scales[etypes[segment]], of_scales[etypes[segment]]
            for at in range(0, grad.shape[1], LANES):
                incoming = load(grad[node], at)
                store(of_rows[segment], at, incoming * load(scale, at))
                store(sums, at, load(sums, at) + incoming * load(rows[segment], at))

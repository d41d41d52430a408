"""Sums of rows that are each scaled by the vector of their etype, and their gradients."""

import triton
import triton.language as tl
from torch import Tensor

from biggae.kernels.gpu.formulas import searchsorted
from biggae.kernels.gpu.launch import items, launch_on_rows, load_rows, store_rows
from biggae.kernels.gpu.rows import add_rows


def etype_sums(offsets: Tensor, etypes: Tensor, rows: Tensor, scales: Tensor, into: Tensor) -> None:
    given = (tensor.contiguous() for tensor in (offsets, etypes, rows, scales))
    launch_on_rows(_sum, into, into.shape[1], *given, into)


def etype_sums_back(
    offsets: Tensor, etypes: Tensor, rows: Tensor, scales: Tensor, grad: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradients of the rows and of the scales."""
    given = (tensor.contiguous() for tensor in (offsets, etypes, rows, scales, grad))
    of_rows, by_segment = rows.new_empty(rows.shape), rows.new_empty(rows.shape)
    launch_on_rows(_spread, rows, rows.shape[1], *given, len(grad), of_rows, by_segment)
    add_rows(of_scales := scales.new_zeros(scales.shape), etypes, by_segment)
    return of_rows, of_scales


@triton.jit
def _sum(
    offsets, etypes, rows, scales, into, width, count, WIDTH: tl.constexpr, AT_ONCE: tl.constexpr
):
    at, wanted = items(count, AT_ONCE)
    segment, stop = tl.load(offsets + at, wanted, 0), tl.load(offsets + at + 1, wanted, 0)
    sums = tl.zeros((AT_ONCE, WIDTH), tl.float32)
    while tl.max(stop - segment) > 0:
        there = segment < stop
        scale = load_rows(scales, tl.load(etypes + segment, there, 0), there, width, WIDTH)
        sums += scale * load_rows(rows, segment, there, width, WIDTH)
        segment += 1
    store_rows(into, at, wanted, sums, width, WIDTH)


@triton.jit
def _spread(
    offsets, etypes, rows, scales, grad, nodes, of_rows, by_segment, width, count,
    WIDTH: tl.constexpr, AT_ONCE: tl.constexpr,
):  # fmt: skip
    at, wanted = items(count, AT_ONCE)
    node = searchsorted((offsets, nodes + 1), at + 1) - 1
    incoming = load_rows(grad, node, wanted & (node < nodes), width, WIDTH)
    scale = load_rows(scales, tl.load(etypes + at, wanted, 0), wanted, width, WIDTH)
    own = load_rows(rows, at, wanted, width, WIDTH)
    store_rows(of_rows, at, wanted, incoming * scale, width, WIDTH)
    store_rows(by_segment, at, wanted, incoming * own, width, WIDTH)

"""Kernels that gather, sum and normalise rows. None uses atomics, so their sums have one order."""

import triton
import triton.language as tl
from torch import Tensor

from biggae.kernels import rows as on_host
from biggae.kernels.gpu.formulas import searchsorted
from biggae.kernels.gpu.launch import items, launch_on_rows, load_rows, store_rows
from biggae.kernels.sparse import Csr

TINY_NORM = tl.constexpr(on_host.TINY_NORM)
ENTRIES_AT_ONCE = tl.constexpr(8)


def parts_of(matrix: Csr) -> tuple[Tensor, ...]:
    return tuple(part.contiguous() for part in (matrix.offsets, matrix.columns, matrix.values))


def sum_rows(matrix: Csr, dense: Tensor, into: Tensor, add: bool) -> Tensor:
    given = parts_of(matrix), dense.contiguous(), into, into if add else None
    launch_on_rows(_sum_rows, into, dense.shape[1], *given)
    return into


def add_rows(matrix: Tensor, rows: Tensor, values: Tensor) -> None:
    given = *rows.sort(stable=True), len(rows), values.contiguous(), matrix
    launch_on_rows(_add_rows, matrix, matrix.shape[1], *given)


def relax(matrix: Csr, table: Tensor, share: float, into: Tensor) -> None:
    launch_on_rows(_relax, into, table.shape[1], parts_of(matrix), table, share, into)


def normalise(h: Tensor, into: Tensor, factors: Tensor) -> None:
    launch_on_rows(_normalise, h, h.shape[1], h.contiguous(), into, factors)


def normalise_back(z: Tensor, factors: Tensor, grad: Tensor, into: Tensor) -> None:
    launch_on_rows(_normalise_back, z, z.shape[1], z, factors, grad.contiguous(), into)


def pair_dots(z: Tensor, src: Tensor, dst: Tensor) -> Tensor:
    into, given = z.new_empty(len(src)), (tensor.contiguous() for tensor in (z, src, dst))
    launch_on_rows(_pair_dots, into, z.shape[1], *given, into)
    return into


@triton.jit
def _sums(first, stop, columns, values, dense, width, WIDTH: tl.constexpr):
    """Of the rows of `dense` that each stretch of entries names."""
    sums, across = tl.zeros((first.shape[0], WIDTH), tl.float32), tl.arange(0, WIDTH)[None, None, :]
    entries = first[:, None] + tl.arange(0, ENTRIES_AT_ONCE)[None, :]
    left = tl.max(stop - first)
    while left > 0:
        wanted = entries < stop[:, None]
        cells = dense + tl.load(columns + entries, wanted, 0)[:, :, None] * width + across
        terms = tl.load(cells, wanted[:, :, None] & (across < width), 0.0).to(tl.float32)
        if values is not None:
            terms *= tl.load(values + entries, wanted, 0.0)[:, :, None]
        sums += tl.sum(terms, 1)
        entries, left = entries + ENTRIES_AT_ONCE, left - ENTRIES_AT_ONCE
    return sums


@triton.jit
def product_rows(matrix, at, wanted, dense, width, WIDTH: tl.constexpr):
    """Of `matrix @ dense`, and which of them have entries."""
    first, stop = tl.load(matrix[0] + at, wanted, 0), tl.load(matrix[0] + at + 1, wanted, 0)
    return _sums(first, stop, matrix[1], matrix[2], dense, width, WIDTH), first < stop


@triton.jit
def _factors(rows):
    return 1 / tl.maximum(tl.sqrt(tl.sum(rows * rows, 1)), TINY_NORM)


@triton.jit
def _sum_rows(matrix, dense, into, plus, width, count, WIDTH: tl.constexpr, AT_ONCE: tl.constexpr):
    at, wanted = items(count, AT_ONCE)
    sums, _ = product_rows(matrix, at, wanted, dense, width, WIDTH)
    if plus is not None:
        sums += load_rows(plus, at, wanted, width, WIDTH)
    store_rows(into, at, wanted, sums, width, WIDTH)


@triton.jit
def _add_rows(
    rows, order, added, dense, into, width, count, WIDTH: tl.constexpr, AT_ONCE: tl.constexpr
):
    at, wanted = items(count, AT_ONCE)
    first, stop = searchsorted((rows, added), at), searchsorted((rows, added), at + 1)
    wanted &= first < stop
    sums = _sums(first, stop, order, None, dense, width, WIDTH)
    sums += load_rows(into, at, wanted, width, WIDTH)
    store_rows(into, at, wanted, sums, width, WIDTH)


@triton.jit
def _relax(matrix, table, share, into, width, count, WIDTH: tl.constexpr, AT_ONCE: tl.constexpr):
    at, wanted = items(count, AT_ONCE)
    aims, _ = product_rows(matrix, at, wanted, table, width, WIDTH)
    nodes = tl.load(matrix[1] + tl.load(matrix[0] + at, wanted, 0), wanted, 0)
    own = load_rows(table, nodes, wanted, width, WIDTH)
    moved = own + share * (aims * _factors(aims)[:, None] - own)
    store_rows(into, at, wanted, moved * _factors(moved)[:, None], width, WIDTH)


@triton.jit
def _normalise(h, into, factors, width, count, WIDTH: tl.constexpr, AT_ONCE: tl.constexpr):
    at, wanted = items(count, AT_ONCE)
    rows = load_rows(h, at, wanted, width, WIDTH)
    factor = _factors(rows)
    tl.store(factors + at, factor, wanted)
    store_rows(into, at, wanted, rows * factor[:, None], width, WIDTH)


@triton.jit
def _normalise_back(
    z, factors, grad, into, width, count, WIDTH: tl.constexpr, AT_ONCE: tl.constexpr
):
    at, wanted = items(count, AT_ONCE)
    rows = load_rows(z, at, wanted, width, WIDTH)
    incoming = load_rows(grad, at, wanted, width, WIDTH)
    across = incoming - rows * tl.sum(rows * incoming, 1)[:, None]
    store_rows(into, at, wanted, across * tl.load(factors + at, wanted, 0.0)[:, None], width, WIDTH)


@triton.jit
def _pair_dots(z, src, dst, into, width, count, WIDTH: tl.constexpr, AT_ONCE: tl.constexpr):
    at, wanted = items(count, AT_ONCE)
    first = load_rows(z, tl.load(src + at, wanted, 0), wanted, width, WIDTH)
    second = load_rows(z, tl.load(dst + at, wanted, 0), wanted, width, WIDTH)
    tl.store(into + at, tl.sum(first * second, 1), wanted)

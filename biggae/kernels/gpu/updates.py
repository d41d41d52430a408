"""Kernels that sum a row's gradient and apply it at once. They pass over rows with no entries."""

import triton
import triton.language as tl
from torch import Tensor

from biggae.kernels import updates as on_host
from biggae.kernels.gpu.launch import items, launch_on_rows, load_rows, store_rows
from biggae.kernels.gpu.rows import parts_of, product_rows
from biggae.kernels.sparse import Csr

BETA1, BETA2, EPSILON = map(tl.constexpr, (on_host.BETA1, on_host.BETA2, on_host.EPSILON))


def adagrad(rows: Tensor, matrix: Csr, grad: Tensor, *state: Tensor | float) -> None:
    launch_on_rows(_adagrad, rows, grad.shape[1], parts_of(matrix), rows, grad.contiguous(), *state)


def adam(rows: Tensor, matrix: Csr, grad: Tensor, *state: Tensor) -> None:
    launch_on_rows(_adam, rows, grad.shape[1], parts_of(matrix), rows, grad.contiguous(), *state)


@triton.jit
def _adagrad(
    matrix, rows, grad, table, squares, lr, floor, width, count,
    WIDTH: tl.constexpr, AT_ONCE: tl.constexpr,
):  # fmt: skip
    at, wanted = items(count, AT_ONCE)
    summed, wanted = product_rows(matrix, at, wanted, grad, width, WIDTH)
    row = tl.load(rows + at, wanted, 0)
    total = tl.load(squares + row, wanted, 0.0) + tl.sum(summed * summed, 1)
    moved = load_rows(table, row, wanted, width, WIDTH)
    moved -= summed * (lr / tl.sqrt(total + floor))[:, None]
    store_rows(table, row, wanted, moved, width, WIDTH)
    tl.store(squares + row, total, wanted)


@triton.jit
def _adam(
    matrix, rows, grad, table, means, squares, size, width, count,
    WIDTH: tl.constexpr, AT_ONCE: tl.constexpr,
):  # fmt: skip
    at, wanted = items(count, AT_ONCE)
    summed, wanted = product_rows(matrix, at, wanted, grad, width, WIDTH)
    row = tl.load(rows + at, wanted, 0)
    mean = load_rows(means, row, wanted, width, WIDTH) * BETA1 + summed * (1 - BETA1)
    square = load_rows(squares, row, wanted, width, WIDTH) * BETA2 + summed * summed * (1 - BETA2)
    moved = load_rows(table, row, wanted, width, WIDTH)
    moved -= mean * tl.load(size) / (tl.sqrt(square) + EPSILON)
    store_rows(means, row, wanted, mean, width, WIDTH)
    store_rows(squares, row, wanted, square, width, WIDTH)
    store_rows(table, row, wanted, moved, width, WIDTH)

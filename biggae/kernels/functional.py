"""Operations with their gradients. Each docstring is the plain torch that tests hold it to.

None adds floats in an order that depends on timing, so a seed gives the same bytes. None writes to
an input, to a gradient that it is handed, or to what it saved: other operations may share them.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.nn.functional import normalize

from biggae.kernels import rows as kernels
from biggae.kernels.compiled import arrays, compiles
from biggae.kernels.features import FeatureRows, SparseRows
from biggae.kernels.rows import TINY_NORM
from biggae.kernels.sparse import Csr, Groups, fetch, offsets_of, take
from biggae.kernels.threads import by_threads, in_threads

TILE_ROWS = 2048


@dataclass(frozen=True)
class Pairs:
    """Edges between rows of the encoder's output."""

    src: Tensor
    dst: Tensor
    weights: Tensor | None
    rows: Tensor  # those that are an end, sorted
    # The edges' ends, grouped by their row of z, in CSR form.
    offsets: Tensor
    ends: Tensor  # each one's place in cat([src, dst])
    others: Tensor  # the row at the other end of its edge

    @classmethod
    def of(cls, src: Tensor, dst: Tensor, weights: Tensor | None, rows: int) -> "Pairs":
        ends = Groups.of(torch.cat([src, dst]))
        counts = torch.zeros(rows + 1, dtype=torch.int64, device=src.device)
        offsets = counts.scatter_(0, ends.distinct + 1, ends.offsets.diff()).cumsum(0)
        others = take(torch.cat([dst, src]), ends.order)
        return cls(src, dst, weights, ends.distinct, offsets, ends.order, others)

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.src, self.dst))

    def gradient(self, grad: Tensor) -> Csr:
        """The matrix that takes z to its gradient, from that of the edges' inner products."""
        return Csr(self.offsets, self.others, take(grad.repeat(2), self.ends))


def sparse_product(
    matrix: Csr, transposed: Csr | None, h: Tensor, plus: Tensor | None = None
) -> Tensor:
    """`dense(matrix) @ h + plus`"""
    return _SparseProduct.apply(h, plus, matrix, transposed)


def dense_product(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight`, for many rows"""
    return _DenseProduct.apply(x, weight) if compiles(x) else (x @ weight).float()


def project(x: FeatureRows, weight: Tensor) -> Tensor:
    """`dense(x) @ weight`"""
    if isinstance(x, Tensor):
        return dense_product(x, weight)
    assert isinstance(x, SparseRows)
    product = sparse_product(x.matrix, x.transposed, weight)
    return product if x.chosen is None else distinct_rows(product, x.chosen)


def distinct_rows(h: Tensor, rows: Tensor) -> Tensor:
    """`h[rows]`, for sorted rows that do not repeat"""
    return h if len(rows) == len(h) else _DistinctRows.apply(h, rows)


def unit(h: Tensor) -> Tensor:
    """`normalize(h, eps=TINY_NORM)`"""
    return _Unit.apply(h.float()) if compiles(h) else normalize(h.float(), eps=TINY_NORM)


def pair_scores(z: Tensor, pairs: Pairs, pool: Tensor) -> tuple[Tensor, Tensor]:
    """`(z[pairs.src] * z[pairs.dst]).sum(1), z[pool]`, whose gradients fill one matrix"""
    return _PairScores.apply(z.float(), pairs, pool)


def product_type() -> torch.dtype:
    """What kernels multiply matrices in. They sum in float32 either way."""
    return torch.bfloat16 if torch.is_autocast_enabled("cpu") else torch.float32


def padded(rows: int, width: int, dtype: torch.dtype) -> Tensor:
    """Room for these rows, then rows of zeros. oneDNN compiles a product for each new shape."""
    matrix = torch.empty(rows + -rows % 64, width, dtype=dtype)
    arrays(matrix)[0][rows:] = 0
    return matrix


def tile_of(rows: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype == rows.dtype:
        return rows.detach()
    tile = padded(len(rows), rows.shape[1], dtype)
    tile[: len(rows)] = rows
    return tile


def summed(parts: list[Tensor]) -> Tensor:
    return torch.stack(parts).sum(dim=0, dtype=torch.float32)


class _SparseProduct(Function):
    @staticmethod
    def forward(
        ctx: Any, dense: Tensor, plus: Tensor | None, matrix: Csr, transposed: Csr | None
    ) -> Tensor:
        ctx.transposed = transposed
        if plus is None:
            return matrix @ dense
        return matrix.times(dense, plus.clone(memory_format=torch.contiguous_format), add=True)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.transposed @ grads[0], grads[0] if ctx.needs_input_grad[1] else None, None, None


class _DenseProduct(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        result, ctx.weight = x.new_empty(len(x), weight.shape[1]), weight.to(product_type())

        def tile(at: slice) -> Tensor:
            rows = tile_of(x[at], ctx.weight.dtype)
            result[at] = (rows @ ctx.weight)[: at.stop - at.start]
            return rows

        ctx.tiles = in_threads(tile, len(x), TILE_ROWS)
        ctx.save_for_backward(x, weight)  # so that a write to either is noticed
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        grad, weight, _ = grads[0], ctx.weight, ctx.saved_tensors
        of_x = grad.new_empty(len(grad), len(weight)) if ctx.needs_input_grad[0] else None

        def tile(at: slice) -> Tensor:
            incoming = tile_of(grad[at], weight.dtype)
            if of_x is not None:
                of_x[at] = (incoming @ weight.T)[: at.stop - at.start]
            return ctx.tiles[at.start // TILE_ROWS].T @ incoming

        return of_x, summed(in_threads(tile, len(grad), TILE_ROWS))


class _DistinctRows(Function):
    @staticmethod
    def forward(ctx: Any, h: Tensor, rows: Tensor) -> Tensor:
        ctx.height, ctx.rows = len(h), rows
        return fetch(h, rows)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        chosen = ctx.rows.new_zeros(ctx.height).index_fill_(0, ctx.rows, 1)
        each = Csr.selecting(ctx.rows)
        return Csr(offsets_of(chosen), each.offsets[:-1], each.values) @ grads[0], None


class _Unit(Function):
    @staticmethod
    def forward(ctx: Any, h: Tensor) -> Tensor:
        z, factors = torch.empty(h.shape), torch.empty(len(h))
        by_rows(kernels.normalise, h, z, factors)
        ctx.save_for_backward(z, factors)
        return z

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        result = torch.empty(grads[0].shape)
        by_rows(kernels.normalise_back, *ctx.saved_tensors, grads[0], result)
        return result


class _PairScores(Function):
    @staticmethod
    def forward(ctx: Any, z: Tensor, pairs: Pairs, pool: Tensor) -> tuple[Tensor, Tensor]:
        ctx.pairs, ctx.pool = pairs, pool
        ctx.save_for_backward(z)
        if not compiles(z):
            return take(z, pairs.src).mul_(take(z, pairs.dst)).sum(dim=1), take(z, pool)
        scores = torch.empty(len(pairs.src))
        kernels.pair_dots(*arrays(z, pairs.src, pairs.dst, scores))
        return scores, take(z, pool)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        of_z = ctx.pairs.gradient(grads[0]) @ ctx.saved_tensors[0]
        return of_z.index_add_(0, ctx.pool, grads[1]), None, None


def by_rows(kernel: Any, *tensors: Tensor) -> None:
    """Run a kernel whose arguments all have a row per node."""
    given = arrays(*tensors)
    by_threads(lambda at: kernel(*(array[at] for array in given)), len(given[0]), TILE_ROWS)

"""Operations with their gradients. Each docstring is the plain torch that tests hold it to.

None adds floats in an order that depends on timing, so a seed gives the same bytes. None writes to
an input, to a gradient that it is handed, or to what it saved: other operations may share them.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor, where
from torch.autograd import Function
from torch.nn.functional import normalize

from biggae.io.spill import chunks
from biggae.kernels import rows as kernels
from biggae.kernels.compiled import arrays, compiles, triton_for
from biggae.kernels.features import FeatureRows, SparseRows
from biggae.kernels.formulas import formula, take
from biggae.kernels.groups import Groups
from biggae.kernels.products import product
from biggae.kernels.rows import TINY_NORM
from biggae.kernels.searching import starts_in
from biggae.kernels.sparse import Csr, add_rows, fetch, put
from biggae.kernels.threads import by_threads, in_threads

TILE_ROWS = 2048
GPU_TILE_NUMBERS = 1 << 24
THIN_WEIGHTS = 1 << 13  # up to here, rounding the rows to bfloat16 costs more than it saves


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
    padded: bool  # whether its shapes are fixed, so that a row is in `rows` once for each end

    @classmethod
    def of(
        cls, src: Tensor, dst: Tensor, weights: Tensor | None, rows: int, padded: bool = False
    ) -> "Pairs":
        both = torch.cat([src, dst])
        if padded:
            ends, order = both.sort(stable=True)
            offsets = starts_in(range(rows + 1), ends)
        else:
            groups = Groups.of(both)
            ends, order = groups.distinct, groups.order
            counts = both.new_zeros(rows + 1).scatter_(0, ends + 1, groups.offsets.diff())
            offsets = counts.cumsum(0)
        others = _other_ends(order, both, len(src))
        return cls(src, dst, weights, ends, offsets, order, others, padded)

    def among_the_same_rows(self, src: Tensor, dst: Tensor) -> "Pairs":
        return Pairs.of(src, dst, None, len(self.offsets) - 1, self.padded)

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.src, self.dst))

    def gradient(self, grad: Tensor) -> Csr:
        """The matrix that takes z to its gradient, from that of the edges' inner products."""
        return Csr(self.offsets, self.others, take(grad.repeat(2), self.ends))


@formula(torch.int64)
def _other_ends(end: Tensor, both: Tensor, edges: int) -> Tensor:
    return take(both, where(end < edges, end + edges, end - edges))


def sparse_product(
    matrix: Csr, transposed: Csr | None, h: Tensor, plus: Tensor | None = None
) -> Tensor:
    """`dense(matrix) @ h + plus`"""
    return _SparseProduct.apply(h, plus, matrix, transposed)


def dense_product(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight`, for many rows"""
    return dense_products(x, weight)[0]


def dense_products(x: Tensor, *weights: Tensor) -> Sequence[Tensor]:
    """`[x @ weight for weight in weights]`, in one pass over x"""
    return _DenseProducts.apply(x, *weights) if compiles(x) else [(x @ w).float() for w in weights]


def project(x: FeatureRows, weight: Tensor) -> Tensor:
    """`dense(x) @ weight`"""
    if isinstance(x, Tensor):
        return dense_product(x, weight)
    assert isinstance(x, SparseRows)
    mapped = sparse_product(x.matrix, x.transposed, weight)
    return mapped if x.chosen is None else distinct_rows(mapped, x.chosen)


def distinct_rows(h: Tensor, rows: Tensor) -> Tensor:
    """`h[rows]`, for sorted rows that repeat only as padding"""
    return h if len(rows) == len(h) else _DistinctRows.apply(h, rows)


def unit(h: Tensor) -> Tensor:
    """`normalize(h, eps=TINY_NORM)`"""
    fused = compiles(h) or triton_for(h)
    return _Unit.apply(h.float()) if fused else normalize(h.float(), eps=TINY_NORM)


def in_two_roles(past: Tensor, own: Tensor, width: int) -> Tensor:
    """`[unit(past) | unit(own).flip(1)] / √2`, with a zero in the middle if the width is odd"""
    middle = past.new_zeros(len(past), width - 2 * past.shape[1])
    return torch.cat([unit(past), middle, unit(own).flip(1)], dim=1) * 0.5**0.5


def pair_scores(z: Tensor, pairs: Pairs, *row_sets: Tensor) -> tuple[Tensor, ...]:
    """`(z[pairs.src] * z[pairs.dst]).sum(1), *(z[rows] for rows in row_sets)`

    Their gradients fill one matrix.
    """
    return _PairScores.apply(z.float(), pairs, row_sets)


def product_type() -> torch.dtype:
    """What kernels multiply matrices in. They sum in float32 either way."""
    return torch.bfloat16 if torch.is_autocast_enabled("cpu") else torch.float32


def tile_of(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """In another precision they get rows of zeros: oneDNN compiles a product for each new shape."""
    if dtype == rows.dtype:
        return rows.detach()
    tile = torch.empty(len(rows) + -len(rows) % 64, rows.shape[1], dtype=dtype)
    tile[: len(rows)], tile[len(rows) :] = rows, 0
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


class _DenseProducts(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(x, *weights)  # so that a write to any is noticed
        dtype = product_type() if sum(map(Tensor.numel, weights)) > THIN_WEIGHTS else torch.float32
        ctx.weights = [weight.to(dtype) for weight in weights]
        results = tuple(x.new_empty(len(x), weight.shape[1]) for weight in weights)

        def tile(at: slice) -> Tensor:
            rows = tile_of(x[at], dtype)
            for weight, result in zip(ctx.weights, results, strict=True):
                product(rows, weight, result[at])
            return rows

        ctx.tiles = in_threads(tile, len(x), TILE_ROWS)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, weights = ctx.saved_tensors[0], _side_by_side(ctx.weights)
        of_x = x.new_empty(x.shape) if ctx.needs_input_grad[0] else None

        def tile(at: slice) -> Tensor:
            incoming = tile_of(_side_by_side([grad[at] for grad in grads]), weights.dtype)
            if of_x is not None:
                product(incoming, weights.T, of_x[at])
            return product(ctx.tiles[at.start // TILE_ROWS].T, incoming)

        of_weights = summed(in_threads(tile, len(x), TILE_ROWS))
        return of_x, *of_weights.split([grad.shape[1] for grad in grads], dim=1)


def _side_by_side(matrices: list[Tensor]) -> Tensor:
    """One alone is not copied."""
    return reduce(lambda left, right: torch.hstack([left, right]), matrices)


class _DistinctRows(Function):
    @staticmethod
    def forward(ctx: Any, h: Tensor, rows: Tensor) -> Tensor:
        ctx.height, ctx.rows = len(h), rows
        return fetch(h, rows)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        of_h = grads[0].new_zeros(ctx.height, grads[0].shape[1])
        (put if compiles(of_h) else add_rows)(of_h, ctx.rows, grads[0])
        return of_h, None


class _Unit(Function):
    @staticmethod
    def forward(ctx: Any, h: Tensor) -> Tensor:
        z, factors = h.new_empty(h.shape), h.new_empty(len(h))
        gpu = triton_for(h)
        (gpu.normalise if gpu else partial(by_rows, kernels.normalise))(h, z, factors)
        ctx.save_for_backward(z, factors)
        return z

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        result, gpu = grads[0].new_empty(grads[0].shape), triton_for(grads[0])
        back = gpu.normalise_back if gpu else partial(by_rows, kernels.normalise_back)
        back(*ctx.saved_tensors, grads[0], result)
        return result


class _PairScores(Function):
    @staticmethod
    def forward(ctx: Any, z: Tensor, pairs: Pairs, row_sets: list[Tensor]) -> tuple[Tensor, ...]:
        ctx.pairs, ctx.row_sets = pairs, row_sets
        ctx.save_for_backward(z)
        if compiles(z):
            scores = torch.empty(len(pairs.src))
            by_rows(partial(kernels.pair_dots, *arrays(z)), pairs.src, pairs.dst, scores)
        elif gpu := triton_for(z):
            scores = gpu.pair_dots(z, pairs.src, pairs.dst)
        else:
            scores = take(z, pairs.src).mul_(take(z, pairs.dst)).sum(dim=1)
        return scores, *(fetch(z, rows) for rows in row_sets)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        of_z = ctx.pairs.gradient(grads[0]) @ ctx.saved_tensors[0]
        for rows, grad in zip(ctx.row_sets, grads[1:], strict=True):
            add_rows(of_z, rows, grad)
        return of_z, None, None


def in_tiles(work: Callable[[slice], None], count: int, like: Tensor) -> None:
    """`work` on chunks of so many rows: small ones in the host's threads, large ones on a GPU."""
    if compiles(like):
        in_threads(work, count, TILE_ROWS)
    else:
        for at in chunks(count, GPU_TILE_NUMBERS // like.shape[1]):
            work(at)


def by_rows(kernel: Any, *tensors: Tensor) -> None:
    """Run a kernel whose arguments all have a row per node."""
    given = arrays(*tensors)
    by_threads(lambda at: kernel(*(array[at] for array in given)), len(given[0]), TILE_ROWS)

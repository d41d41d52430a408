"""Fused operations with their gradients. Each docstring is the plain torch that tests hold it to.

None adds floats in an order that depends on timing, so a seed gives the same bytes.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from biggae.ops.features import FeatureRows
from biggae.ops.sparse import Csr, Groups, take

TINY_NORM = 1e-6


@dataclass(frozen=True)
class Pairs:
    """Edges between rows of the encoder's output."""

    src: Tensor
    dst: Tensor
    weights: Tensor | None
    # Row r is an end of `edges[offsets[r]:offsets[r + 1]]`, whose other ends are `others`.
    offsets: Tensor
    edges: Tensor
    others: Tensor

    @classmethod
    def of(cls, src: Tensor, dst: Tensor, weights: Tensor | None, rows: int) -> "Pairs":
        ends = Groups.of(torch.cat([src, dst]))
        counts = torch.zeros(rows + 1, dtype=torch.int64, device=src.device)
        offsets = counts.scatter_(0, ends.distinct + 1, ends.offsets.diff()).cumsum(0)
        others = take(torch.cat([dst, src]), ends.order)
        return cls(src, dst, weights, offsets, ends.order % len(src), others)


def sparse_product(matrix: Csr, transposed: Csr | None, h: Tensor) -> Tensor:
    """`dense(matrix) @ h`"""
    return _SparseProduct.apply(h, matrix, transposed)


def project(x: FeatureRows, weight: Tensor) -> Tensor:
    """`dense(x) @ weight`"""
    if isinstance(x, Tensor):
        return x @ weight
    product = sparse_product(x.matrix, x.transposed, weight)
    return product if x.chosen is None else distinct_rows(product, x.chosen)


def distinct_rows(h: Tensor, rows: Tensor) -> Tensor:
    """`h[rows]`, for sorted rows that do not repeat"""
    return h if len(rows) == len(h) else _DistinctRows.apply(h, rows)


def rectified(h: Tensor) -> Tensor:
    """`relu(h)`, overwriting `h` and its gradient"""
    return _Rectified.apply(h.float())


def unit(h: Tensor) -> Tensor:
    """`normalize(h, eps=TINY_NORM)`"""
    return _Unit.apply(h.float())


def pair_scores(z: Tensor, pairs: Pairs) -> Tensor:
    """`(z[pairs.src] * z[pairs.dst]).sum(1)`"""
    return _PairScores.apply(z.float(), pairs)


def pool_mass(z: Tensor, pool: Tensor, weights: Tensor, own_rows: Tensor | None) -> Tensor:
    """`exp(z @ pool.T) @ weights`, less the terms (own_rows[j], j). The scores must be bounded."""
    return _PoolMass.apply(z, pool, weights, own_rows)


class _SparseProduct(Function):
    @staticmethod
    def forward(ctx: Any, dense: Tensor, matrix: Csr, transposed: Csr | None) -> Tensor:
        ctx.transposed = transposed
        return matrix @ dense

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.transposed @ grads[0], None, None


class _Rectified(Function):
    @staticmethod
    def forward(ctx: Any, h: Tensor) -> Tensor:
        ctx.mark_dirty(h.relu_())
        ctx.save_for_backward(h)
        return h

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        grad, (h,) = grads[0], ctx.saved_tensors
        return torch.ops.aten.threshold_backward(grad, h, 0, grad_input=grad)


class _DistinctRows(Function):
    @staticmethod
    def forward(ctx: Any, h: Tensor, rows: Tensor) -> Tensor:
        ctx.shape, ctx.rows = h.shape, rows
        return take(h, rows)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return grads[0].new_zeros(ctx.shape).index_copy_(0, ctx.rows, grads[0]), None


class _Unit(Function):
    @staticmethod
    def forward(ctx: Any, h: Tensor) -> Tensor:
        inverse = (
            torch.linalg.vector_norm(h, dim=1, keepdim=True).clamp_(min=TINY_NORM).reciprocal_()
        )
        z = h * inverse
        ctx.save_for_backward(z, inverse)
        return z

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        (z, inverse), grad = ctx.saved_tensors, grads[0]
        result = grad * z
        along = result.sum(dim=1, keepdim=True)
        return torch.addcmul(grad, z, along, value=-1, out=result).mul_(inverse)


class _PairScores(Function):
    @staticmethod
    def forward(ctx: Any, z: Tensor, pairs: Pairs) -> Tensor:
        ctx.pairs = pairs
        ctx.save_for_backward(z)
        return take(z, pairs.src).mul_(take(z, pairs.dst)).sum(dim=1)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        pairs, (z,) = ctx.pairs, ctx.saved_tensors
        return Csr(pairs.offsets, pairs.others, take(grads[0], pairs.edges)) @ z, None


class _PoolMass(Function):
    @staticmethod
    def forward(ctx: Any, z: Tensor, pool: Tensor, weights: Tensor, own: Tensor | None) -> Tensor:
        with torch.autocast(z.device.type, enabled=False):  # exp would magnify bfloat16's error
            terms = (z @ pool.T).exp_()
            if own is not None:
                terms.scatter_(0, own[None], 0)
            ctx.save_for_backward(z, pool, weights, terms)
            return terms @ weights

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        z, pool, weights, terms = ctx.saved_tensors
        grad, weights = grads[0][:, None], weights[:, None]
        return (terms @ (pool * weights)).mul_(grad), (terms.T @ (z * grad)) * weights, None, None

"""Fused operations with their gradients. Each docstring is the plain torch that tests hold it to.

None adds floats in an order that depends on timing, so a seed gives the same bytes.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from biggae.ops.sparse import Csr, take
from biggae.sampling.batches import Pairs
from biggae.sampling.blocks import Block
from biggae.sampling.features import FeatureRows

TINY_NORM = 1e-6


def aggregate(block: Block, h: Tensor) -> Tensor:
    """`dense(block.matrix) @ h`"""
    return _SparseProduct.apply(h, block.matrix, block.transposed)


def project(x: FeatureRows, weight: Tensor) -> Tensor:
    """`dense(x) @ weight`"""
    if isinstance(x, Tensor):
        return x @ weight
    product = _SparseProduct.apply(weight, x.matrix, x.transposed)
    return product if x.chosen is None else distinct_rows(product, x.chosen)


def distinct_rows(h: Tensor, rows: Tensor) -> Tensor:
    """`h[rows]`, for sorted rows that do not repeat"""
    return h if len(rows) == len(h) else _DistinctRows.apply(h, rows)


def rectified_aggregate(block: Block, h: Tensor) -> Tensor:
    """`dense(block.matrix) @ relu(h)`, overwriting `h`"""
    return _RectifiedProduct.apply(h.float(), block)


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


class _RectifiedProduct(Function):
    @staticmethod
    def forward(ctx: Any, h: Tensor, block: Block) -> Tensor:
        ctx.transposed, ctx.rectified = block.transposed, h.detach().relu_()
        return block.matrix @ ctx.rectified

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        grad = ctx.transposed @ grads[0]
        return torch.ops.aten.threshold_backward(grad, ctx.rectified, 0, grad_input=grad), None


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

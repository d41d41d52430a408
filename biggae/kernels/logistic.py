"""Cross-entropy of logits that count as edges, as non-edges, or in part as both."""

from typing import Any

import torch
from torch import Tensor, clamp_min
from torch.autograd import Function
from torch.nn.functional import softplus

from biggae.kernels.compiled import triton_for
from biggae.kernels.formulas import formula, take


def cross_entropy(
    logits: Tensor, as_edge: float = 0.0, as_non_edge: float = 0.0, weights: Tensor | None = None
) -> Tensor:
    """The mean of as_edge·weights·softplus(−logits) + as_non_edge·softplus(logits)."""
    logits = logits.float().flatten()
    if triton_for(logits):
        shares = as_edge / len(logits), as_non_edge / len(logits)
        return _CrossEntropy.apply(logits, weights, *shares)
    terms = [as_non_edge * softplus(logits).mean()] if as_non_edge else []
    if as_edge:
        losses = softplus(-logits)
        terms.append(as_edge * (losses if weights is None else losses * weights).mean())
    return sum(terms[1:], terms[0])


class _CrossEntropy(Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, *weighing: Any) -> Tensor:
        losses, ctx.slopes = _terms(range(len(logits)), logits, *weighing)
        return losses.sum()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.slopes * grads[0], None, None, None


@formula(torch.float32, torch.float32, each=2)
def _terms(
    at: Tensor, logit: Tensor, weights: Tensor | None, as_edge: float, as_non_edge: float
) -> tuple[Tensor, Tensor]:
    pull = as_edge if weights is None else as_edge * take(weights, at)
    smooth = (1 + (-logit.abs()).exp()).log()
    of_edge, of_non_edge = clamp_min(-logit, 0.0) + smooth, clamp_min(logit, 0.0) + smooth
    loss = pull * of_edge + as_non_edge * of_non_edge
    return loss, as_non_edge * (-of_edge).exp() - pull * (-of_non_edge).exp()

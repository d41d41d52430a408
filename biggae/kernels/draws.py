"""A variational model's draw, z = μ + σ·ε, with its gradient."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from biggae.kernels.compiled import Array, compiled, compiles
from biggae.kernels.functional import by_rows
from biggae.kernels.lanes import LANES, exp, filled, load, positive, relu, store, where
from biggae.kernels.sparse import take

MAX_LOGSTD = 10


def reparametrise(
    mu: Tensor, logstd: Tensor, noise: Tensor, pool: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """z, and the pool's rows of μ and log σ, whose gradients then need no matrix of their own."""
    if compiles(mu) and mu.dtype == logstd.dtype == torch.float32:
        return _Draw.apply(mu, logstd, noise, pool)
    return mu + logstd.clamp(max=MAX_LOGSTD).exp() * noise, take(mu, pool), take(logstd, pool)


class _Draw(Function):
    @staticmethod
    def forward(ctx: Any, mu: Tensor, logstd: Tensor, noise: Tensor, pool: Tensor) -> Any:
        z, ctx.slopes, ctx.pool = torch.empty(mu.shape), torch.empty(mu.shape), pool
        by_rows(_draw, mu, logstd, noise, z, ctx.slopes)
        return z, take(mu, pool), take(logstd, pool)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        of_logstd = (ctx.slopes * grads[0]).index_add_(0, ctx.pool, grads[2])
        return grads[0].index_add(0, ctx.pool, grads[1]), of_logstd, None, None


@compiled
def _draw(mu: Array, logstd: Array, noise: Array, z: Array, slopes: Array) -> None:
    for row in range(len(z)):
        for at in range(0, z.shape[1], LANES):
            room = filled(MAX_LOGSTD) - load(logstd[row], at)
            step = exp(filled(MAX_LOGSTD) - relu(room)) * load(noise[row], at)
            store(z[row], at, load(mu[row], at) + step)
            store(slopes[row], at, where(positive(room), step))

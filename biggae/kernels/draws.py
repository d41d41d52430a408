"""Random rows: a table's noise, and a variational model's z = μ + σ·ε with its gradient."""

from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import Function

from biggae.graph import mix
from biggae.kernels.compiled import Array, arrays, compiled, compiles
from biggae.kernels.functional import by_rows
from biggae.kernels.lanes import LANES, exp, filled, load, positive, relu, store, where
from biggae.kernels.sparse import take

MAX_LOGSTD = 10


def noise_of(nodes: Tensor, width: int, seed: int, bound: float) -> Tensor:
    """A row for each node, uniform within ±bound. It is the same whichever rank or thread asks."""
    key = mix(np.array([seed], np.uint64))
    noise, keys = torch.empty(len(nodes), width), mix(nodes.numpy().view(np.uint64) + key)
    _fill_uniform(keys, *arrays(noise), bound)
    return noise


_mix = compiled(mix)


@compiled
def _fill_uniform(keys: Array, into: Array, bound: float) -> None:
    for row, key in enumerate(keys):
        for column in range(into.shape[1]):
            bits = np.int32(_mix(key + np.uint64(column)) >> np.uint64(32))
            into[row, column] = np.float32(bits) * np.float32(bound / 2**31)


def normal_like(mu: Tensor) -> Tensor:
    """`torch.randn_like`, several times as fast. It draws among 2¹⁶ equally likely quantiles."""
    if not (compiles(mu) and mu.dtype == torch.float32):
        return torch.randn_like(mu)
    noise, starts = torch.empty(mu.shape), torch.arange(len(mu)) * mu.shape[1]
    by_rows(partial(_fill_from, _normal_quantiles()), starts + torch.randint(2**62, ()), noise)
    return noise


@cache
def _normal_quantiles() -> Array:
    return torch.special.ndtri((torch.arange(1 << 16) + 0.5).double() / (1 << 16)).float().numpy()


@compiled
def _fill_from(values: Array, keys: Array, into: Array) -> None:
    for row, key in enumerate(keys):
        for column in range(into.shape[1]):
            into[row, column] = values[_mix(np.uint64(key + column)) >> np.uint64(48)]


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

"""Random rows: a table's noise, and a variational model's z = μ + σ·ε with its gradient."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import Function

from biggae.graph import mix
from biggae.kernels.compiled import Array, arrays, compiled, compiles
from biggae.kernels.formulas import formula, take
from biggae.kernels.functional import by_rows
from biggae.kernels.hashing import FIRST, GOLDEN, SECOND
from biggae.kernels.lanes import LANES, exp, filled, load, positive, relu, store, where

MAX_LOGSTD = 10


def noise_of(nodes: Tensor, width: int, seed: int, bound: float) -> Tensor:
    """A row for each node, uniform within ±bound. It is the same whichever rank or thread asks."""
    key = mix(np.array([seed], np.uint64))
    if not compiles(nodes):
        signed = _signed_mix(nodes + int(key.view(np.int64)[0]))
        return _uniform(range(len(nodes) * width), signed, width, bound / 2**31).view(-1, width)
    noise, keys = torch.empty(len(nodes), width), mix(nodes.numpy().view(np.uint64) + key)
    _fill_uniform(keys, *arrays(noise), bound)
    return noise


def _signed_mix(x: Tensor) -> Tensor:
    """`mix`, on int64: torch has no arithmetic on uint64."""
    x = x + GOLDEN
    x = (x ^ x >> 30 & 0x3FFFFFFFF) * FIRST
    x = (x ^ x >> 27 & 0x1FFFFFFFFF) * SECOND
    return x ^ x >> 31 & 0x1FFFFFFFF


@formula(torch.float32)
def _uniform(at: Tensor, keys: Tensor, width: int, unit: float) -> Tensor:
    return (_signed_mix(take(keys, at // width) + at % width) >> 32) * unit


_mix = compiled(mix)


@compiled
def _fill_uniform(keys: Array, into: Array, bound: float) -> None:
    for row, key in enumerate(keys):
        for column in range(into.shape[1]):
            bits = np.int32(_mix(key + np.uint64(column)) >> np.uint64(32))
            into[row, column] = np.float32(bits) * np.float32(bound / 2**31)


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

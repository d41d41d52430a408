"""Losses over an edge batch and its pools of negatives."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import softplus

from biggae.ops.kernels import pair_scores, pool_mass
from biggae.ops.sparse import take
from biggae.sampling.batches import Batch

MAX_LOGSTD = 10


def reconstruction_loss(
    z: Tensor, batch: Batch, sizes: Sequence[int], nonzeros: int, mu: Tensor | None = None
) -> Tensor:
    """An unbiased estimate of the paper's loss over all pairs.

    With P the non-zeros of A, diagonal included, and m = `nonzeros` twice the training edges:

        Σ_P w·softplus(−s) / 2m  +  Σ_{not P} softplus(s) / 2(N² − m)

    With two sides, only pairs across them count, so there is no diagonal. Pass `mu` where z is a
    draw around it.
    """
    scores = pair_scores(z, batch.pairs)
    first, second = _pools_of(z, batch)
    any_pair = softplus((first @ second.T).float()).mean()
    if mu is not None:
        # The ε of these few nodes would drown the gradient; the mirrored draw μ − σ·ε cancels it.
        first_mu, second_mu = _pools_of(mu, batch)
        mirrored = (2 * first_mu - first) @ (2 * second_mu - second).T
        any_pair = (any_pair + softplus(mirrored.float()).mean()) / 2
    all_pairs = sizes[0] * sizes[-1] * len(sizes)
    edges = _weighted_mean(softplus(-scores), batch.pairs.weights) / 2
    others = all_pairs * any_pair - nonzeros * softplus(scores).mean()
    if len(sizes) == 1:
        diagonal = torch.cat([first, second]).square().sum(dim=1)
        edges = edges + sizes[0] / (2 * nonzeros) * softplus(-diagonal).mean()
        others = others - sizes[0] * softplus(diagonal).mean()
    return edges + others / (2 * max(all_pairs - nonzeros, 1))


def softmax_loss(z: Tensor, prior: Tensor, batch: Batch, temperature: float) -> Tensor:
    """Each end of an edge must pick the other out of the pool, by zᵢ·zⱼ/temperature + priorⱼ."""

    def mass(rows: slice, side: int, own_rows: Tensor | None) -> Tensor:
        pool = batch.pools[side]
        weights = take(prior, pool).exp() * (batch.pool_weights[side] if batch.pool_weights else 1)
        return pool_mass(z[rows], take(z, pool) / temperature, weights, own_rows)

    pairs, pools, split = batch.pairs, batch.pools, batch.src_rows
    if len(pools) == 1:
        masses = mass(slice(None), 0, pools[0])
    else:
        masses = torch.cat([mass(slice(split), 1, None), mass(slice(split, None), 0, None)])
    negatives = masses.clamp(min=1e-30).log()
    scores = pair_scores(z, pairs) / temperature
    both_ways = sum(
        softplus(take(negatives, chooser) - scores - take(prior, chosen))
        for chooser, chosen in ((pairs.src, pairs.dst), (pairs.dst, pairs.src))
    )
    return _weighted_mean(torch.as_tensor(both_ways), pairs.weights) / 2


def noise_source(batch: Batch, device: torch.device) -> torch.Generator:
    return torch.Generator(device).manual_seed(batch.noise_seed)


def reparametrise(mu: Tensor, logstd: Tensor, generator: torch.Generator) -> Tensor:
    """z = μ + σ·ε"""
    noise = torch.randn(mu.shape, generator=generator, device=mu.device)
    return torch.addcmul(mu, logstd.clamp(max=MAX_LOGSTD).exp(), noise)


def kl_loss(mu: Tensor, logstd: Tensor, batch: Batch, sizes: Sequence[int]) -> Tensor:
    """(1/N)·meanᵢ KL(q(zᵢ) ‖ N(0, I)), over the pools, since the ends of edges favour hubs."""

    def divergence(mean: Tensor, log: Tensor, weights: Tensor | None) -> Tensor:
        log = log.clamp(max=MAX_LOGSTD)
        each = (mean.square() + (2 * log).exp() - 1 - 2 * log).sum(dim=1)
        return 0.5 * _weighted_mean(each, None if weights is None else weights / weights.mean())

    shares = sizes if len(sizes) == len(batch.pools) else [sizes[0] / 2] * 2
    weights: Sequence[Tensor | None] = batch.pool_weights or [None] * len(shares)
    by_pool = map(divergence, _pools_of(mu, batch), _pools_of(logstd, batch), weights)
    total = sum(share * value for share, value in zip(shares, by_pool, strict=True))
    return torch.as_tensor(total) / sum(sizes) ** 2


def _pools_of(matrix: Tensor, batch: Batch) -> Sequence[Tensor]:
    """Each pool's rows, in one gather, since every gather's backward fills a whole matrix."""
    return take(matrix, torch.cat(batch.pools)).split([len(pool) for pool in batch.pools])


def _weighted_mean(values: Tensor, weights: Tensor | None) -> Tensor:
    return (values if weights is None else values * weights).mean()

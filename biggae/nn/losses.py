"""Losses over an edge batch and its pools of negatives."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import softplus

from biggae.ops.draws import MAX_LOGSTD, draw
from biggae.ops.kernels import pair_scores
from biggae.ops.softmax import Choices, choice_loss
from biggae.ops.sparse import Csr, take
from biggae.sampling.batches import Batch


def reconstruction_loss(
    z: Tensor, batch: Batch, sizes: Sequence[int], nonzeros: int, mu: Tensor | None = None
) -> Tensor:
    """An unbiased estimate of the paper's loss over all pairs.

    With P the non-zeros of A, diagonal included, and m = `nonzeros` twice the training edges:

        Σ_P w·softplus(−s) / 2m  +  Σ_{not P} softplus(s) / 2(N² − m)

    With two sides, only pairs across them count, so there is no diagonal. Where z is a draw,
    `mu` has the pools' means.
    """
    scores, pooled = pair_scores(z, batch.pairs, torch.cat(batch.pools))
    first, second = pooled.split(list(map(len, batch.pools)))
    any_pair = softplus((first @ second.T).float()).mean()
    if mu is not None:
        # The ε of these few nodes would drown the gradient; the mirrored draw μ − σ·ε cancels it.
        first_mu, second_mu = mu.split(list(map(len, batch.pools)))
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
    pairs, pools, count = batch.pairs, batch.pools, 2 * len(batch.pairs.src)
    products, pooled = pair_scores(z, pairs, torch.cat(pools))
    scores = (products / temperature).repeat(2) + take(prior, torch.cat([pairs.dst, pairs.src]))
    shares = torch.ones_like(scores) if pairs.weights is None else pairs.weights.repeat(2)
    shares, losses = take(shares, pairs.ends) / count, []
    askers = z.split([batch.src_rows, len(z) - batch.src_rows]) if pools[1:] else [z]
    for side, vectors in enumerate(pooled.split(list(map(len, pools)))):
        pool, asking = pools[side], askers[-1 - side]
        first = batch.src_rows if pools[1:] and side == 0 else 0
        weights = take(prior, pool).exp() * (batch.pool_weights[side] if batch.pool_weights else 1)
        places, weights = merged(pool, weights, len(z))
        rows = slice(first, first + len(asking))
        targets = Csr(pairs.offsets[first : rows.stop + 1], pairs.ends, shares)
        choices = Choices(targets, torch.zeros_like(places[rows]), places[rows, None])
        losses.append(choice_loss(asking, vectors / temperature, weights[None], scores, choices))
    return torch.stack(losses).sum()


def merged(pool: Tensor, weights: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """Each row's one place in the pool, or -1, and weights that are 0 at its other places."""
    order = torch.arange(len(pool), device=pool.device)
    places = pool.new_full((rows,), -1).scatter_reduce_(0, pool, order, "amax")
    return places, torch.zeros_like(weights).index_add_(0, take(places, pool), weights)


def noise_source(batch: Batch, device: torch.device) -> torch.Generator:
    return torch.Generator(device).manual_seed(batch.noise_seed)


def reparametrised(
    mu: Tensor, logstd: Tensor, batch: Batch, sizes: Sequence[int], generator: torch.Generator
) -> tuple[Tensor, Tensor, Tensor]:
    """z = μ + σ·ε, the KL term, and the pools' rows of μ."""
    noise = torch.randn(mu.shape, generator=generator, device=mu.device)
    z, mu, logstd = draw(mu, logstd, noise, torch.cat(batch.pools))
    return z, _kl_loss(mu, logstd, batch, sizes), mu


def _kl_loss(mu: Tensor, logstd: Tensor, batch: Batch, sizes: Sequence[int]) -> Tensor:
    """(1/N)·meanᵢ KL(q(zᵢ) ‖ N(0, I)), over the pools, since the ends of edges favour hubs."""

    def divergence(mean: Tensor, log: Tensor, weights: Tensor | None) -> Tensor:
        log = log.clamp(max=MAX_LOGSTD)
        each = (mean.square() + (2 * log).exp() - 1 - 2 * log).sum(dim=1)
        return 0.5 * _weighted_mean(each, None if weights is None else weights / weights.mean())

    shares = sizes if len(sizes) == len(batch.pools) else [sizes[0] / 2] * 2
    weights: Sequence[Tensor | None] = batch.pool_weights or [None] * len(shares)
    lengths = list(map(len, batch.pools))
    by_pool = map(divergence, mu.split(lengths), logstd.split(lengths), weights)
    total = sum(share * value for share, value in zip(shares, by_pool, strict=True))
    return torch.as_tensor(total) / sum(sizes) ** 2


def _weighted_mean(values: Tensor, weights: Tensor | None) -> Tensor:
    return (values if weights is None else values * weights).mean()

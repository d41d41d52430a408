"""The sampled softmax, with its gradients made on the way: no queries × pool matrix is kept."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import Function
from torch.nn.functional import pad, softplus

from biggae.ops.compiled import arrays, compiled, compiles
from biggae.ops.kernels import product_type, summed, tile_of
from biggae.ops.lanes import LANES, dot, exp, load, scale_into, store
from biggae.ops.sparse import Csr, expand, take
from biggae.ops.threads import in_threads

TILE_TERMS = 1 << 18  # which stay in the cache from one product to the next
TINY_MASS = 1e-30


@dataclass(frozen=True)
class Choices:
    """Each query must pick its targets out of a pool."""

    targets: Csr  # a row per query. A column is a place among the scores; a value weighs that loss
    kinds: Tensor  # per query, its row of the pool's weights
    barred: Tensor  # per query, some places in the pool that it does not meet, or -1


def choice_loss(
    queries: Tensor, pool: Tensor, weights: Tensor, scores: Tensor, choices: Choices
) -> Tensor:
    """Σ softplus(log mass − score), where mass is Σⱼ weightsⱼ·exp(query·poolⱼ).

    The products must be bounded. Each score belongs to one target.
    """
    if compiles(queries):
        return _Softmax.apply(queries, pool, weights, scores, choices)
    terms = (queries @ pool.T).float().clamp(-60, 60).exp() * take(weights, choices.kinds)
    terms = pad(terms, (1, 0)).scatter(1, choices.barred + 1, 0)
    masses, targets = terms.sum(dim=1).clamp(min=TINY_MASS).log(), choices.targets
    offsets = targets.offsets
    _, rows, own = expand(offsets[:-1], offsets.diff())
    losses = softplus(take(masses, rows) - take(scores, take(targets.columns, own)))
    return (losses * take(targets.values, own)).sum()


class _Softmax(Function):
    @staticmethod
    def forward(
        ctx: Any, queries: Tensor, pool: Tensor, weights: Tensor, scores: Tensor, choices: Choices
    ) -> Tensor:
        pool, targets = pool.to(product_type()), choices.targets.in_parts()
        of_queries, of_scores = torch.empty(queries.shape), torch.zeros(len(scores))
        kinds, barred, *shared = arrays(choices.kinds, choices.barred, weights, scores, of_scores)
        learned, across = ctx.needs_input_grad[2], pool.T.contiguous()

        def tile(at: slice) -> tuple[float, Tensor, Tensor]:
            count = at.stop - at.start
            asking = tile_of(queries[at], pool.dtype)
            terms, own = asking @ across, kinds[at]
            # Only the rows of the weights that this tile's queries have.
            of_weights = torch.zeros(own.max() - own.min() + 1 if learned else 0, len(pool))
            room = arrays(terms, of_weights, torch.empty(len(pool) + 1))
            loss = _choose(targets(at), own, own.min(), barred[at], *shared, *room)
            of_queries[at] = (terms @ pool)[:count]
            return loss, asking.T @ terms, of_weights

        height = max(256, TILE_TERMS // len(pool) // 64 * 64)
        losses, of_pool, parts = zip(*in_threads(tile, len(queries), height), strict=True)
        of_weights = torch.zeros_like(weights)
        for start, part in zip(range(0, len(queries), height), parts, strict=True):
            of_weights[kinds[start : start + height].min() :][: len(part)] += part
        ctx.grads = of_queries, summed(list(of_pool)).T, of_weights, of_scores
        return torch.tensor(sum(losses), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return *(grad * grads[0] for grad in ctx.grads), None


@compiled
def _choose(
    targets: Any,
    kinds: np.ndarray,
    first_kind: int,
    barred: np.ndarray,
    weights: np.ndarray,
    scores: np.ndarray,
    of_scores: np.ndarray,
    terms: np.ndarray,
    of_weights: np.ndarray,
    spare: np.ndarray,
) -> float:
    """Returns the loss, and turns the products in `terms` into their gradient."""
    loss, powers = 0.0, spare[:-1]
    for row in range(len(kinds)):
        own = weights[kinds[row]]
        for at in range(0, len(powers), LANES):
            store(powers, at, exp(load(terms[row], at)))
        for place in barred[row]:
            spare[place] = 0
        mass, pull = max(dot(powers, own), TINY_MASS), 0.0
        for target in range(targets.offsets[row], targets.offsets[row + 1]):
            place, weight = targets.columns[target], targets.values[target]
            odds = mass * np.exp(-np.float64(scores[place]))
            loss += weight * np.log1p(odds)
            of_scores[place] = -weight * odds / (1 + odds)
            pull -= of_scores[place]
        scale_into(powers, powers, pull / mass)
        for at in range(0, len(powers), LANES):
            store(terms[row], at, load(powers, at) * load(own, at))
            if len(of_weights):
                sums = of_weights[kinds[row] - first_kind]
                store(sums, at, load(sums, at) + load(powers, at))
    return loss

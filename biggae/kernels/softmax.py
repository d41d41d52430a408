"""The sampled softmax, with its gradients made on the way: no queries × pool matrix is kept."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import Function
from torch.nn.functional import pad, softplus

from biggae.kernels.compiled import Array, arrays, compiled, compiles, triton_for
from biggae.kernels.formulas import take
from biggae.kernels.functional import product_type, summed, tile_of
from biggae.kernels.lanes import LANES, dot, exp, load, scale_into, store
from biggae.kernels.products import product
from biggae.kernels.sparse import Csr, add_rows
from biggae.kernels.threads import in_threads

TILE_TERMS = 1 << 18  # which stay in the cache from one product to the next
TINY_MASS = 1e-30


@dataclass(frozen=True)
class SoftmaxRows:
    """Each query must pick its targets out of a pool."""

    targets: Csr  # a row per query. A column is a place among the scores; a value weighs that loss
    etypes: Tensor  # per query, its row of the pool's weights
    excluded: Tensor  # per query, some places in the pool that it does not meet, or -1
    # Of the queries and of the pool. Only equal ones meet, and a negative one meets all.
    groups: tuple[Tensor, Tensor] | None = None


def sampled_softmax(
    queries: Tensor, pool: Tensor, weights: Tensor, scores: Tensor, rows: SoftmaxRows
) -> Tensor:
    """Σ softplus(log mass − score), where mass is Σⱼ weightsⱼ·exp(query·poolⱼ).

    The products must be bounded. Each score belongs to one target.
    """
    if compiles(queries):
        return _Softmax.apply(queries, pool, weights, scores, rows)
    if triton_for(queries):
        return _TritonSoftmax.apply(queries, pool, weights, scores, rows)
    terms = (queries @ pool.T).float().clamp(-60, 60).exp() * take(weights, rows.etypes)
    if rows.groups:
        own, others = rows.groups[0][:, None], rows.groups[1]
        terms = terms * ((own == others) | (own | others < 0))
    terms = pad(terms, (1, 0)).scatter(1, rows.excluded + 1, 0)
    masses, targets = terms.sum(dim=1).clamp(min=TINY_MASS).log(), rows.targets
    # Entries outside these rows meet no mass. To leave them out, a GPU would wait for their count.
    entries = torch.arange(len(targets.columns), device=scores.device)
    owners = torch.searchsorted(targets.offsets, entries, right=True)
    met = take(pad(masses, (1, 1), value=-torch.inf), owners)
    return (softplus(met - take(scores, targets.columns)) * targets.values).sum()


def merge_repeats(pool: Tensor, weights: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """Each row's one place in the pool, or -1, and weights that are 0 at its other places."""
    order = torch.arange(len(pool), device=pool.device)
    places = pool.new_full((rows,), -1).scatter_reduce_(0, pool, order, "amax")
    return places, torch.zeros_like(weights).index_add_(0, take(places, pool), weights)


class _Softmax(Function):
    @staticmethod
    def forward(
        ctx: Any, queries: Tensor, pool: Tensor, weights: Tensor, scores: Tensor, rows: SoftmaxRows
    ) -> Tensor:
        pool, targets = pool.to(product_type()), rows.targets.in_parts()
        of_queries, of_scores = torch.empty(queries.shape), torch.zeros(len(scores))
        etypes, excluded, *shared = arrays(rows.etypes, rows.excluded, weights, scores, of_scores)
        groups, pool_groups = arrays(*rows.groups or [torch.empty(0, dtype=torch.int32)] * 2)
        learned, across = ctx.needs_input_grad[2], pool.T.contiguous()

        def tile(at: slice) -> tuple[float, Tensor, Tensor]:
            vectors = tile_of(queries[at], pool.dtype)
            terms, present = product(vectors, across), etypes[at]
            # Only the rows of the weights that this tile's queries have.
            of_weights = torch.zeros(present.max() - present.min() + 1 if learned else 0, len(pool))
            room = arrays(terms, of_weights, torch.empty(len(pool) + 1))
            apart = excluded[at], groups[at], pool_groups
            loss = _choose(targets(at), present, present.min(), *apart, *shared, *room)
            product(terms, pool, of_queries[at])
            return loss, product(vectors.T, terms), of_weights

        height = max(256, TILE_TERMS // len(pool) // 64 * 64)
        losses, of_pool, parts = zip(*in_threads(tile, len(queries), height), strict=True)
        of_weights = torch.zeros_like(weights)
        for start, part in zip(range(0, len(queries), height), parts, strict=True):
            of_weights[etypes[start : start + height].min() :][: len(part)] += part
        ctx.grads = of_queries, summed(list(of_pool)).T, of_weights, of_scores
        return torch.tensor(sum(losses), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return *(grad if grads[0] == 1 else grad * grads[0] for grad in ctx.grads), None


class _TritonSoftmax(Function):
    @staticmethod
    def forward(
        ctx: Any, queries: Tensor, pool: Tensor, weights: Tensor, scores: Tensor, rows: SoftmaxRows
    ) -> Tensor:
        gpu: Any = triton_for(queries)
        terms, of_weights, of_scores = queries @ pool.T, None, torch.zeros_like(scores)
        of_terms = torch.empty_like(terms)
        by_query = weights.new_empty(terms.shape) if ctx.needs_input_grad[2] else None
        losses = gpu.choose(rows, weights, scores, terms, of_terms, of_scores, by_query)
        if by_query is not None:
            add_rows(of_weights := weights.new_zeros(weights.shape), rows.etypes, by_query)
        ctx.grads = (of_terms @ pool).float(), (of_terms.T @ queries).float(), of_weights, of_scores
        return losses.sum()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        scaled = iter(torch._foreach_mul([g for g in ctx.grads if g is not None], grads[0]))
        return *(None if grad is None else next(scaled) for grad in ctx.grads), None


@compiled
def _choose(
    targets: Any,
    etypes: Array,
    first_etype: int,
    excluded: Array,
    groups: Array,
    pool_groups: Array,
    weights: Array,
    scores: Array,
    of_scores: Array,
    terms: Array,
    of_weights: Array,
    spare: Array,
) -> float:
    """Returns the loss, and turns the products in `terms` into their gradient."""
    loss, powers = 0.0, spare[:-1]
    for row in range(len(etypes)):
        row_weights = weights[etypes[row]]
        for at in range(0, len(powers), LANES):
            store(powers, at, exp(load(terms[row], at)))
        for place in excluded[row]:
            spare[place] = 0
        for place, group in enumerate(pool_groups):
            powers[place] *= (group == groups[row]) | (group | groups[row] < 0)
        mass, pull = max(dot(powers, row_weights), TINY_MASS), 0.0
        for target in range(targets.offsets[row], targets.offsets[row + 1]):
            place, weight = targets.columns[target], targets.values[target]
            odds = mass * np.exp(-np.float64(scores[place]))
            loss += weight * np.log1p(odds)
            of_scores[place] = -weight * odds / (1 + odds)
            pull -= of_scores[place]
        scale_into(powers, powers, pull / mass)
        for at in range(0, len(powers), LANES):
            store(terms[row], at, load(powers, at) * load(row_weights, at))
            if len(of_weights):
                sums = of_weights[etypes[row] - first_etype]
                store(sums, at, load(sums, at) + load(powers, at))
    return loss

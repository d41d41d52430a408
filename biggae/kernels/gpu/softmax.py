"""The sampled softmax between its matrix products: the loss and its gradient, in one kernel."""

import triton
import triton.language as tl
from torch import Tensor

from biggae.kernels import softmax as on_host
from biggae.kernels.gpu.launch import items, launch
from biggae.kernels.gpu.rows import parts_of

TINY_MASS = tl.constexpr(on_host.TINY_MASS)
RIVALS_AT_ONCE = tl.constexpr(256)


def choose(
    rows: on_host.SoftmaxRows,
    weights: Tensor,
    scores: Tensor,
    terms: Tensor,
    of_terms: Tensor,
    of_scores: Tensor,
    of_weights: Tensor | None,
) -> Tensor:
    """Each query's loss, from its products with the pool. `of_weights` has a row per query."""
    pool = tuple(tensor.contiguous() for tensor in (rows.etypes, rows.excluded, weights, terms))
    groups = tuple(tensor.contiguous() for tensor in rows.groups) if rows.groups else (None, None)
    given = parts_of(rows.targets), pool, *groups, scores.contiguous()
    results = (losses := scores.new_empty(len(terms))), of_terms, of_scores, of_weights
    sizes = {"width": terms.shape[1], "EXCLUDED": rows.excluded.shape[1]}
    launch(_choose, terms, 4, *given, *results, **sizes)
    return losses


@triton.jit
def _rivals(at, wanted, first, pool, groups, pool_groups, width, EXCLUDED: tl.constexpr):
    """For a stretch of the pool: its cells, which of them there are, their powers and weights."""
    etypes, excluded, weights, terms = pool
    places = first + tl.arange(0, RIVALS_AT_ONCE)[None, :]
    cells, there = at[:, None] * width + places, wanted[:, None] & (places < width)
    powers = tl.exp(tl.clamp(tl.load(terms + cells, there, 0.0).to(tl.float32), -60.0, 60.0))
    for number in tl.static_range(EXCLUDED):
        place = tl.load(excluded + at * EXCLUDED + number, wanted, 0)
        powers = tl.where(places == place[:, None], 0.0, powers)
    if groups is not None:
        own = tl.load(groups + at, wanted, 0)[:, None]
        others = tl.load(pool_groups + places, places < width, 0)
        powers = tl.where((own == others) | ((own | others) < 0), powers, 0.0)
    row = tl.load(etypes + at, wanted, 0)[:, None]
    return cells, there, powers, tl.load(weights + row * width + places, there, 0.0)


@triton.jit
def _choose(
    targets, pool, groups, pool_groups, scores, losses, of_terms, of_scores, of_weights, width,
    count, EXCLUDED: tl.constexpr, AT_ONCE: tl.constexpr,
):  # fmt: skip
    at, wanted = items(count, AT_ONCE)
    mass, loss = tl.zeros((AT_ONCE,), tl.float32), tl.zeros((AT_ONCE,), tl.float32)
    for first in range(0, width, RIVALS_AT_ONCE):
        _cells, _there, powers, worth = _rivals(
            at, wanted, first, pool, groups, pool_groups, width, EXCLUDED
        )
        mass += tl.sum(powers * worth, 1)
    mass, pull = tl.maximum(mass, TINY_MASS), tl.zeros((AT_ONCE,), tl.float32)

    target, stop = tl.load(targets[0] + at, wanted, 0), tl.load(targets[0] + at + 1, wanted, 0)
    while tl.max(stop - target) > 0:
        place = tl.load(targets[1] + target, target < stop, 0)
        share = tl.load(targets[2] + target, target < stop, 0.0)
        gap = tl.log(mass) - tl.load(scores + place, target < stop, 0.0)
        loss += share * (tl.maximum(gap, 0.0) + tl.log(1 + tl.exp(-tl.abs(gap))))
        slope = share / (1 + tl.exp(-gap))
        tl.store(of_scores + place, -slope, target < stop)
        pull, target = pull + slope, target + 1
    tl.store(losses + at, loss, wanted)

    for first in range(0, width, RIVALS_AT_ONCE):
        cells, there, powers, worth = _rivals(
            at, wanted, first, pool, groups, pool_groups, width, EXCLUDED
        )
        powers *= (pull / mass)[:, None]
        tl.store(of_terms + cells, powers * worth, there)
        if of_weights is not None:
            tl.store(of_weights + cells, powers, there)

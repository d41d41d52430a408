"""The default decoder's loss."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, clamp_max, clamp_min, searchsorted, where

from biggae.kernels import Csr, formula, in_order, pair_scores, take
from biggae.kernels.softmax import SoftmaxRows, sampled_softmax
from biggae.sampling import EdgeBatch, NearNegatives, Pools

INFINITY = math.inf


@dataclass(frozen=True)
class Softmax:
    """Each end of an edge must pick the other from its negatives, by zᵢ·zⱼ/temperature + priorⱼ."""

    temperature: float
    least_temperature: float = 0.0  # if any, it falls towards this as near negatives come close
    prior_weight: float = 1.0
    degree_discount: float = 0.0  # an end's loss is divided by its degree to this power

    def __call__(self, z: Tensor, prior: Tensor, edges: EdgeBatch, negatives: Pools) -> Tensor:
        prior = prior * self.prior_weight
        pools, near, count = negatives.rows, negatives.near, len(edges.src)
        pairs = near.pairs if near else edges
        shares = self.shares(edges)
        by_node = negatives.takes is None
        asking = _each_node(edges, shares, len(pools)) if by_node else _each_end(edges, shares)
        products, *vectors = pair_scores(z, pairs, *pools, *(rows for rows, _, _ in asking))
        pooled, queries = vectors[: len(pools)], vectors[len(pools) :]
        temperature = self.temperature_for(products[count:].detach(), near)
        # A column per end. The first row is its target, and any others are its near negatives.
        cosines = torch.cat([products[:count], products])
        priors = _priors(range(len(cosines)), *pairs, near and near.usable.flatten(), prior, count)
        logits = (cosines / temperature + priors).view(-1, 2 * count)
        # −log(a / (a + b + c)) = −log(a / (a + b)) − log((a + b) / (a + b + c)), with a the
        # target's mass, b that of its near negatives and c the pool's.
        scores = near.with_worth(logits).logsumexp(dim=0) if near else logits[0]
        losses = [(shares * (scores - logits[0])).sum()] if near else []

        for number, (rows, targets, etypes) in enumerate(asking):
            pool, weights = pools[number], take(prior, pools[number]).exp()
            weights = weights * negatives.weights[number] if negatives.weights else weights
            places, weights = edges.merged(pool, weights)
            weights = weights[None] if negatives.takes is None else weights * negatives.takes
            itself, groups = take(places, rows)[:, None], edges.groups_of(rows, pool)
            choices = SoftmaxRows(targets, etypes, itself, groups)
            rivals = pooled[number] / temperature
            losses.append(sampled_softmax(queries[number], rivals, weights, scores, choices))
        return sum(losses[1:], losses[0])

    def temperature_for(self, cosines: Tensor, near: NearNegatives | None) -> Tensor | float:
        """On a road network near nodes have cosines of 0.95, which a mild softmax cannot order."""
        if not (near and near.walked and self.least_temperature):
            return self.temperature
        usable = near.usable[: near.walked].flatten()
        gaps = in_order(_gap(cosines[: len(usable)], usable))
        return _half_the_median(range(1), gaps, self.least_temperature, self.temperature)

    def shares(self, edges: EdgeBatch) -> Tensor:
        """Of each end in the loss. Every node's list counts alike, however many edges it has."""
        if self.degree_discount:
            shares = _discount(torch.cat([*edges]), edges.degrees, self.degree_discount)
            shares /= shares.sum()
        else:
            ends = 2 * len(edges.src)
            shares = torch.full((ends,), 1 / ends, device=edges.src.device)
        return shares if edges.weights is None else shares * edges.weights.repeat(2)


Asking = tuple[Tensor, Csr, Tensor]  # a pool's queries as rows of z, their targets and etypes


def _each_node(edges: EdgeBatch, shares: Tensor, pools: int) -> list[Asking]:
    """A node asks once for all its edges. With two sides, each side meets the other's pool."""
    shares, offsets = take(shares, edges.ends), take(edges.offsets, edges.rows)
    offsets = torch.cat([offsets, edges.offsets[-1:]])
    sides = [slice(edges.src_ends, len(edges.rows)), slice(0, edges.src_ends)][-pools:]
    targets = (Csr(offsets[at.start : at.stop + 1], edges.ends, shares) for at in sides)
    rows = (edges.rows[at] for at in sides)
    return [(own, csr, torch.zeros_like(own)) for own, csr in zip(rows, targets, strict=True)]


def _each_end(edges: EdgeBatch, shares: Tensor) -> list[Asking]:
    """With node types, a node's edges ask for different ones."""
    each = torch.arange(len(shares) + 1, device=shares.device)
    return [(torch.cat([edges.src, edges.dst]), Csr(each, each[:-1], shares), edges.etypes)]


@formula(torch.float32)
def _priors(
    at: Tensor, src: Tensor, dst: Tensor, usable: Tensor | None, prior: Tensor, count: int
) -> Tensor:
    """Of the edges' dst, their src, and the near negatives, where -inf leaves one out."""
    pair = where(at < count, at, at - count)
    found = take(prior, where((at < count) | (pair >= count), take(dst, pair), take(src, pair)))
    if usable is not None:
        found = where((pair < count) | take(usable, clamp_min(pair - count, 0)), found, -INFINITY)
    return found


@formula(torch.float32, each=2)
def _gap(cosine: Tensor, usable: Tensor) -> Tensor:
    return where(usable, 1 - cosine, INFINITY)


@formula(torch.float32)
def _half_the_median(at: Tensor, gaps: Tensor, least: float, most: float) -> Tensor:
    """Of those sorted gaps that are finite. A GPU's own `nanmedian` may wait for the host."""
    finite = searchsorted(gaps, at + INFINITY)
    return clamp_max(clamp_min(take(gaps, finite // 2) / 2, least), most)


@formula(torch.float32)
def _discount(end: Tensor, degrees: Tensor, power: float) -> Tensor:
    return ((take(degrees, end) + 2.0).log() * -power).exp()

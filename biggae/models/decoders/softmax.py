"""The default decoder's loss."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, clamp_max, clamp_min, searchsorted, where

from biggae.kernels import Csr, formula, in_order, pair_scores, take
from biggae.kernels.softmax import SoftmaxRows, merge_repeats, sampled_softmax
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
        # With two node types there is a pool of each, which the other's ends meet.
        sides = [slice(edges.src_ends, len(edges.rows)), slice(0, edges.src_ends)][-len(pools) :]
        products, *vectors = pair_scores(z, pairs, *pools, *(edges.rows[at] for at in sides))
        pooled, queries = vectors[: len(pools)], vectors[len(pools) :]
        temperature = self._temperature(products[count:].detach(), near)
        # A column per end. The first row is its target, and any others are its near negatives.
        cosines = torch.cat([products[:count], products])
        priors = _priors(range(len(cosines)), *pairs, near and near.usable.flatten(), prior, count)
        logits, shares = (cosines / temperature + priors).view(-1, 2 * count), self._shares(edges)
        # −log(a / (a + b + c)) = −log(a / (a + b)) − log((a + b) / (a + b + c)), with a the
        # target's mass, b that of its near negatives and c the pool's.
        scores = logits.logsumexp(dim=0) if near else logits[0]
        losses = [(shares * (scores - logits[0])).sum()] if near else []

        shares, offsets = take(shares, edges.ends), take(edges.offsets, edges.rows)
        offsets = torch.cat([offsets, edges.offsets[-1:]])
        for number, at in enumerate(sides):
            pool, weights = pools[number], take(prior, pools[number]).exp()
            weights = weights * negatives.weights[number] if negatives.weights else weights
            places, weights = merge_repeats(pool, weights, len(z))
            places = take(places, edges.rows[at])
            targets = Csr(offsets[at.start : at.stop + 1], edges.ends, shares)
            choices = SoftmaxRows(targets, torch.zeros_like(places), places[:, None])
            asking, rivals = queries[number], pooled[number] / temperature
            losses.append(sampled_softmax(asking, rivals, weights[None], scores, choices))
        return sum(losses[1:], losses[0])

    def _temperature(self, cosines: Tensor, near: NearNegatives | None) -> Tensor | float:
        """On a road network near nodes have cosines of 0.95, which a mild softmax cannot order."""
        if not (near and self.least_temperature):
            return self.temperature
        gaps = in_order(_gap(cosines, near.usable.flatten()))
        return _half_the_median(range(1), gaps, self.least_temperature, self.temperature)

    def _shares(self, edges: EdgeBatch) -> Tensor:
        """Of each end in the loss. Every node's list counts alike, however many edges it has."""
        shares = _discount(torch.cat([edges.src, edges.dst]), edges.degrees, self.degree_discount)
        shares /= shares.sum()
        return shares if edges.weights is None else shares * edges.weights.repeat(2)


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

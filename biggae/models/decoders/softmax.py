"""The default decoder's loss."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from biggae.kernels import Csr, pair_scores, take
from biggae.kernels.softmax import SoftmaxRows, merge_repeats, sampled_softmax
from biggae.sampling import EdgeBatch, NearNegatives, Pools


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
        logits, shares = products / temperature, self._shares(edges)
        scores = logits[:count].repeat(2) + take(prior, torch.cat([edges.dst, edges.src]))
        losses = []
        if near:
            # −log(a / (a + b + c)) = −log(a / (a + b)) − log((a + b) / (a + b + c)), with a the
            # target's mass, b that of its near negatives and c the pool's.
            rivals = (logits[count:] + take(prior, pairs.dst[count:])).view_as(near.usable)
            rivals = rivals.masked_fill(~near.usable, -torch.inf)
            with_near = torch.cat([scores[None], rivals]).logsumexp(dim=0)
            losses.append((shares * (with_near - scores)).sum())
            scores = with_near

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
        return torch.stack(losses).sum()

    def _temperature(self, cosines: Tensor, near: NearNegatives | None) -> Tensor | float:
        """On a road network near nodes have cosines of 0.95, which a mild softmax cannot order."""
        if not (near and self.least_temperature):
            return self.temperature
        gap = 1 - cosines.masked_fill(~near.usable.flatten(), torch.nan).nanmedian()
        return (gap / 2).nan_to_num(math.inf).clamp(self.least_temperature, self.temperature)

    def _shares(self, edges: EdgeBatch) -> Tensor:
        """Of each end in the loss. Every node's list counts alike, however many edges it has."""
        degrees = take(edges.degrees, torch.cat([edges.src, edges.dst]))
        shares = (degrees + 2.0).pow_(-self.degree_discount)
        shares /= shares.sum()
        return shares if edges.weights is None else shares * edges.weights.repeat(2)

"""The default decoder: the cosines of the encoder's parts, and a term for the degree."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from biggae.kernels import Csr, SoftmaxRows, merge_repeats, pair_scores, sampled_softmax, take
from biggae.models.decoders.base import Decoder
from biggae.models.decoders.popularity import Popularity
from biggae.models.encoders.base import Parts, as_parts
from biggae.sampling import EdgeBatch, Pools

TABLE_SHARES = (0.3, 0.0, 0.1, 0.5, 0.75, 0.9, 1.0)
POPULARITY_WEIGHTS = (0.07, 0.0, 0.02, 0.04, 0.1, 0.15, 0.25, 0.5, 1.0, 4.0)


class CosineDecoder(Decoder):
    unit_length = True

    def __init__(
        self,
        sizes: Sequence[int],
        features: bool,
        table: bool,
        popularity: bool,
        temperature: float,
        table_temperature: float,
    ) -> None:
        super().__init__(
            table_share=TABLE_SHARES if features and table else (float(table),),
            popularity_weight=POPULARITY_WEIGHTS if popularity else (0.0,),
        )
        self.temperature = temperature
        self._loss_temperatures = [temperature] * features + [table_temperature] * table
        self.popularity = Popularity(sizes) if popularity else None
        self._present = features, table, popularity

    def fit(self, degrees: np.ndarray) -> None:
        if self.popularity:
            self.popularity.fit(degrees)

    def loss(self, z: Parts, edges: EdgeBatch, negatives: Pools, mu: Tensor | None) -> Tensor:
        degrees, parts = edges.degrees, zip(as_parts(z), self._loss_temperatures, strict=False)
        prior = self.popularity(edges.seeds, degrees) if self.popularity else degrees * 0.0
        losses = [softmax_loss(part, prior, edges, negatives, t) for part, t in parts]
        return torch.stack(losses).sum()

    def parts(self, means: list[Tensor], nodes: Tensor, degrees: Tensor) -> list[Tensor]:
        return [*means, self.popularity.coordinate(nodes, degrees)] if self.popularity else means

    def stddevs(self, sigmas: list[Tensor]) -> list[Tensor]:
        scaled = [sigma / math.sqrt(sigma.shape[1]) for sigma in sigmas]
        return [*scaled, torch.zeros_like(sigmas[0][:, :1])] if self.popularity else scaled

    def part_weights(self, weights: Sequence[float]) -> list[float]:
        share, popularity = weights
        factors = zip((1 - share, share, popularity), self._present, strict=True)
        return [factor / self.temperature for factor, used in factors if used]


def softmax_loss(
    z: Tensor, prior: Tensor, edges: EdgeBatch, negatives: Pools, temperature: float
) -> Tensor:
    """Each end of an edge must pick the other out of the pool, by zᵢ·zⱼ/temperature + priorⱼ."""
    products, pooled = pair_scores(z, edges, torch.cat(negatives.rows))
    scores = (products / temperature).repeat(2) + take(prior, torch.cat([edges.dst, edges.src]))
    shares = torch.ones_like(scores) if edges.weights is None else edges.weights.repeat(2)
    shares, losses, pools = take(shares, edges.ends) / len(scores), [], negatives.rows
    # With two node types there is a pool of each, which the other's seeds meet.
    by_type = z.split([edges.src_seeds, len(z) - edges.src_seeds]) if pools[1:] else [z]
    for number, vectors in enumerate(pooled.split(list(map(len, pools)))):
        pool, queries = pools[number], by_type[-1 - number]
        first = edges.src_seeds if pools[1:] and number == 0 else 0
        weights = take(prior, pool).exp() * (negatives.weights[number] if negatives.weights else 1)
        places, weights = merge_repeats(pool, weights, len(z))
        places = places[first : first + len(queries)]
        targets = Csr(edges.offsets[first : first + len(queries) + 1], edges.ends, shares)
        rows = SoftmaxRows(targets, torch.zeros_like(places), places[:, None])
        losses.append(sampled_softmax(queries, vectors / temperature, weights[None], scores, rows))
    return torch.stack(losses).sum()

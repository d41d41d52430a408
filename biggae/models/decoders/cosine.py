"""The default decoder: the cosines of the encoder's parts, and a term for the degree."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from biggae.models.decoders.base import Decoder
from biggae.models.decoders.popularity import Popularity
from biggae.models.decoders.softmax import Softmax
from biggae.models.encoders.base import Parts, as_parts
from biggae.sampling import EdgeBatch, Pools

TABLE_SHARES = (0.3, 0.0, 0.1, 0.5, 0.75, 0.9, 1.0)
POPULARITY_WEIGHTS = (0.07, 0.0, 0.02, 0.04, 0.055, 0.085, 0.1, 0.15, 0.25, 0.5, 1.0, 4.0)


class CosineDecoder(Decoder):
    unit_length = True

    def __init__(
        self,
        sizes: Sequence[int],
        features: Softmax | None,
        table: Softmax | None,
        popularity: bool,
        temperature: float,
        table_shares: Sequence[float] = (),
        popularity_weights: Sequence[float] = (),
    ) -> None:
        """`features` and `table` are the losses of the parts that the encoder has."""
        shares = table_shares or TABLE_SHARES
        super().__init__(
            table_share=shares if features and table else (float(bool(table)),),
            popularity_weight=popularity_weights or POPULARITY_WEIGHTS if popularity else (0.0,),
        )
        self.temperature = temperature
        self._losses = list(filter(None, [features, table]))
        self.popularity = Popularity(sizes) if popularity else None
        self._present = features, table, popularity

    def fit(self, degrees: np.ndarray) -> None:
        if self.popularity:
            self.popularity.fit(degrees)

    def loss(self, z: Parts, edges: EdgeBatch, negatives: Pools, mu: Tensor | None) -> Tensor:
        degrees, parts = edges.degrees, zip(as_parts(z), self._losses, strict=False)
        prior = self.popularity(edges.seeds, degrees) if self.popularity else degrees * 0.0
        losses = [loss(part, prior, edges, negatives) for part, loss in parts]
        return sum(losses[1:], losses[0])

    def parts(
        self, means: list[Tensor], nodes: Tensor, degrees: Tensor, trends: Tensor | float = 0.0
    ) -> list[Tensor]:
        if not self.popularity:
            return means
        return [*means, self.popularity.coordinate(nodes, degrees, trends)]

    def stddevs(self, sigmas: list[Tensor]) -> list[Tensor]:
        scaled = [sigma / math.sqrt(sigma.shape[1]) for sigma in sigmas]
        return [*scaled, torch.zeros_like(sigmas[0][:, :1])] if self.popularity else scaled

    def part_weights(self, weights: Sequence[float]) -> list[float]:
        share, popularity = weights
        factors = zip((1 - share, share, popularity), self._present, strict=True)
        return [factor / self.temperature for factor, used in factors if used]

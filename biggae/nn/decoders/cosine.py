"""The default decoder: the cosines of the encoder's parts, and a term for the degree."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from biggae.nn.decoders.base import Decoder
from biggae.nn.decoders.popularity import Popularity
from biggae.nn.losses import noise_source, reparametrised, softmax_loss
from biggae.ops.kernels import unit
from biggae.sampling.batches import Batch

TABLE_SHARES = (0.3, 0.0, 0.1, 0.5, 0.75, 0.9, 1.0)
POPULARITY_WEIGHTS = (0.07, 0.0, 0.02, 0.04, 0.1, 0.15, 0.25, 0.5, 1.0, 4.0)


class CosineDecoder(Decoder):
    """Its blend is the table's share of the cosine, and the weight of popularity."""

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
        shares = TABLE_SHARES if features and table else (float(table),)
        super().__init__([shares, POPULARITY_WEIGHTS if popularity else (0.0,)])
        self.sizes, self.temperature = sizes, temperature
        self._loss_temperatures = [temperature] * features + [table_temperature] * table
        self.popularity = Popularity(sizes) if popularity else None
        self._present = features, table, popularity

    def fit(self, degrees: np.ndarray) -> None:
        if self.popularity:
            self.popularity.fit(degrees)

    def loss(self, means: list[Tensor], logstds: list[Tensor], batch: Batch) -> Tensor:
        seen = batch.seen
        prior = self.popularity(seen.nodes, seen.degrees) if self.popularity else seen.degrees * 0.0
        noise, losses = noise_source(batch, prior.device), []
        for index, z in enumerate(means):
            if logstds:
                mu = z * math.sqrt(z.shape[1])  # as long as a draw from the prior
                drawn, kl, _ = reparametrised(mu, logstds[index], batch, self.sizes, noise)
                z = unit(drawn)
                losses.append(kl)
            losses.append(softmax_loss(z, prior, batch, self._loss_temperatures[index]))
        return torch.stack(losses).sum()

    def parts(self, means: list[Tensor], nodes: Tensor, degrees: Tensor) -> list[Tensor]:
        return [*means, self.popularity.coordinate(nodes, degrees)] if self.popularity else means

    def spreads(self, sigmas: list[Tensor]) -> list[Tensor]:
        scaled = [sigma / math.sqrt(sigma.shape[1]) for sigma in sigmas]
        return [*scaled, torch.zeros_like(sigmas[0][:, :1])] if self.popularity else scaled

    def part_weights(self, blend: Sequence[float]) -> list[float]:
        share, popularity = blend
        weights = zip((1 - share, share, popularity), self._present, strict=True)
        return [weight / self.temperature for weight, used in weights if used]

    def describe(self, blend: Sequence[float]) -> str:
        named = zip(("table share", "popularity weight"), blend, self.blend_options, strict=True)
        return "".join(f"; {name} {value:g}" for name, value, options in named if options[1:])

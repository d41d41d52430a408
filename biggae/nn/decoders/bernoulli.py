"""Kipf and Welling's decoder: each pair is an edge with probability σ(zᵢ·zⱼ)."""

from collections.abc import Sequence

from torch import Tensor

from biggae.nn.decoders.base import Decoder
from biggae.nn.losses import noise_source, reconstruction_loss, reparametrised
from biggae.sampling.batches import Batch


class BernoulliDecoder(Decoder):
    def __init__(self, sizes: Sequence[int], edges: int) -> None:
        super().__init__()
        self.sizes, self.edges = sizes, edges

    def loss(self, means: list[Tensor], logstds: list[Tensor], batch: Batch) -> Tensor:
        (mu,) = means
        if not logstds:
            return reconstruction_loss(mu, batch, self.sizes, 2 * self.edges)
        z, kl, mu = reparametrised(
            mu, logstds[0], batch, self.sizes, noise_source(batch, mu.device)
        )
        return reconstruction_loss(z, batch, self.sizes, 2 * self.edges, mu) + kl

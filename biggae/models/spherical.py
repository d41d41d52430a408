"""The default preset's VGAE, whose embeddings have parts of unit length."""

from typing import Any

from torch import Tensor

from biggae.kernels import unit
from biggae.models.encoders.base import as_parts
from biggae.models.gae import VGAE


class SphericalVGAE(VGAE):
    def loss(self, blocks: list, x: Any, edges: Any, negatives: Any) -> Tensor:
        means, logstds = map(as_parts, self.posterior(blocks, x))
        draws = [
            self.sample(mu * mu.shape[1] ** 0.5, logstd, negatives)  # as long as the prior's draws
            for mu, logstd in zip(means, logstds, strict=True)
        ]
        parts = [unit(z) for z, _, _ in draws]
        return self.reconstruction_loss(parts, edges, negatives) + sum(kl for _, kl, _ in draws)

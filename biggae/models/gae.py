"""The graph auto-encoders of Kipf and Welling (2016), in mini-batches.

`blocks` are a sampled neighbourhood, and `x` the features of its input nodes. `edges` and
`negatives` are (src, dst) pairs of rows of z, or the `EdgeBatch` and `Pools` of `biggae train`.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from biggae.kernels.draws import MAX_LOGSTD, reparametrise
from biggae.models.decoders.inner_product import InnerProduct
from biggae.sampling import Pools


class GAE(nn.Module):
    """Z = encoder(X, A), and p(Aᵢⱼ = 1) = σ(decoder(zᵢ, zⱼ)). Both may be any module."""

    def __init__(self, encoder: nn.Module, decoder: nn.Module | None = None) -> None:
        super().__init__()
        self.encoder: Any = encoder
        self.decoder: Any = InnerProduct() if decoder is None else decoder

    def encode(self, blocks: list, x: Any) -> Tensor:
        """The embeddings of the last block's destination nodes."""
        if isinstance(z := self.encoder(blocks, x), tuple):
            raise TypeError("an encoder that returns (mu, logstd) needs a VGAE")
        return z

    def decode(self, z: Tensor, pairs: Any) -> Tensor:
        """The logit of each pair."""
        return self.decoder(z, pairs)

    def loss(self, blocks: list, x: Any, edges: Any, negatives: Any) -> Tensor:
        """−log p(A | Z)"""
        return self.reconstruction_loss(self.encode(blocks, x), edges, negatives)

    def reconstruction_loss(self, z: Any, edges: Any, negatives: Any, mu: Any = None) -> Tensor:
        """Cross-entropy, with edges and non-edges weighted alike."""
        if isinstance(negatives, Pools):  # `biggae train`: see `InnerProduct.loss` for the paper's
            return self.decoder.loss(z, edges, negatives, mu)
        positive, negative = self.decode(z, edges), self.decode(z, negatives)
        return (softplus(-positive).mean() + softplus(negative).mean()) / 2

    def forward(self, blocks: list, x: Any, edges: Any, negatives: Any) -> Tensor:
        """The loss, where DistributedDataParallel looks for it."""
        return self.loss(blocks, x, edges, negatives)


class VGAE(GAE):
    """q(zᵢ | X, A) = N(μᵢ, diag σᵢ²), under the prior N(0, I). The encoder returns μ and log σ."""

    def __init__(
        self, encoder: nn.Module, decoder: nn.Module | None = None, *, num_nodes: int
    ) -> None:
        super().__init__(encoder, decoder)
        self.num_nodes = num_nodes

    def posterior(self, blocks: list, x: Any) -> tuple[Tensor, Tensor]:
        """μ and log σ."""
        if not isinstance(found := self.encoder(blocks, x), tuple):
            raise TypeError("a VGAE's encoder must return (mu, logstd); give GCN variational=True")
        return found

    def encode(self, blocks: list, x: Any) -> Tensor:
        """μ"""
        return self.posterior(blocks, x)[0]

    def loss(self, blocks: list, x: Any, edges: Any, negatives: Any) -> Tensor:
        """The negative evidence lower bound: −E_q[log p(A | Z)] + KL(q(Z | X, A) ‖ p(Z))."""
        z, kl, mu = self.sample(*self.posterior(blocks, x), negatives)
        return self.reconstruction_loss(z, edges, negatives, mu) + kl

    def sample(self, mu: Tensor, logstd: Tensor, negatives: Any) -> tuple[Tensor, Tensor, Tensor]:
        """z = μ + σ·ε, the KL term, and μ of the nodes that the term is estimated on."""
        # Those are the negatives' uniform ends, since the ends of edges favour hubs.
        pooled = isinstance(negatives, Pools)
        rows = torch.cat(negatives.rows) if pooled else negatives[1].long()
        z, mu_rows, logstd_rows = reparametrise(mu, logstd, torch.randn_like(mu), rows)
        kl = kl_divergence(mu_rows, logstd_rows.clamp(max=MAX_LOGSTD))
        per_node = negatives.mean(kl) if pooled else kl.mean()
        return z, per_node / self.num_nodes, mu_rows  # the loss is per pair, and a node has N


def kl_divergence(mu: Tensor, logstd: Tensor) -> Tensor:
    """KL(N(μ, diag σ²) ‖ N(0, I)) of each row."""
    return 0.5 * (mu.square() + (2 * logstd).exp() - 1 - 2 * logstd).sum(dim=1)

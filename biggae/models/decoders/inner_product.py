"""Kipf and Welling's decoder: each pair is an edge with probability σ(zᵢ·zⱼ)."""

import torch
from torch import Tensor
from torch.nn.functional import softplus

from biggae.kernels import pair_scores
from biggae.models.decoders.base import Decoder
from biggae.sampling import EdgeBatch, Pools


class InnerProduct(Decoder):
    """The logit of a pair is the inner product of its embeddings."""

    def __init__(self, bipartite: bool = False) -> None:
        super().__init__()
        self.bipartite = bipartite

    def forward(self, z: Tensor, pairs: tuple[Tensor, Tensor]) -> Tensor:
        src, dst = pairs
        return (z[src] * z[dst]).sum(dim=-1)

    def loss(self, z: Tensor, edges: EdgeBatch, negatives: Pools, mu: Tensor | None) -> Tensor:
        """An unbiased estimate of the paper's loss over all N² pairs, from edges and two pools.

        With P the non-zeros of A + I, m those of A, and s = zᵢ·zⱼ:

            Σ_P w·softplus(−s) / 2m  +  Σ_{not P} softplus(s) / 2(N² − m)

        With two node types, only pairs across them count, so there is no diagonal.
        """
        (n, others), m = negatives.sizes, edges.graph_edges
        scores, first, second = pair_scores(z, edges, *negatives)
        any_pair = softplus((first @ second.T).float()).mean()
        if mu is not None:
            # These few nodes' ε would drown the gradient; the mirrored draw μ − σ·ε cancels it.
            first_mu, second_mu = mu.split([len(first), len(second)])
            mirrored = (2 * first_mu - first) @ (2 * second_mu - second).T
            any_pair = (any_pair + softplus(mirrored.float()).mean()) / 2
        all_pairs = n * others * (1 + self.bipartite)
        weights = 1 if edges.weights is None else edges.weights
        positive = (softplus(-scores) * weights).mean() / 2
        negative = all_pairs * any_pair - m * softplus(scores).mean()
        if not self.bipartite:
            diagonal = torch.cat([first, second]).square().sum(dim=1)
            positive = positive + n / (2 * m) * softplus(-diagonal).mean()
            negative = negative - n * softplus(diagonal).mean()
        return positive + negative / (2 * max(all_pairs - m, 1))

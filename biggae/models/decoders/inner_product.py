"""Kipf and Welling's decoder: each pair is an edge with probability σ(zᵢ·zⱼ)."""

import torch
from torch import Tensor

from biggae.kernels import pair_scores
from biggae.kernels.logistic import cross_entropy
from biggae.models.decoders.base import Decoder
from biggae.sampling import EdgeBatch, NearNegatives, Pools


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

        With two node types, only pairs across them count, so there is no diagonal. Known non-edges
        add a term. With groups, each edge's own negatives take the place of all pairs.
        """
        (n, others), m = negatives.sizes, edges.graph_edges
        all_pairs = n * others * (1 + self.bipartite)
        per_non_edge = 1 / (2 * max(all_pairs - m, 1))
        scores, pooled = pair_scores(z, edges, torch.cat(negatives.rows))
        own = _of_near_negatives(z, negatives.near) if negatives.near else None
        if own is not None and edges.groups is not None:  # the pools' pairs are of other groups
            return own + cross_entropy(scores, 1 / 2, weights=edges.weights)
        # These few nodes' ε would drown the gradient; the mirrored draw μ − σ·ε cancels it.
        draws = pooled[None] if mu is None else torch.stack([pooled, pooled.lerp(mu, 2)])
        first, second = draws.split(list(map(len, negatives.rows)), dim=1)
        # Any pair counts as a non-edge, and for those in P that is taken back.
        loss = cross_entropy(first @ second.mT, as_non_edge=all_pairs * per_non_edge)
        loss = loss + cross_entropy(scores, 1 / 2, -m * per_non_edge, edges.weights)
        loss = loss if own is None else loss + own
        if self.bipartite:
            return loss
        return loss + cross_entropy(pooled.square().sum(dim=1), n / (2 * m), -n * per_non_edge)


def _of_near_negatives(z: Tensor, near: NearNegatives) -> Tensor:
    usable = near.usable.flatten()
    scores = pair_scores(z, near.pairs)[0][-len(usable) :]
    return cross_entropy(-scores, len(near.usable) / 2, weights=usable.float())

"""How likely a node is to have an unseen edge, from its degree alone."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, clamp_max, log1p, nn, searchsorted

from biggae.kernels import formula, take
from biggae.scoring.embeddings import OFFSET

COUNTED_DEGREES = 256
SMOOTHING_NODES = 20


class Popularity(nn.Module):
    """Robbins' estimate: a node of degree d expects (d + 1)·n_{d+1}/n_d more edges, where n_d nodes
    have degree d. That favours hubs in a social network, and dead ends in a road network.
    """

    stops: Tensor  # of the node types
    corrections: Tensor

    def __init__(self, sizes: Sequence[int]) -> None:
        super().__init__()
        self.register_buffer("stops", torch.tensor(sizes).cumsum(0), persistent=False)
        self.register_buffer("corrections", torch.zeros(max(2, len(sizes)), COUNTED_DEGREES + 1))

    def fit(self, degrees: np.ndarray) -> None:
        for number, of_type in enumerate(np.split(degrees, self.stops.tolist())):
            if len(of_type):
                counts = np.bincount(of_type, minlength=COUNTED_DEGREES + 1) + SMOOTHING_NODES
                ratios = np.diff(np.log(counts[: COUNTED_DEGREES + 1])).clip(-3, 2)
                ratios = np.append(ratios, 0)
                mean = (np.log1p(of_type) + ratios[of_type.clip(max=COUNTED_DEGREES)]).mean()
                self.corrections[number] = torch.from_numpy(ratios - mean)

    def forward(self, nodes: Tensor, degrees: Tensor) -> Tensor:
        """The logarithm of the estimate, centred over each node type."""
        return _estimate(nodes, degrees, self.corrections.flatten(), self.stops)

    def coordinate(self, nodes: Tensor, degrees: Tensor, trends: Tensor | float = 0.0) -> Tensor:
        """A column whose products give the sum: (c + a/c)(c + b/c) ≈ c² + a + b."""
        return (OFFSET + (self(nodes, degrees) + trends) / OFFSET)[:, None]


@formula(torch.float32, each=2)
def _estimate(node: Tensor, degree: Tensor, corrections: Tensor, stops: Tensor) -> Tensor:
    ntype = searchsorted(stops, node + 1)
    place = ntype * (COUNTED_DEGREES + 1) + clamp_max(degree, COUNTED_DEGREES)
    return log1p(degree) + take(corrections, place)

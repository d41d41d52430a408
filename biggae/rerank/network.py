"""The pair decoder's network."""

import torch
from torch import Tensor, nn

HIDDEN = 64


class Ranker(nn.Module):
    """From a pair's features to its logit against a uniform non-edge."""

    scale: Tensor
    centre: Tensor
    spread: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        for name in ("scale", "centre", "spread"):
            self.register_buffer(name, torch.ones(width))
        self.linear = nn.Linear(width, 1)
        hidden = nn.Linear(width, HIDDEN), nn.SiLU(), nn.Linear(HIDDEN, HIDDEN), nn.SiLU()
        self.layers = nn.Sequential(*hidden, nn.Linear(HIDDEN, 1))

    def standardised(self, features: Tensor) -> Tensor:
        """Counts span many orders of magnitude, so a size past `scale` counts by its logarithm."""
        squeezed = features.abs().div_(self.scale).log1p_().copysign_(features)
        return squeezed.sub_(self.centre).div_(self.spread)

    def forward(self, standardised: Tensor) -> Tensor:
        return (self.linear(standardised) + self.layers(standardised)).squeeze(-1)

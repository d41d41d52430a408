"""What a decoder is: a loss, and the vectors whose inner products score a pair."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from biggae.sampling.batches import Batch


class Decoder(nn.Module, ABC):
    """An embedding joins weighted parts. `blend` sets the weights, and validation chooses it."""

    blend: Tensor
    unit_length = False  # whether the encoder's parts must have it

    def __init__(self, blend_options: Sequence[Sequence[float]] = ()) -> None:
        """For each number of the blend, what it may be. The first is the usual."""
        super().__init__()
        self.blend_options = blend_options
        self.register_buffer("blend", torch.tensor([options[0] for options in blend_options]))

    def fit(self, degrees: np.ndarray) -> None:
        """Look at the training graph, once, before training."""

    @abstractmethod
    def loss(self, means: list[Tensor], logstds: list[Tensor], batch: Batch) -> Tensor: ...

    def parts(self, means: list[Tensor], nodes: Tensor, degrees: Tensor) -> list[Tensor]:
        return means

    def spreads(self, sigmas: list[Tensor]) -> list[Tensor]:
        """The standard deviation of each of `parts`, from the encoder's σ."""
        return sigmas

    def part_weights(self, blend: Sequence[float]) -> list[float]:
        """A score is the sum of the parts' inner products, with these weights."""
        return [1.0]

    def describe(self, blend: Sequence[float]) -> str:
        return ""

    def joined(self, parts: list[Tensor], blend: Sequence[float] | None = None) -> Tensor:
        weights = self.part_weights(self.blend.tolist() if blend is None else blend)
        if weights == [1.0]:
            return parts[0]
        return torch.cat([part * w**0.5 for part, w in zip(parts, weights, strict=True)], dim=1)

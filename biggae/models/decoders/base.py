"""What a preset's decoder is: a loss to train by, and a scorer to answer with."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import product

import numpy as np
import torch
from torch import Tensor, nn

from biggae.config import EdgeSet
from biggae.graph import Graph, Nodes
from biggae.sampling import EdgeBatch, Pools
from biggae.scoring import DotScorer, EmbeddingScorer, Scorer

Terms = Callable[[Sequence[float]], list[tuple[float, Scorer]]]  # a score as a weighted sum


class Decoder(nn.Module, ABC):
    """A new one needs `loss`, and `scorer` unless the inner product of embeddings is its score.

    An embedding may join several parts. Validation chooses their `score_weights`.
    """

    score_weights: Tensor
    unit_length = False  # whether the encoder's parts must have it
    judges_direction = False  # whether an edge must beat the opposite one
    is_settled = False  # whether its `score_weights` stay as they are

    def __init__(self, **options: Sequence[float]) -> None:
        """For each of the score's weights, the values to choose from. It starts at the first."""
        super().__init__()
        self.options = options
        self.register_buffer("score_weights", torch.tensor([o[0] for o in options.values()]))

    @abstractmethod
    def loss(self, z: Tensor, edges: EdgeBatch, negatives: Pools, mu: Tensor | None) -> Tensor:
        """z has a row per seed. Where it is a VGAE's draw, `mu` has the negatives' means."""

    def scorer(
        self, z: Tensor, graph: Graph, split: EdgeSet, nodes: np.ndarray | None = None
    ) -> EmbeddingScorer:
        """Over the rows of z, which are the embeddings of these nodes, or of all."""
        return DotScorer(z)

    def fit(self, degrees: np.ndarray) -> None:
        """Look at the training graph, once, before training."""

    def parts(
        self, means: list[Tensor], nodes: Tensor, degrees: Tensor, trends: Tensor | float = 0.0
    ) -> list[Tensor]:
        """The parts of the embeddings, before they are weighted."""
        return means

    def stddevs(self, sigmas: list[Tensor]) -> list[Tensor]:
        """The standard deviation of each of `parts`, from the encoder's σ."""
        return sigmas

    def part_weights(self, weights: Sequence[float]) -> list[float]:
        """What each part's inner product is multiplied by, under these `score_weights`."""
        return [1.0]

    def joined(self, parts: list[Tensor], weights: Sequence[float] | None = None) -> Tensor:
        factors = self.part_weights(self.score_weights.tolist() if weights is None else weights)
        if factors == [1.0]:
            return parts[0]
        return torch.cat([part * w**0.5 for part, w in zip(parts, factors, strict=True)], dim=1)

    def terms(self, parts: list[Tensor], graph: Graph, nodes: Nodes) -> Terms:
        """For validation, which scores each term once and then tries many `score_weights`."""
        scorers = [self.scorer(part, graph, "train", nodes) for part in parts]
        return lambda weights: list(zip(self.part_weights(weights), scorers, strict=True))

    def best_weights(self, quality: Callable[[list[float]], float]) -> list[float]:
        """From the present `score_weights`, by changing the first and then the others together."""
        best, options = self.chosen_weights(), list(self.options.values())
        for start, stop in () if self.is_settled else ((0, 1), (1, len(best))):
            tried = ([*best[:start], *some, *best[stop:]] for some in product(*options[start:stop]))
            best = max([best, *tried], key=quality)
        return best

    def chosen_weights(self) -> list[float]:
        """`score_weights` as they were before float32 rounded them."""
        now = zip(self.options.values(), self.score_weights.tolist(), strict=True)
        return [min(values, key=lambda value: abs(value - rounded)) for values, rounded in now]

    def describe(self, weights: Sequence[float]) -> str:
        named = zip(self.options.items(), weights, strict=True)
        chosen = (f"; {name} {weight:g}" for (name, values), weight in named if values[1:])
        return "".join(chosen).replace("_", " ")

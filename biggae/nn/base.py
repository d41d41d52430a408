"""What training and inference ask of an auto-encoder."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from biggae.ops.propagation import Rows, WholeGraph
from biggae.recipes.plan import Plan
from biggae.sampling.batches import Batch, Neighbourhood
from biggae.sampling.blocks import Block
from biggae.sampling.features import FeatureStore


class AutoEncoder(nn.Module, ABC):
    """Holds the dense weights. The table of one row per node stays outside, so that a step costs
    only the rows it touches: the model gets `pooled`, the table's product with `table_block`.
    """

    blend: Tensor

    def __init__(self, plan: Plan, sizes: Sequence[int], slots: int) -> None:
        super().__init__()
        self.plan = plan
        self.sizes = list(sizes)  # nodes per side
        self.slots = slots  # twice the training edges
        self.register_buffer("blend", torch.tensor([options[0] for options in self.blend_options]))

    @abstractmethod
    def table_block(self, blocks: list[Block]) -> Block:
        """The block that reads the table."""

    @abstractmethod
    def views(self, seen: Neighbourhood, pooled: Tensor | None) -> list[Tensor]:
        """The parts of the nodes' embeddings, before `view_weights` scales them."""

    @abstractmethod
    def forward(self, batch: Batch, pooled: Tensor | None) -> Tensor:
        """The loss of a batch."""

    @abstractmethod
    def layerwise(self, graph: WholeGraph, x: FeatureStore | None, table: Tensor | None) -> Rows:
        """The exact embeddings of all nodes."""

    def view_weights(self, blend: Sequence[float]) -> list[float]:
        """A score is the sum of the views' inner products with these weights."""
        return [1.0]

    @property
    def blend_options(self) -> list[Sequence[float]]:
        """For each number of the blend, what validation may choose from. The first is the usual."""
        return []


def seeded_noise(batch: Batch, device: torch.device) -> torch.Generator:
    return torch.Generator(device).manual_seed(batch.noise_seed)

"""What an encoder is: layers that serve sampled blocks and the whole graph alike."""

from abc import ABC, abstractmethod
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from biggae.kernels import (
    Compacted,
    Csr,
    FeatureRows,
    FeatureStore,
    HopEdges,
    Segments,
    dense_product,
)
from biggae.sampling import Block

INITIAL_LOGSTD = -2.0

State = dict[str, Tensor]  # what passes from layer to layer: matrices with a row per node


Parts = Tensor | list[Tensor]  # an encoder's output, in one or more parts that have a loss each


def as_parts(z: Parts) -> list[Tensor]:
    return [z] if isinstance(z, Tensor) else z


def _unlisted(parts: list[Tensor]) -> Parts:
    return parts if len(parts) > 1 else parts[0]


class Inputs(NamedTuple):
    """What `biggae train` gives an encoder as `x`."""

    features: FeatureRows | None
    table: Tensor | None  # the product that `table_entries` asks for


class Hop(Protocol):
    """The edges from one layer's input nodes to its output nodes: a `Block` or a `Chunk`."""

    @property
    def entries(self) -> Csr: ...

    @property
    def segments(self) -> Segments | None: ...

    def aggregate(self, h: Tensor, plus: Tensor | None = None) -> Tensor:
        """The outputs' rows of Âh + plus. Where edges have etypes, a row for each segment."""

    def dst_rows(self, h: Tensor) -> Tensor:
        """The outputs' rows of h."""

    def edges(self) -> HopEdges: ...


class Encoder(nn.Module, ABC):
    """`inputs`, then `depth` layers, then `means`. Only a layer may mix the rows of several nodes.

    The table, with its row per node, stays outside, so that a step costs only the rows it touches.
    Layer `table_layer` is handed ÂT. If that is None, `inputs` is handed the rows of T themselves.
    """

    depth: int
    table_layer: int | None = None
    self_weight = 0.0  # outside training, that layer is handed ÂT + self_weight·T
    trained_self_weight = 0.0  # and in training
    precomputed = False  # whether `inputs` takes ÂX in place of X
    roles = 1  # as in `TwoRoleEncoder`

    def forward(self, blocks: list, x: Inputs | Tensor) -> Parts | tuple[Parts, Parts]:
        """μ, and log σ if it is variational. With fewer blocks than layers, it ends early."""
        features, table = x if isinstance(x, Inputs) else (x, None)
        h = self.inputs(features, table if self.table_layer is None else None)
        for index, block in enumerate(blocks[-self.depth :]):
            h = self.layer(index, block, h, table if index == self.table_layer else None)
        means, logstds = self.posterior(h)
        return (_unlisted(means), _unlisted(logstds)) if logstds else _unlisted(means)

    def table_entries(self, blocks: list[Block]) -> tuple[Csr, Compacted | None]:
        """The matrix whose product with the table it takes, and that compacted, if it is known."""
        block = blocks[-self.depth :][self.table_layer or 0]
        if self.table_layer is None:
            return Csr.selecting(block.inputs.used), None
        weight = self.trained_self_weight if self.training else self.self_weight
        return block.plus_identity(weight), None if weight else block.compacted

    def fit(self, x: FeatureStore) -> None:
        """Look at the features, once, before training."""

    @abstractmethod
    def inputs(self, x: FeatureRows | None, table: Tensor | None) -> State: ...

    @abstractmethod
    def layer(self, index: int, hop: Hop, h: State, table: Tensor | None) -> State:
        """Counted from the innermost. It must leave `h` as it is."""

    @abstractmethod
    def means(self, h: State) -> list[Tensor]:
        """μ, in one or more parts that have a loss each."""

    @abstractmethod
    def posterior(self, h: State) -> tuple[list[Tensor], list[Tensor]]:
        """`means`, and log σ of each part, or none unless it is variational."""

    def lengths(self, h: State) -> Tensor | None:
        """Nodes × parts: the length of each sum of `messages`, if `means` scales it to 1."""
        return None

    def message_scales(self) -> Tensor | None:
        """What each etype multiplies its messages by, if the encoder tells them apart so."""
        return None

    def messages(self, h: State, table: Tensor | None) -> list[Tensor] | None:
        """What the last layer sums over neighbours, for each part, if it is such a sum.

        `h` is that layer's input. Histories and reasons use these, or else the neighbours' own μ.
        """
        return None


class LogStdHeads(nn.ParameterList):
    """For each part, log σ as an affine map of μ. The last row of a head is its bias."""

    def __init__(self, widths: list[int]) -> None:
        super().__init__(torch.zeros(width + 1, width) for width in widths)

    def of(self, means: list[Tensor]) -> list[Tensor]:
        pairs = zip(means, self, strict=False)
        return [dense_product(mu, head[:-1]) + head[-1] + INITIAL_LOGSTD for mu, head in pairs]

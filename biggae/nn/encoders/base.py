"""What an encoder is: layers that serve sampled blocks and the whole graph alike."""

from abc import ABC, abstractmethod
from typing import Protocol

import torch
from torch import Tensor, nn

from biggae.ops.a_hat import Bags, Messages
from biggae.ops.features import FeatureRows, FeatureStore
from biggae.ops.kernels import dense_product
from biggae.ops.sparse import Csr

INITIAL_LOGSTD = -2.0

State = dict[str, Tensor]  # what passes from layer to layer: matrices with a row per node


class Hop(Protocol):
    """The edges from one layer's input nodes to its output nodes: a `Block` or a `Span`."""

    @property
    def entries(self) -> Csr: ...

    @property
    def bags(self) -> Bags | None: ...

    def aggregate(self, h: Tensor, plus: Tensor | None = None) -> Tensor:
        """The outputs' rows of Âh + plus. Where edges have kinds, a row for each bag."""

    def own(self, h: Tensor) -> Tensor:
        """The outputs' rows of h."""

    def messages(self) -> Messages: ...


class Encoder(nn.Module, ABC):
    """`inputs`, then `depth` layers, then `means`. Only a layer may mix the rows of several nodes.

    The table, with its row per node, stays outside, so that a step costs only the rows it touches.
    Layer `table_layer` is handed ÂT. If that is None, `inputs` is handed the rows of T themselves.
    """

    depth: int
    table_layer: int | None = None
    own_weight = 0.0  # outside training, that layer is handed ÂT + own_weight·T
    trained_own_weight = 0.0  # and in training
    precomputed = False  # whether `inputs` takes ÂX in place of X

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
    def logstds(self, h: State, means: list[Tensor]) -> list[Tensor]:
        """log σ of each part, or none unless it is variational."""

    def lengths(self, h: State) -> Tensor | None:
        """Nodes × parts: the length of each sum of `messages`, if `means` scales it to 1."""
        return None

    def message_scales(self) -> Tensor | None:
        """What each kind of edge multiplies its messages by, if the encoder tells them apart so."""
        return None

    def messages(self, h: State, table: Tensor | None) -> list[Tensor] | None:
        """What the last layer sums over neighbours, for each part, if it is such a sum.

        `h` is that layer's input. Visitors and reasons use these, or else the neighbours' own μ.
        """
        return None


class LogStdHeads(nn.ParameterList):
    """For each part, log σ as an affine map of μ. The last row of a head is its bias."""

    def __init__(self, widths: list[int]) -> None:
        super().__init__(torch.zeros(width + 1, width) for width in widths)

    def of(self, means: list[Tensor]) -> list[Tensor]:
        pairs = zip(means, self, strict=False)
        return [dense_product(mu, head[:-1]) + head[-1] + INITIAL_LOGSTD for mu, head in pairs]

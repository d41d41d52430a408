"""Kipf and Welling's encoder: Z = Â ReLU(Â X W₀) W₁."""

import torch
from torch import Tensor, nn

from biggae.nn.encoders.base import Encoder, Hop, State
from biggae.ops.features import AllRows, FeatureRows
from biggae.ops.first_layer import rectified_sums
from biggae.ops.kernels import dense_product, project, rectified


class GcnEncoder(Encoder):
    """Without features X is the identity, and W₀ is the table. Further hops add hidden layers."""

    table_layer = 0

    def __init__(
        self, inputs: int, hidden: int, dim: int, hops: int, variational: bool, precomputed: bool
    ) -> None:
        super().__init__()
        self.depth, self.precomputed = hops - precomputed, precomputed
        self.first = _glorot(inputs, hidden) if inputs else None
        self.middle = nn.ParameterList(_glorot(hidden, hidden) for _ in range(hops - 2))
        self.mu = _glorot(hidden, dim)
        self.logstd = _glorot(hidden, dim) if variational else None

    def inputs(self, x: FeatureRows | None, table: Tensor | None) -> State:
        if x is None or self.first is None:
            return {}
        if isinstance(x, AllRows):
            return {"x": x.matrix}
        h = project(x, self.first)
        return {"h": rectified(h) if self.precomputed else h}

    def layer(self, index: int, hop: Hop, h: State, table: Tensor | None) -> State:
        if table is not None:
            return {"h": table.relu()}
        if "x" in h and self.first is not None:
            summed = rectified_sums(hop.entries, h["x"], self.first)
        else:
            summed = hop.aggregate(h["h"])  # before the weights, which then meet the fewest rows
        if index == self.depth - 1:
            return {"h": summed}
        middle = index + self.precomputed - 1
        return {
            "h": rectified(summed if middle < 0 else dense_product(summed, self.middle[middle]))
        }

    def means(self, h: State) -> list[Tensor]:
        return [dense_product(h["h"], self.mu)]

    def messages(self, h: State, table: Tensor | None) -> list[Tensor] | None:
        return self.means(h) if h else None

    def logstds(self, h: State, means: list[Tensor]) -> list[Tensor]:
        return [] if self.logstd is None else [dense_product(h["h"], self.logstd)]


def _glorot(rows: int, columns: int) -> nn.Parameter:
    return nn.Parameter(nn.init.xavier_uniform_(torch.empty(rows, columns)))

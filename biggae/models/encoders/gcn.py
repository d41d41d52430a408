"""Kipf and Welling's encoder: Z = Â ReLU(Â X W₀) W₁."""

from typing import Any

import torch
from torch import Tensor, nn

from biggae.kernels import AllRows, FeatureRows, dense_product, dense_products, project
from biggae.kernels.first_layer import rectified_sums
from biggae.models.encoders.base import Encoder, Hop, Inputs, State
from biggae.sampling import Block, from_dgl


class GCN(Encoder):
    """With Â = D^-½ (A + I) D^-½. It adds the self loops, so the graph should have none.

    With `degrees=graph.in_degrees()`, a sample of neighbours gives an unbiased estimate of Â.
    Without, it goes by each block's own degrees, as DGL's GraphConv does.
    If `variational`, it returns μ and log σ, which share all layers but the last.
    """

    table_layer = 0  # without features X is the identity, and W₀ is the table
    degrees: Tensor | None

    def __init__(
        self,
        in_dim: int,
        hidden_dim: int,
        out_dim: int,
        *,
        degrees: Tensor | None = None,
        num_layers: int = 2,
        variational: bool = False,
        precomputed: bool = False,
    ) -> None:
        super().__init__()
        if num_layers < 2:
            raise ValueError("a GCN has a hidden layer, so num_layers must be at least 2")
        self.depth, self.precomputed = num_layers - precomputed, precomputed
        self.first = _glorot(in_dim, hidden_dim) if in_dim else None
        self.middle = nn.ParameterList(
            _glorot(hidden_dim, hidden_dim) for _ in range(2, num_layers)
        )
        self.mu = _glorot(hidden_dim, out_dim)
        self.logstd = _glorot(hidden_dim, out_dim) if variational else None
        self.register_buffer("degrees", degrees, persistent=False)

    def forward(self, blocks: list, x: Inputs | Tensor) -> Any:
        if not isinstance(blocks[0], Block):
            if len(blocks) != self.depth:
                raise ValueError(f"this GCN takes {self.depth} blocks, and got {len(blocks)}")
            rows = blocks[0].num_src_nodes()  # the kernels check no bounds
            dense = isinstance(x, Tensor) and (x.layout, x.dtype) == (torch.strided, torch.float32)
            if not dense or len(x) != rows:
                raise ValueError(f"x must be dense float32, and hold just the {rows} input nodes")
            blocks = [from_dgl(block, self.degrees) for block in blocks]
        return super().forward(blocks, x)

    def inputs(self, x: FeatureRows | None, table: Tensor | None) -> State:
        if x is None or self.first is None:
            return {}
        if isinstance(x, AllRows):
            return {"x": x.matrix}
        h = project(x, self.first)
        return {"h": h.relu() if self.precomputed else h}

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
        return {"h": (summed if middle < 0 else dense_product(summed, self.middle[middle])).relu()}

    def means(self, h: State) -> list[Tensor]:
        return [dense_product(h["h"], self.mu)]

    def messages(self, h: State, table: Tensor | None) -> list[Tensor] | None:
        return self.means(h) if h else None

    def posterior(self, h: State) -> tuple[list[Tensor], list[Tensor]]:
        if self.logstd is None:
            return self.means(h), []
        mu, logstd = dense_products(h["h"], self.mu, self.logstd)
        return [mu], [logstd]


def _glorot(rows: int, columns: int) -> nn.Parameter:
    return nn.Parameter(nn.init.xavier_uniform_(torch.empty(rows, columns)))

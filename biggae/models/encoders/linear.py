"""The default encoder: linear graph convolutions, normalised to unit length. It has two parts:

    features     unit(Σₖ Âᵏ unit(XW)), k from 0 to the number of hops
    table        unit(ÂT), and outside training unit(ÂT + wT)

Under a joint loss the table, which can memorise the training edges, would leave the features
nothing to learn. A node's own row would give its excluded edges away, so training hardly sees it.

Where edges have etypes, each etype scales its messages by a learned vector, which starts at 1.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from biggae.graph import Schema
from biggae.kernels import FeatureRows, FeatureStore, project, unit
from biggae.kernels.segments import etype_sums
from biggae.models.encoders.base import Encoder, Hop, LogStdHeads, State

PARTS = "features", "table"


class FeatureMap(nn.Module):
    """x ↦ unit(xW). Dense features are centred and get a bias, so that their size still counts.

    It takes them `as_they_are` if they are sparse, or if each node type's have had that already.
    """

    centre: Tensor
    spread: Tensor

    def __init__(self, inputs: int, as_they_are: bool, width: int) -> None:
        super().__init__()
        weight = torch.randn(inputs + 1, width) / math.sqrt(width)
        self.weight = nn.Parameter(weight[1:].clone())
        self.bias = None if as_they_are else nn.Parameter(weight[0] / 2)
        self.register_buffer("centre", torch.zeros(0 if as_they_are else inputs))
        self.register_buffer("spread", torch.ones(()))

    def fit(self, x: FeatureStore) -> None:
        if self.bias is not None:
            sample = torch.tensor(x.sample(), dtype=torch.float64)
            self.centre.copy_(sample.mean(dim=0))
            self.spread.fill_(float(sample.var(dim=0, correction=0).sum().sqrt()) or 1)

    def matrix(self) -> Tensor:
        return self.weight

    def forward(self, x: FeatureRows) -> Tensor:
        if self.bias is None:
            return unit(project(x, self.matrix()))
        assert isinstance(x, Tensor)
        return unit(project(x - self.centre, self.matrix() / self.spread) + self.bias)


class LinearEncoder(Encoder):
    pinned: Tensor | None  # with node types, 1 for a target, whose scales keep a mean of 1

    def __init__(
        self,
        schema: Schema,
        features: FeatureMap | None,
        table_width: int,
        depth: int,
        variational: bool,
    ) -> None:
        super().__init__()
        self.features, self.depth = features, depth
        # Beside features the table has one hop: it needs no more, and deep blocks are wide.
        self.table_layer = depth - 1 if features else 0
        self._widths = [features.weight.shape[1] if features else 0, table_width]
        self.logstd = LogStdHeads([width for width in self._widths if width and variational])
        shape = len(schema.edge_types), 2 - schema.symmetric, sum(self._widths)
        self.relation_messages = nn.Parameter(torch.ones(shape)) if schema.has_etypes else None
        pinned = torch.tensor([[[float(edge.target)]] for edge in schema.edge_types])
        self.register_buffer("pinned", pinned if schema.has_ntypes else None, persistent=False)

    def message_scales(self) -> Tensor | None:
        """For all parts, which in a subclass are more."""
        return self._scales()

    def _scales(self) -> Tensor | None:
        """A row per etype, and one for self loops."""
        if self.relation_messages is None:
            return None
        scales: Tensor = self.relation_messages
        if self.pinned is not None:  # or they would fade beside a node's own row, which memorises
            scales = scales + self.pinned * (1 - scales.mean(dim=2, keepdim=True))
        return pad(scales.flatten(0, 1), (0, 0, 0, 1), value=1)

    def fit(self, x: FeatureStore) -> None:
        if self.features:
            self.features.fit(x)

    def inputs(self, x: FeatureRows | None, table: Tensor | None) -> State:
        return {"mapped": self.features(x)} if self.features else {}

    def layer(self, index: int, hop: Hop, h: State, table: Tensor | None) -> State:
        out, scales = {}, self._scales()
        if self.features:  # Horner's rule: h + Â(h + Â(h + …))
            out["mapped"] = hop.dst_rows(h["mapped"])
            plus = out["mapped"] if scales is None else None
            out["features"] = hop.aggregate(h.get("features", h["mapped"]), plus)
        if table is not None or "table" in h:
            out["table"] = hop.aggregate(h["table"]) if table is None else table
        if hop.segments and scales is not None:  # so far, the sums are by etype
            for part, scale in zip(PARTS, scales.split(self._widths, 1), strict=True):
                if part in out:
                    out[part] = etype_sums(out[part], hop.segments, scale)
            if self.features:
                out["features"] = out["features"] + out["mapped"]
        return out

    def means(self, h: State) -> list[Tensor]:
        return [unit(h[part]) for part in PARTS if part in h]

    def lengths(self, h: State) -> Tensor:
        return torch.stack([h[part].norm(dim=1) for part in PARTS if part in h], 1)

    def messages(self, h: State, table: Tensor | None) -> list[Tensor]:
        parts = h.get("features", h.get("mapped")), h.get("table", table)
        return [part for part in parts if part is not None]

    def posterior(self, h: State) -> tuple[list[Tensor], list[Tensor]]:
        return (means := self.means(h)), self.logstd.of(means)

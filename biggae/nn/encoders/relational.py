"""The default encoder for edges with types. Each kind of edge scales its messages by a vector.

So incoming and outgoing neighbours are summed apart. All vectors start at 1, as the plain encoder.
"""

import torch
from torch import Tensor, nn

from biggae.graph.types import EdgeTypes
from biggae.nn.encoders.base import Hop, State
from biggae.nn.encoders.linear import FeatureMap, LinearEncoder
from biggae.ops.bag_sums import bag_sums


class RelationalEncoder(LinearEncoder):
    def __init__(
        self,
        features: FeatureMap | None,
        table_width: int,
        depth: int,
        variational: bool,
        own_weights: tuple[float, float],
        types: EdgeTypes,
    ) -> None:
        """`own_weights` are those outside training and in it."""
        super().__init__(features, table_width, depth, variational, own_weights[0])
        self.trained_own_weight = own_weights[1]
        self._feature_width = features.weight.shape[1] if features else 0
        shape = max(1, types.relations), 1 + types.oriented, self._feature_width + table_width
        self.relation_messages = nn.Parameter(torch.ones(shape))

    def message_scales(self) -> Tensor:
        """A row per kind, and one for self loops."""
        return nn.functional.pad(self.relation_messages.flatten(0, 1), (0, 0, 0, 1), value=1)

    def layer(self, index: int, hop: Hop, h: State, table: Tensor | None) -> State:
        assert hop.bags
        scales, out = self.message_scales(), {}
        if self.features:
            out["mapped"] = hop.own(h["mapped"])
            bags = hop.aggregate(h.get("features", h["mapped"]))
            out["features"] = (
                bag_sums(bags, hop.bags, scales[:, : self._feature_width]) + out["mapped"]
            )
        if table is not None or "table" in h:
            bags = hop.aggregate(h["table"]) if table is None else table
            out["table"] = bag_sums(bags, hop.bags, scales[:, self._feature_width :])
        return out

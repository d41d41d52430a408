"""Blocks: for a set of nodes, an unbiased estimate of their rows of Â."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from biggae.graph.adjacency import Adjacency
from biggae.ops.a_hat import AHat, HiddenEdges, Messages, Rows
from biggae.ops.kernels import distinct_rows, sparse_product
from biggae.ops.sparse import Compacted, take
from biggae.sampling.neighbours import choose_picker


@dataclass(frozen=True)
class Block(Rows):
    """Its outputs are the nodes of its rows, and its inputs the distinct nodes of its columns."""

    compacted: Compacted | None  # unless its inputs are read in place, from all nodes' rows
    input_degrees: Tensor | None = None  # for layers that normalise by themselves

    @property
    def inputs(self) -> Compacted:
        assert self.compacted
        return self.compacted

    def aggregate(self, h: Tensor, plus: Tensor | None = None) -> Tensor:
        return sparse_product(self.inputs.matrix, self.inputs.transposed, h, plus)

    def own(self, h: Tensor) -> Tensor:
        return distinct_rows(h, take(self.inputs.matrix.columns, self.loops))

    def messages(self) -> Messages:
        assert self.input_degrees is not None
        columns = self.inputs.matrix.columns
        return self.as_messages(columns, take(self.input_degrees, columns))


class BlockSampler:
    def __init__(
        self, adjacency: Adjacency, sampler: str = "auto", device: torch.device | str = "cpu"
    ) -> None:
        self.a_hat = AHat(adjacency, device)
        self.a_hat.hold()
        self.picker = choose_picker(sampler, self.a_hat.indptr, self.a_hat.indices)

    def sample(
        self,
        nodes: Tensor,
        fanouts: Sequence[int],
        rng: np.random.Generator,
        hidden: HiddenEdges | None = None,
        in_place: bool = False,
    ) -> list[Block]:
        """One block per hop, from the sorted nodes inwards. The last may be read `in_place`."""
        blocks: list[Block] = []
        with self.a_hat.without(hidden):
            for hop, fanout in enumerate(fanouts, 1):
                nodes, seed = blocks[-1].inputs.used if blocks else nodes, int(rng.integers(2**31))
                crowded = (
                    nodes[:0]
                    if fanout < 0
                    else nodes.masked_select(self.a_hat.degrees(nodes) > fanout)
                )
                picked = self.picker(crowded, fanout, seed) if len(crowded) else None
                rows = self.a_hat.rows(nodes, fanout, picked, hidden)
                compacted = None if in_place and hop == len(fanouts) else rows.entries.compacted()
                blocks.append(Block(rows.entries, rows.bags, compacted))
        return blocks

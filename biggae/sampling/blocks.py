"""Blocks: for a set of nodes, an unbiased estimate of their rows of Â."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from biggae.graph import Adjacency
from biggae.kernels import (
    AHat,
    Compacted,
    ExcludedEdges,
    HopEdges,
    Rows,
    distinct_rows,
    sparse_product,
    take,
)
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

    def dst_rows(self, h: Tensor) -> Tensor:
        return distinct_rows(h, take(self.inputs.matrix.columns, self.loops))

    def edges(self) -> HopEdges:
        assert self.input_degrees is not None
        columns = self.inputs.matrix.columns
        return self.as_edges(columns, take(self.input_degrees, columns))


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
        excluded: ExcludedEdges | None = None,
        in_place: bool = False,
    ) -> list[Block]:
        """A block per hop, from the inputs to the sorted nodes. The first may be `in_place`."""
        blocks: list[Block] = []
        with self.a_hat.without(excluded):
            for hop, fanout in enumerate(fanouts, 1):
                pick = partial(self.picker, fanout=fanout, seed=int(rng.integers(2**31)))
                nodes = blocks[0].inputs.used if blocks else nodes
                rows = self.a_hat.rows(nodes, fanout, pick, excluded)
                compacted = None if in_place and hop == len(fanouts) else rows.entries.compacted()
                blocks.insert(0, Block(rows.entries, rows.segments, compacted))
        return blocks

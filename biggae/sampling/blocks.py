"""Blocks: for a set of nodes, an unbiased estimate of their rows of Â."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, where

from biggae.graph import Adjacency
from biggae.kernels import (
    AHat,
    Compacted,
    ExcludedEdges,
    HopEdges,
    Rows,
    as_tensor,
    distinct_rows,
    formula,
    sparse_product,
    take,
)
from biggae.sampling.draws import Draws
from biggae.sampling.neighbours import NeighbourPicker, WeightedPicker, choose_picker


@dataclass(frozen=True)
class Block(Rows):
    """Its outputs are the nodes of its rows, and its inputs the distinct nodes of its columns."""

    compacted: Compacted | None  # unless its inputs are read in place, from all nodes' rows
    input_degrees: Tensor | None = None  # for layers that normalise by themselves
    distinct_seeds: bool = True  # in the order of time, a node may be an output at several times

    @property
    def inputs(self) -> Compacted:
        assert self.compacted
        return self.compacted

    def aggregate(self, h: Tensor, plus: Tensor | None = None) -> Tensor:
        return sparse_product(self.inputs.matrix, self.inputs.transposed, h, plus)

    def dst_rows(self, h: Tensor) -> Tensor:
        rows = take(self.inputs.matrix.columns, self.loops)
        if not self.distinct_seeds:
            return take(h, rows)
        if self.entries.padded_width:
            rows = _unless_empty(range(len(rows)), rows, (self.segments or self.entries).offsets)
        return distinct_rows(h, rows)

    def edges(self) -> HopEdges:
        assert self.input_degrees is not None
        columns = self.inputs.matrix.columns
        return self.as_edges(columns, take(self.input_degrees, columns))


@formula(torch.int64, each=2)
def _unless_empty(at: Tensor, row: Tensor, offsets: Tensor) -> Tensor:
    """Empty rows have no self loop. Each gets another input, since a GPU adds to one slowly."""
    return where(take(offsets, at) < take(offsets, at + 1), row, at)


class BlockSampler:
    def __init__(
        self,
        adjacency: Adjacency,
        sampler: str = "auto",
        device: torch.device | str = "cpu",
        summed_weights: np.ndarray | None = None,
    ) -> None:
        """With `summed_weights` it draws by weight, unless DGL is asked for."""
        self.a_hat = AHat(adjacency, device)
        self.a_hat.hold()
        self.picker: NeighbourPicker
        if summed_weights is not None and sampler != "dgl":
            self.picker = WeightedPicker(self.a_hat, as_tensor(summed_weights, device))
        else:
            self.picker = choose_picker(sampler, self.a_hat.indptr, self.a_hat.indices)
        self._by_weight = isinstance(self.picker, WeightedPicker)

    def sample(
        self,
        nodes: Tensor,
        fanouts: Sequence[int],
        draws: Draws,
        excluded: ExcludedEdges | None = None,
        in_place: bool = False,
        present: Tensor | None = None,
    ) -> list[Block]:
        """A block per hop, from the inputs to the sorted nodes. The first may be `in_place`.

        With `present`, as `PaddedRows` takes it, their shapes are fixed.
        """
        blocks: list[Block] = []
        with self.a_hat.without(excluded):
            for hop, fanout in enumerate(fanouts, 1):
                pick = partial(self.picker, fanout=fanout, key=draws.key())
                if blocks:
                    nodes, present = blocks[0].inputs.used, blocks[0].inputs.present
                rows = self.a_hat.rows(nodes, fanout, pick, excluded, present, self._by_weight)
                compacted = None if in_place and hop == len(fanouts) else rows.entries.compacted()
                blocks.insert(0, Block(rows.entries, rows.segments, compacted))
        return blocks

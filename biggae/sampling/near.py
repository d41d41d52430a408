"""Each edge's own negatives: nodes as near to its ends as a new edge's other end can be.

Among a million nodes a shared pool teaches only where a node's neighbourhood is. The top of its
list is an order within that neighbourhood, which these teach.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from biggae.graph import Schema
from biggae.kernels import AHat, Pairs, move
from biggae.kernels.walks import are_linked, walk

TRIES = 3  # for a walk to end at a non-neighbour


@dataclass(frozen=True)
class NearNegatives:
    pairs: Pairs  # the batch's edges, and then cat([src, dst]) with each row of negatives
    usable: Tensor  # rows × ends: which of those are no edge

    @classmethod
    def of(cls, src: Tensor, dst: Tensor, nodes: Tensor, usable: Tensor, seeds: int) -> Self:
        """From what `draw_near` gave, with all nodes as rows of the encoder's output."""
        ends = torch.cat([src, dst]).repeat(len(usable))
        others = torch.cat([nodes, nodes.roll(len(src))][: len(usable)])
        return cls(Pairs.of(torch.cat([src, ends]), torch.cat([dst, others]), None, seeds), usable)


def draw_near(
    a_hat: AHat, schema: Schema, src: Tensor, dst: Tensor, rng: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """A node for each of cat([src, dst]), and whether it is usable: by that end, and by the other.

    It is two hops away, or three with two node types, where the other end has no use for it.
    """
    ends = torch.cat([src, dst])

    def are_usable(ends: Tensor, nodes: Tensor) -> Tensor:
        return (ends != nodes) & ~are_linked(a_hat, ends, nodes)

    draws = torch.from_numpy(rng.random((2 + schema.bipartite, TRIES * len(ends))))
    starts = ends.repeat_interleave(TRIES)
    tried = walk(a_hat, starts, move(draws, a_hat.device))
    usable, first = are_usable(starts, tried).view(-1, TRIES).max(dim=1)
    nodes = tried.view(-1, TRIES).gather(1, first[:, None])[:, 0]
    if schema.bipartite:
        return nodes, usable[None]
    return nodes, torch.stack([usable, are_usable(ends, nodes.roll(len(src)))])

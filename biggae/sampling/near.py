"""Each edge's own negatives: nodes as near to its ends as a new edge's other end can be.

Among a million nodes a shared pool teaches only where a node's neighbourhood is. The top of its
list is an order within that neighbourhood, which these teach.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, where

from biggae.graph import Schema
from biggae.kernels import AHat, Pairs, formula, take
from biggae.kernels.walks import are_linked, walk
from biggae.sampling.draws import Draws

TRIES = 3  # for a walk to end at a non-neighbour


@dataclass(frozen=True)
class NearNegatives:
    pairs: Pairs  # the batch's edges, and then cat([src, dst]) with each row of negatives
    usable: Tensor  # rows × ends: which of those are no edge

    @classmethod
    def of(cls, edges: Pairs, nodes: Tensor, usable: Tensor) -> Self:
        """From what `draw_near` gave, with all nodes as rows of the encoder's output."""
        (src, dst), (of_src, of_dst), rows = edges, nodes.chunk(2), len(usable)
        ends, others = [src, dst] * rows, [of_src, of_dst, of_dst, of_src][: 2 * rows]
        pairs = edges.among_the_same_rows(torch.cat([src, *ends]), torch.cat([dst, *others]))
        return cls(pairs, usable)


def draw_near(a_hat: AHat, schema: Schema, ends: Tensor, draws: Draws) -> tuple[Tensor, Tensor]:
    """A node for each of cat([src, dst]), and whether it is usable: by that end, and by the other.

    It is two hops away, or three with two node types, where the other end has no use for it.
    """
    graph = a_hat.indptr, a_hat.indices, a_hat.largest_degree.bit_length()
    starts = ends[:, None].expand(-1, TRIES).flatten()
    tried = _tried(starts, draws.bits(len(starts)), *graph, 2 + schema.bipartite)
    nodes, usable = _first_usable(range(len(ends)), *tried)
    if schema.bipartite:
        return nodes, usable[None]
    return nodes, torch.stack([usable, _is_usable(ends, nodes.roll(len(ends) // 2), *graph)])


def _is_far(end: Tensor, node: Tensor, indptr: Tensor, indices: Tensor, depth: int) -> Tensor:
    return (end != node) & ~are_linked(end, node, indptr, indices, depth)


_is_usable = formula(torch.bool, each=2)(_is_far)


@formula(torch.int64, torch.bool, each=2)
def _tried(
    start: Tensor, bits: Tensor, indptr: Tensor, indices: Tensor, depth: int, hops: int
) -> tuple[Tensor, Tensor]:
    node = walk(start, bits, indptr, indices, hops)
    return node, _is_far(start, node, indptr, indices, depth)


@formula(torch.int64, torch.bool)
def _first_usable(end: Tensor, tried: Tensor, usable: Tensor) -> tuple[Tensor, Tensor]:
    place = end * TRIES
    for _ in range(1, TRIES):
        place = where(take(usable, place), place, place + 1)
    return take(tried, place), take(usable, place)

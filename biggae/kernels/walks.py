"""Random walks, and tests for an edge, on the device of an adjacency without etypes."""

import torch
from torch import Tensor

from biggae.kernels.a_hat import AHat
from biggae.kernels.compiled import compiles
from biggae.kernels.sparse import last_up_to, take


def walk(a_hat: AHat, nodes: Tensor, draws: Tensor) -> Tensor:
    """Where walks end that turn back only at a dead end. Each must start at a node with an edge.

    `draws` are uniform in [0, 1), with a row per hop.
    """
    before = None
    for draw in draws:
        first, last = take(a_hat.indptr, nodes), take(a_hat.indptr, nodes + 1) - 1
        # After the first hop the last neighbour is not drawn, and stands in for the way back.
        choices = last - first + (before is None)
        after = take(a_hat.indices, first + (draw * choices).long())
        if before is not None:
            after = torch.where(after == before, take(a_hat.indices, last), after)
        before, nodes = nodes, after
    return nodes


def are_linked(a_hat: AHat, src: Tensor, dst: Tensor) -> Tensor:
    """By a binary search among each src's neighbours, of which it must have one."""
    low, sizes = take(a_hat.indptr, src), a_hat.degrees(src)
    if compiles(src):
        low = last_up_to(a_hat.indices, dst, low, sizes)
    else:
        for _ in range(a_hat.largest_degree.bit_length()):
            half = sizes >> 1
            low += half * (take(a_hat.indices, low + half) <= dst)
            sizes -= half
    return take(a_hat.indices, low) == dst

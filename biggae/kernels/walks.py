"""Random walks, and tests for an edge. Formulas may use them."""

from torch import Tensor, clamp_max, where

from biggae.kernels.formulas import take
from biggae.kernels.hashing import FIRST, below
from biggae.kernels.searching import first_from, last_up_to


def walk(start: Tensor, bits: Tensor, indptr: Tensor, indices: Tensor, hops: int) -> Tensor:
    """Where a walk ends that turns back only at a dead end. Its start must have an edge."""
    before, first = start, take(indptr, start)
    node = take(indices, first + below(bits, take(indptr, start + 1) - first))
    for _ in range(1, hops):
        # The last neighbour is not drawn, and stands in for the way back.
        first, last, bits = take(indptr, node), take(indptr, node + 1) - 1, bits * FIRST
        after = take(indices, first + below(bits, last - first))
        before, node = node, where(after == before, take(indices, last), after)
    return node


def are_linked(
    src: Tensor,
    etype: Tensor,
    dst: Tensor,
    indptr: Tensor,
    indices: Tensor,
    etypes: Tensor | None,
    depth: int,
) -> Tensor:
    """By a binary search among src's neighbours, of which it has from 1 to 2 to the `depth`."""
    low, stop = take(indptr, src), take(indptr, src + 1)
    if etypes is None:
        found = take(indices, last_up_to(indices, dst, low, stop - low, depth)) == dst
    else:
        eid = clamp_max(first_from(src, etype, dst, indptr, indices, etypes, depth), stop - 1)
        found = (take(indices, eid) == dst) & (take(etypes, eid) == etype)
    return found

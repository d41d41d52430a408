"""Each edge's own negatives: nodes as near to its ends as a new edge's other end can be.

Among a million nodes a shared pool teaches only where a node's neighbourhood is. The top of its
list is an order within that neighbourhood, which these teach. So do an end's known non-edges, and
in a small group, which a pool seldom meets, any node of that group.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple, Self

import torch
from torch import Tensor, clamp_max, searchsorted, where

from biggae.graph import Candidates, Graph, Schema
from biggae.kernels import AHat, Pairs, as_tensor, formula, take
from biggae.kernels.hashing import below
from biggae.kernels.searching import first_from
from biggae.kernels.walks import are_linked, walk
from biggae.sampling.draws import Draws

TRIES = 3  # for a walk to end at a non-neighbour
NON_EDGE_WORTH = 32  # in nodes of a softmax, since any other negative may be an edge to come


class Ends(NamedTuple):
    """Of a batch's edges: each src, and then each dst."""

    nodes: Tensor
    etypes: Tensor  # that lead to the other end


class Near(NamedTuple):
    nodes: Tensor  # one for each end
    usable: Tensor  # rows × ends. In a second row, the other end of each edge takes its node too
    source: Literal["walk", "group", "known"]


NearSampler = Callable[[Ends, Draws], Near]


@dataclass(frozen=True)
class NearNegatives:
    pairs: Pairs  # the batch's edges, and then cat([src, dst]) with each row of negatives
    usable: Tensor  # rows × ends: which of those are no edge
    walked: int  # how many of the first rows come from walks
    known: bool  # whether the last row is of --non-edges
    degrees: Tensor | None  # of each negative, as `EdgeBatch.etype_degrees`

    @classmethod
    def of(cls, edges: Pairs, found: Sequence[Near], degrees: Tensor | None) -> Self:
        """With all nodes as rows of the encoder's output."""
        (src, dst), others = edges, in_rows(found)
        ends = [src, dst] * (len(others) // 2)
        pairs = edges.among_the_same_rows(torch.cat([src, *ends]), torch.cat([dst, *others]))
        usable = torch.cat([near.usable for near in found]) if found[1:] else found[0].usable
        walked = len(found[0].usable) * (found[0].source == "walk")
        return cls(pairs, usable, walked, found[-1].source == "known", degrees)

    def with_worth(self, logits: Tensor) -> Tensor:
        """The last row of `logits` is that of its own last row."""
        if not self.known:
            return logits
        return torch.cat([logits[:-1], logits[-1:] + math.log(NON_EDGE_WORTH)])

    @property
    def rows(self) -> Tensor:
        """Of the encoder's output, in the shape of `usable`."""
        return self.pairs.dst[self.usable.shape[1] // 2 :].view(self.usable.shape)


def in_rows(found: Sequence[Near]) -> list[Tensor]:
    """Their nodes as `usable` has them, in halves."""
    halves = ((near.nodes.chunk(2), len(near.usable)) for near in found)
    return [half for (a, b), rows in halves for half in (a, b, b, a)[: 2 * rows]]


def near_samplers(graph: Graph, a_hat: AHat, walks: bool) -> list[NearSampler]:
    samplers: list[NearSampler] = [Walks(graph.schema, a_hat)] if walks else []
    if graph.groups is not None:
        samplers.append(OwnGroup(graph.warm_candidates(), a_hat))
    if non_edges := graph.non_edges("train"):
        samplers.append(KnownNonEdges(AHat(non_edges, a_hat.device)))
    return samplers


class Walks:
    """Two hops away, or three if that is no node of the right type."""

    def __init__(self, schema: Schema, a_hat: AHat) -> None:
        self._graph = a_hat.indptr, a_hat.indices, a_hat.etypes, a_hat.depth
        self._hops = 2 + schema.bipartite
        self._shared = schema.symmetric and not schema.node_types[1:]
        self._far: list[Tensor | None] = [None, None]
        if schema.has_ntypes:  # the first and last node of the type that each etype leads to
            bounds = schema.starts[schema.far_types], schema.starts[schema.far_types + 1] - 1
            self._far = [as_tensor(nodes, a_hat.device) for nodes in bounds]

    def __call__(self, ends: Ends, draws: Draws) -> Near:
        count, graph = len(ends.nodes), self._graph
        bits = draws.bits(TRIES * count)
        tried = _tried(range(len(bits)), bits, *ends, *self._far, *graph, self._hops)
        nodes, usable = _first_usable(range(count), *tried)
        if not self._shared:
            return Near(nodes, usable[None], "walk")
        for_the_other_end = _is_usable(*ends, nodes.roll(count // 2), *graph)
        return Near(nodes, torch.stack([usable, for_the_other_end]), "walk")


class OwnGroup:
    """A uniform node of the end's group, for --within."""

    def __init__(self, candidates: Candidates, a_hat: AHat) -> None:
        placed, schema = partial(as_tensor, device=a_hat.device), candidates.schema
        self._graph = a_hat.indptr, a_hat.indices, a_hat.etypes, a_hat.depth
        self._ordered, self._keys = map(placed, candidates.by_group())
        assert candidates.groups is not None
        self._groups, self._far_types = placed(candidates.groups), placed(schema.far_types)
        self._two_sided = placed(schema.starts[1:2]) if schema.bipartite else None

    def __call__(self, ends: Ends, draws: Draws) -> Near:
        far = take(self._far_types, ends.etypes)
        if self._two_sided is not None:  # whose edges may have no etypes
            far = (ends.nodes < self._two_sided).long()
        known = self._groups, self._keys, self._ordered
        nodes, some = _of_the_group(ends.nodes, far, draws.bits(len(far)), *known)
        return Near(nodes, (some & _is_usable(*ends, nodes, *self._graph))[None], "group")


class KnownNonEdges:
    """One of the end's --non-edges, if it has any."""

    def __init__(self, non_edges: AHat) -> None:
        self._graph = non_edges.indptr, non_edges.indices, non_edges.etypes, non_edges.depth

    def __call__(self, ends: Ends, draws: Draws) -> Near:
        nodes, usable = _non_neighbour(*ends, draws.bits(len(ends.nodes)), *self._graph)
        return Near(nodes, usable[None], "known")


def _is_far(
    end: Tensor,
    etype: Tensor,
    node: Tensor,
    indptr: Tensor,
    indices: Tensor,
    etypes: Tensor | None,
    depth: int,
) -> Tensor:
    return (end != node) & ~are_linked(end, etype, node, indptr, indices, etypes, depth)


_is_usable = formula(torch.bool, each=3)(_is_far)


@formula(torch.int64, torch.bool, each=2)
def _tried(
    at: Tensor,
    bits: Tensor,
    ends: Tensor,
    end_etypes: Tensor,
    firsts: Tensor | None,
    lasts: Tensor,
    indptr: Tensor,
    indices: Tensor,
    etypes: Tensor | None,
    depth: int,
    hops: int,
) -> tuple[Tensor, Tensor]:
    start, etype = take(ends, at // TRIES), take(end_etypes, at // TRIES)
    node = walk(start, bits, indptr, indices, hops)
    if firsts is not None:
        first, last = take(firsts, etype), take(lasts, etype)
        farther = walk(start, bits, indptr, indices, hops + 1)
        node = where((first <= node) & (node <= last), node, farther)
        node = where((first <= node) & (node <= last), node, start)
    return node, _is_far(start, etype, node, indptr, indices, etypes, depth)


@formula(torch.int64, torch.bool)
def _first_usable(end: Tensor, tried: Tensor, usable: Tensor) -> tuple[Tensor, Tensor]:
    place = end * TRIES
    for _ in range(1, TRIES):
        place = where(take(usable, place), place, place + 1)
    return take(tried, place), take(usable, place)


@formula(torch.int64, torch.bool, each=3)
def _of_the_group(
    end: Tensor, ntype: Tensor, bits: Tensor, groups: Tensor, keys: Tensor, ordered: Tensor
) -> tuple[Tensor, Tensor]:
    key = (ntype << 32) + take(groups, end) + 1
    first, stop = searchsorted(keys, key), searchsorted(keys, key + 1)
    place = clamp_max(first + below(bits, stop - first), len(keys) - 1)
    return where(first < stop, take(ordered, place), end), first < stop


@formula(torch.int64, torch.bool, each=3)
def _non_neighbour(
    end: Tensor,
    etype: Tensor,
    bits: Tensor,
    indptr: Tensor,
    indices: Tensor,
    etypes: Tensor | None,
    depth: int,
) -> tuple[Tensor, Tensor]:
    first, stop = take(indptr, end), take(indptr, end + 1)
    if etypes is not None:
        first = first_from(end, etype, end * 0, indptr, indices, etypes, depth)
        stop = first_from(end, etype + 1, end * 0, indptr, indices, etypes, depth)
    place = clamp_max(first + below(bits, stop - first), len(indices) - 1)
    return where(first < stop, take(indices, place), end), first < stop

"""A batch's own edges, which its encoder must not see."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, clamp_max, clamp_min, searchsorted, where

from biggae.kernels.compiled import compiles
from biggae.kernels.formulas import formula, take
from biggae.kernels.groups import in_order, offsets_of


@dataclass(frozen=True)
class ExcludedEdges:
    """From either end. Off the host the shapes are fixed, so keys and nodes may repeat."""

    keys: Tensor  # of src, dst and etype, sorted
    nodes: Tensor  # their ends, sorted
    counts: Tensor  # a node's add up to its number of edges
    strength: Tensor  # the summed weight of a node's edges, at its last place, and else 0

    @classmethod
    def of(
        cls,
        edges: Sequence[Tensor],
        weights: Tensor | None,
        num_nodes: int,
        num_etypes: int,
        paired: int,
    ) -> Self:
        """`paired` is as in the schema."""
        keys = torch.cat(_keys(*edges, num_nodes, num_etypes, paired))
        per_node = num_nodes * num_etypes
        if weights is None:
            keys = in_order(keys)
        else:
            keys, order = keys.sort()
            weights = take(weights.repeat(2), order)
        if not compiles(keys):
            nodes, counts, weights, offsets = _runs(range(len(keys) + 1), keys, weights, per_node)
            strength = torch.segment_reduce(weights[:-1], "sum", offsets=offsets, unsafe=True)
            return cls(keys, nodes[:-1], counts[:-1], strength)
        keys, repeats = keys.unique_consecutive(return_counts=True)
        nodes, counts = (keys // per_node).unique_consecutive(return_counts=True)
        if weights is None:
            return cls(keys, nodes, counts, counts.float())
        weights = take(weights, offsets_of(repeats)[:-1])
        return cls(keys, nodes, counts, torch.segment_reduce(weights, "sum", lengths=counts))


@formula(torch.int64, torch.int64, each=3)
def _keys(
    src: Tensor, dst: Tensor, etype: Tensor, num_nodes: int, num_etypes: int, paired: int
) -> tuple[Tensor, Tensor]:
    forward, back = src * num_nodes + dst, dst * num_nodes + src
    return forward * num_etypes + etype, back * num_etypes + reverse(etype, paired)


def reverse(etype: Tensor, paired: int) -> Tensor:
    """`Schema.reverse`, for a formula."""
    return where(etype < paired, etype ^ 1, etype)


def is_first(at: Tensor, keys: Tensor) -> Tensor:
    """Among equal sorted keys."""
    return (at == 0) | (take(keys, at) != take(keys, clamp_min(at - 1, 0)))


@formula(torch.int64, torch.int64, torch.float32, torch.int64)
def _runs(at: Tensor, keys: Tensor, weights: Tensor | None, per_node: int) -> tuple[Tensor, ...]:
    own = clamp_max(at, len(keys) - 1)
    node, count = take(keys, own) // per_node, where(is_first(own, keys), 1, 0)
    weight = count * 1.0
    if weights is not None:
        weight = weight * take(weights, own)
    return node, count, weight, where(at == own, searchsorted(keys, node * per_node), at)

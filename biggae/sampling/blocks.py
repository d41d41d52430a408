"""Blocks: for a set of nodes, an unbiased estimate of their rows of Â."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from biggae.graph.adjacency import Adjacency
from biggae.ops.kernels import distinct_rows, sparse_product
from biggae.ops.memory import as_tensor
from biggae.ops.propagation import Messages
from biggae.ops.sparse import Csr, Groups, fetch, offsets_of, take
from biggae.sampling.neighbours import choose_picker


@dataclass(frozen=True)
class Block:
    """A matrix with a row per output node and a column per input node, self loops included."""

    input_nodes: Tensor
    matrix: Csr
    transposed: Csr
    input_degrees: Tensor | None = None  # for layers that normalise by themselves

    def aggregate(self, h: Tensor) -> Tensor:
        """The outputs' rows of Âh, from the inputs' rows of h."""
        return sparse_product(self.matrix, self.transposed, h)

    def own(self, h: Tensor) -> Tensor:
        """The outputs' rows of h."""
        return distinct_rows(h, self.own_columns)

    def messages(self) -> Messages:
        assert self.input_degrees is not None
        matrix = self.matrix.without_zeros()  # which are the hidden edges
        outputs = torch.repeat_interleave(matrix.offsets.diff(), output_size=len(matrix.columns))
        nodes, degrees = (take(of, matrix.columns) for of in (self.input_nodes, self.input_degrees))
        return Messages(matrix.columns, outputs, matrix.values, nodes, degrees, self.own_columns)

    @property
    def own_columns(self) -> Tensor:
        """Where each output node is among the inputs. Its self loop comes first in its row."""
        return take(self.matrix.columns, self.matrix.offsets[:-1])

    def gather(self, of_all_nodes: Tensor, own_weight: float = 0) -> Tensor:
        """Rows of (Â + own_weight·I)H, read in place from a matrix over the whole graph."""
        nodes = take(self.input_nodes, self.matrix.columns)
        rows = Csr(self.matrix.offsets, nodes, self.matrix.values) @ of_all_nodes
        if own_weight:
            rows.add_(fetch(of_all_nodes, take(nodes, self.matrix.offsets[:-1])), alpha=own_weight)
        return rows


@dataclass(frozen=True)
class HiddenEdges:
    """Edges that the encoder must not see, in either direction."""

    keys: Tensor  # both directions, packed and sorted
    nodes: Tensor  # their distinct ends
    counts: Tensor  # per node
    strength: Tensor  # summed weight per node

    @classmethod
    def of(cls, src: Tensor, dst: Tensor, weights: Tensor | None = None) -> "HiddenEdges":
        keys, order = torch.cat([src << 32 | dst, dst << 32 | src]).sort()
        keys, repeats = keys.unique_consecutive(return_counts=True)
        nodes, counts = (keys >> 32).unique_consecutive(return_counts=True)
        if weights is None:
            return cls(keys, nodes, counts, counts.float())
        weights = take(weights.repeat(2), take(order, offsets_of(repeats)[:-1]))
        return cls(keys, nodes, counts, torch.segment_reduce(weights, "sum", lengths=counts))

    def include(self, src: Tensor, dst: Tensor) -> Tensor:
        keys = src << 32 | dst
        places = torch.searchsorted(self.keys, keys).clamp_(max=len(self.keys) - 1)
        return take(self.keys, places) == keys


class BlockSampler:
    """With S the sampled ones of v's n neighbours, and d the whole graph's degrees plus one:

    (ÂH)ᵥ ≈ Hᵥ/dᵥ + (n/|S|) Σ_{u∈S} wᵤᵥ Hᵤ/√(dᵤdᵥ)
    """

    def __init__(
        self, adjacency: Adjacency, sampler: str = "auto", device: torch.device | str = "cpu"
    ) -> None:
        self.indptr = as_tensor(adjacency.indptr, device)
        self.indices = as_tensor(adjacency.indices, device)
        self.weights = None if adjacency.weights is None else as_tensor(adjacency.weights, device)
        self._strength = as_tensor(adjacency.strength, device)
        self._scale = (self._strength + 1).rsqrt_()
        self._scale_in_use = threading.Lock()  # validation samples while a thread prefetches
        self.picker = choose_picker(sampler, self.indptr, self.indices)

    def degrees(self, nodes: Tensor, hidden: HiddenEdges | None = None) -> Tensor:
        """With `hidden`, the nodes must be sorted and include its ends."""
        degrees = take(self.indptr, nodes + 1) - take(self.indptr, nodes)
        if hidden is not None:
            degrees.scatter_add_(0, torch.searchsorted(nodes, hidden.nodes), -hidden.counts)
        return degrees

    def sample(
        self,
        nodes: Tensor,
        fanouts: Sequence[int],
        rng: np.random.Generator,
        hidden: HiddenEdges | None = None,
    ) -> list[Block]:
        """One block per hop, from the output inwards."""
        blocks = []
        with self._scale_in_use, self._degrees_without(hidden):
            for fanout in fanouts:
                blocks.append(self._block(nodes, fanout, int(rng.integers(2**31)), hidden))
                nodes = blocks[-1].input_nodes
        return blocks

    @contextmanager
    def _degrees_without(self, hidden: HiddenEdges | None) -> Iterator[None]:
        """A degree that still counted a hidden edge would give it away."""
        if hidden is None:
            yield
            return
        whole = take(self._scale, hidden.nodes)
        left = (take(self._strength, hidden.nodes) - hidden.strength).clamp_(min=0)
        self._scale.scatter_(0, hidden.nodes, (left + 1).rsqrt_())
        try:
            yield
        finally:
            self._scale.scatter_(0, hidden.nodes, whole)

    def _block(self, nodes: Tensor, fanout: int, seed: int, hidden: HiddenEdges | None) -> Block:
        degrees = self.degrees(nodes)
        counts = degrees if fanout < 0 else degrees.clamp(max=fanout)
        slots = self.picker(nodes, fanout, seed)
        rows = torch.repeat_interleave(counts, output_size=len(slots))
        neighbours = take(self.indices, slots)
        own_scale = take(self._scale, nodes)
        weights = take(own_scale * degrees / counts.clamp(min=1), rows)
        weights *= take(self._scale, neighbours)
        if self.weights is not None:
            weights *= take(self.weights, slots)
        if hidden is not None:  # n/|S| counts hidden edges too, which keeps the rest unbiased
            weights.masked_fill_(hidden.include(take(nodes, rows), neighbours), 0)

        offsets = offsets_of(counts + 1)
        places = torch.arange(1, len(slots) + 1, device=slots.device).add_(rows)

        def with_self_loops(own: Tensor, sampled: Tensor) -> Tensor:
            entries = own.new_empty(len(nodes) + len(slots))
            return entries.scatter_(0, offsets[:-1], own).scatter_(0, places, sampled)

        inputs = Groups.of(with_self_loops(nodes, neighbours))
        values = with_self_loops(own_scale.square(), weights)
        rows = torch.repeat_interleave(counts + 1, output_size=len(values))
        return Block(
            inputs.distinct,
            Csr(offsets, inputs.labels, values),
            Csr(inputs.offsets, take(rows, inputs.order), take(values, inputs.order)),
        )

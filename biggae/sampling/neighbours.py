"""Choosing neighbours: by DGL where it can, else by plain torch."""

import os
from importlib.util import find_spec
from typing import Protocol

import torch
from torch import Tensor

from biggae.errors import UserError
from biggae.ops.sparse import expand, take


class NeighbourPicker(Protocol):
    def __call__(self, nodes: Tensor, fanout: int, seed: int) -> Tensor:
        """The slots of min(degree, fanout) distinct uniform neighbours, node after node.

        A fan-out of -1 takes all. `seed` is below 2³¹.
        """


class DglPicker:
    def __init__(self, indptr: Tensor, indices: Tensor) -> None:
        os.environ["DGLBACKEND"] = "pytorch"  # else it prints to stdout and writes into HOME
        import dgl

        self._dgl = dgl
        # With CSC as its only format the graph wraps the mapped arrays, and an edge id is a slot.
        self._graph = dgl.graph(
            ("csc", (indptr, indices, indices[:0])), num_nodes=len(indptr) - 1
        ).formats("csc")

    def __call__(self, nodes: Tensor, fanout: int, seed: int) -> Tensor:
        self._dgl.seed(seed)  # the generator is per thread, so seed on the one that samples
        frontier = self._dgl.sampling.sample_neighbors(self._graph, nodes, fanout, copy_ndata=False)
        return frontier.edata[self._dgl.EID]


class TorchPicker:
    def __init__(self, indptr: Tensor) -> None:
        self._indptr = indptr

    def __call__(self, nodes: Tensor, fanout: int, seed: int) -> Tensor:
        starts = take(self._indptr, nodes)
        degrees = take(self._indptr, nodes + 1) - starts
        offsets, _, slots = expand(starts, degrees if fanout < 0 else degrees.clamp(max=fanout))
        crowded = (degrees > fanout).nonzero().flatten()
        if fanout > 0 and len(crowded):
            generator = torch.Generator(nodes.device).manual_seed(seed)
            chosen = _distinct_below(take(degrees, crowded), fanout, generator)
            places = take(offsets, crowded) + torch.arange(fanout, device=nodes.device)[:, None]
            slots.scatter_(0, places.flatten(), (chosen + take(starts, crowded)).flatten())
        return slots


def _distinct_below(limits: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Floyd's algorithm for all limits at once: a column is a uniform subset of its range."""
    tops = limits - count + torch.arange(count, device=limits.device)[:, None]
    chosen = torch.randint(2**62, tops.shape, generator=generator, device=limits.device)
    chosen %= tops + 1
    for draw in range(1, count):
        repeated = (chosen[:draw] == chosen[draw]).any(dim=0)
        chosen[draw] = torch.where(repeated, tops[draw], chosen[draw])
    return chosen


def choose_picker(name: str, indptr: Tensor, indices: Tensor) -> NeighbourPicker:
    usable = indptr.device.type == "cpu" and find_spec("dgl") is not None
    if name == "dgl" and not usable:
        raise UserError("--sampler dgl needs DGL installed; give --sampler torch")
    return DglPicker(indptr, indices) if usable and name != "torch" else TorchPicker(indptr)

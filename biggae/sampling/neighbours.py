"""Choosing neighbours: by DGL where it can, else by plain torch."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib.util import find_spec
from types import ModuleType
from typing import Protocol

import torch
from torch import Tensor

from biggae.ops.sparse import expand, take


class NeighbourPicker(Protocol):
    def __call__(self, nodes: Tensor, fanout: int, seed: int) -> Tensor:
        """The slots of min(degree, fanout) distinct uniform neighbours, node after node.

        A fan-out of -1 takes all. `seed` is below 2³¹.
        """


def import_dgl() -> ModuleType:
    os.environ["DGLBACKEND"] = "pytorch"  # else it prints to stdout and writes into HOME
    import dgl

    return dgl


class DglPicker:
    def __init__(self, indptr: Tensor, indices: Tensor) -> None:
        self._dgl = dgl = import_dgl()
        # With CSC as its only format the graph wraps the mapped arrays, and an edge id is a slot.
        self._graph = dgl.graph(
            ("csc", (indptr, indices, indices[:0])), num_nodes=len(indptr) - 1
        ).formats("csc")

    def __call__(self, nodes: Tensor, fanout: int, seed: int) -> Tensor:
        return _sampling_thread(os.getpid()).submit(self._pick, nodes, fanout, seed).result()

    def _pick(self, nodes: Tensor, fanout: int, seed: int) -> Tensor:
        dgl = self._dgl
        torch.get_num_threads()  # torch sets a thread's OpenMP count on first use; let it be first
        dgl.utils.set_num_threads(1)  # for this thread alone
        dgl.seed(seed)
        frontier = dgl.sampling.sample_neighbors(self._graph, nodes, fanout, copy_ndata=False)
        return frontier.edata[dgl.EID]


@cache
def _sampling_thread(process: int) -> ThreadPoolExecutor:
    """DGL gives each thread a random stream by its order of first use, so one thread draws all."""
    return ThreadPoolExecutor(max_workers=1)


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
    return DglPicker(indptr, indices) if usable and name != "torch" else TorchPicker(indptr)

"""Choosing neighbours: by DGL where it can, else by Floyd's algorithm."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property
from importlib.util import find_spec
from types import ModuleType
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from biggae.kernels import move, take
from biggae.kernels.compiled import Array, arrays, compiled, compiles
from biggae.process import environment


class NeighbourPicker(Protocol):
    def __call__(self, nodes: Tensor, fanout: int, seed: int) -> Tensor:
        """The edge ids of `fanout` distinct uniform neighbours, node after node.

        Each node has more than that. `seed` is below 2³¹.
        """


@cache
def import_dgl() -> ModuleType:
    with environment(DGLBACKEND="pytorch"):  # else it prints to stdout and writes into HOME
        import dgl
    return dgl


class DglPicker:
    def __init__(self, indptr: Tensor, indices: Tensor) -> None:
        self._adjacency = indptr, indices, indices[:0]

    @cached_property
    def _graph(self) -> Any:
        """With CSC as its only format it wraps the mapped arrays, and has the same edge ids."""
        count = len(self._adjacency[0]) - 1
        return import_dgl().graph(("csc", self._adjacency), num_nodes=count).formats("csc")

    def __call__(self, nodes: Tensor, fanout: int, seed: int) -> Tensor:
        return _sampling_thread(os.getpid()).submit(self._pick, nodes, fanout, seed).result()

    def _pick(self, nodes: Tensor, fanout: int, seed: int) -> Tensor:
        dgl = import_dgl()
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
        device = nodes.device
        draws = torch.from_numpy(np.random.default_rng(seed).random((len(nodes), fanout)))
        if not compiles(nodes):
            return (_distinct_below(degrees, move(draws, device)) + starts[:, None]).flatten()
        eids = torch.empty(draws.shape, dtype=torch.int64)
        _pick(*arrays(starts, degrees, draws, eids))
        return eids.flatten()


def _distinct_below(limits: Tensor, draws: Tensor) -> Tensor:
    """Floyd's algorithm for all limits at once: a row is a uniform subset of its range."""
    count = draws.shape[1]
    tops = limits[:, None] - count + torch.arange(count, device=limits.device)
    chosen = (draws * (tops + 1)).long()
    for draw in range(1, count):
        repeated = (chosen[:, :draw] == chosen[:, draw, None]).any(dim=1)
        chosen[:, draw] = torch.where(repeated, tops[:, draw], chosen[:, draw])
    return chosen


@compiled
def _pick(starts: Array, degrees: Array, draws: Array, eids: Array) -> None:
    count = eids.shape[1]
    for row in range(len(eids)):
        for draw in range(count):
            top = degrees[row] - count + draw
            eid, repeated = starts[row] + np.int64(draws[row, draw] * (top + 1)), False
            for earlier in range(draw):
                repeated |= eids[row, earlier] == eid
            eids[row, draw] = starts[row] + top if repeated else eid


def choose_picker(name: str, indptr: Tensor, indices: Tensor) -> NeighbourPicker:
    usable = indptr.device.type == "cpu" and find_spec("dgl") is not None
    return DglPicker(indptr, indices) if usable and name != "torch" else TorchPicker(indptr)

"""Choosing neighbours: by DGL where it can, else by Floyd's algorithm, or by weight."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property, partial
from importlib.util import find_spec
from types import ModuleType
from typing import Any, Protocol

import torch
from torch import Tensor, clamp_min

from biggae.kernels import AHat, formula, only, take
from biggae.kernels.hashing import hashed, subsets
from biggae.kernels.searching import last_up_to
from biggae.process import environment


class NeighbourPicker(Protocol):
    def __call__(self, nodes: Tensor, fanout: int, key: Tensor) -> Tensor:
        """The edge ids of `fanout` distinct uniform neighbours of nodes that have more, in turn."""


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

    def __call__(self, nodes: Tensor, fanout: int, key: Tensor) -> Tensor:
        seed = int(key) % 2**31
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


class WeightedPicker:
    """One edge from each of equal stretches of a node's summed weight, so that a few edges of a
    heavy type are not lost among many of a light one. An edge may come twice.
    """

    def __init__(self, a_hat: AHat, summed_weights: Tensor) -> None:
        self._graph = a_hat.indptr, summed_weights, a_hat.depth

    def __call__(self, nodes: Tensor, fanout: int, key: Tensor) -> Tensor:
        return _by_weight(range(len(nodes) * fanout), nodes, fanout, key, *self._graph)


@formula(torch.int64)
def _by_weight(
    at: Tensor, nodes: Tensor, fanout: int, key: Tensor, indptr: Tensor, sums: Tensor, depth: int
) -> Tensor:
    node = take(nodes, at // fanout)
    start, stop = take(indptr, node), take(indptr, node + 1)
    total = take(sums, stop) - take(sums, start)
    point = at % fanout * total + hashed(only(key), node) % clamp_min(total, 1)
    return last_up_to(sums, take(sums, start) + point // fanout, start, stop - start, depth)


def choose_picker(name: str, indptr: Tensor, indices: Tensor) -> NeighbourPicker:
    usable = indptr.device.type == "cpu" and find_spec("dgl") is not None
    return DglPicker(indptr, indices) if usable and name != "torch" else partial(subsets, indptr)

"""Edges of a graph with node types: a fixed share of each type, and with them their mirrors."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, clamp_max, searchsorted, where

from biggae.graph import Graph
from biggae.graph.mirrors import mirror_table
from biggae.kernels import AHat, as_tensor, formula, only, take
from biggae.kernels.hashing import hashed
from biggae.kernels.searching import first_from


class BalancedEdges:
    """An epoch has `size` places. Each etype has its share of them, whatever its own size."""

    def __init__(self, graph: Graph, a_hat: AHat, of_events: bool = False) -> None:
        """If it is `of_events`, it gives their places for edge ids."""
        schema, arrays = graph.schema, graph.eids_by_etype(of_events)
        every, self.counts = np.arange(schema.num_etypes), np.diff(arrays["offsets"])
        shares = graph.batch_shares()[schema.edge_type(every)] * (1 + schema.is_symmetric(every))
        places = np.ceil(shares * (self.counts > 0) * graph.epoch_edges).astype(np.int64)
        self.size, self.shares = int(places.sum()), places / places.sum()
        placed = partial(as_tensor, device=a_hat.device)
        bounds = np.append(0, places.cumsum())
        self._where = list(map(placed, (bounds, arrays["offsets"], arrays["eids"])))
        self._mean_weights, self._a_hat = placed(arrays["mean_weights"]), a_hat
        table = mirror_table(schema, graph.mirrors)[:, schema.edge_type(every)]
        self._mirrors = placed(np.where(schema.is_reverse(every), schema.reverse(table), table))

    def eids(self, places: Tensor, key: Tensor) -> Tensor:
        return _edge_at(range(len(places)), places, key, *self._where)

    def weights(self, weights: Tensor, etypes: Tensor) -> Tensor:
        """In the loss, where the shares already say how much a type counts."""
        return weights / take(self._mean_weights, etypes)

    def with_mirrors(self, eids: Tensor, edges: Sequence[Tensor]) -> Tensor:
        """And the edges that would give these away. Where there is none, an id repeats."""
        graph = self._a_hat.indptr, self._a_hat.indices, self._a_hat.etypes, self._a_hat.depth
        return torch.cat([eids, *(_mirror(eids, *edges, row, *graph) for row in self._mirrors)])


@formula(torch.int64, each=2)
def _edge_at(
    at: Tensor, place: Tensor, key: Tensor, bounds: Tensor, offsets: Tensor, eids: Tensor
) -> Tensor:
    """A place stands for an equal stretch of its type's edges, which may be less than one."""
    etype = searchsorted(bounds, place + 1) - 1
    first, count = take(offsets, etype), take(offsets, etype + 1) - take(offsets, etype)
    scaled = (place - take(bounds, etype)) * count + hashed(only(key), at) % count
    return take(eids, first + scaled // (take(bounds, etype + 1) - take(bounds, etype)))


@formula(torch.int64, each=4)
def _mirror(
    eid: Tensor,
    src: Tensor,
    dst: Tensor,
    etype: Tensor,
    mirrors: Tensor,
    indptr: Tensor,
    indices: Tensor,
    etypes: Tensor,
    depth: int,
) -> Tensor:
    wanted = take(mirrors, etype)
    found = first_from(src, wanted, dst, indptr, indices, etypes, depth)
    found = clamp_max(found, len(indices) - 1)
    there = (found < take(indptr, src + 1)) & (take(indices, found) == dst)
    return where(there & (take(etypes, found) == wanted), found, eid)

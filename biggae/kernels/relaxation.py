"""Rows of a table, moved towards their neighbours', straight from the adjacency."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from biggae.kernels.a_hat import AHat
from biggae.kernels.compiled import Array, arrays, compiled
from biggae.kernels.functional import unit
from biggae.kernels.lanes import LANES, dot, filled, load, prefetch, prefetch_row, store
from biggae.kernels.rows import AHEAD, TINY_NORM, normalise_row
from biggae.kernels.sparse import Csr, take


def relax(a_hat: AHat, nodes: Tensor, table: Tensor, share: float, into: Tensor) -> None:
    """`plain_relaxed`, for a whole table on the host. It never builds the rows of Â."""
    weights = torch.empty(0) if a_hat.weights is None else a_hat.weights
    given = a_hat.indptr, a_hat.indices, weights, a_hat.scale, table, torch.empty(table.shape[1])
    _relax(*arrays(*given, nodes, into), share)


def plain_relaxed(
    a_hat: AHat, nodes: Tensor, own: Tensor, product: Callable[[Csr], Tensor], share: float
) -> Tensor:
    """The nodes' `own` rows of T, moved this share of the way to unit(ÂT), at unit length."""
    rows = a_hat.rows(nodes)
    entries = rows.entries
    if rows.segments:  # a row per node, whatever the etypes
        entries = Csr(take(entries.offsets, rows.segments.offsets), entries.columns, entries.values)
    return unit(own.float().lerp(unit(product(entries)), share))


@compiled
def _relax(
    indptr: Array,
    indices: Array,
    weights: Array,
    scale: Array,
    table: Array,
    sums: Array,
    nodes: Array,
    into: Array,
    share: float,
) -> None:
    last = len(nodes) - 1
    coming_row, coming, stop, lead = -1, 0, 0, 0
    for row, node in enumerate(nodes):
        prefetch_row(table, nodes[min(row + 4, last)])
        prefetch(np.intp(indices.ctypes.data) + 8 * indptr[nodes[min(coming_row + 4, last)]])
        own = table[node]
        # A slab's sums stay in registers. Only the first slab uses up the rows that were asked for.
        for at in range(0, len(sums), 2 * LANES):
            first, second = load(own, at) * scale[node], load(own, at + LANES) * scale[node]
            for eid in range(indptr[node], indptr[node + 1]):
                while lead < AHEAD and (coming < stop or coming_row < last):
                    if coming == stop:
                        coming_row += 1
                        coming, stop = indptr[nodes[coming_row]], indptr[nodes[coming_row] + 1]
                        continue
                    prefetch_row(table, indices[coming])
                    prefetch(np.intp(scale.ctypes.data) + 4 * indices[coming])
                    coming, lead = coming + 1, lead + 1
                lead, other = lead - (at == 0), np.uint64(indices[eid])
                value = filled(scale[other] * weights[eid] if len(weights) else scale[other])
                first += load(table[other], at) * value
                second += load(table[other], at + LANES) * value
            store(sums, at, first)
            store(sums, at + LANES, second)
        factor = share / max(np.sqrt(dot(sums, sums)), TINY_NORM)
        for at in range(0, len(sums), LANES):
            store(sums, at, load(sums, at) * factor + load(own, at) * (1 - share))
        normalise_row(sums, into[row])

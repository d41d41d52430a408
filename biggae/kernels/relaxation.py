"""Rows of a table, moved towards their neighbours', straight from the adjacency."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from biggae.kernels.a_hat import AHat
from biggae.kernels.compiled import Array, arrays, compiled
from biggae.kernels.functional import unit
from biggae.kernels.lanes import LANES, dot, filled, load, prefetch, prefetch_row, store
from biggae.kernels.rows import TINY_NORM, normalise_row
from biggae.kernels.sparse import Csr, take

AHEAD = 24  # edges


def relax(a_hat: AHat, nodes: range, table: Tensor, share: float, into: Tensor) -> None:
    """`plain_relaxed`, for a whole table on the host. It never builds the rows of Â."""
    weights = torch.empty(0) if a_hat.weights is None else a_hat.weights
    given = a_hat.indptr, a_hat.indices, weights, a_hat.scale, table, torch.empty(table.shape[1])
    _relax(*arrays(*given, into), nodes.start, nodes.step, share)


def plain_relaxed(
    a_hat: AHat, nodes: range, own: Tensor, product: Callable[[Csr], Tensor], share: float
) -> Tensor:
    """The nodes' `own` rows of T, moved this share of the way to unit(ÂT), at unit length."""
    rows = a_hat.rows(torch.arange(nodes.start, nodes.stop, nodes.step, device=a_hat.device))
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
    into: Array,
    first: int,
    step: int,
    share: float,
) -> None:
    last = first + (len(into) - 1) * step
    coming_node, coming, lead = first, indptr[first], 0
    for row in range(len(into)):
        node = first + row * step
        prefetch_row(table, min(node + 4 * step, last))
        prefetch(np.intp(indices.ctypes.data) + 8 * indptr[min(coming_node + 4 * step, last)])
        for at in range(0, len(sums), LANES):
            store(sums, at, load(table[node], at) * scale[node])
        for eid in range(indptr[node], indptr[node + 1]):
            while lead < AHEAD and (coming < indptr[coming_node + 1] or coming_node < last):
                if coming == indptr[coming_node + 1]:
                    coming_node += step
                    coming = indptr[coming_node]
                    continue
                prefetch_row(table, indices[coming])
                prefetch(np.intp(scale.ctypes.data) + 4 * indices[coming])
                coming, lead = coming + 1, lead + 1
            lead, other = lead - 1, np.uint64(indices[eid])
            value = filled(scale[other] * weights[eid] if len(weights) else scale[other])
            for at in range(0, len(sums), LANES):
                store(sums, at, load(sums, at) + load(table[other], at) * value)
        factor = share / max(np.sqrt(dot(sums, sums)), TINY_NORM)
        for at in range(0, len(sums), LANES):
            store(sums, at, load(sums, at) * factor + load(table[node], at) * (1 - share))
        normalise_row(sums, into[row])

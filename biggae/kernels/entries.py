"""The entries of some nodes' rows of Â: the columns, values and etypes, self loops first."""

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, clamp_max, clamp_min, searchsorted, where

from biggae.kernels.compiled import Array, arrays, compiled, compiles
from biggae.kernels.formulas import formula, take
from biggae.kernels.lanes import prefetch
from biggae.kernels.padding import row_of
from biggae.kernels.rows import Entries

if TYPE_CHECKING:
    from biggae.kernels.a_hat import AHat

EDGES_AHEAD = 128


def entries_of(
    a_hat: "AHat",
    nodes: Tensor,
    offsets: Tensor,
    count: int,
    picked: Tensor | None,
    excluded: Tensor | None,
    strength: Tensor | None = None,
) -> list[Tensor]:
    """`count` of them, of which those past the last offset are padding.

    A row that is shorter than its node's degree takes the edge ids that were `picked`: on the host
    those of such nodes alone, and elsewhere of all nodes. With each node's `strength`, they were
    picked in proportion to their weights, and else uniformly.
    """
    graph = a_hat.indptr, a_hat.indices, a_hat.weights, a_hat.etypes, a_hat.scale, strength
    if not compiles(nodes):
        fanout = 0 if picked is None else len(picked) // len(nodes)
        given = nodes, offsets, picked, fanout, excluded, a_hat.num_etypes
        return list(_entries(range(count), *graph, *given))
    found = [torch.empty(count, dtype=torch.int64), torch.empty(count)]
    found.append(torch.empty(count * (a_hat.etypes is not None), dtype=torch.int32))
    whole, real, short = found
    stand_ins = whole, whole, real, short, real, real, whole  # for their types
    held = (o[:0] if t is None else t for t, o in zip((*graph, picked), stand_ins, strict=True))
    _fill(*arrays(*held, nodes, offsets, *found), a_hat.num_etypes)
    if excluded is not None:
        matrix, sizes = Entries(*arrays(offsets, *found[:2])), (a_hat.num_nodes, a_hat.num_etypes)
        _exclude(*arrays(excluded, nodes), matrix, *arrays(found[2]), *sizes)
    return found


@formula(torch.int64, torch.float32, torch.int64)
def _entries(
    at: Tensor,
    indptr: Tensor,
    indices: Tensor,
    weights: Tensor | None,
    etypes: Tensor | None,
    scale: Tensor,
    strength: Tensor | None,
    nodes: Tensor,
    offsets: Tensor,
    picked: Tensor | None,
    fanout: int,
    excluded: Tensor | None,
    num_etypes: int,
) -> tuple[Tensor, Tensor, Tensor]:
    row, is_real = row_of(at, offsets)
    node, first = take(nodes, row), take(offsets, row) + 1
    start, place, count = take(indptr, node), at - first, take(offsets, row + 1) - first
    degree, is_edge = take(indptr, node + 1) - start, is_real & (place >= 0)
    eid = start + place
    if picked is not None:
        eid = where(count < degree, take(picked, where(is_edge, row * fanout + place, 0)), eid)
    eid = where(is_edge, eid, 0)
    column, etype = where(is_edge, take(indices, eid), node), at * 0
    weight = degree / clamp_min(count, 1)
    if weights is not None:
        weight = weight * take(weights, eid)
    if strength is not None:
        weight = where(count < degree, take(strength, node) / clamp_min(count, 1), weight)
    if etypes is not None:
        etype = etype + take(etypes, eid)
    if excluded is not None:
        key = (node * len(scale) + column) * num_etypes + etype
        nearest = take(excluded, clamp_max(searchsorted(excluded, key), len(excluded) - 1))
        weight = where(nearest == key, 0.0, weight)
    value = where(is_edge, weight, 1.0) * take(scale, node) * take(scale, column)
    etype = where(is_edge, etype, where(is_real, num_etypes, at % num_etypes))
    return where(is_real, column, len(scale)), value, etype


@compiled
def _fill(
    indptr: Array,
    indices: Array,
    weights: Array,
    etypes: Array,
    scale: Array,
    strength: Array,
    picked: Array,
    nodes: Array,
    offsets: Array,
    columns: Array,
    values: Array,
    entry_etypes: Array,
    num_etypes: int,
) -> None:
    """Each loop does one thing, so that its reads wait together. Indices are unsigned for speed."""
    one, taken = np.uint64(1), np.uint64(0)
    for row, node in enumerate(nodes):  # for now, the columns are edge ids
        first, degree = np.uint64(offsets[row]), indptr[node + 1] - indptr[node]
        count = np.uint64(offsets[row + 1]) - first - one
        columns[first], factor = 0, np.float32(scale[node] * degree / count)
        for at in range(count):
            eid = picked[taken + at] if count < degree else indptr[node] + np.int64(at)
            columns[first + one + at], values[first + one + at] = eid, factor
        for at in range(count * np.uint64(count < degree and len(strength) > 0)):
            values[first + one + at] *= strength[node] / degree / weights[picked[taken + at]]
        taken += count * np.uint64(count < degree)
    for place in range(len(columns) * bool(len(indices))):
        eid = np.uint64(columns[place])
        coming = columns[np.uint64(min(place + EDGES_AHEAD, len(columns) - 1))]
        prefetch(np.intp(indices.ctypes.data) + 8 * coming)
        columns[place] = indices[eid]
        if len(weights):
            values[place] *= weights[eid]
        if len(entry_etypes):
            entry_etypes[place] = etypes[eid]
    for row, node in enumerate(nodes):
        columns[offsets[row]], values[offsets[row]] = node, scale[node]
        if len(entry_etypes):
            entry_etypes[offsets[row]] = num_etypes
    for place, column in enumerate(columns):
        values[place] *= scale[np.uint64(column)]


@compiled
def _exclude(
    excluded: Array, nodes: Array, matrix: Entries, etypes: Array, num_nodes: int, num_etypes: int
) -> None:
    offsets, columns, values = matrix
    low = high = 0
    for row, node in enumerate(nodes):
        base = node * num_nodes * num_etypes
        while low < len(excluded) and excluded[low] < base:
            low += 1
        while high < len(excluded) and excluded[high] < base + num_nodes * num_etypes:
            high += 1
        for at in range(np.uint64(offsets[row] + 1), np.uint64(offsets[row + 1] * (high > low))):
            key = base + columns[at] * num_etypes + (etypes[at] if len(etypes) else 0)
            place, size = low, high - low
            while size > 1:
                place += (size >> 1) * (excluded[np.uint64(place + (size >> 1))] <= key)
                size -= size >> 1
            values[at] *= excluded[np.uint64(place)] != key

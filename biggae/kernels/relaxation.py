"""Rows of a table, moved towards their neighbours'."""

import numpy as np
import torch
from torch import Tensor

from biggae.kernels.a_hat import AHat
from biggae.kernels.compiled import Array, arrays, compiled, compiles
from biggae.kernels.functional import by_rows, unit
from biggae.kernels.lanes import LANES, filled, load, store, total
from biggae.kernels.rows import TINY_NORM, Entries, sum_row
from biggae.kernels.shards import over_shards
from biggae.kernels.sparse import ROWS_AT_ONCE
from biggae.kernels.threads import in_threads


def relax(a_hat: AHat, nodes: Tensor, shards: Tensor, share: float, into: Tensor) -> None:
    """`move_towards` the nodes' rows of ÂT. `shards` is ranks × rows × width, on the host."""
    table, moved = arrays(shards.flatten(0, 1), into)

    def move(at: slice) -> None:
        matrix = over_shards(a_hat.rows(nodes[at]).by_node, shards)
        entries = Entries(*arrays(matrix.offsets, matrix.columns, matrix.values))
        _relax(entries, table, *arrays(torch.empty(table.shape[1])), share, moved[at])

    in_threads(move, len(nodes), 4 * ROWS_AT_ONCE)


def move_towards(rows: Tensor, aims: Tensor, share: float, into: Tensor) -> None:
    """The rows, moved this share of the way to unit(aims), at unit length."""
    if compiles(rows):
        by_rows(lambda *given: _move_rows(*given, share), rows, aims, into)
    else:
        into.copy_(unit(rows.float().lerp(unit(aims), share)))


@compiled
def _move_row(own: Array, aim: Array, share: float, into: Array) -> None:
    of_own, across, of_aim = filled(0), filled(0), filled(0)
    for at in range(0, len(aim), LANES):
        a, b = load(own, at), load(aim, at)
        of_own, across, of_aim = of_own + a * a, across + a * b, of_aim + b * b
    stays, goes = 1 - share, share / max(np.sqrt(total(of_aim)), TINY_NORM)
    square = total(of_own * stays**2 + across * (2 * stays * goes) + of_aim * goes**2)
    length = np.sqrt(max(square, TINY_NORM**2))
    for at in range(0, len(aim), LANES):
        store(into, at, load(own, at) * (stays / length) + load(aim, at) * (goes / length))


@compiled
def _move_rows(rows: Array, aims: Array, into: Array, share: float) -> None:
    for row in range(len(rows)):
        _move_row(rows[row], aims[row], share, into[row])


@compiled
def _relax(matrix: Entries, table: Array, sums: Array, share: float, into: Array) -> None:
    for row in range(len(into)):
        sum_row(matrix, row, table, sums, False)
        _move_row(table[matrix.columns[matrix.offsets[row]]], sums, share, into[row])

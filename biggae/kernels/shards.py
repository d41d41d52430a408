"""Which rank holds which rows of the table, and a sparse matrix's entries by those owners."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numba.extending import register_jitable
from torch import Tensor
from torch.nn.functional import pad

from biggae.kernels.compiled import Array, arrays, compiled, compiles, inlined
from biggae.kernels.formulas import take
from biggae.kernels.groups import order_of
from biggae.kernels.rows import Entries
from biggae.kernels.sparse import Csr


@dataclass(frozen=True)
class Shard:
    """Each `world` consecutive nodes are dealt to the ranks, beginning where a hash says.

    So all get equal rows and equal loads, however the degrees follow the nodes' numbers.
    Checkpoints rely on all of this.
    """

    num_nodes: int
    rank: int = 0
    world: int = 1

    @property
    def height(self) -> int:
        whole = self.num_nodes // self.world
        return whole + (self._node_at(whole) < self.num_nodes)

    def nodes(self, rows: slice = slice(None)) -> Tensor:
        return self._node_at(torch.arange(*rows.indices(self.height)))

    def rows_of(self, nodes: Tensor) -> Tensor:
        return nodes // self.world

    def holds(self, nodes: Tensor) -> Tensor:
        return _owner(nodes, self.world) == self.rank

    def _node_at(self, row: Any) -> Any:
        return row * self.world + (self.rank - _turn(row)) % self.world


@register_jitable
def _turn(row: Any) -> Any:
    mixed = row * 0x2C1B3C6D & 0xFFFFFFFF
    return ((mixed ^ mixed >> 15) * 0x297A2D39 & 0xFFFFFFFF) >> 16


def _owner(nodes: Tensor, world: int) -> Tensor:
    return (nodes + _turn(nodes // world)) % world


@inlined
def _row_and_owner(node: int, world: int) -> Any:
    row = np.int64((node + 0.5) / world)  # vectors can divide floats, but not integers
    turned = node + _turn(row)
    return row, turned - world * np.int64((turned + 0.5) / world)


def over_shards(matrix: Csr, shards: Tensor) -> Csr:
    """With each column's node replaced by its row of `shards.flatten(0, 1)`.

    `shards` is ranks × rows × width. Those of several ranks lie on the host.
    """
    if len(shards) == 1:
        return matrix
    places = torch.empty_like(matrix.columns)
    _place(*arrays(matrix.columns, places), *shards.shape[:2])
    return replace(matrix, columns=places)


@compiled
def _place(nodes: Array, into: Array, world: int, height: int) -> None:
    for at in range(len(nodes)):
        row, owner = _row_and_owner(nodes[at], world)
        into[at] = owner * height + row


class ByOwner(NamedTuple):
    """A row's entries that fall to one owner make a sum."""

    entry_counts: list[int]  # by owner
    sum_counts: list[int]
    rows: Tensor  # of the matrix, for each sum


def by_owner(matrix: Csr, world: int, into: Tensor) -> ByOwner:
    """It writes a pair of int32 for each entry: the owner's row, inverted where a sum begins, and
    the bits of the value.
    """
    if not compiles(into):
        return _plain_by_owner(matrix, world, into)
    rows, tally = torch.empty(len(into), dtype=torch.int64), np.zeros((4, world), np.int64)
    given = Entries(*arrays(matrix.offsets, matrix.columns, matrix.values.view(torch.int32)))
    _deal(given, *np.empty((2, len(into)), np.int32), *arrays(into, rows), *tally)
    entry_counts, sum_counts = tally[:2].tolist()
    return ByOwner(entry_counts, sum_counts, rows[: sum(sum_counts)])


def _plain_by_owner(matrix: Csr, world: int, into: Tensor) -> ByOwner:
    order = order_of(owners := _owner(matrix.columns, world))
    fields = owners, matrix.entry_rows, matrix.columns // world, matrix.values.view(torch.int32)
    owners, rows, columns, into[:, 1] = (take(field, order) for field in fields)
    sums = owners * matrix.height + rows
    begins = sums.diff(prepend=sums[:1] - 1) != 0
    into[:, 0] = torch.where(begins, ~columns, columns)
    counts = [of.bincount(minlength=world).tolist() for of in (owners, owners[begins])]
    return ByOwner(counts[0], counts[1], rows[begins])


def sums_of(entries: Tensor) -> Csr:
    """From the entries that came to an owner: a row for each sum, and a column for each own row."""
    if not compiles(entries):
        columns, values = entries.T.contiguous()
        offsets = pad(columns, (0, 1), value=-1).lt(0).nonzero()[:, 0]
        return Csr(offsets, (columns ^ columns >> 31).long(), values.view(torch.float32))
    offsets, columns = torch.empty(2, len(entries) + 1, dtype=torch.int64)
    values = torch.empty(len(entries), dtype=torch.int32)
    count = _unpack(*arrays(entries, offsets, columns, values))
    return Csr(offsets[: count + 1], columns[:-1], values.view(torch.float32))


@compiled
def _deal(
    matrix: Entries,
    columns: Array,
    owners: Array,
    entries: Array,
    rows: Array,
    entry_counts: Array,
    sum_counts: Array,
    places: Array,
    rows_seen: Array,
) -> None:
    world = len(places)
    for at in range(len(owners)):
        columns[at], owners[at] = _row_and_owner(matrix.columns[at], world)
    for owner in owners:
        entry_counts[np.uint32(owner)] += 1
    for owner in range(1, world):
        places[owner] = places[owner - 1] + entry_counts[owner - 1]
    for row in range(len(matrix.offsets) - 1):
        for entry in range(matrix.offsets[row], matrix.offsets[row + 1]):
            owner = np.uint32(owners[np.uint64(entry)])
            place, begins = np.uint64(places[owner]), np.int32(rows_seen[owner] <= row)
            entries[place, 0] = columns[np.uint64(entry)] ^ -begins
            entries[place, 1], rows[place] = matrix.values[np.uint64(entry)], row
            places[owner], rows_seen[owner] = place + np.uint64(1), row + 1
    count = 0
    for owner in range(world):
        before = count
        for at in range(places[owner] - entry_counts[owner], places[owner]):
            rows[np.uint64(count)] = rows[np.uint64(at)]
            count += entries[np.uint64(at), 0] < 0
        sum_counts[owner] = count - before


@compiled
def _unpack(entries: Array, offsets: Array, columns: Array, values: Array) -> int:
    count = 0
    for at in range(len(entries)):
        column, offsets[np.uint64(count)] = entries[at, 0], at
        columns[at], values[at] = column ^ column >> 31, entries[at, 1]
        count += column < 0
    offsets[count] = len(entries)
    return count

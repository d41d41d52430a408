"""Sorting ids, and bringing equal ones together."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor, clamp_max, searchsorted, where
from torch.nn.functional import pad

from biggae.kernels.compiled import Array, arrays, compiled, compiles
from biggae.kernels.formulas import formula, take

RADIX_BITS = 11


def offsets_of(counts: Tensor) -> Tensor:
    return pad(counts.cumsum(0), (1, 0))


def in_order(values: Tensor) -> Tensor:
    return torch.from_numpy(np.sort(values.numpy())) if compiles(values) else values.sort().values


def order_of(ids: Tensor) -> Tensor:
    """A stable argsort, for ids below 2³¹."""
    return Groups.of(ids).order if compiles(ids) else ids.sort(stable=True).indices


@dataclass(frozen=True)
class Groups:
    """Equal ids brought together. One sort gives both a relabelling and its transpose."""

    distinct: Tensor  # sorted
    offsets: Tensor  # group g is order[offsets[g]:offsets[g + 1]]
    order: Tensor
    labels: Tensor  # each id's place in `distinct`

    @classmethod
    def of(cls, ids: Tensor) -> Self:
        """For ids below 2³¹."""
        if not compiles(ids):
            distinct, labels, counts = ids.unique(return_inverse=True, return_counts=True)
            return cls(distinct, offsets_of(counts), ids.argsort(stable=True), labels)
        count = len(ids)
        distinct, offsets, order, labels = torch.empty(4, count + 1, dtype=torch.int64)
        groups = _group(
            *arrays(ids, distinct, offsets, order, labels), np.empty(1 << RADIX_BITS, np.int64)
        )
        return cls(distinct[:groups], offsets[: groups + 1], order[:count], labels[:count])

    @classmethod
    def padded(cls, ids: Tensor, bound: int) -> Self:
        """With a group for each place or for each id under the bound, whichever are fewer.

        So no shape depends on the ids, and some groups are empty. Of an id's groups only the last
        is full. An id at the bound is padding: it is in no group, and its label means nothing.
        """
        ordered, order = ids.sort(stable=True)
        count, group = min(len(ids), bound), _by_place if len(ids) < bound else _by_id
        distinct, offsets, labels = group(range(len(ids) + 1), ids, ordered, bound)
        return cls(distinct[:count], offsets[: count + 1], order, labels[:-1])


@formula(torch.int64, torch.int64, torch.int64)
def _by_place(at: Tensor, ids: Tensor, ordered: Tensor, bound: int) -> tuple[Tensor, ...]:
    own = clamp_max(at, len(ids) - 1)
    id_ = where(at == own, take(ordered, own), bound)
    # Padding stands for many ids, since a GPU adds to one row slowly.
    distinct = where(id_ < bound, id_, at)
    return distinct, searchsorted(ordered, id_), searchsorted(ordered, take(ids, own) + 1) - 1


@formula(torch.int64, torch.int64, torch.int64)
def _by_id(at: Tensor, ids: Tensor, ordered: Tensor, bound: int) -> tuple[Tensor, ...]:
    labels = clamp_max(take(ids, clamp_max(at, len(ids) - 1)), bound - 1)
    return at, searchsorted(ordered, at), labels


@compiled
def _group(
    ids: Array, distinct: Array, offsets: Array, order: Array, labels: Array, places: Array
) -> int:
    """A radix sort of each id packed with its place, between `order` and `labels`."""
    every, bits = 1, 0
    for id_ in ids:
        every |= id_
    while every >> bits:
        bits += 1
    passes = -(-bits // RADIX_BITS)
    bits = -(-bits // passes)
    keys, spare = (labels, order) if passes % 2 else (order, labels)
    for at in range(len(ids)):
        keys[at] = ids[at] << 32 | at
    for shift in range(32, 32 + passes * bits, bits):
        mask, start = (1 << bits) - 1, 0
        for digit in range(mask + 1):
            places[digit] = 0
        for key in keys[:-1]:
            places[np.uint64(key >> shift & mask)] += 1
        for digit in range(mask + 1):
            places[digit], start = start, start + places[digit]
        for key in keys[:-1]:
            bucket = np.uint64(key >> shift & mask)
            spare[np.uint64(places[bucket])] = key
            places[bucket] += 1
        keys, spare = spare, keys
    count, before, offsets[0] = 0, -1, 0
    for at in range(len(ids)):
        id_, order[at] = order[at] >> 32, order[at] & 0xFFFFFFFF
        count += id_ != before
        distinct[count - 1] = before = id_
        offsets[count], labels[order[at]] = at + 1, count - 1
    return count

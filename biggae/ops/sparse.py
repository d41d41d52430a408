"""Sparse matrices as plain tensors, on any device."""

from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True)
class Csr:
    offsets: Tensor
    columns: Tensor
    values: Tensor

    def __matmul__(self, dense: Tensor) -> Tensor:
        """Gather, scale and sum in one kernel, with no gradient."""
        return functional.embedding_bag(
            self.columns,
            dense.detach().float().contiguous(),
            self.offsets,
            mode="sum",
            per_sample_weights=self.values,
            include_last_offset=True,
        )

    def rows(self, chosen: Tensor) -> Self:
        starts = take(self.offsets, chosen)
        offsets, _, slots = expand(starts, take(self.offsets, chosen + 1) - starts)
        return type(self)(offsets, take(self.columns, slots), take(self.values, slots))

    def without_zeros(self) -> Self:
        kept = self.values != 0
        return type(self)(
            take(offsets_of(kept), self.offsets), self.columns[kept], self.values[kept]
        )

    def transposed(self, width: int) -> Self:
        rows = torch.repeat_interleave(self.offsets.diff(), output_size=len(self.columns))
        columns, order = stable_sort(self.columns)
        offsets = torch.searchsorted(columns, torch.arange(width + 1, device=columns.device))
        return type(self)(offsets, take(rows, order), take(self.values, order))


def take(values: Tensor, positions: Tensor) -> Tensor:
    return values.index_select(0, positions)


def fetch(matrix: Tensor, rows: Tensor) -> Tensor:
    """`take` for scattered rows of a large matrix, with no gradient. This kernel prefetches."""
    bags = torch.arange(len(rows), device=rows.device)
    return functional.embedding_bag(rows, matrix, bags, mode="sum")


def offsets_of(counts: Tensor) -> Tensor:
    return functional.pad(counts.cumsum(0), (1, 0))


def expand(starts: Tensor, counts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Ranges laid end to end: their offsets, and each element's range and value."""
    offsets = offsets_of(counts)
    ranges = torch.repeat_interleave(counts)
    values = take(starts - offsets[:-1], ranges)
    return offsets, ranges, values.add_(torch.arange(len(ranges), device=ranges.device))


def stable_sort(ids: Tensor) -> tuple[Tensor, Tensor]:
    """For ids below 2³¹. As int32 they take half the passes of torch's radix sort."""
    ordered, order = ids.int().sort(stable=True)
    return ordered.long(), order


@dataclass(frozen=True)
class Groups:
    """Equal ids brought together. One sort gives both a relabelling and its transpose."""

    distinct: Tensor  # sorted
    offsets: Tensor  # group g is order[offsets[g]:offsets[g + 1]]
    order: Tensor
    labels: Tensor  # each id's place in `distinct`

    @classmethod
    def of(cls, ids: Tensor) -> Self:
        ordered, order = stable_sort(ids)
        first = torch.ones(len(ids) + 1, dtype=torch.bool, device=ids.device)
        torch.ne(ordered[1:], ordered[:-1], out=first[1:-1])
        offsets = first.nonzero().flatten()
        labels = torch.empty_like(ids).scatter_(0, order, first[:-1].cumsum(0).sub_(1))
        return cls(take(ordered, offsets[:-1]), offsets, order, labels)


def move(value: Any, device: torch.device) -> Any:
    """Nested dataclasses and lists of tensors, on a device. A host copy goes via pinned memory."""
    if isinstance(value, Tensor):
        if device.type != "cpu" and value.device.type == "cpu":
            return value.pin_memory().to(device, non_blocking=True)
        return value.to(device)
    if isinstance(value, list):
        return [move(item, device) for item in value]
    if is_dataclass(value) and not isinstance(value, type):
        return replace(
            value, **{f.name: move(getattr(value, f.name), device) for f in fields(value)}
        )
    return value

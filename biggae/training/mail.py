"""Rows that each rank deals out to all ranks, while it goes on with other work.

All ranks post in the same order, and open their parcels in the same order.
"""

import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from biggae.kernels import CPU, Csr, take

UNOPENED = 2  # parcels in shared memory, at most
BOX_BYTES = 16 << 30  # of addresses
RANK_BYTES = 2 * UNOPENED * BOX_BYTES


class Label(NamedTuple):
    rows: int
    start: int  # among the sender's rows
    last: int  # whether the sender wants nothing more


Opened = tuple[Tensor, list[slice]]  # a matrix, and which of its rows came


class Parcel:
    """What all ranks send to this one, in their order. It waits for what is asked of it."""

    def __init__(
        self, labels: Callable[[], list[Label]], unpack: Callable[[list[Label]], Opened]
    ) -> None:
        self._labels, self._unpack, self.is_open = labels, unpack, False

    @cached_property
    def labels(self) -> list[Label]:
        return self._labels()

    @cached_property
    def rows(self) -> Tensor:
        dense, places = self._open()
        return torch.cat([dense[at] for at in places])

    def read_by(self, matrix: Csr) -> tuple[Csr, Tensor]:
        """Two factors of `matrix @ rows`, with no copy. They hold until the next post but one."""
        dense, places = self._open()
        rows = torch.cat([torch.arange(at.start, at.stop, device=dense.device) for at in places])
        return replace(matrix, columns=take(rows, matrix.columns)), dense

    def _open(self) -> Opened:
        self.is_open = True
        return self._unpack(self.labels)


class Mail:
    """Through the process group."""

    def __init__(self, group: dist.ProcessGroup | None, device: torch.device) -> None:
        self._group, self._device = group, device

    def outbox(self, rows: int, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Room for what the next `post` sends."""
        return torch.empty(rows, width, dtype=dtype, device=device)

    def post(
        self, outbox: Tensor, sent: list[int], received: list[int] | None = None, last: bool = False
    ) -> Parcel:
        """So many rows to each rank. They set out at once if the `received` counts are known."""
        coming = None if received is None else self._begin(outbox, sent, received)

        def unpack(labels: list[Label]) -> Opened:
            found = (coming or self._begin(outbox, sent, [label.rows for label in labels]))()
            return found, [slice(0, len(found))]

        return Parcel(list if coming else self._announce(sent, last), unpack)

    def _announce(self, sent: list[int], last: bool) -> Callable[[], list[Label]]:
        starts, each = itertools.accumulate([0, *sent]), [1] * len(sent)
        labels = [Label(count, start, last) for count, start in zip(sent, starts, strict=False)]
        coming = self._begin(torch.tensor(labels), each, each)
        return lambda: list(itertools.starmap(Label, coming().tolist()))

    def _begin(self, rows: Tensor, sent: list[int], received: list[int]) -> Callable[[], Tensor]:
        found = rows.new_empty(sum(received), rows.shape[1], device=self._device)
        given = found, rows.to(self._device), received, sent, self._group
        work = dist.all_to_all_single(*given, async_op=True)

        def wait() -> Tensor:
            work.wait()
            return found.to(rows.device)

        return wait


class SharedMail(Mail):
    """On one Linux machine only the labels need pass through sockets, which cost 0.7 ms per MB.

    Each rank writes into its own boxes, by turns. It is done with parcel k before it posts
    k + UNOPENED. So once that one has come from all ranks, the boxes that k lay in are free.
    """

    def __init__(self, group: dist.ProcessGroup | None, rank: int, memory: Tensor) -> None:
        super().__init__(group, CPU)
        self._rank, self._bytes, self._posts = rank, memory, 0
        self._latest = deque[Parcel]()

    def outbox(self, rows: int, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        if len(self._latest) == UNOPENED and not (oldest := self._latest.popleft()).is_open:
            _ = oldest.rows
        if device != CPU:
            return super().outbox(rows, width, dtype, device)
        return self._own_box(rows, width, dtype)

    def post(
        self, outbox: Tensor, sent: list[int], received: list[int] | None = None, last: bool = False
    ) -> Parcel:
        (rows, width), device = outbox.shape, outbox.device
        dense, starts = self._boxes(width, outbox.dtype)
        if device != CPU:
            self._own_box(rows, width, outbox.dtype).copy_(outbox)

        def unpack(labels: list[Label]) -> Opened:
            both = zip(starts, labels, strict=True)
            places = [slice(box + at.start, box + at.start + at.rows) for box, at in both]
            if device == CPU:
                return dense, places
            found = torch.cat([dense[at] for at in places]).to(device)
            return found, [slice(0, len(found))]

        self._latest.append(parcel := Parcel(self._announce(sent, last), unpack))
        self._posts += 1
        return parcel

    def _own_box(self, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        if (rows + 1) * width * dtype.itemsize > BOX_BYTES:
            raise MemoryError
        dense, starts = self._boxes(width, dtype)
        return dense[starts[self._rank] :][:rows]

    def _boxes(self, width: int, dtype: torch.dtype) -> tuple[Tensor, list[int]]:
        """All the memory as a matrix, and the row at which each rank's next box starts."""
        size, count = width * dtype.itemsize, len(self._bytes)
        starts = range(self._posts % (2 * UNOPENED) * BOX_BYTES, count, RANK_BYTES)
        dense = self._bytes[: count - count % size].view(dtype).view(-1, width)
        return dense, [-(-start // size) for start in starts]

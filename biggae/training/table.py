"""The table, with each row on one rank.

A rank asks for a sparse matrix's product with the table. Each owner gets the entries of its rows,
and returns their sums; the gradient goes back the same way. Sums are far fewer than rows.
On one machine the ranks see each other's rows, and each makes its own sums.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from operator import matmul
from typing import Self

import torch
from torch import Tensor

from biggae.io.spill import chunks
from biggae.kernels import CHUNK_ROWS, Compacted, Csr, fetch, large_matrix, move, offsets_of
from biggae.kernels.shards import Shard, by_owner, over_shards, sums_of
from biggae.models.optimisers import RowGradient
from biggae.training.ranks import Ranks
from biggae.training.sharing import shared_bytes


@dataclass(frozen=True)
class Table:
    rows: Tensor  # this rank's
    num_nodes: int
    ranks: Ranks
    shards: Tensor | None = None  # ranks × rows × width, if this rank sees them all
    sent_as: torch.dtype = torch.float32  # of sums and gradients between ranks

    @classmethod
    def empty(
        cls, num_nodes: int, width: int, dtype: torch.dtype, home: torch.device, ranks: Ranks
    ) -> Self:
        """All ranks do this together."""
        shape = ranks.world, -(-num_nodes // ranks.world), width
        own = ranks.shard(num_nodes).height
        size = math.prod(shape) * dtype.itemsize
        if ranks.world == 1 or (memory := shared_bytes(ranks, size)) is None:
            return cls.of(large_matrix(own, width, home, dtype), num_nodes, ranks)
        shards = memory.view(dtype).view(shape)
        return cls(shards[ranks.rank, :own], num_nodes, ranks, shards)

    @classmethod
    def of(cls, rows: Tensor, num_nodes: int, ranks: Ranks) -> Self:
        """With rows that no other rank sees."""
        return cls(rows, num_nodes, ranks, rows[None] if ranks.world == 1 else None)

    @property
    def shard(self) -> Shard:
        return self.ranks.shard(self.num_nodes)

    def ask(self, entries: Csr, compacted: Compacted | None = None) -> "Read | Exchange":
        """Begin a step's `entries @ table`. It reads the rows as they are when `sums` is called.

        All ranks do each part of it together.
        """
        if self.ranks.world == 1:
            return Read(self, entries, compacted)
        return Exchange(self, entries) if self.shards is None else SharedRead(self, entries)

    def product(self, entries: Csr) -> Tensor:
        """`entries @ table`, within `shared`."""
        entries = move(entries, self.rows.device)
        if self.shards is not None:
            return over_shards(entries, self.shards) @ self.shards.flatten(0, 1)
        if entries.height <= CHUNK_ROWS:
            return Exchange(self, entries).sums(for_step=False)
        parts = map(entries.chunk, chunks(entries.height, CHUNK_ROWS))  # so that parcels stay small
        return torch.cat(list(map(self.product, parts)))

    @contextmanager
    def shared(self) -> Iterator[None]:
        """Within this, each rank reads as often as it likes, and none writes."""
        if self.shards is not None:
            self.ranks.meet()
            yield
            self.ranks.meet()
            return
        yield
        none = Csr.selecting(torch.arange(0, device=self.rows.device))
        while not (serving := Exchange(self, none, True)).all_finished:
            serving.sums(for_step=False)


@dataclass(frozen=True)
class Read:
    """A product with a table that is all here."""

    table: Table
    entries: Csr
    compacted: Compacted | None

    def sums(self) -> Tensor:
        return self.table.product(self.entries)

    def send_back(self, grad: Tensor) -> Callable[[], RowGradient]:
        compact = self.compacted or self.entries.compacted()
        return lambda: RowGradient(compact.used, compact.transposed, grad)


class Exchange:
    """A product with a table that lies with several ranks, as one of them sees it."""

    def __init__(self, table: Table, entries: Csr, finished: bool = False) -> None:
        entries = entries.without_padding()  # the host must count what is sent anyway
        self._table, self._mail, self._entries = table, table.ranks.mail, entries
        outbox = self._mail.outbox(len(entries.columns), 2, torch.int32, table.rows.device)
        self._asked = by_owner(entries, table.ranks.world, outbox)
        self._requests = self._mail.post(outbox, self._asked.entry_counts, last=finished)

    @property
    def all_finished(self) -> bool:
        return all(label.last for label in self._requests.labels)

    def sums(self, for_step: bool = True) -> Tensor:
        sums = self._served.times(self._table.rows, self._outbox(self._served.height))
        parcel = self._mail.post(sums, self._made, self._asked.sum_counts)
        adding = Csr.selecting(self._asked.rows).transposed(self._entries.height)
        if for_step:
            _ = self._compacted  # while the sums are on their way
        return matmul(*parcel.read_by(adding))

    def send_back(self, grad: Tensor) -> Callable[[], RowGradient]:
        """From the product's gradient. It gives that of this rank's rows, as the ranks' mean."""
        asked, compact = self._asked, self._compacted
        grads = fetch(grad, asked.rows, self._outbox(len(asked.rows)))
        parcel = self._mail.post(grads, asked.sum_counts, self._made)
        return lambda: RowGradient(compact.used, *parcel.read_by(compact.transposed))

    def _outbox(self, count: int) -> Tensor:
        rows = self._table.rows
        return self._mail.outbox(count, rows.shape[1], self._table.sent_as, rows.device)

    @cached_property
    def _served(self) -> Csr:
        """A row for each sum that this rank makes."""
        return sums_of(self._requests.rows)

    @cached_property
    def _made(self) -> list[int]:
        """How many of those, by the rank that asked."""
        offsets = self._served.offsets.cpu()
        counts = [label.rows for label in self._requests.labels]
        return torch.searchsorted(offsets, offsets_of(torch.tensor(counts))).diff().tolist()

    @cached_property
    def _compacted(self) -> Compacted:
        mean = self._served.values / self._table.ranks.world
        return replace(self._served, values=mean).compacted()


class SharedRead(Exchange):
    """Where this rank sees all rows, only the gradient travels."""

    def sums(self, for_step: bool = True) -> Tensor:
        updated = self._mail.post(self._outbox(0), [0] * self._table.ranks.world)
        _ = self._compacted, updated.rows  # an empty parcel says that a rank's rows are up to date
        return self._table.product(self._entries)

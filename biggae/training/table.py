"""The table, with each row on one rank.

A rank asks for a sparse matrix's product with the table. Each owner gets the entries of its rows,
and returns their sums; the gradient goes back the same way. Sums are far fewer than rows.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from biggae.kernels import Compacted, Csr, Groups, fetch, offsets_of, take
from biggae.models.optimisers import RowGradient
from biggae.training.ranks import Ranks


class Exchange(NamedTuple):
    """One product's traffic, as this rank sees it."""

    rows: Tensor  # of the product, for each sum that it asked for
    asked: list[int]  # how many sums, by owner
    served: Csr  # a row for each sum that it makes
    made: list[int]  # how many of those, by the rank that asked
    finished: bool  # whether no rank wants more


@dataclass(frozen=True)
class Table:
    rows: Tensor  # this rank's
    num_nodes: int
    ranks: Ranks
    sent_as: torch.dtype = torch.float32  # of sums and gradients between ranks

    @property
    def shard(self) -> slice:
        return self.ranks.share(self.num_nodes)

    def read(self, entries: Csr) -> tuple[Tensor, Exchange | None]:
        """`entries @ table`. All ranks read together, or wait at the end of `shared`."""
        if self.ranks.world == 1:
            return entries @ self.rows, None
        exchange = self._exchange(entries)
        sums = self._serve(exchange)
        return Csr.selecting(exchange.rows).transposed(entries.height) @ sums, exchange

    def product(self, entries: Csr) -> Tensor:
        return self.read(entries)[0]

    def gradient(self, route: Compacted | Exchange, grad: Tensor) -> RowGradient:
        """Of this rank's rows, as the mean over the ranks. `grad` is that of the product."""
        if isinstance(route, Compacted):
            return RowGradient(route.used, route.transposed, grad)
        grads = self.ranks.all_to_all(
            fetch(grad, route.rows, self.sent_as), route.asked, route.made
        )
        compact = replace(route.served, values=route.served.values / self.ranks.world).compacted()
        return RowGradient(compact.used, compact.transposed, grads)

    @contextmanager
    def shared(self) -> Iterator[None]:
        """Within this, each rank reads as often as it likes."""
        yield
        none = Csr.selecting(torch.arange(0, device=self.rows.device))
        while self.ranks.world > 1 and not (exchange := self._exchange(none, True)).finished:
            self._serve(exchange)

    def _serve(self, exchange: Exchange) -> Tensor:
        sums = self.rows.new_empty(exchange.served.height, self.rows.shape[1], dtype=self.sent_as)
        return self.ranks.all_to_all(
            exchange.served.times(self.rows, sums), exchange.made, exchange.asked
        )

    def _exchange(self, entries: Csr, finished: bool = False) -> Exchange:
        ranks, each, device = self.ranks, [1] * self.ranks.world, self.rows.device
        owners = ((entries.columns + 1) * ranks.world - 1) // self.num_nodes
        by_owner = Groups.of(owners).order
        sums = take(owners * entries.height + entries.entry_rows, by_owner)
        sums, lengths = sums.unique_consecutive(return_counts=True)
        firsts = torch.searchsorted(
            sums, torch.arange(ranks.world + 1, device=device) * entries.height
        )
        counts = [firsts.diff(), take(offsets_of(lengths), firsts).diff()]
        sent = torch.stack([*counts, torch.full_like(counts[0], finished)], dim=1)
        asked, posted, _ = sent.T.tolist()
        made, received, done = ranks.all_to_all(sent, each, each).T.tolist()
        # One message per owner: its sums' lengths, then their columns, then their values.
        columns, values = take(entries.columns, by_owner).int(), take(entries.values, by_owner)
        fields = lengths.int(), columns, values.view(torch.int32)
        split = map(Tensor.split, fields, (asked, posted, posted))
        both_ways = (asked, posted), (made, received)
        sizes = [[a + 2 * b for a, b in zip(*pair, strict=True)] for pair in both_ways]
        messages = torch.cat([part for message in zip(*split, strict=True) for part in message])
        mail = ranks.all_to_all(messages, *sizes)
        parts = mail.split(
            [size for a, b in zip(made, received, strict=True) for size in (a, b, b)]
        )
        lengths, columns, values = (torch.cat(parts[field::3]) for field in range(3))
        columns = columns.long() - self.shard.start
        served = Csr(offsets_of(lengths), columns, values.view(torch.float32))
        return Exchange(sums % max(1, entries.height), asked, served, made, all(done))

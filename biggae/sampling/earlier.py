"""Blocks in the order of time: a seed is a node at a time, and sees only its earlier events."""

from functools import partial

import numpy as np
import torch
from torch import Tensor, clamp_max, clamp_min, log1p, searchsorted, where

from biggae.graph import Graph
from biggae.kernels import AHat, Rows, as_tensor, formula, offsets_of, only, order_of, take
from biggae.kernels.hashing import hashed
from biggae.kernels.padding import row_of
from biggae.kernels.searching import last_up_to
from biggae.sampling.blocks import Block

END_OF_TIME = np.iinfo(np.int64).max
MOST_PADDED = 256  # events in a row of a fixed shape


class EarlierEvents:
    """Its rows are unbiased estimates of those that `Recency` describes."""

    def __init__(self, graph: Graph, a_hat: AHat) -> None:
        events, placed = graph.events("train"), partial(as_tensor, device=a_hat.device)
        self._a_hat, self._indptr = a_hat, placed(events.indptr)
        self.eids, self.ticks = placed(events.eids), placed(events.ticks)
        self.weights = None if events.weights is None else placed(events.weights)
        self._moments, self._longest = placed(events.moments), int(np.diff(events.indptr).max())
        by_type = (values.astype(np.float32) for values in graph.recency.by_type(graph.schema))
        columns = 1 + (~graph.schema.asks & (a_hat.previous is not None))  # of each event
        self._by_type = list(map(placed, (graph.schema.starts[1:], *by_type, columns)))

    def block(
        self,
        nodes: Tensor,
        ticks: Tensor | None,
        fanout: int,
        key: Tensor,
        in_place: bool,
        padded: bool,
    ) -> Block:
        """Without `ticks` they see all their events. Nodes may repeat, in any order."""
        a_hat, most = self._a_hat, 2 * self._longest
        most = min(most, MOST_PADDED) if padded else most
        fanout = most if fanout < 0 else min(fanout, most)
        ticks = torch.full_like(nodes, END_OF_TIME) if ticks is None else ticks
        searched = self._indptr, self.ticks, self._longest.bit_length()
        earlier, lengths, *of_rows = _rows(nodes, ticks, *searched, *self._by_type, fanout)
        offsets = offsets_of(lengths)
        if padded:
            rows = _padded_rows(range(len(nodes) * (1 + max(2, fanout))), offsets)
        else:
            rows = torch.repeat_interleave(lengths)
        of_rows += [nodes, offsets, earlier, self._indptr]
        known = self.eids, self._moments, self.weights, a_hat.indices, a_hat.previous, a_hat.etypes
        sizes = a_hat.num_nodes, a_hat.num_etypes
        columns, values, etypes = _entries(range(len(rows)), rows, key, *of_rows, *known, *sizes)
        if a_hat.etypes is not None and not padded:  # by etype, after the self loop
            order = order_of(rows * (sizes[1] + 1) + (etypes + 1) % (sizes[1] + 1))
            columns, values, etypes = (take(column, order) for column in (columns, values, etypes))
        found = Rows.of(offsets, columns, values, etypes, a_hat, padded)
        compacted = None if in_place else found.entries.compacted()
        return Block(found.entries, found.segments, compacted, distinct_seeds=False)


@formula(torch.int64, torch.int64, torch.float32, torch.float32, torch.int64, each=2)
def _rows(
    node: Tensor,
    tick: Tensor,
    indptr: Tensor,
    ticks: Tensor,
    depth: int,
    stops: Tensor,
    decays: Tensor,
    gains: Tensor,
    columns: Tensor,
    fanout: int,
) -> tuple[Tensor, ...]:
    """How many events are earlier, the row's length, its decay, its factor, and an event's
    number of entries.
    """
    start, stop = take(indptr, node), take(indptr, node + 1)
    last = last_up_to(ticks, tick - 1, clamp_max(start, len(ticks) - 1), stop - start, depth)
    earlier = where((start < stop) & (take(ticks, last) < tick), last - start + 1, 0)
    ntype = searchsorted(stops, node + 1)
    decay, gain = take(decays, ntype), take(gains, ntype)
    factor = gain * (log1p(clamp_min(earlier - 1.0, 0.0)) * clamp_max(decay - 1, 0.0)).exp()
    each = take(columns, ntype)
    drawn = clamp_max(earlier, clamp_min(fanout // each, 1))
    return earlier, where(gain > 0, drawn * each, 0) + 1, decay, factor, each


@formula(torch.int64)
def _padded_rows(at: Tensor, offsets: Tensor) -> Tensor:
    row, _ = row_of(at, offsets)
    return row


def _stratum(slot: Tensor, slots: Tensor, spare: Tensor, decay: Tensor) -> Tensor:
    """Where it begins, counted back from the newest event. Under decay the newest are narrow."""
    even = spare * slot // slots
    return slot + where(decay > 0, even * slot // slots * slot // slots * slot // slots, even)


@formula(torch.int64, torch.float32, torch.int64, each=2)
def _entries(
    at: Tensor,
    row: Tensor,
    key: Tensor,
    decays: Tensor,
    factors: Tensor,
    per_event: Tensor,
    nodes: Tensor,
    offsets: Tensor,
    earlier: Tensor,
    indptr: Tensor,
    eids: Tensor,
    moments: Tensor,
    weights: Tensor | None,
    indices: Tensor,
    previous: Tensor | None,
    etypes: Tensor | None,
    num_nodes: int,
    num_etypes: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """One event from each stratum, which stands for all of it."""
    node, first, stop = take(nodes, row), take(offsets, row) + 1, take(offsets, row + 1)
    is_real, count, decay = at < stop, take(earlier, row), take(decays, row)
    is_event, each = is_real & (at >= first), take(per_event, row)
    entry, slots = where(is_event, at - first, 0), clamp_min((stop - first) // each, 1)
    slot, spare = entry // each, clamp_min(count - slots, 0)
    back = _stratum(slot, slots, spare, decay)
    size = _stratum(slot + 1, slots, spare, decay) - back
    newest = where(is_event, take(indptr, node) + count - 1, 0)
    place = where(is_event, newest - back - hashed(only(key), at) % size, 0)
    age = (take(moments, newest) - take(moments, place)) * 1.0
    value, eid = take(factors, row) * size * (log1p(age) * -decay).exp(), take(eids, place)
    if weights is not None:
        value = value * take(weights, place)
    etype = where(is_real, num_etypes, at % num_etypes)
    if etypes is not None:
        etype = where(is_event, take(etypes, eid), etype)
    column = take(indices, eid)
    if previous is not None:
        before, is_second = take(previous, eid), entry % each > 0
        value = where(is_second & (before < 0), 0.0, value)
        column = where(is_second & (before >= 0), before, column)
    column = where(is_event, column, where(is_real, node, num_nodes))
    return column, where(is_event, value, 1.0), etype

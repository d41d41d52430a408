"""What the order of events says of a pair: how lately and how often, and what follows what."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from biggae.config import EdgeSet
from biggae.graph import Adjacency, Arrays, Events, Graph, Nodes, pack, unpack
from biggae.graph.recency import Clock
from biggae.io.spill import Appender, Sorter, allocate
from biggae.kernels import in_threads
from biggae.kernels.compiled import Array, compiled
from biggae.rerank.walks import END, read_only

GAPS = 3  # an event follows those up to so many before it, by one over the gap
LATEST = 8  # events of an end whose followers count
PROPOSED_BY, FOLLOWERS, PROPOSED_AGAIN = 3, 8, 24
PROPOSED = PROPOSED_BY * FOLLOWERS + PROPOSED_AGAIN
PER_WAY = 11


class Pasts(NamedTuple):
    """A row per node, or per history."""

    indptr: np.ndarray  # these three as in an adjacency
    indices: np.ndarray
    etypes: np.ndarray  # or empty
    pairs: np.ndarray  # per edge: its events, their age and that of the last, and its sum of both
    latest: np.ndarray  # rows × PROPOSED_AGAIN: the nodes of its last events, newest first, or END
    idle: np.ndarray  # how old its last event is

    @classmethod
    def of(cls, edges: Adjacency, events: Events, clock: Clock) -> "Pasts":
        pairs = np.empty((len(edges.indices), 4), np.float32)
        latest, idle = np.full((edges.num_nodes, PROPOSED_AGAIN), END, np.int32), []
        for nodes in events.chunks():
            at = slice(edges.indptr[nodes[0]], edges.indptr[nodes[-1] + 1])
            counts, ages, ticks, sums = events.by_pair(nodes)
            pairs[at] = np.c_[np.log1p(counts), 1 / (1 + ages), _freshness(clock, ticks), sums]
            rows, places = events.latest(nodes, PROPOSED_AGAIN)
            back = events.indptr[nodes + 1][rows] - 1 - places
            latest[nodes[rows], back] = edges.indices[events.eids[places]]
            idle.append(np.zeros(len(nodes), np.float32))
            idle[-1][rows[back == 0]] = _freshness(clock, events.ticks[places[back == 0]])
        etypes = np.empty(0, np.int32) if edges.etypes is None else edges.etypes
        return cls(edges.indptr, edges.indices, etypes, pairs, latest, np.concatenate(idle))


def _freshness(clock: Clock, ticks: np.ndarray) -> np.ndarray:
    return -np.log(clock.ages(ticks) + 1e-4) / 3


class Follows(NamedTuple):
    """For each node, those that came soon after it in the past of some node that asks."""

    offsets: np.ndarray
    followers: np.ndarray  # sorted
    counts: np.ndarray
    totals: np.ndarray  # of each node's counts
    best: np.ndarray  # nodes × FOLLOWERS, or END


class Past:
    def __init__(self, known: Adjacency, arrays: Arrays) -> None:
        self.arrays = arrays = {name: read_only(array) for name, array in arrays.items()}
        etypes = np.empty(0, np.int32) if known.etypes is None else known.etypes
        own = (arrays[name] for name in Pasts._fields[3:])
        self.nodes = Pasts(*map(read_only, (known.indptr, known.indices, etypes)), *own)
        self._follows = Follows(*map(arrays.__getitem__, Follows._fields))
        self._known, self.clock = known, Clock(arrays["marks"])

    @classmethod
    def of(cls, graph: Graph, edges: EdgeSet) -> "Past":
        def write(folder: Path, scratch: Path) -> None:
            clock = Clock.of(events := graph.events(edges))
            found = Pasts.of(known, events, clock)._asdict() | {"marks": clock.marks}
            for name in (*Pasts._fields[3:], "marks"):
                np.save(folder / f"{name}.npy", found[name])
            asks = graph.schema.asks.repeat(graph.schema.sizes)
            _write_follows(folder, scratch, known, events, asks)

        known = graph.adjacency(edges)
        return cls(known, graph.derived.get(f"past-{graph.distinct(edges)}", write))

    def __reduce__(self) -> tuple:
        return Past, (self._known, self.arrays)  # so that a copy holds each array once

    def of_histories(self, edges: Adjacency, events: Events) -> Pasts:
        return Pasts(*map(read_only, Pasts.of(edges, events, self.clock)))

    def describe(
        self, queries: Pasts, asked: np.ndarray, etypes: np.ndarray, swap: np.ndarray
    ) -> np.ndarray:
        """`PER_WAY` numbers from each end, with the query's first unless `swap`.

        `asked` is 3 × n: a row of `queries`, the node that it is or -1, and the other end.
        `etypes` is 2 × n: the one that leads there, and its reverse.
        """
        found = np.zeros((len(swap), 2, PER_WAY), np.float32)
        (rows, ids, nodes), (forth, back) = asked, etypes

        def fill(at: slice) -> None:
            ways = (queries, rows, nodes, forth, back), (self.nodes, nodes, ids, back, forth)
            for way, (pasts, *pairs) in enumerate(ways):
                places = (swap[at] ^ bool(way)).astype(np.int64)
                _describe(pasts, self._follows, *(p[at] for p in pairs), places, found[at])

        in_threads(fill, len(found), 4096)
        if (trends := self._known.trends) is not None:
            of_ends = np.where(ids < 0, 0, trends[ids]), trends[nodes]
            found[:, :, -1] = np.where(swap, of_ends[::-1], of_ends).T
        return found.reshape(len(found), 2 * PER_WAY)

    def proposals(self, queries: Pasts, rows: Nodes) -> np.ndarray:
        """A row each of `PROPOSED`, or END: its last events' nodes, and what follows those."""
        latest = queries.latest[rows]
        leading = latest[:, :PROPOSED_BY, None]
        followers = self._follows.best[np.where(leading == END, 0, leading)[..., 0]]
        followers = np.where(leading == END, END, followers).reshape(len(rows), -1)
        return np.hstack([latest, followers]).astype(np.int64)


def _write_follows(
    folder: Path, scratch: Path, edges: Adjacency, events: Events, asks: np.ndarray
) -> None:
    sorter, merged, count = Sorter(scratch), Appender(scratch), edges.num_nodes
    for nodes in events.chunks():
        rows, places = events.places(nodes[asks[nodes]])
        others = edges.indices[events.eids[places]]
        for gap in range(1, GAPS + 1):
            keys = pack(others[:-gap], others[gap:])[rows[:-gap] == rows[gap:]]
            sorter.add({"key": keys, "counts": np.full(len(keys), 1 / gap)})
    merged.add({"key": np.empty(0, np.int64), "counts": np.empty(0, np.float32)})
    for columns in sorter.ranges():
        starts = np.flatnonzero(np.diff(columns["key"], prepend=-1))
        counts = np.add.reduceat(columns["counts"], starts).astype(np.float32)
        merged.add({"key": columns["key"][starts], "counts": counts})
    keys, counts = merged.columns().values()
    np.save(folder / "offsets.npy", offsets := keys.searchsorted(np.arange(count + 1) << 32))
    np.save(folder / "followers.npy", followers := unpack(keys)[1].astype(np.int32))
    np.save(folder / "counts.npy", counts)
    totals = allocate(folder / "totals.npy", (count,), np.float32)
    best = allocate(folder / "best.npy", (count, FOLLOWERS), np.int32)
    _summarise(Follows(offsets, followers, counts, totals, best), np.empty(FOLLOWERS, np.float32))


@compiled
def _summarise(follows: Follows, highest: Array) -> None:
    for node in range(len(follows.totals)):
        best = follows.best[node]
        for place in range(FOLLOWERS):
            best[place], highest[place] = END, 0
        for at in range(follows.offsets[node], follows.offsets[node + 1]):
            follows.totals[node] += follows.counts[at]
            lowest = 0
            for place in range(FOLLOWERS):
                lowest = place if highest[place] < highest[lowest] else lowest
            if follows.counts[at] > highest[lowest]:
                best[lowest], highest[lowest] = follows.followers[at], follows.counts[at]


@compiled
def _find(low: int, stop: int, nodes: Array, etypes: Array, node: int, etype: int) -> int:
    high, etype = stop, etype * (len(etypes) > 0)
    found = -1
    while low < high:
        middle = (low + high) >> 1
        own = etypes[middle] if len(etypes) else 0
        found = middle if own == etype and nodes[middle] == node else found
        if own < etype or (own == etype and nodes[middle] < node):
            low = middle + 1
        else:
            high = middle
    return found


@compiled
def _describe(
    pasts: Pasts,
    follows: Follows,
    rows: Array,
    others: Array,
    forth: Array,
    back: Array,
    places: Array,
    found: Array,
) -> None:
    for pair, row in enumerate(rows):
        other, into = others[pair], found[pair, places[pair]]
        edges = pasts.indptr[row], pasts.indptr[row + 1], pasts.indices, pasts.etypes
        eid = _find(*edges, other, forth[pair])
        for column in range(4 * (eid >= 0)):
            into[column] = pasts.pairs[eid, column]
        eid = _find(*edges, other, back[pair]) if len(pasts.etypes) else -1  # as for a reply
        if eid >= 0:
            into[4], into[5] = pasts.pairs[eid, 1], pasts.pairs[eid, 3]
        for age in range(LATEST):
            before = pasts.latest[row, age]
            if before == END:
                break
            first, stop = follows.offsets[before], follows.offsets[before + 1]
            at = _find(first, stop, follows.followers, pasts.etypes[:0], other, 0)
            if at >= 0:
                count = follows.counts[at]
                into[6] += np.log1p(count) * (age == 0)
                into[7] += np.log1p(count) / (1 + age)
                into[8] += np.sqrt(count / follows.totals[before]) * 4 / (1 + age)
        into[9] = pasts.idle[row]

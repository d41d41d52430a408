"""How much a neighbour counts for being recent, and how a node's degree has moved of late."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from biggae.graph.adjacency import Adjacency
from biggae.graph.events import TIMELESS, Events
from biggae.graph.schema import Nodes, Schema
from biggae.io.spill import allocate

LASTING_SHARE = 0.1  # of a degree, which never fades
MARKS = 1 << 16  # times that stand for all in a `Clock`


@dataclass(frozen=True)
class Recency:
    """Ages are counts of events, so no unit of time matters. The defaults ignore time.

    A node's row of the propagation matrix is 1 for itself, and for each of its n events

        gain · weight · (1 + age)^−decay / n^max(0, 1 − decay)

    where the age is the number of later times at which it had an event. A node that never asks
    gets as much again of what each asker had met just before it, and so knows what it follows.
    """

    decay: float = 0.0
    half_life: float = 0.0  # in the degree term, as a share of all events. 0 for none
    # Of a node type that only asks, one that asks and answers, and any other. If it has none,
    # propagation is by the usual Â.
    gains: Sequence[float] = ()

    def __bool__(self) -> bool:
        return bool(self.gains or self.half_life)

    def by_type(self, schema: Schema) -> tuple[np.ndarray, np.ndarray]:
        """Each node type's decay and gain. An item's last buyer says no more than its first."""
        answering = {schema.edge_types[place].dst for place in schema.targets}
        answers = [ntype in answering for ntype in schema.node_types]
        return self.decay * schema.asks, np.array(self.gains)[np.where(schema.asks, answers, 2)]

    def pair_weights(
        self, schema: Schema, events: Events, rows: np.ndarray, nodes: Nodes
    ) -> np.ndarray:
        """Of the pairs of consecutive `rows`, which belong to nodes of the types of `nodes`."""
        owners, places = events.places(rows)
        decays, gains = (values[schema.ntypes_of(nodes)] for values in self.by_type(schema))
        gains = gains * events.counts(rows).clip(min=1) ** (decays - 1.0).clip(max=0)
        weights = gains[owners] * (1.0 + events.ages(rows[owners], places)) ** -decays[owners]
        weights *= 1 if events.weights is None else events.weights[places]
        eids = events.eids[places]
        return np.bincount(eids - eids.min(initial=2**62), weights).astype(np.float32)

    def write(self, folder: Path, schema: Schema, adjacency: Adjacency, events: Events) -> None:
        """The fields that it adds to an `Adjacency`."""
        if self.gains:
            weights = allocate(folder / "recency.npy", adjacency.indices.shape, np.float32)
            for nodes in events.chunks():
                eids = slice(adjacency.indptr[nodes[0]], adjacency.indptr[nodes[-1] + 1])
                weights[eids] = self.pair_weights(schema, events, nodes, nodes)
        if self.gains and self.gains[2] and not schema.asks.all():
            _write_previous(folder, schema, adjacency, events)
        if self.half_life:
            np.save(folder / "trends.npy", trends(adjacency, events, [self.half_life])[0])


def _write_previous(folder: Path, schema: Schema, adjacency: Adjacency, events: Events) -> None:
    previous = allocate(folder / "previous.npy", adjacency.indices.shape, np.int32)
    previous[:], asks = -1, schema.asks.repeat(schema.sizes)
    for nodes in events.chunks():
        rows, places = events.places(nodes := nodes[asks[nodes]])
        met, eids = adjacency.indices[events.eids[places]], events.eids[places]
        later = 1 + np.flatnonzero((rows[1:] == rows[:-1]) & ~asks[met[1:]])
        back = 0 if adjacency.etypes is None else schema.reverse(adjacency.etypes[eids[later]])
        previous[adjacency.find(met[later], nodes[rows[later]], back)] = met[later - 1]


class Clock(NamedTuple):
    marks: np.ndarray  # sorted ticks

    @classmethod
    def of(cls, events: Events) -> "Clock":
        marks = events.ticks[:: 1 + len(events.ticks) // MARKS]
        return cls(np.sort(marks[marks != TIMELESS]))

    def ages(self, ticks: np.ndarray) -> np.ndarray:
        """The share of all events that are later."""
        return 1 - self.marks.searchsorted(ticks, "right") / max(1, len(self.marks))


def trends(adjacency: Adjacency, events: Events, half_lives: Sequence[float]) -> np.ndarray:
    """Half-lives × nodes: the logarithm of a node's recent degree over its whole one.

    Each neighbour counts as its events do on average, and all of them by 1 on average.
    """
    clock, count = Clock.of(events), adjacency.num_nodes
    recent, timed = np.zeros((len(half_lives), count)), np.zeros(count)
    for nodes in events.chunks():
        rows, places = events.places(nodes)
        pairs, ticks = events.eids[places] - adjacency.indptr[nodes[0]], events.ticks[places]
        shares, ages = (ticks != TIMELESS) / np.bincount(pairs)[pairs], clock.ages(ticks)
        timed[nodes] = np.bincount(rows, shares, len(nodes))
        for sums, half_life in zip(recent, half_lives, strict=True):
            sums[nodes] = np.bincount(rows, shares * np.exp2(-ages / half_life), len(nodes))
    recent *= timed.sum() / recent.sum(axis=1, keepdims=True).clip(min=1e-30)
    change = (1 - LASTING_SHARE) * (recent - timed)
    return np.log1p(change / (adjacency.degrees + 1)).astype(np.float32)

"""Each node's events in the order of their times. Without --repeats, an edge is one event."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Self

import numpy as np

from biggae.graph.adjacency import Adjacency, entry_keys, ranges
from biggae.graph.pairs import pack
from biggae.graph.schema import Nodes, Schema
from biggae.io.spill import RUN_LENGTH, Appender, Sorter, allocate


def ticks_of(times: np.ndarray) -> np.ndarray:
    """Integers in the order of the times, which any kernel compares exactly."""
    bits = (times + np.float64(0)).view(np.int64)  # adding makes -0 into 0
    return np.where(bits < 0, bits ^ np.iinfo(np.int64).max, bits)


TIMELESS = int(ticks_of(np.array([-np.inf]))[0])  # of context whose file has no times


@dataclass(frozen=True)
class Events:
    """Node v's are those from `indptr[v]` to `indptr[v + 1]`, oldest first, from either end."""

    indptr: np.ndarray
    eids: np.ndarray  # of each one's pair, in the adjacency
    ticks: np.ndarray
    moments: np.ndarray  # along a row, it goes up by 1 wherever the time changes
    weights: np.ndarray | None = None  # scaled to a mean of 1

    @classmethod
    def of(
        cls,
        count: int,
        rows: np.ndarray,
        eids: np.ndarray,
        ticks: np.ndarray,
        weights: np.ndarray | None,
    ) -> Self:
        """`count` rows in memory, from their entries in any order."""
        order = np.argsort(pack(rows, np.unique(ticks, return_inverse=True)[1]), kind="stable")
        ticks, indptr = ticks[order], np.append(0, np.bincount(rows, minlength=count).cumsum())
        moments = np.cumsum(ticks != np.roll(ticks, 1), dtype=np.int32)
        return cls(indptr, eids[order], ticks, moments, None if weights is None else weights[order])

    def counts(self, nodes: Nodes) -> np.ndarray:
        return self.indptr[nodes + 1] - self.indptr[nodes]

    def places(self, nodes: Nodes) -> tuple[np.ndarray, np.ndarray]:
        """Of every event of these nodes, after the position of the node that it belongs to."""
        return ranges(self.indptr[nodes], self.counts(nodes))

    def latest(self, nodes: Nodes, most: int) -> tuple[np.ndarray, np.ndarray]:
        """`places`, of each node's last so many."""
        counts = self.counts(nodes).clip(max=most)
        return ranges(self.indptr[nodes + 1] - counts, counts)

    def ages(self, nodes: Nodes, places: np.ndarray) -> np.ndarray:
        """At how many later times each of these events' nodes had another."""
        return self.moments[self.indptr[nodes + 1] - 1] - self.moments[places]

    def by_pair(self, nodes: Nodes) -> tuple[np.ndarray, ...]:
        """For each edge of these nodes in turn: the number of its events, the age and the tick of
        the last, and the sum of 1 / (1 + age). The nodes must be sorted and distinct.
        """
        rows, places = self.places(nodes)
        ages, order = self.ages(nodes[rows], places), np.argsort(self.eids[places], kind="stable")
        stops = np.flatnonzero(np.diff(self.eids[places[order]], append=-1)) + 1
        counts, last = np.diff(stops, prepend=0), order[stops - 1]
        sums = np.add.reduceat(1 / (1 + ages[order]), stops - counts) if len(stops) else stops
        return counts, ages[last], self.ticks[places[last]], sums

    def chunks(self) -> Iterator[Nodes]:
        return _chunks_of_rows(self.indptr)


def _chunks_of_rows(indptr: np.ndarray) -> Iterator[Nodes]:
    cuts = indptr.searchsorted(np.arange(0, indptr[-1], RUN_LENGTH // 2)).tolist()
    return (np.arange(*ends) for ends in pairwise(sorted({0, *cuts, len(indptr) - 1})))


def write_events(
    folder: Path,
    scratch: Path,
    schema: Schema,
    adjacency: Adjacency,
    edges: Iterable[dict[str, np.ndarray]],
) -> None:
    """Write the arrays of `Events`, out of core. `adjacency` has the distinct ones of `edges`."""
    sorter, by_pair, first_eid = Sorter(scratch), Appender(scratch), 0
    for chunk in edges:
        values = {"ticks": ticks_of(chunk["time"])}
        values |= {"weights": chunk["weight"]} if "weight" in chunk else {}
        for keys in entry_keys(schema, chunk):
            sorter.add({"key": keys} | values)
    for columns in sorter.ranges():
        keys = columns.pop("key")
        by_pair.add(columns | {"eids": (eids := first_eid + _labels(keys))})
        first_eid = eids[-1] + 1

    found = by_pair.columns()
    np.save(folder / "indptr.npy", indptr := found["eids"].searchsorted(adjacency.indptr))
    types: dict[str, type] = {"eids": np.int64, "ticks": np.int64, "moments": np.int32}
    types |= {"weights": np.float32} if "weights" in found else {}
    files = {name: allocate(folder / f"{name}.npy", (indptr[-1],), types[name]) for name in types}
    mean_weight = found["weights"].mean() if "weights" in found else None
    for nodes in _chunks_of_rows(indptr):
        at = slice(indptr[nodes[0]], indptr[nodes[-1] + 1])
        rows = np.arange(len(nodes)).repeat(indptr[nodes + 1] - indptr[nodes])
        weights = mean_weight and np.maximum(found["weights"][at] / mean_weight, 1e-20)
        ordered = Events.of(len(nodes), rows, found["eids"][at], found["ticks"][at], weights)
        for name, file in files.items():
            file[at] = getattr(ordered, name)


def _labels(keys: np.ndarray) -> np.ndarray:
    """Each sorted key's place among the distinct ones."""
    return np.append(0, np.cumsum(keys[1:] != keys[:-1]))

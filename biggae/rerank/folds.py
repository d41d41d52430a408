"""The training graph less some of its edges, which an encoder trained on it has never seen."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from biggae.config import EdgeSet
from biggae.graph import DerivedArrays, Graph, digest, locate, mix, sorted_set
from biggae.graph.mirrors import twin_keys
from biggae.graph.split import are_eligible
from biggae.graph.views import OtherTraining
from biggae.metrics.heldout import sample_of
from biggae.metrics.next_events import FIRST_FEW, first_events

SHARE, MOST_EDGES = 0.1, 50_000  # set aside by one fold, which must still resemble the graph
WANTED_EDGES = 15_000  # by all folds together, so that past 100,000 edges one is enough
MOST_EARLIER_FOLDS = 3  # since each has fewer edges than the last

Chunk = dict[str, np.ndarray]


def count_folds(graph: Graph) -> int:
    """None if the validation edges will do. Those that the user gave are for validation alone."""
    if graph.summary["val_edges"] >= WANTED_EDGES and "val_edges" not in graph.manifest["given"]:
        return 0
    edges = graph.target_edges
    most = MOST_EARLIER_FOLDS if graph.recency.gains else 1 / SHARE
    return int(np.clip(round(WANTED_EDGES / (SHARE * edges)), 1, most))


class Fold(OtherTraining):
    """Its validation edges and features are the whole graph's. Its own arrays lie in `folder`."""

    def __init__(self, whole: Graph, number: int, seed: int, folder: Path) -> None:
        derived = DerivedArrays(folder / "derived")
        super().__init__(whole, derived, hash=digest([whole.hash, number, seed]))
        share = min(SHARE, MOST_EDGES / whole.target_edges)
        self.set_aside, gone = self._set_aside(share, number, seed)
        left = {
            "train_edges": whole.summary["train_edges"],
            "target_train_edges": whole.target_edges,
        }
        self.summary = whole.summary | {name: count - gone for name, count in left.items()}

    def _set_aside(self, share: float, number: int, seed: int) -> tuple[np.ndarray, int]:
        """The edges to learn from, and how many leave the graph."""
        whole, schema, chosen = self._whole, self.schema, []
        for keys in map(self._keys, whole.edge_chunks("train")):
            keys = keys[mix(mix(keys.view(np.uint64)) ^ np.uint64(seed)) / 2**64 // share == number]
            chosen.append(keys[are_eligible(schema, keys, whole.groups)])
        keys = np.hstack(chosen)
        self._gone = sorted_set(twin_keys(schema, whole.mirrors, keys)) if whole.mirrors else keys
        return schema.loaded(schema.unpack(keys)), len(keys)

    def _stays(self, chunk: Chunk) -> np.ndarray:
        return locate(self._gone, self._keys(chunk)) < 0

    def edge_chunks(self, edges: EdgeSet) -> Iterator[Chunk]:
        for chunk in self._whole.edge_chunks("train"):
            kept = self._stays(chunk)
            yield {name: column[kept] for name, column in chunk.items()}

    def _keys(self, chunk: Chunk) -> np.ndarray:
        return self.schema.pack([chunk[name] for name in self.schema.columns])


class EarlierFold(Fold):
    """The graph before some time, so that what it sets aside is what came next.

    If each source has its own clock, some sources lose their last events instead.
    """

    _cuts: np.ndarray | None = None  # of each source, unless no edge is later than another

    def _set_aside(self, share: float, number: int, seed: int) -> tuple[np.ndarray, int]:
        whole, schema = self._whole, self.schema
        stored, times = whole.pairs("train"), whole.times("train")
        own = are_eligible(schema, schema.pack(stored), whole.groups)
        stored, times, cuts = stored[:, own], times[own], np.full(whole.num_nodes, np.inf)
        if by_source := _has_own_clocks(whole, stored[0], times):
            order = np.lexsort([-times, stored[0]])
            starts = stored[0, order].searchsorted(np.arange(whole.num_nodes + 1))
            chosen = np.flatnonzero(np.diff(starts) > number + 1)
            chosen = chosen[sample_of(len(chosen), MOST_EDGES)]
            cuts[chosen] = times[order[starts[chosen] + number]]
        else:
            cuts[:] = np.quantile(times, 1 - (number + 1) * share, method="higher")
        cuts = cuts.clip(min=np.nextafter(times.min(), np.inf))  # so that some edges are left
        if not (later := times >= cuts[stored[0]]).any():
            return super()._set_aside(share, number, seed)
        self._cuts, edges = cuts, schema.loaded(stored[:, later])
        found = first_events(schema, edges, times[later], 1 if by_source else FIRST_FEW)
        return found[:, sample_of(found.shape[1], MOST_EDGES)], int(later.sum())

    def _stays(self, chunk: Chunk) -> np.ndarray:
        if self._cuts is None:
            return super()._stays(chunk)
        stays = chunk["time"] < self._cuts[chunk["src"]]
        if self.mirrors:  # which may run the other way
            is_target = np.isin(chunk["relation"], self.schema.targets)
            stays &= is_target | (chunk["time"] < self._cuts[chunk["dst"]])
        return stays


def _has_own_clocks(graph: Graph, sources: np.ndarray, times: np.ndarray) -> bool:
    """Whether each was split by itself, or most begin at one time, as positions in a list do."""
    held = np.append(graph.times("val"), graph.times("test"))
    split = graph.manifest["request"]["settings"].get("split_by")
    together = len(sorted_set(sources[times == times.min()])) / len(sorted_set(sources))
    return bool(split or held.min(initial=np.inf) < times.max() or together > 0.5)

"""The edges that earlier runs trained on, known by hashes that outlive any one graph."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from biggae.graph.events import ticks_of
from biggae.graph.folder import Graph
from biggae.graph.ids import hash_ids, mix
from biggae.graph.pairs import locate, sorted_set


def _hashes(graph: Graph, edges: Iterable[tuple[np.ndarray, np.ndarray | None]]) -> np.ndarray:
    """From chunks of them as stored, with their times if those count."""
    by_type = zip(graph.schema.type_hashes, map(graph.ids, graph.node_types), strict=True)
    nodes = np.concatenate([mix(hash_ids(ids) + salt) for salt, ids in by_type])
    return np.concatenate([
        graph.schema.hashes(pairs, nodes, graph.relation_hashes)
        + (np.uint64(0) if times is None else mix(ticks_of(times).view(np.uint64)))
        for pairs, times in edges
    ])  # fmt: skip


def _of_training(graph: Graph, by_time: bool) -> np.ndarray:
    chunks = (
        (
            np.stack([chunk[name] for name in graph.schema.columns]),
            chunk["time"] if by_time else None,
        )
        for chunk in graph.edge_chunks("train")
    )
    return _hashes(graph, chunks)


class Lineage(NamedTuple):
    """How a graph's training edges differ from those that runs before it trained on."""

    inherited: np.ndarray  # sorted hashes of what they trained on, and this graph does not
    fresh: np.ndarray  # of each training edge as stored, whether the last of them lacked it

    @classmethod
    def of(cls, earlier: Graph, its_inherited: np.ndarray | None, graph: Graph) -> "Lineage":
        """With --repeats, an event is known by its time too."""
        by_time = graph.repeats and earlier.timed
        before, now = _of_training(earlier, by_time), _of_training(graph, by_time)
        before, order = np.sort(before), np.argsort(now)
        fresh = np.empty(len(now), bool)
        fresh[order] = locate(before, now := now[order]) < 0
        before = before if its_inherited is None else sorted_set(np.append(before, its_inherited))
        return cls(before[locate(now, before) < 0], fresh)


def were_trained_on(
    graph: Graph, edges: np.ndarray, inherited: np.ndarray | None, times: np.ndarray | None = None
) -> np.ndarray:
    if inherited is None or not len(inherited):
        return np.zeros(edges.shape[1], bool)
    stored = graph.schema.stored(edges)  # an earlier graph may have had pairs, or events
    hashes = _hashes(graph, [(stored, None), (stored, times)])
    as_pairs, as_events = np.split(locate(inherited, hashes) >= 0, 2)
    return as_pairs | as_events

"""`--history`: askers that bring their own edges."""

from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from biggae.config import TableSettings
from biggae.errors import UserError
from biggae.graph.adjacency import Adjacency
from biggae.graph.pairs import locate
from biggae.nn.decoders.popularity import OFFSET
from biggae.serving.naming import EdgeList, Labels

if TYPE_CHECKING:
    from biggae.serving.model import TrainedModel

FULL_POPULARITY_FROM = 20  # edges
SHORT_HISTORY_WEIGHT = 0.05  # of log degree beside the cosine, as in the decoder's blend


class History:
    """A row per asker: the known nodes in order, and then the new ids."""

    def __init__(self, model: "TrainedModel", given: Any, reading: TableSettings, end: int) -> None:
        """`end` is the askers' column."""
        directory, side = model.directory, model.directory.ends[end]
        edges = directory.edge_list(given, reading, (end == 1, end == 0), True)
        nodes, unknown = edges[:2]
        if not nodes.size:
            raise UserError("--history holds no edge; give rows of a source and a known node")
        self._known = np.unique(nodes[end][nodes[end] >= 0])
        self.new_ids = {
            id_: row for row, id_ in enumerate(dict.fromkeys(unknown[end]), len(self._known))
        }
        self.ids = np.append(self._known, np.full(len(self.new_ids), -1))
        self.labels = _with_ids(directory.labels(self.ids, side), list(self.new_ids))

        self._visit(model, edges, self.rows_of(nodes[end], unknown[end]), end)

    def _visit(self, model: Any, edges: EdgeList, rows: np.ndarray, end: int) -> None:
        """Set the askers' vectors, and the nodes that they are never offered."""
        graph, count, nodes, weights = model.known, len(self.ids), edges.nodes, edges.weights
        others = nodes[1 - end]
        fresh = (others != nodes[end]) & (weights > 0)
        if len(self._known):
            fresh &= (nodes[end] < 0) | ~graph.contains(nodes[end].clip(min=0), others)
        own = None if graph.weights is None else weights[fresh].astype(np.float32)
        added = whole = Adjacency.of(count, rows[fresh], others[fresh], own)
        self.barred = added if fresh.all() else Adjacency.of(count, rows, others)
        if len(self._known):
            whole = self._joined(graph, added)
            itself = np.arange(len(self._known)), self._known
            entries = (rows, others), model.known.neighbours(self._known), itself
            self.barred = Adjacency.of(count, *np.hstack(entries))
        assert model.sums
        self.visitors = model.sums.visitors(graph, added, whole, self.ids, model.z, model.parts)

    def usual_popularity(self, model: "TrainedModel") -> np.ndarray:
        """So that the degree term does not drown a short history. A node with edges keeps 1."""
        assert model.sums
        typical = np.median(model.z.numpy()[:: 1 + len(model.z) // 256, -1]) / OFFSET
        trained = max(typical**2 / sum(model.sums.weights), 1e-9)
        by_length = self.visitors.edges.degrees / FULL_POPULARITY_FROM
        placed = (self.ids >= 0) & (model.known.degrees_of(self.ids.clip(min=0)) > 0)
        return np.where(placed, 1, by_length.clip(min=SHORT_HISTORY_WEIGHT / trained).clip(max=1))

    def rows_of(self, nodes: np.ndarray, unknown: list[str]) -> np.ndarray:
        """From a column of `Directory.edge_list`. One that is no asker gets -1."""
        rows = locate(self._known, nodes)
        rows[nodes < 0] = [self.new_ids.get(id_, -1) for id_ in unknown]
        return rows

    def _joined(self, graph: Adjacency, added: Adjacency) -> Adjacency:
        rows, slots = graph.slots(self._known)
        entries = np.hstack(
            [(rows, graph.indices[slots]), added.neighbours(np.arange(len(self.ids)))]
        )
        weights = None
        if graph.weights is not None and added.weights is not None:
            weights = np.append(graph.weights[slots], added.weights)
        return Adjacency.of(len(self.ids), entries[0], entries[1], weights)


def _with_ids(labels: Labels, new: list[str]) -> Labels:
    """New ids take the type of the graph's, if they can be written in it."""
    known, text = labels.ids[: len(labels.ids) - len(new)], pa.array(new, pa.string())
    with suppress(pa.ArrowInvalid):
        if (typed := text.cast(known.type)).cast(pa.string()).equals(text):
            return Labels(pa.concat_arrays([known, typed]), labels.names)
    return Labels(pa.concat_arrays([known.cast(pa.string()), text]), labels.names)

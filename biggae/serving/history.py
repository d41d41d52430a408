"""`--history`: queries that bring their own edges, and are folded in with no training."""

from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from biggae.config import TableSettings
from biggae.errors import UserError
from biggae.graph import Adjacency, Nodes, locate
from biggae.scoring.embeddings import OFFSET
from biggae.serving.directory import Labels

if TYPE_CHECKING:
    from biggae.serving.model import TrainedModel

FULL_POPULARITY_FROM = 20  # edges; the degree term would drown a shorter history
SHORT_HISTORY_WEIGHT = 0.05  # of log degree beside the cosine, as in the decoder's score weights


class History:
    """A row per query: the known nodes in order, and then the new ids.

    The edges may be of any relation. Without a column of them, they are of the etype asked.
    """

    def __init__(
        self, model: "TrainedModel", given: Any, reading: TableSettings, etype: int
    ) -> None:
        directory, schema, graph = model.directory, model.schema, model.known
        end = int(schema.is_reverse(etype))  # the queries' column
        required = end == 1, end == 0
        nodes, unknown, weights, relations = directory.edge_list(given, reading, required, True)
        if not nodes.size:
            raise UserError("--history holds no edge; give rows of a source and a known node")
        self._known = known = np.unique(nodes[end][nodes[end] >= 0])
        self.new_ids = {id_: row for row, id_ in enumerate(dict.fromkeys(unknown[end]), len(known))}
        self.ids = np.append(known, np.full(len(self.new_ids), -1))
        labels = directory.labels(self.ids, schema.ends(etype)[0])
        self.labels = _with_ids(labels, list(self.new_ids))

        rows, others = self.rows_of(nodes[end], unknown[end]), nodes[1 - end]
        etypes = np.where(relations < 0, etype, schema.etype(relations, end))
        fresh = schema.are_edges(nodes) & (weights > 0)
        if len(known):
            fresh &= (nodes[end] < 0) | ~graph.contains(nodes[end].clip(min=0), others, etypes)

        def adjacency(*parts: list[np.ndarray]) -> Adjacency:
            rows, nodes, etypes, weights = map(np.concatenate, zip(*parts, strict=True))
            typed = None if graph.etypes is None else etypes.astype(np.int32)
            weighted = None if graph.weights is None else weights.astype(np.float32)
            return Adjacency.of(len(self.ids), rows, nodes, typed, weighted)

        new = [column[fresh] for column in (rows, others, etypes, weights)]
        added = whole = adjacency(new)
        offered = [(rows[etypes == etype], others[etypes == etype])]
        if len(known):
            places, eids = graph.eids(known)
            stored = graph.indices, graph.etypes, graph.weights
            whole = adjacency([places, *(eids if c is None else c[eids] for c in stored)], new)
            offered += [graph.neighbours(known, etype), (np.arange(len(known)), known)]
        self.excluded = Adjacency.of(len(self.ids), *np.hstack(offered))
        assert model.sums
        self.folded = model.sums.fold_in(graph, added, whole, self.ids, model.parts)

    def usual_popularity(self, model: "TrainedModel") -> np.ndarray:
        """So that the degree term does not drown a short history. A node with edges keeps 1."""
        assert model.sums
        typical = model.scorer.first_stage.usual_degree_coordinate() / OFFSET
        trained = max(typical**2 / sum(model.sums.weights), 1e-9)
        by_length = self.folded.edges.degrees / FULL_POPULARITY_FROM
        placed = (self.ids >= 0) & (model.known.degrees_of(self.ids.clip(min=0)) > 0)
        return np.where(placed, 1, by_length.clip(min=SHORT_HISTORY_WEIGHT / trained).clip(max=1))

    def rows_of(self, nodes: Nodes, unknown: list[str]) -> np.ndarray:
        """From a column of `Directory.edge_list`. One that is no query gets -1."""
        rows = locate(self._known, nodes)
        rows[nodes < 0] = [self.new_ids.get(id_, -1) for id_ in unknown]
        return rows


def _with_ids(labels: Labels, new: list[str]) -> Labels:
    """New ids take the type of the graph's, if they can be written in it."""
    known, text = labels.ids[: len(labels.ids) - len(new)], pa.array(new, pa.string())
    with suppress(pa.ArrowInvalid):
        if (typed := text.cast(known.type)).cast(pa.string()).equals(text):
            return Labels(pa.concat_arrays([known, typed]), labels.names)
    return Labels(pa.concat_arrays([known.cast(pa.string()), text]), labels.names)

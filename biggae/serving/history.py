"""`--history`: queries that bring their own edges, and are folded in with no training."""

from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from biggae.config import TableSettings
from biggae.errors import UserError
from biggae.graph import SHARED, Adjacency, Nodes, locate, pack, unpack
from biggae.scoring.embeddings import OFFSET
from biggae.serving.directory import Labels
from biggae.serving.edge_lists import read_edge_list, starts_elsewhere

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
        found = read_edge_list(directory, given, reading, schema.edge_type(etype), queries=etype)
        backwards = starts_elsewhere(schema, found.edges[2], etype)
        edges, unknown, weights = found.turned(schema, backwards)
        (queries, others, etypes), unknown = edges, unknown[0]
        if not len(queries):
            raise UserError("--history holds no edge; give rows of a source and a known node")
        self._known = known = np.unique(queries[queries >= 0])
        new_ids = dict.fromkeys(unknown[queries < 0])
        self.new_ids = {id_: row for row, id_ in enumerate(new_ids, len(known))}
        self.ids = np.append(known, np.full(len(self.new_ids), -1))
        labels = directory.labels(self.ids, schema.ends(etype)[0])
        self.labels = _with_ids(labels, list(self.new_ids))

        rows, fresh = self.rows_of(queries, unknown), schema.are_edges(edges) & (weights > 0)
        if len(known):
            fresh &= (queries < 0) | ~graph.contains(queries.clip(min=0), others, etypes)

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
            offered += [pairs.neighbours(known, etype) for pairs in model.not_offered]
            offered.append((np.arange(len(known)), known))
        self.excluded = Adjacency.of(len(self.ids), *np.hstack(offered))
        assert model.sums
        self.folded = model.sums.fold_in(graph, added, whole, self.ids, model.parts)

    def groups(self, of_nodes: np.ndarray) -> np.ndarray:
        """A new node is of the group that most of its neighbours have, if they have any."""
        found = np.where(self.ids < 0, SHARED, of_nodes[self.ids])
        rows, nodes = self.folded.edges.neighbours(new := np.flatnonzero(self.ids < 0))
        theirs = of_nodes[nodes]
        keys, counts = np.unique(pack(rows, theirs)[theirs != SHARED], return_counts=True)
        rows, groups = unpack(keys[np.argsort(counts, kind="stable")])
        found[new[rows]] = groups  # the last, and so the commonest, stays
        return found

    def usual_popularity(self, model: "TrainedModel") -> np.ndarray:
        """So that the degree term does not drown a short history. A node with edges keeps 1."""
        assert model.sums
        typical = model.scorer.first_stage.usual_degree_coordinate() / OFFSET
        trained = max(typical**2 / sum(model.sums.weights), 1e-9)
        by_length = self.folded.edges.degrees / FULL_POPULARITY_FROM
        placed = (self.ids >= 0) & (model.known.degrees_of(self.ids.clip(min=0)) > 0)
        return np.where(placed, 1, by_length.clip(min=SHORT_HISTORY_WEIGHT / trained).clip(max=1))

    def rows_of(self, nodes: Nodes, unknown: np.ndarray) -> np.ndarray:
        """From one end of an `EdgeList`. One that is no query gets -1."""
        rows = locate(self._known, nodes)
        rows[nodes < 0] = [self.new_ids.get(id_, -1) for id_ in unknown[nodes < 0]]
        return rows


def _with_ids(labels: Labels, new: list[str]) -> Labels:
    """New ids take the type of the graph's, if they can be written in it."""
    known, text = labels.ids[: len(labels.ids) - len(new)], pa.array(new, pa.string())
    with suppress(pa.ArrowInvalid):
        if (typed := text.cast(known.type)).cast(pa.string()).equals(text):
            return labels._replace(ids=pa.concat_arrays([known, typed]))
    return labels._replace(ids=pa.concat_arrays([known.cast(pa.string()), text]))

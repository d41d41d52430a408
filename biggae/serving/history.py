"""`--history`: queries that bring their own edges, and are folded in with no training."""

from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from biggae.config import RecommendSettings
from biggae.console import log
from biggae.errors import UserError
from biggae.graph import SHARED, Adjacency, Events, Nodes, locate, pack, ticks_of, unpack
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

    def __init__(self, model: "TrainedModel", settings: RecommendSettings, etype: int) -> None:
        directory, schema, graph = model.directory, model.schema, model.known
        if settings.time and not model.events:
            log.info("this model has no use for the order of events, so --time changes nothing")
        found = read_edge_list(
            directory,
            settings.history,
            settings,
            schema.edge_type(etype),
            all_known=settings.unknown == "error",
            queries=etype,
            timed=bool(model.events),
        )
        backwards = starts_elsewhere(schema, found.edges[2], etype)
        edges, unknown, weights, times = found.turned(schema, backwards)
        self.skipped = list(dict.fromkeys(unknown[1, edges[1] < 0]))
        (queries, others, etypes), unknown = edges, unknown[0]
        if not len(queries):
            raise UserError("--history holds no edge; give rows of a source and a known node")
        self._known = known = np.unique(queries[queries >= 0])
        new_ids = dict.fromkeys(unknown[queries < 0])
        self.new_ids = {id_: row for row, id_ in enumerate(new_ids, len(known))}
        self.ids = np.append(known, np.full(len(self.new_ids), -1))
        labels = directory.labels(self.ids, schema.ends(etype)[0])
        self.labels = with_ids(labels, list(self.new_ids))

        rows = self.rows_of(queries, unknown)
        fresh = schema.are_edges(edges) & (weights > 0) & (others >= 0)
        if len(known) and not (model.repeats and model.events):
            fresh &= (queries < 0) | ~graph.contains(queries.clip(min=0), others, etypes)

        def adjacency(*parts: list[np.ndarray]) -> Adjacency:
            rows, nodes, etypes, weights = map(np.concatenate, zip(*parts, strict=True))
            typed = None if graph.etypes is None else etypes.astype(np.int32)
            weighted = None if graph.weights is None else weights.astype(np.float32)
            return Adjacency.of(len(self.ids), rows, nodes, typed, weighted)

        new = [column[fresh] for column in (rows, others, etypes, weights)]
        added = whole = adjacency(new)
        asked = (etypes == etype) & (others >= 0) & (not model.repeats)
        offered = [(rows[asked], others[asked])]
        if len(known):
            places, eids = graph.eids(known)
            stored = graph.indices, graph.etypes, graph.weights
            whole = adjacency([places, *(eids if c is None else c[eids] for c in stored)], new)
            offered += [pairs.neighbours(known, etype) for pairs in model.not_offered]
            offered.append((np.arange(len(known)), known))
        self.excluded, events = Adjacency.of(len(self.ids), *np.hstack(offered)), None
        if model.events:
            events, before = self._in_order(model, whole, new, times[fresh])
            types = np.full(len(self.ids), schema.ends(etype)[0].start)
            now = model.recency.pair_weights(schema, events, np.arange(len(types)), types)
            whole, added = replace(whole, recency=now), replace(whole, recency=now - before)
        assert model.sums
        folded = model.sums.fold_in(graph, added, whole, self.ids, model.parts)
        self.folded = folded._replace(events=events)

    def _in_order(
        self, model: "TrainedModel", whole: Adjacency, new: list[np.ndarray], times: np.ndarray
    ) -> tuple[Events, np.ndarray]:
        """The events of `whole`, and the recency that each of its edges had in the graph.

        Rows without times come after the graph's events, in their own order.
        """
        graph, stored = model.known, model.events
        assert stored and graph.recency is not None
        rows, places = stored.places(self._known)
        eids, ticks = stored.eids[places], stored.ticks[places]
        etypes = eids if graph.etypes is None else graph.etypes[eids]
        own, before = whole.find(rows, graph.indices[eids], etypes), np.zeros(len(whole.indices))
        before[own] = graph.recency[eids]
        in_turn = model.last_tick + 1 + np.arange(len(times))
        ticks = np.append(ticks, np.where(np.isnan(times), in_turn, ticks_of(times)))
        rows, own = np.append(rows, new[0]), np.append(own, whole.find(*new[:3]))
        order = np.lexsort([ticks, own])
        first = np.diff(own[order], prepend=-1) > 0  # a row that it has already is no new event
        first[1:] |= model.repeats & (ticks[order[1:]] != ticks[order[:-1]])
        kept, weights = order[first], None
        if stored.weights is not None:
            weights = np.append(stored.weights[places], new[3])[kept]
        events = Events.of(len(self.ids), rows[kept], own[kept], ticks[kept], weights)
        return events, before.astype(np.float32)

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


def with_ids(labels: Labels, new: list[str]) -> Labels:
    """New ids take the type of the graph's, if they can be written in it."""
    known, text = labels.ids[: len(labels.ids) - len(new)], pa.array(new, pa.string())
    with suppress(pa.ArrowInvalid):
        if (typed := text.cast(known.type)).cast(pa.string()).equals(text):
            return labels._replace(ids=pa.concat_arrays([known, typed]))
    return labels._replace(ids=pa.concat_arrays([known.cast(pa.string()), text]))

"""A trained model in memory: what commands, the estimator, a server and the report all ask."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from biggae.config import (
    EdgeSet,
    ModelSettings,
    PairSettings,
    RecommendSettings,
    SearchSettings,
    TableSettings,
)
from biggae.errors import UserError
from biggae.graph.adjacency import Adjacency
from biggae.graph.folder import Side, chosen_sides
from biggae.io.id_lists import read_ids
from biggae.metrics.heldout import HeldOut
from biggae.ops.common_neighbours import sum_over_common
from biggae.ops.kernels import unit
from biggae.ops.search import Searchable
from biggae.runs.embedding import EmbeddingCache
from biggae.serving.calibration import Calibration
from biggae.serving.history import History
from biggae.serving.links import Links, LinkSearch
from biggae.serving.matching import match_nodes
from biggae.serving.naming import Directory, EdgeList
from biggae.serving.queries import Likeness, Recommendation
from biggae.serving.sums import NeighbourSums


@dataclass(repr=False, eq=False)
class TrainedModel:
    """Its methods return Arrow tables and change nothing, so threads may share it."""

    directory: Directory
    scorer: Searchable
    known: Adjacency  # the edges that made the embeddings, which are never recommended
    has_degree_term: bool
    dropped_rows: int = 0  # of the edge list, for their weight
    calibration: Calibration | None = None
    sums: NeighbourSums | None = None
    columns: dict[str, pa.Table] = field(default_factory=dict)  # each side's node table

    @classmethod
    def of(
        cls,
        matrices: EmbeddingCache,
        edges: EdgeSet = "all",
        calibrated: bool = False,
        detailed: bool = False,
    ) -> Self:
        """`detailed` adds what filters, histories and reasons need."""
        run, graph = matrices.run, matrices.graph
        model = cls(
            Directory.of(graph),
            matrices.scorer(edges),
            graph.adjacency(edges),
            run.plan.popularity,
            graph.summary["light_rows"],
        )
        if detailed:
            model.sums = NeighbourSums.of(matrices.layers(edges))
            model.columns = {side.name: graph.columns(side) for side in graph.sides}
        if calibrated:
            held = HeldOut.of(run.graph, "val", run.inherited)
            if len(held) and held.negatives.size:
                own = matrices if graph is run.graph else EmbeddingCache(run)
                model.calibration = Calibration.fit(
                    held.edges, held.negatives, lambda pairs: own.scorer("train").pairs(*pairs)
                )
        return model

    def about(self, relation: Any) -> "TrainedModel":
        """The model that answers for --relation."""
        self.directory.relation(relation)
        return self

    def about_or_whole(self, relation: Any, side: str | None = None) -> "TrainedModel":
        """Without --relation, a graph with several gives the vectors that they all start from."""
        return self if self.directory.is_whole(relation, side) else self.about(relation)

    def on(self, device: torch.device) -> Self:
        return replace(self, scorer=self.scorer.on(device))

    def history(self, given: Any, reading: TableSettings, end: int) -> History:
        return History(self, given, reading, end)

    def reasons(self, edges: Adjacency | None, row: int, answers: np.ndarray) -> np.ndarray:
        """The neighbours that count most for each answer: a node's, or in a history's `edges`."""
        assert self.sums
        return self.sums.reasons(self.known, edges or self.known, row, self.z.numpy()[answers])

    def shared_neighbours(self, src: np.ndarray, dst: np.ndarray) -> np.ndarray:
        return sum_over_common(self.known, np.ones(len(self.z), np.float32), src, dst)

    def rows_about(self, edges: EdgeList) -> np.ndarray:
        """Which rows of a user's list are of the relation that it answers for."""
        return np.ones(len(edges.relations), bool)

    @property
    def is_doubled(self) -> bool:
        """Whether its two sides are the same nodes, as sources and as targets."""
        return False

    @property
    def propagated(self) -> Adjacency:
        """A released name for `known`."""
        return self.known

    @property
    def z(self) -> Tensor:
        return self.scorer.retriever.z

    @property
    def parts(self) -> np.ndarray:
        """The encoder's parts, or where the decoder has no use for them, their multiples in z."""
        return getattr(self.scorer, "parts", self.z).numpy()

    @cached_property
    def nodes(self) -> dict[Side, np.ndarray]:
        return {side: np.arange(side.start, side.stop) for side in self.directory.sides}

    @cached_property
    def directions(self) -> Tensor:
        """The embeddings without the degree term, at unit length."""
        return unit(self.z[:, : -1 if self.has_degree_term else None])

    def embeddings(
        self, ids: Any = None, *, side: str | None = None, relation: Any = None
    ) -> pa.Table:
        """The vectors of these ids or names, in their order, or of all nodes."""
        model = self.about_or_whole(relation, side)
        directory, z = model.directory, model.z.numpy()
        if ids is None:
            chosen = {own: model.nodes[own] for own in chosen_sides(directory.sides, side)}
        else:
            chosen = dict([directory.require(read_ids(_as_list(ids), "utf-8"), side, guess=False)])
        return pa.concat_tables(
            directory.vector_table(own, list(chosen), nodes, embedding=z[nodes])
            for own, nodes in chosen.items()
        )

    def score(self, pairs: Any, **settings: Any) -> pa.Table:
        """Scores of pairs in any form of edge list. `settings` are as the flags."""
        chosen = PairSettings.build(settings)
        return self.score_table(self.edges_in(pairs, chosen), chosen.prior)

    def recommend(self, ids: Any = None, **settings: Any) -> pa.Table:
        """New links for these ids or names, or for all nodes. `settings` are as the flags."""
        chosen = RecommendSettings.build(_asking(ids, settings))
        return pa.concat_tables(Recommendation(self.about(chosen.relation), chosen).tables())

    def similar(self, ids: Any = None, **settings: Any) -> pa.Table:
        """The nodes most like these, on their own side. `settings` are as the flags."""
        chosen = SearchSettings.build(_asking(ids, settings))
        return pa.concat_tables(
            Likeness(self.about_or_whole(chosen.relation, chosen.side), chosen).tables()
        )

    def match(self) -> pa.Table:
        """Nodes paired off for the highest total score. The metadata names the method."""
        ends, search = self.directory.ends, LinkSearch(self.scorer, self.known.neighbours)
        links, method = match_nodes(search, self.nodes[ends[0]], self.nodes[ends[1]])
        table = self.directory.link_table(links, ends)
        return table.replace_schema_metadata({"biggae.method": method})

    def edges_in(self, pairs: Any, settings: PairSettings, all_known: bool = True) -> np.ndarray:
        self.directory.relation(settings.relation)
        return self.directory.pairs(pairs, settings, all_known)

    def scores(self, edges: np.ndarray) -> np.ndarray:
        return self.scorer.pairs(*edges)

    def score_table(self, edges: np.ndarray, prior: float | None) -> pa.Table:
        links, more = Links(edges[0], edges[1], self.scores(edges)), {}
        if relations := self.directory.relations:
            more["relation"] = pa.array(relations).take(edges[2])
        if self.calibration:
            more["probability"] = self.calibration.probabilities(links.scores, prior, edges[-1])
        elif prior:
            raise UserError("--prior needs a probability, and so a graph with validation edges")
        return self.directory.link_table(links, self.directory.ends, **more)


def _asking(ids: Any, settings: dict[str, Any]) -> dict[str, Any]:
    if fixed := settings.keys() & ModelSettings.declared():
        raise UserError(f"give {fixed.pop()}= to biggae.load, which computes the embeddings")
    return {"ids": _as_list(ids)} | settings


def _as_list(ids: Any) -> Any:
    """Here a string is an id, never a file's name: it may come from a request."""
    return [ids] if isinstance(ids, str) else ids

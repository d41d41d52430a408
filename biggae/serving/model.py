"""A trained model in memory: what commands, the estimator, a server and the report all ask."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import TYPE_CHECKING, Any, Self, Unpack

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from biggae import keywords as kw
from biggae.config import (
    EdgeSet,
    ModelSettings,
    OutlierSettings,
    PairSettings,
    RecommendSettings,
    SearchSettings,
)
from biggae.console import log
from biggae.errors import UserError
from biggae.graph import Adjacency, Etypes, Events, Nodes, NodeType, Recency, Schema, sorted_set
from biggae.io.id_lists import read_ids
from biggae.io.spill import chunks
from biggae.kernels import sum_over_common, unit
from biggae.keywords import shows_keywords
from biggae.metrics.calibration import Calibration
from biggae.scoring import DotScorer, Latest, ModelScorer
from biggae.scoring.outliers import surprisals
from biggae.serving.directory import Directory, Side, link_table
from biggae.serving.edge_lists import read_pairs
from biggae.serving.links import LinkSearch
from biggae.serving.matching import match_nodes
from biggae.serving.outliers import outlier_table, surprisals_of
from biggae.serving.requests import Recommendation, Similarity
from biggae.serving.sums import NeighbourSums

if TYPE_CHECKING:  # a MODEL answers without the encoder
    from biggae.runs.embedding import EmbeddingCache


@dataclass(repr=False, eq=False)
class TrainedModel:
    """Its methods return Arrow tables and change nothing, so threads may share it."""

    directory: Directory
    scorer: ModelScorer
    known: Adjacency  # the edges that made the embeddings
    has_degree_term: bool
    dropped_rows: int = 0  # of the edge list, for their weight
    calibration: Calibration | None = None
    sums: NeighbourSums | None = None
    columns: dict[str, pa.Table] = field(default_factory=dict)  # each node type's table
    surprisals: np.ndarray | None = None  # of each node's links and features
    non_edges: Adjacency | None = None  # of --non-edges
    groups: np.ndarray | None = None  # of each node, with --within
    repeats: bool = False  # whether a known edge may be an answer
    recency: Recency = field(default_factory=Recency)
    events: Events | None = None  # if it was trained in the order of time
    space: str | None = None  # the name of its vector space, which an update keeps
    _cosines: Latest[DotScorer] = field(default_factory=lambda: Latest(4))

    @classmethod
    def of(
        cls,
        cache: "EmbeddingCache",
        edges: EdgeSet = "all",
        calibrated: bool = False,
        detailed: bool = False,
    ) -> Self:
        """`detailed` adds what filters, histories and reasons need."""
        run, graph = cache.run, cache.graph
        facts = run.preset.popularity, graph.summary["light_rows"]
        model = cls(Directory.of(graph), cache.scorer(edges), graph.adjacency(edges), *facts)
        model.non_edges, model.groups = graph.non_edges("all"), graph.groups
        model.repeats, model.recency, model.space = graph.repeats, graph.recency, run.space
        if detailed:
            model.events = graph.events(edges) if graph.recency.gains else None
            model.sums = NeighbourSums.of(cache.layers(edges))
            model.columns = {ntype.name: graph.columns(ntype) for ntype in graph.node_types}
        if calibrated and (fitted := cache.on_own_graph().calibration()):
            model.calibration = fitted.carried(run.schema.relations, graph.schema.relations)
        return model

    @classmethod
    def whole(cls, cache: "EmbeddingCache", edges: EdgeSet = "all") -> Self:
        """One that can answer anything without its RUN."""
        model = cls.of(cache, edges, calibrated=True, detailed=True)
        return replace(model, surprisals=surprisals_of(cache, edges))

    def embeddings(
        self, ids: Any = None, *, side: str | None = None, relation: Any = None, type: Any = None
    ) -> pa.Table:
        """The vectors of these ids or names, in their order, or of all nodes."""
        directory, sides = self.directory, self.directory.sides(relation, side, type)
        if ids is None:
            chosen = {one: self.nodes[one.ntype] for one in sides}
        else:
            chosen = dict([directory.require(read_ids(_as_list(ids), "utf-8"), sides, guess=False)])
        return pa.concat_tables(
            directory.vector_table(one, list(chosen), nodes, embedding=self.vectors(one, nodes))
            for one, nodes in chosen.items()
        )

    @shows_keywords(PairSettings)
    def score(self, pairs: Any, **settings: Unpack[kw.Pair]) -> pa.Table:
        """Scores of pairs in any form of edge list."""
        chosen = PairSettings.build(settings)
        return pa.concat_tables(
            self.score_tables(read_pairs(self.directory, pairs, chosen), chosen.prior)
        )

    @shows_keywords(RecommendSettings)
    def recommend(self, ids: Any = None, **settings: Unpack[kw.Request]) -> pa.Table:
        """New links for these ids or names, or for all nodes."""
        chosen = RecommendSettings.build(_asking(ids, settings))
        return pa.concat_tables(Recommendation(self, chosen).tables())

    @shows_keywords(SearchSettings)
    def similar(self, ids: Any = None, **settings: Unpack[kw.Search]) -> pa.Table:
        """The nodes most like these, on their own side."""
        chosen = SearchSettings.build(_asking(ids, settings))
        return pa.concat_tables(Similarity(self, chosen).tables())

    def match(self, relation: Any = None) -> pa.Table:
        """Nodes paired off for the highest total score. The metadata names the method."""
        schema, etype = self.schema, self.schema.etype(self.directory.relation(relation))
        both_ways = {etype, schema.reverse(etype)}

        def linked(nodes: Nodes, _: Etypes) -> Any:
            ways = product(self.not_offered, both_ways)
            return np.hstack([pairs.neighbours(nodes, way) for pairs, way in ways])

        search = LinkSearch(self.scorer, linked, etype, groups=self.groups)
        links, method = match_nodes(search, schema)
        table = self.directory.link_table(links, schema.ends(etype))
        return table.replace_schema_metadata({"biggae.method": method})

    @shows_keywords(OutlierSettings)
    def outliers(self, **settings: Unpack[kw.Unusual]) -> pa.Table:
        """The nodes from the most unusual down, with the shares of their links and features."""
        return self.outlier_table(OutlierSettings.build(_of_a_request(settings)))

    def outlier_table(self, settings: OutlierSettings) -> pa.Table:
        if (found := self.surprisals) is None:  # before MODEL 4
            log.warning("an earlier biggae exported this model, so its features do not count")
            z = self.scorer.first_stage.without_degree(self.has_degree_term)
            found = surprisals(z, self.known, self.schema, None)
        return outlier_table(found, self.directory, self.columns, settings)

    def score_tables(self, edges: np.ndarray, prior: float | None) -> Iterator[pa.Table]:
        """At least one, in chunks. A row that runs from an edge's dst keeps its order."""
        schema, present = self.schema, np.unique(edges[2]) if edges.size else [0]
        ends = list(zip(*map(schema.ends, present), strict=True))
        if prior and not self.calibration:
            raise UserError("--prior needs a probability, and so a graph with validation edges")
        for src, dst, etypes in [edges[:, part] for part in chunks(edges.shape[1])] or [edges]:
            scores, edge_types = self.scorer.pairs(src, dst, etypes), schema.edge_type(etypes)
            more = {}
            if schema.is_reverse(np.array(present)).any():
                more["side"] = pa.array(["src", "dst"]).take(schema.is_reverse(etypes).astype(int))
            if schema.relations:
                more["relation"] = pa.array(schema.relations).take(edge_types)
            if self.calibration:
                more["probability"] = self.calibration.probabilities(scores, prior, edge_types)
            labels = self.directory.labels
            yield link_table(labels(src, *ends[0]), labels(dst, *ends[1]), scores, **more)

    def vectors(self, side: Side, nodes: Nodes) -> np.ndarray:
        """What `embed` writes for these nodes of a side."""
        return self.scorer.first_stage.vectors(nodes, side.etype).numpy()

    def cosines(self, side: Side) -> DotScorer:
        """Between a side's vectors, without the degree term."""

        def make() -> DotScorer:
            first, has_last = self.scorer.first_stage, self.has_degree_term
            if side.etype is None:
                return DotScorer(unit(first.without_degree(has_last)))
            z = first.vectors(np.arange(len(self.z)), side.etype)
            return DotScorer(unit(z[:, :-1] if has_last else z))

        return self._cosines.get(side.etype, make)

    def shared_neighbours(self, src: Nodes, dst: Nodes) -> np.ndarray:
        """By any relation and in either direction, each once."""
        graph, count = self.known, len(self.z)
        if graph.etypes is not None:
            rows, nodes = graph.neighbours(ends := sorted_set(np.append(src, dst)))
            graph = Adjacency.of(count, *np.stack([ends[rows], nodes])[:, ends[rows] != nodes])
        return sum_over_common(graph, np.ones(count, np.float32), src, dst)

    def on(self, device: torch.device) -> Self:
        return replace(self, scorer=self.scorer.on(device))

    @property
    def schema(self) -> Schema:
        return self.directory.schema

    @cached_property
    def not_offered(self) -> list[Adjacency]:
        none = np.empty((2, 0), np.int64)
        known = Adjacency.of(len(self.z), *none) if self.repeats else self.known
        return [known, self.non_edges] if self.non_edges else [known]

    @property
    def propagated(self) -> Adjacency:
        """A released name for `known`."""
        return self.known

    @property
    def z(self) -> Tensor:
        return self.scorer.first_stage.z

    @property
    def parts(self) -> np.ndarray:
        """The encoder's parts, or where the decoder has no use for them, their multiples in z."""
        return getattr(self.scorer, "parts", self.z).numpy()

    @cached_property
    def last_tick(self) -> int:
        assert self.events
        return int(self.events.ticks.max())

    @cached_property
    def nodes(self) -> dict[NodeType, np.ndarray]:
        return {ntype: ntype.nodes for ntype in self.schema.node_types}


def _asking(ids: Any, settings: Mapping[str, Any]) -> dict[str, Any]:
    return {"ids": _as_list(ids), **_of_a_request(settings)}


def _of_a_request(settings: Mapping[str, Any]) -> Mapping[str, Any]:
    if fixed := settings.keys() & ModelSettings.declared():
        raise UserError(f"give {fixed.pop()}= to biggae.load, which computes the embeddings")
    return settings


def _as_list(ids: Any) -> Any:
    """Here a string is an id, never a file's name: it may come from a request."""
    return [ids] if isinstance(ids, str) else ids

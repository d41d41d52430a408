"""From the flags of `recommend` and `similar` to queries, candidates and the tables."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from biggae.config import RecommendSettings, SearchSettings
from biggae.console import listed, log
from biggae.errors import UserError
from biggae.files import without_credentials
from biggae.graph import Adjacency, Etypes, Nodes, locate, sorted_set
from biggae.io.inputs import is_path
from biggae.scoring import DotScorer
from biggae.serving.directory import Labels, Side, link_table
from biggae.serving.edge_lists import read_edge_list
from biggae.serving.explaining import explanations
from biggae.serving.history import History
from biggae.serving.links import Links, LinkSearch, link_ranks
from biggae.serving.where import rows_where

if TYPE_CHECKING:
    from biggae.serving.model import TrainedModel


class Request:
    """The queries are nodes of `side`, and the candidates nodes of `other`."""

    other: Side
    search: LinkSearch

    def __init__(
        self, model: "TrainedModel", settings: SearchSettings, sides: list[Side], guess: bool
    ) -> None:
        """With `guess`, integer ids that only the dst side has are answered for that side."""
        self.model, self.directory, self.schema = model, model.directory, model.schema
        self.settings, self._guess = settings, guess
        self.side, self.queries, self.exact = sides[0], model.nodes[sides[0].ntype], settings.exact
        if settings.ids is not None or settings.id is not None:
            given = np.array(settings.id, object) if settings.ids is None else settings.ids
            self.side, nodes = self._listed(given, sides)
            self.queries, self.exact = np.array(list(dict.fromkeys(nodes.tolist())), np.int64), True

    def tables(self) -> Iterator[pa.Table]:
        """At least one, in chunks."""
        found, rows = self.search.top(self.queries, self._candidates(), self.settings.top or 10), 0
        for links in found if len(self.queries) else [Links.joined([])]:
            rows += len(links.src)
            yield self._table(links, rank=link_ranks(links))
        if len(self.queries) and not rows:
            log.warning("there is no answer: each candidate is a neighbour, excluded or the query")

    def _table(self, links: Links, **more: Any) -> pa.Table:
        return self.directory.link_table(links, (self.side.ntype, self.other.ntype), **more)

    def _listed(self, given: Any, sides: list[Side]) -> tuple[Side, np.ndarray]:
        place = f"{without_credentials(str(given))}: " if is_path(given) else ""
        ids = self.directory.read_ids(given, self.settings.encoding, sides[0].ntype)
        return self.directory.require(ids, sides, place, self._guess)

    def _candidates(self) -> np.ndarray:
        settings, ntype, nodes = self.settings, self.other.ntype, self.model.nodes[self.other.ntype]
        if settings.candidates is not None:
            nodes = sorted_set(self._listed(settings.candidates, [self.other])[1])
        if settings.where:
            (chosen,) = rows_where({ntype.name: self.model.columns[ntype.name]}, settings.where)
            nodes = nodes[chosen[nodes - ntype.start]]
        if not len(nodes):
            filters = ["--candidates"] * (settings.candidates is not None)
            filters += [f"--where {settings.where!r:.200}"] * bool(settings.where)
            raise UserError(f"no node is left to answer with, after {' and '.join(filters)}")
        return nodes


class Similarity(Request):
    def __init__(
        self, model: "TrainedModel", settings: SearchSettings, guess: bool = False
    ) -> None:
        sides = model.directory.sides(settings.relation, settings.side, settings.type)
        listed_ids = settings.ids is not None or settings.id is not None
        if model.schema.has_ntypes and sides[1:] and sides[0].name == "node" and not listed_ids:
            raise UserError(f"give --type one of {listed(side.ntype.name for side in sides)}")
        super().__init__(model, settings, sides, guess)
        self.other, none = self.side, np.empty(0, np.int64)
        scorer = model.cosines(self.side)
        self.search = LinkSearch(scorer, lambda *_: (none, none), 0, self.exact, model.groups)


class Recommendation(Request):
    settings: RecommendSettings

    def __init__(
        self, model: "TrainedModel", settings: RecommendSettings, guess: bool = False
    ) -> None:
        self._edge_type = model.directory.relation(settings.relation)
        ends = model.directory.ends(self._edge_type)
        sides = model.directory.chosen(ends, settings.side, settings.type)
        super().__init__(model, settings, sides, guess)
        self._end = int(self.side.name == "dst")  # the queries' column in an edge list
        self._etype = etype = self.schema.etype(self._edge_type, self._end)
        self.other, self._symmetric = ends[self._end - 1], self.schema.is_symmetric(etype)
        if settings.popularity is not None and not model.has_degree_term:
            raise UserError("--popularity scales the degree term, and this model has none; drop it")
        popularity: Any = 1 if settings.popularity is None else settings.popularity
        given = settings.history
        history = None if given is None else History(model, given, settings, etype)
        self._history = history
        self._excluded = [history.excluded] if history else model.not_offered
        groups = model.groups
        if history:
            groups = None if groups is None else np.append(groups, history.groups(groups))
            self.queries = np.arange(len(history.ids)) + len(model.z)
            # With etypes the degree terms say what a relation can take, so they stay whole.
            additive = model.has_degree_term and type(model.scorer) is DotScorer
            if additive and settings.popularity is None:
                popularity = history.usual_popularity(model)
        if settings.exclude is not None:
            self._excluded.append(self._read_exclusions(settings.exclude))
        scorer = model.scorer.adjusted(etype, popularity, history.folded if history else None)
        scorer = scorer.exhaustive() if settings.exact else scorer
        self.search = LinkSearch(scorer, self._not_offered, etype, self.exact, groups)

    def tables(self) -> Iterator[pa.Table]:
        if self.settings.overall:
            yield self._overall(self.settings.overall)
        else:
            yield from super().tables()

    def _overall(self, count: int) -> pa.Table:
        candidates = self._candidates()
        links = self.search.overall(self.queries, candidates, count, self._symmetric)
        # A pair is written as its edge would run, or else with its candidate as dst.
        turned = locate(candidates, links.dst) < 0 if self._symmetric else self._end
        src, dst = np.where(turned, links[1::-1], links[:2])
        if self._end:
            self.side, self.other, self._etype = self.other, self.side, self._etype - 1
        shared = self.model.shared_neighbours(src, dst).astype(np.int64)
        ranks = np.arange(len(src)) + 1
        return self._table(Links(src, dst, links.scores), rank=ranks, shared_neighbours=shared)

    def _table(self, links: Links, **more: Any) -> pa.Table:
        if not (self._symmetric or self.settings.overall):
            more["side"] = pa.repeat(self.side.name, len(links.src))
        if self.settings.relation is not None or self.schema.has_ntypes:
            more["relation"] = pa.repeat(self.schema.relations[self._edge_type], len(links.src))
        if self.settings.explain:
            folded = self._history.folded if self._history else None
            more |= explanations(self.model, self._rows(links.src), links.dst, self._etype, folded)
        if self._history is None:
            return super()._table(links, **more)
        rows = pa.array(self._rows(links.src))
        queries = Labels(*(None if c is None else c.take(rows) for c in self._history.labels))
        answers = self.directory.labels(links.dst, self.other.ntype)
        return link_table(queries, answers, links.scores, **more)

    def _rows(self, queries: Nodes) -> np.ndarray:
        return queries - len(self.model.z) if self._history else queries

    def _not_offered(self, queries: Nodes, etype: Etypes) -> tuple[np.ndarray, np.ndarray]:
        rows, nodes = np.hstack([a.neighbours(self._rows(queries), etype) for a in self._excluded])
        return rows, nodes

    def _read_exclusions(self, given: Any) -> Adjacency:
        """A row per node, or per history."""
        schema, history = self.schema, self._history
        found = read_edge_list(self.directory, given, self.settings, self._edge_type)
        unknown = dict.fromkeys(found.unknown[found.edges[:2] < 0])
        if strangers := [id_ for id_ in unknown if not (history and id_ in history.new_ids)]:
            log.warning(f"--exclude names the unknown {listed(strangers, 3)}; it skips those rows")
        parts = []
        for edges, ids, _ in (found, found.turned(schema, np.array(True))):
            rows = history.rows_of(edges[0], ids[0]) if history else edges[0]
            parts.append(np.stack([rows, edges[1]])[:, edges[2] == self._etype])
        pairs, count = np.hstack(parts), len(self.queries) if history else len(self.model.z)
        return Adjacency.of(count, *pairs[:, (pairs >= 0).all(axis=0)])

"""From the flags of `recommend` and `similar` to queries, candidates and the tables."""

from collections.abc import Iterator
from itertools import pairwise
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
from biggae.serving.history import History
from biggae.serving.links import Links, LinkSearch, link_ranks
from biggae.serving.sums import REASONS
from biggae.serving.where import rows_where

if TYPE_CHECKING:
    from biggae.serving.model import TrainedModel


class Request:
    """The queries are nodes of `side`, and the candidates nodes of `other`."""

    other: Side
    search: LinkSearch

    def __init__(self, model: "TrainedModel", settings: SearchSettings, guess: bool) -> None:
        """With `guess`, integer ids that only the dst side has are answered for that side."""
        self.model, self.directory, self.schema = model, model.directory, model.schema
        self.settings, self._guess = settings, guess
        sides = self.directory.sides(settings.relation, settings.side)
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
        ids = self.directory.read_ids(given, self.settings.encoding, sides[0].ntype.name)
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
        super().__init__(model, settings, guess)
        self.other, none = self.side, np.empty(0, np.int64)
        self.search = LinkSearch(model.cosines(self.side), lambda *_: (none, none), 0, self.exact)


class Recommendation(Request):
    settings: RecommendSettings

    def __init__(
        self, model: "TrainedModel", settings: RecommendSettings, guess: bool = False
    ) -> None:
        self._edge_type = model.directory.relation(settings.relation)
        super().__init__(model, settings, guess)
        self._end = int(self.side.name == "dst")  # the queries' column in an edge list
        self._etype = etype = self.schema.etype(self._edge_type, self._end)
        self.other = self.directory.sides(settings.relation)[self._end - 1]
        if settings.popularity is not None and not model.has_degree_term:
            raise UserError("--popularity scales the degree term, and this model has none; drop it")
        popularity: Any = 1 if settings.popularity is None else settings.popularity
        given = settings.history
        history = None if given is None else History(model, given, settings, etype)
        self._history, self._excluded = history, [history.excluded if history else model.known]
        if history:
            self.queries = np.arange(len(history.ids)) + len(model.z)
            # With etypes the degree terms say what a relation can take, so they stay whole.
            additive = model.has_degree_term and type(model.scorer) is DotScorer
            if additive and settings.popularity is None:
                popularity = history.usual_popularity(model)
        if settings.exclude is not None:
            self._excluded.append(self._read_exclusions(settings.exclude))
        scorer = model.scorer.adjusted(etype, popularity, history.folded if history else None)
        scorer = scorer.exhaustive() if settings.exact else scorer
        self.search = LinkSearch(scorer, self._not_offered, etype, self.exact)

    def tables(self) -> Iterator[pa.Table]:
        if self.settings.overall:
            yield self._overall(self.settings.overall)
        else:
            yield from super().tables()

    def _overall(self, count: int) -> pa.Table:
        candidates = self._candidates()
        links = self.search.overall(self.queries, candidates, count, self.schema.symmetric)
        # A pair is written as its edge would run, or else with its candidate as dst.
        turned = locate(candidates, links.dst) < 0 if self.schema.symmetric else self._end
        src, dst = np.where(turned, links[1::-1], links[:2])
        if self._end:
            self.side, self.other, self._etype = self.other, self.side, self._etype - 1
        shared = self.model.shared_neighbours(src, dst).astype(np.int64)
        ranks = np.arange(len(src)) + 1
        return self._table(Links(src, dst, links.scores), rank=ranks, shared_neighbours=shared)

    def _table(self, links: Links, **more: Any) -> pa.Table:
        if not (self.schema.symmetric or self.settings.overall):
            more["side"] = pa.repeat(self.side.name, len(links.src))
        if self.settings.relation is not None:
            more["relation"] = pa.repeat(self.schema.relations[self._edge_type], len(links.src))
        if self.settings.explain:
            more |= self._reasons(links)
        if self._history is None:
            return super()._table(links, **more)
        rows = pa.array(self._rows(links.src))
        queries = Labels(*(None if c is None else c.take(rows) for c in self._history.labels))
        answers = self.directory.labels(links.dst, self.other.ntype)
        return link_table(queries, answers, links.scores, **more)

    def _reasons(self, links: Links) -> dict[str, pa.Array]:
        """The neighbours, by any etype, that count most for each answer."""
        model, rows, reverse = self.model, self._rows(links.src), self.schema.reverse(self._etype)
        edges = self._history.folded.edges if self._history else model.known
        assert model.sums
        starts = np.flatnonzero(np.diff(rows, prepend=-1))
        nodes = np.empty((len(rows), REASONS), np.int64)
        for start, stop in pairwise([*starts, len(rows)]):
            answers = model.scorer.first_stage.query_vectors(links.dst[start:stop], reverse)
            nodes[start:stop] = model.sums.reasons(model.known, edges, rows[start], answers)
        offsets = np.append(0, (nodes >= 0).sum(axis=1).cumsum())
        ids, names = self.directory.labels(nodes[nodes >= 0], self.other.ntype)
        columns = {"because": ids} | ({} if names is None else {"because_names": names})
        return {key: pa.ListArray.from_arrays(offsets, column) for key, column in columns.items()}

    def _rows(self, queries: Nodes) -> np.ndarray:
        return queries - len(self.model.z) if self._history else queries

    def _not_offered(self, queries: Nodes, etype: Etypes) -> tuple[np.ndarray, np.ndarray]:
        rows, nodes = np.hstack([a.neighbours(self._rows(queries), etype) for a in self._excluded])
        return rows, nodes

    def _read_exclusions(self, given: Any) -> Adjacency:
        """A row per node, or per history."""
        edges = self.directory.edge_list(given, self.settings, (False, False))
        nodes, unknown, _, relations = edges
        ends = [0, 1] if self.schema.symmetric else [self._end]
        rows, history = list(nodes), self._history
        if history:
            rows = list(map(history.rows_of, nodes, unknown))
        new_ids = set(self._history.new_ids if self._history else ())
        strangers = [id_ for id_ in dict.fromkeys(unknown[0] + unknown[1]) if id_ not in new_ids]
        if strangers:
            log.warning(f"--exclude names the unknown {listed(strangers, 3)}; it skips those rows")
        about = np.isin(relations, [-1, self._edge_type])
        pairs = np.hstack([[rows[end][about], nodes[1 - end][about]] for end in ends])
        count = len(self.queries) if self._history else len(self.model.z)
        return Adjacency.of(count, *pairs[:, (pairs >= 0).all(axis=0)])

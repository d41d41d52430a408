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
from biggae.graph.ids import respelt
from biggae.io.inputs import is_path
from biggae.scoring import DotScorer
from biggae.serving.directory import Side, link_table
from biggae.serving.edge_lists import read_edge_list
from biggae.serving.explaining import explanations
from biggae.serving.history import History, with_ids
from biggae.serving.links import Links, LinkSearch, link_ranks
from biggae.serving.popular import most_popular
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
        self.strangers: list[str] = []  # queries of which the model knows nothing
        self.own_strangers = slice(None)  # of several ranks, each answers for some
        if settings.ids is not None or settings.id is not None:
            given = np.array(settings.id, object) if settings.ids is None else settings.ids
            self.side, nodes, self.strangers = self._listed(given, sides)
            self.queries, self.exact = np.array(list(dict.fromkeys(nodes.tolist())), np.int64), True

    def tables(self) -> Iterator[pa.Table]:
        """At least one, in chunks."""
        candidates, k = self._candidates(), self.settings.top or 10
        if self.settings.unknown != "popular":
            _say_skipped(self.strangers, "queries")
            yield from self._answers(candidates, k)
            return
        none = np.full(len(self.strangers), -1)
        labels = with_ids(self.directory.labels(none, self.side.ntype), self.strangers)
        for table in self._answers(candidates, k):
            if labels.ids.type not in (table["src"].type, self.directory.id_type(self.side.ntype)):
                table = table.set_column(0, "src", table["src"].cast(labels.ids.type))
            yield (table := table.append_column("popular", pa.repeat(False, len(table))))
        if self.strangers:
            log.info(f"{len(self.strangers):,} unknown queries get the most popular")
        links = most_popular(self.model, self.other.etype, candidates, self._for_strangers(), k)
        links = links.at(np.isin(links.src, np.arange(len(self.strangers))[self.own_strangers]))
        answers = self.directory.labels(links.dst, self.other.ntype)
        more = {"rank": link_ranks(links), "popular": pa.repeat(True, len(links.src))}
        more |= self._of_the_request(len(links.src))
        found = link_table(labels.at(links.src), answers, links.scores, **more)
        found = pa.concat_tables([table[:0].drop_columns("src"), found], promote_options="default")
        yield found.select(table.column_names).cast(table.schema)

    def _answers(self, candidates: Nodes, k: int) -> Iterator[pa.Table]:
        found, rows = self.search.top(self.queries, candidates, k), 0
        for links in found if len(self.queries) else [Links.joined([])]:
            rows += len(links.src)
            yield self._table(links, rank=link_ranks(links))
        if len(self.queries) and not rows:
            log.warning("there is no answer: each candidate is a neighbour, excluded or the query")

    def _table(self, links: Links, **more: Any) -> pa.Table:
        return self.directory.link_table(links, (self.side.ntype, self.other.ntype), **more)

    def _of_the_request(self, rows: int) -> dict[str, pa.Array]:
        """Columns that are the same in all rows."""
        return {}

    def _for_strangers(self) -> Adjacency:
        """What each may not be answered with."""
        return Adjacency.of(len(self.strangers), *np.empty((2, 0), np.int64))

    def _listed(self, given: Any, sides: list[Side]) -> tuple[Side, Nodes, list[str]]:
        """And the ids that --unknown lets pass."""
        place = f"{without_credentials(str(given))}: " if is_path(given) else ""
        directory = self.directory
        ids = directory.read_ids(given, self.settings.encoding, sides[0].ntype)
        if self.settings.unknown == "error":
            return *directory.require(ids, sides, place, self._guess), []
        sides = sides if sides[0].name == "node" else sides[:1]  # an unknown user is no item
        side, nodes = directory.locate(ids, sides, guess=False)
        unknown = respelt(ids.filter(nodes < 0).cast(pa.string()), directory.id_type(side.ntype))
        return side, nodes[nodes >= 0], unknown.unique().to_pylist()

    def _candidates(self) -> np.ndarray:
        settings, ntype, nodes = self.settings, self.other.ntype, self.model.nodes[self.other.ntype]
        if settings.candidates is not None:
            _, nodes, unknown = self._listed(settings.candidates, [self.other])
            nodes = sorted_set(nodes)
            _say_skipped(unknown, "candidates")
        if settings.where:
            (chosen,) = rows_where({ntype.name: self.model.columns[ntype.name]}, settings.where)
            nodes = nodes[chosen[nodes - ntype.start]]
        if not len(nodes):
            filters = ["--candidates"] * (settings.candidates is not None)
            filters += [f"--where {settings.where!r:.200}"] * bool(settings.where)
            raise UserError(f"no node is left to answer with, after {' and '.join(filters)}")
        return nodes


def _say_skipped(ids: list[str], among: str) -> None:
    if ids:
        log.info(f"{len(ids):,} unknown ids among the {among} are left out: {listed(ids, 3)}")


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
        history = None if settings.history is None else History(model, settings, etype)
        self._history = history
        self._exclusions: Adjacency | None = None  # of the strangers
        self._excluded = [history.excluded] if history else list(model.not_offered)
        groups = model.groups
        if history:
            groups = None if groups is None else np.append(groups, history.groups(groups))
            self.queries = np.arange(len(history.ids)) + len(model.z)
            if settings.unknown != "error":
                _say_skipped(history.skipped, "history's edges")
                empty = (history.ids < 0) & (history.folded.edges.degrees == 0)
                self.strangers = [id_ for id_, row in history.new_ids.items() if empty[row]]
                self.queries = self.queries[~empty]
            # With etypes the degree terms say what a relation can take, so they stay whole.
            additive = model.has_degree_term and type(model.scorer) is DotScorer
            if additive and settings.popularity is None and not model.events:
                popularity = history.usual_popularity(model)
        if settings.exclude is not None:
            self._read_exclusions(settings.exclude)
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

    def _of_the_request(self, rows: int) -> dict[str, pa.Array]:
        found = {}
        if not (self._symmetric or self.settings.overall):
            found["side"] = pa.repeat(self.side.name, rows)
        if self.settings.relation is not None or self.schema.has_ntypes:
            found["relation"] = pa.repeat(self.schema.relations[self._edge_type], rows)
        return found

    def _for_strangers(self) -> Adjacency:
        return self._exclusions or super()._for_strangers()

    def _table(self, links: Links, **more: Any) -> pa.Table:
        more |= self._of_the_request(len(links.src))
        if self.settings.explain:
            folded = self._history.folded if self._history else None
            more |= explanations(self.model, self._rows(links.src), links.dst, self._etype, folded)
        if self._history is None:
            return super()._table(links, **more)
        queries = self._history.labels.at(self._rows(links.src))
        answers = self.directory.labels(links.dst, self.other.ntype)
        return link_table(queries, answers, links.scores, **more)

    def _rows(self, queries: Nodes) -> np.ndarray:
        return queries - len(self.model.z) if self._history else queries

    def _not_offered(self, queries: Nodes, etype: Etypes) -> tuple[np.ndarray, np.ndarray]:
        rows, nodes = np.hstack([a.neighbours(self._rows(queries), etype) for a in self._excluded])
        return rows, nodes

    def _read_exclusions(self, given: Any) -> None:
        """For each node or history, and for each stranger."""
        schema, history = self.schema, self._history
        found = read_edge_list(self.directory, given, self.settings, self._edge_type)
        strangers = {id_: row for row, id_ in enumerate(self.strangers)}
        asking = strangers | (history.new_ids if history else {})
        unknown = dict.fromkeys(found.unknown[found.edges[:2] < 0])
        if others := [id_ for id_ in unknown if id_ not in asking]:
            log.warning(f"--exclude names the unknown {listed(others, 3)}; it skips those rows")
        parts = []
        for edges, (ids, _), *_ in (found, found.turned(schema, np.array(True))):
            rows = history.rows_of(edges[0], ids) if history else edges[0]
            of_strangers = np.full(len(rows), -1)
            of_strangers[edges[0] < 0] = [strangers.get(id_, -1) for id_ in ids[edges[0] < 0]]
            wanted = (edges[2] == self._etype) & (edges[1] >= 0)
            parts.append(np.stack([rows, of_strangers, edges[1]])[:, wanted])
        rows, of_strangers, nodes = np.hstack(parts)
        count, strange = len(history.ids if history else self.model.z), of_strangers >= 0
        self._excluded.append(Adjacency.of(count, rows[rows >= 0], nodes[rows >= 0]))
        self._exclusions = Adjacency.of(len(strangers), of_strangers[strange], nodes[strange])

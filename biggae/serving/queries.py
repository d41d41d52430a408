"""From the flags of `recommend` and `similar` to who asks, what may answer, and the tables."""

from collections.abc import Iterator
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from biggae.config import RecommendSettings, SearchSettings
from biggae.console import listed, warn
from biggae.errors import UserError
from biggae.files import without_credentials
from biggae.graph.adjacency import Adjacency
from biggae.graph.folder import Side, chosen_sides
from biggae.graph.pairs import locate
from biggae.graph.split import sorted_set
from biggae.io.inputs import is_path
from biggae.ops.search import InnerProduct
from biggae.serving.history import History
from biggae.serving.links import Links, LinkSearch, link_ranks
from biggae.serving.naming import Labels, link_table
from biggae.serving.sums import REASONS
from biggae.serving.where import rows_where

if TYPE_CHECKING:
    from biggae.serving.model import TrainedModel


class Query:
    """Nodes of `side` ask, and nodes of `other` answer."""

    askers: np.ndarray
    side: Side
    other: Side
    search: LinkSearch

    def __init__(self, model: "TrainedModel", settings: SearchSettings, guess: bool) -> None:
        """With `guess`, integer ids that only the dst side has are answered for that side."""
        self.model, self.directory, self.settings = model, model.directory, settings
        self._guess = guess
        self.side = chosen_sides(self.directory.sides, settings.side)[0]
        self.askers, self.exact = model.nodes[self.side], settings.exact
        if settings.ids is not None or settings.id is not None:
            given = np.array(settings.id, object) if settings.ids is None else settings.ids
            self.side, nodes = self._listed(given, settings.side)
            self.askers, self.exact = np.array(list(dict.fromkeys(nodes.tolist())), np.int64), True

    def tables(self) -> Iterator[pa.Table]:
        """At least one, in chunks."""
        found, rows = self.search.top(self.askers, self._candidates(), self.settings.top or 10), 0
        for links in found if len(self.askers) else [Links.joined([])]:
            rows += len(links.src)
            yield self._table(links, rank=link_ranks(links))
        if len(self.askers) and not rows:
            warn("there is no answer: each candidate is a neighbour, excluded or the node itself")

    def _table(self, links: Links, **more: Any) -> pa.Table:
        return self.directory.link_table(links, (self.side, self.other), **more)

    def _listed(self, given: Any, side: str | None) -> tuple[Side, np.ndarray]:
        place = f"{without_credentials(str(given))}: " if is_path(given) else ""
        return self.directory.require(
            self.directory.read_ids(given, self.settings.encoding, side), side, place, self._guess
        )

    def _candidates(self) -> np.ndarray:
        settings, other, nodes = self.settings, self.other, self.model.nodes[self.other]
        if settings.candidates is not None:
            named = other.name if self.directory.bipartite else None
            nodes = sorted_set(self._listed(settings.candidates, named)[1])
        if settings.where:
            owner = f"the {other.name} nodes" if self.directory.bipartite else "the nodes"
            chosen = rows_where(self.model.columns[other.name], settings.where, owner)
            nodes = nodes[chosen[nodes - other.start]]
        if not len(nodes):
            filters = ["--candidates"] * (settings.candidates is not None)
            filters += [f"--where {settings.where!r:.200}"] * bool(settings.where)
            raise UserError(f"no node is left to answer with, after {' and '.join(filters)}")
        return nodes


class Likeness(Query):
    def __init__(
        self, model: "TrainedModel", settings: SearchSettings, guess: bool = False
    ) -> None:
        super().__init__(model, settings, guess)
        self.other, none = self.side, np.empty(0, np.int64)
        self.search = LinkSearch(InnerProduct(model.directions), lambda _: (none, none), self.exact)


class Recommendation(Query):
    settings: RecommendSettings

    def __init__(
        self, model: "TrainedModel", settings: RecommendSettings, guess: bool = False
    ) -> None:
        super().__init__(model, settings, guess)
        self._end = int(self.side != self.directory.ends[0])  # the askers' column in an edge list
        self.other = self.directory.ends[1 - self._end]
        if settings.popularity is not None and not model.has_degree_term:
            raise UserError("--popularity scales the degree term, and this model has none; drop it")
        popularity: Any = 1 if settings.popularity is None else settings.popularity
        self._history: History | None = None
        history = None
        if settings.history is not None:
            self._history = history = model.history(settings.history, settings, self._end)
            self.askers = np.arange(len(history.ids)) + len(model.z)
            additive = model.has_degree_term and isinstance(model.scorer, InnerProduct)
            if additive and settings.popularity is None:
                popularity = history.usual_popularity(model)
        self._barred = [history.barred if history else model.known]
        if settings.exclude is not None:
            self._barred.append(self._excluded(settings.exclude))
        scorer = model.scorer.asked(popularity, history.visitors if history else None)
        self.search = LinkSearch(
            scorer.exhaustive() if settings.exact else scorer, self._known, self.exact
        )

    def tables(self) -> Iterator[pa.Table]:
        if self.settings.overall:
            yield self._overall(self.settings.overall)
        else:
            yield from super().tables()

    def _overall(self, count: int) -> pa.Table:
        candidates = self._candidates()
        links = self.search.overall(self.askers, candidates, count)
        if self.directory.bipartite:
            self.side, self.other = self.directory.ends  # as the pairs come
        else:
            allowed = locate(candidates, links.dst) >= 0
            src, dst = np.where(allowed, links[:2], links[1::-1])
            links = Links(src, dst, links.scores)
        shared = self.model.shared_neighbours(links.src, links.dst)
        return self._table(
            links, rank=np.arange(len(shared)) + 1, shared_neighbours=shared.astype(np.int64)
        )

    def _table(self, links: Links, **more: Any) -> pa.Table:
        if self.directory.bipartite and not self.settings.overall:
            more["side"] = pa.repeat(self.side.name, len(links.src))
        if self.settings.relation is not None:
            name = self.directory.relations[self.directory.relation(self.settings.relation)]
            more["relation"] = pa.repeat(name, len(links.src))
        if self.settings.explain:
            more |= self._reasons(links)
        if self._history is None:
            return super()._table(links, **more)
        rows = pa.array(self._rows(links.src))
        askers = Labels(*(None if own is None else own.take(rows) for own in self._history.labels))
        return link_table(
            askers, self.directory.labels(links.dst, self.other), links.scores, **more
        )

    def _reasons(self, links: Links) -> dict[str, pa.Array]:
        model, rows = self.model, self._rows(links.src)
        edges = self._history.visitors.edges if self._history else None
        starts = np.flatnonzero(np.diff(rows, prepend=-1))
        nodes = np.empty((len(rows), REASONS), np.int64)
        for start, stop in pairwise([*starts, len(rows)]):
            nodes[start:stop] = model.reasons(edges, rows[start], links.dst[start:stop])
        offsets = np.append(0, (nodes >= 0).sum(axis=1).cumsum())
        ids, names = self.directory.labels(nodes[nodes >= 0], self.other)
        columns = {"because": ids} | ({} if names is None else {"because_names": names})
        return {key: pa.ListArray.from_arrays(offsets, own) for key, own in columns.items()}

    def _rows(self, askers: np.ndarray) -> np.ndarray:
        return askers - len(self.model.z) if self._history else askers

    def _known(self, askers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows, nodes = zip(
            *(edges.neighbours(self._rows(askers)) for edges in self._barred), strict=True
        )
        if self.model.is_doubled:  # no node is offered to itself
            own = self._history.ids[self._rows(askers)] if self._history else askers
            rows += (np.flatnonzero(own >= 0),)
            nodes += (own[own >= 0] - self.side.start + self.other.start,)
        return np.concatenate(rows), np.concatenate(nodes)

    def _excluded(self, given: Any) -> Adjacency:
        """A row per node, or per visitor."""
        edges = self.directory.edge_list(given, self.settings, (False, False))
        nodes, unknown = edges[:2]
        ends = [0, 1] if not self.directory.bipartite else [self._end]
        rows = {
            end: self._history.rows_of(nodes[end], unknown[end]) if self._history else nodes[end]
            for end in ends
        }
        visitors = set(self._history.new_ids if self._history else ())
        strangers = [id_ for id_ in dict.fromkeys(unknown[0] + unknown[1]) if id_ not in visitors]
        if strangers:
            warn(f"--exclude names the unknown {listed(strangers, 3)}; it skips those rows")
        about = self.model.rows_about(edges)
        pairs = np.hstack([[rows[end][about], nodes[1 - end][about]] for end in ends])
        count = len(self.askers) if self._history else len(self.model.z)
        return Adjacency.of(count, *pairs[:, (pairs >= 0).all(axis=0)])

"""A trained model in memory: what commands, the estimator, a server and the report all ask."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any, Self

import numpy as np
import pyarrow as pa
from torch import Tensor

from biggae.config import EdgeSet, RecommendSettings, TableSettings
from biggae.errors import UserError
from biggae.graph.adjacency import Adjacency
from biggae.graph.folder import Side, chosen_sides
from biggae.io.id_lists import read_ids
from biggae.io.inputs import is_path
from biggae.metrics.heldout import HeldOut
from biggae.ops.memory import large_matrix
from biggae.ops.search import InnerProduct, Scorer
from biggae.serving.calibration import Calibration
from biggae.serving.embedding import EmbeddingCache
from biggae.serving.links import Links, LinkSearch, link_ranks
from biggae.serving.matching import match_nodes
from biggae.serving.naming import Directory


class TrainedModel:
    """Its methods return Arrow tables and change nothing, so threads may share it."""

    def __init__(
        self,
        directory: Directory,
        z: Tensor,
        known: Adjacency,
        calibration: Calibration | None = None,
        propagated: Adjacency | None = None,
    ) -> None:
        """`known` edges are never recommended. `propagated` ones made z, if they are fewer."""
        self.directory, self.z, self.known, self.calibration = directory, z, known, calibration
        self.propagated = propagated or known
        self.scorer: Scorer = InnerProduct(z)
        self._nodes = {side: np.arange(side.start, side.stop) for side in directory.sides}

    @classmethod
    def of(cls, matrices: EmbeddingCache, edges: EdgeSet = "all", calibrated: bool = False) -> Self:
        run, graph, calibration = matrices.run, matrices.run.graph, None
        if (
            calibrated
            and len(held := HeldOut.of(graph, "val", run.inherited))
            and held.negatives.size
        ):
            calibration = Calibration.fit(InnerProduct(matrices("train")), held)
        known, propagated = graph.adjacency("all"), graph.adjacency(edges)
        return cls(Directory.of(graph), matrices(edges), known, calibration, propagated)

    def in_memory(self) -> Self:
        """With no tie to a mapped file, so that its folder may change or go."""
        known = deepcopy(self.known)
        propagated = (
            None if self.propagated.indices is self.known.indices else deepcopy(self.propagated)
        )
        z = large_matrix(*self.z.shape).copy_(self.z)
        return type(self)(self.directory, z, known, self.calibration, propagated)

    def embeddings(self, ids: Any = None, *, side: str | None = None) -> pa.Table:
        """The vectors of these ids or names, in their order, or of all nodes."""
        directory, z = self.directory, self.z.numpy()
        if ids is None:
            chosen = {own: self._nodes[own] for own in chosen_sides(directory.sides, side)}
        else:
            chosen = dict([directory.require(read_ids(_as_list(ids), "utf-8"), side)])
        return pa.concat_tables(
            directory.vector_table(own, list(chosen), nodes, embedding=z[nodes])
            for own, nodes in chosen.items()
        )

    def score(self, pairs: Any, **settings: Any) -> pa.Table:
        """Scores of pairs in any form of edge list. `settings` say how to read it."""
        return self.score_table(*self.directory.pairs(pairs, TableSettings.build(settings)))

    def recommend(self, ids: Any = None, **settings: Any) -> pa.Table:
        """New links for these ids or names, or for all nodes. `settings` are as the flags."""
        if fixed := settings.keys() & {"edges", "encoder"}:
            raise UserError(f"give {fixed.pop()}= to biggae.load, which computes the embeddings")
        chosen = RecommendSettings.build({"ids": _as_list(ids)} | settings)
        return pa.concat_tables(self.link_tables(chosen, self.search(chosen)))

    def match(self) -> pa.Table:
        """Nodes paired off for the highest total score. The metadata names the method."""
        ends = self.directory.ends
        links, method = match_nodes(
            self.search(RecommendSettings()), *(self._nodes[e] for e in ends)
        )
        table = self.directory.link_table(links, ends)
        return table.replace_schema_metadata({"biggae.method": method})

    def score_table(self, src: np.ndarray, dst: np.ndarray) -> pa.Table:
        links, more = Links(src, dst, self.scorer.pairs(src, dst)), {}
        if self.calibration:
            more["probability"] = self.calibration.probabilities(links.scores)
        return self.directory.link_table(links, self.directory.ends, **more)

    def search(self, settings: RecommendSettings) -> LinkSearch:
        exact = settings.exact or settings.ids is not None or settings.id is not None
        return LinkSearch(self.z, self.known.neighbours, exact)

    def link_tables(self, settings: RecommendSettings, search: LinkSearch) -> Iterator[pa.Table]:
        """At least one table of recommendations, in chunks."""
        directory, (side, askers) = self.directory, self._askers(settings)
        other = directory.ends[side == directory.ends[0]]
        if settings.overall:
            yield self._overall_table(search.overall(askers, self._nodes[other], settings.overall))
            return
        found = search.top(askers, self._nodes[other], settings.top or 10)
        for links in found if len(askers) else [Links.joined([])]:
            more = {"rank": link_ranks(links)}
            if directory.bipartite:
                more["side"] = pa.array([side.name] * len(links.src), pa.string())
            yield directory.link_table(links, (side, other), **more)

    def _overall_table(self, links: Links) -> pa.Table:
        from biggae.ops.common_neighbours import sum_over_common  # Numba is slow to import

        shared = sum_over_common(self.known, np.ones(len(self.z), np.float32), *links[:2])
        more = {"rank": np.arange(len(shared)) + 1, "shared_neighbours": shared.astype(np.int64)}
        return self.directory.link_table(links, self.directory.ends, **more)

    def _askers(self, settings: RecommendSettings) -> tuple[Side, np.ndarray]:
        if settings.ids is None and settings.id is None:
            side = chosen_sides(self.directory.sides, settings.side)[0]
            return side, self._nodes[side]
        given = np.array(settings.id, object) if settings.ids is None else settings.ids
        place = f"{given}: " if is_path(given) else ""
        side, nodes = self.directory.require(
            read_ids(given, settings.encoding), settings.side, place
        )
        return side, np.array(list(dict.fromkeys(nodes.tolist())), np.int64)


def _as_list(ids: Any) -> Any:
    """Here a string is an id, never a file's name: it may come from a request."""
    return [ids] if isinstance(ids, str) else ids

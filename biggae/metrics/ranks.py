"""The rank of each held-out edge among candidates, of which known answers are filtered out."""

from collections.abc import Iterator
from typing import Self

import numpy as np
import torch
from torch import Tensor

from biggae.console import progress
from biggae.graph import Adjacency, Candidates, Graph, Nodes, locate, pack, unpack
from biggae.io.spill import chunks
from biggae.kernels import CPU, as_tensor
from biggae.metrics import estimates
from biggae.metrics.heldout import HeldOut, sample_of
from biggae.metrics.team import ALONE, Team
from biggae.scoring import Scorer

TIE = 1e-6  # a product computed twice, in two ways, agrees only this closely
SCORES_AT_ONCE, CANDIDATES_AT_ONCE = 1 << 22, 16_384
LEAST_RANKED = 200


class FilteredRanks:
    def __init__(
        self,
        graph: Graph,
        edges: np.ndarray,
        candidates: Nodes,
        both_ends: bool,
        team: Team = ALONE,
    ) -> None:
        """It ranks each dst, and perhaps each src, among the sorted candidates that may answer."""
        self.edges, self.candidates, self.both_ends = edges, candidates, both_ends
        self._schema, self._known = schema, known = graph.schema, graph.adjacency("all")
        self._allowed = Candidates(schema, candidates, graph.groups)
        self._team, self.own_edges = team, edges[:, team.share(edges.shape[1])]
        self._queries = np.hstack([self.own_edges, *[schema.reversed(self.own_edges)] * both_ends])
        if len(candidates) < graph.num_nodes // 2:  # a hub that asks then costs no more than others
            rows, eids = known.eids(candidates)
            etypes = None if known.etypes is None else schema.reverse(known.etypes[eids])
            ends = known.indices[eids], candidates[rows]
            self._known = Adjacency.of(graph.num_nodes, *ends, etypes)

    @classmethod
    def of(
        cls,
        graph: Graph,
        held: HeldOut,
        most_scores: int,
        most_edges: int,
        among: Nodes | None = None,
        team: Team = ALONE,
    ) -> Self:
        """As each literature ranks: knowledge graphs both ends of every edge against all nodes, or
        those `among`, and plain graphs one end of a warm edge against a uniform sample.
        """
        edges, candidates, both_ends = held.warm.edges, held.candidates, graph.schema.has_etypes
        if both_ends:
            edges = held.all_edges
            candidates = np.arange(graph.num_nodes) if among is None else among
        elif graph.groups is not None:  # which a sample of the whole graph would not meet
            candidates = graph.warm_candidates().nodes if among is None else among
        each = len(candidates)
        if edges.size and (graph.schema.has_ntypes or graph.groups is not None):
            allowed = Candidates(graph.schema, candidates, graph.groups)
            both_ways = np.hstack([edges, graph.schema.reversed(edges)])
            each = int(allowed.counts(*both_ways[::2]).mean())
        affordable = most_scores // ((1 + both_ends) * max(1, each))
        most = np.clip(affordable, LEAST_RANKED, most_edges)
        edges = edges[:, np.sort(sample_of(edges.shape[1], most))]
        return cls(graph, edges, candidates, both_ends, team)

    def __call__(self, scorer: Scorer) -> np.ndarray:
        """Ends × edges. A tie counts half."""
        src, _, etypes = self._queries
        true, ranks = np.tile(scorer.pairs(*self.own_edges), 1 + self.both_ends), np.ones(len(src))
        tiles = list(self._tiles(np.argsort(keys := pack(etypes, src))))

        def beaten_by(at: slice) -> np.ndarray:
            edges, candidates = tiles[at.start]
            distinct, rows = np.unique(keys[edges], return_inverse=True)
            rivals = self._rivals(scorer, *unpack(distinct), candidates)
            bar.update()
            if rivals.device == CPU:
                return estimates.ranks(true[edges], rivals.numpy()[rows], TIE) - 1
            own, places = (as_tensor(array, rivals.device) for array in (true[edges], rows))
            return estimates.ranks(own, rivals[places], TIE).cpu().numpy() - 1

        with progress("rank", len(tiles), "tiles") as bar:
            for (edges, _), more in zip(tiles, scorer.each(beaten_by, len(tiles), 1), strict=True):
                ranks[edges] += more
        return self._team.joined(ranks.reshape(1 + self.both_ends, -1).T).T

    def _tiles(self, order: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for places, nodes in self._allowed.blocks(*self._queries[::2, order]):
            edges = order[places]
            for block in chunks(len(nodes), CANDIDATES_AT_ONCE):
                at_once = SCORES_AT_ONCE // len(nodes[block])
                yield from ((edges[part], nodes[block]) for part in chunks(len(edges), at_once))

    def _rivals(
        self, scorer: Scorer, etypes: np.ndarray, queries: Nodes, candidates: np.ndarray
    ) -> Tensor:
        scores = scorer.matrix(queries, candidates, etypes).contiguous()
        rows, nodes = self._known.neighbours(queries, etypes, candidates[[0, -1]])
        if not self._schema.keeps_loops:
            rows, nodes = np.append(rows, np.arange(len(queries))), np.append(nodes, queries)
        columns = locate(candidates, nodes)
        cells = torch.from_numpy((rows * len(candidates) + columns)[columns >= 0])
        scores.view(-1).index_fill_(0, cells.to(scores.device), -np.inf)
        return scores

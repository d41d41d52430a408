"""What edges with types are compared with: non-edges, their own reverses, and every node."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import torch

from biggae.graph.folder import Graph
from biggae.graph.lineage import were_trained_on
from biggae.graph.pairs import locate
from biggae.graph.roles import Roles
from biggae.io.spill import chunks
from biggae.metrics import estimates
from biggae.metrics.heldout import Contest, sample_of
from biggae.metrics.protocols import TIE, against_given, by_degree, reported, separation
from biggae.ops.triples import TripleScorer

HITS = (1, 3, 10)
MOST_SCORES, LEAST_RANKED = 4_000_000_000, 200  # past this, a sample of the edges is ranked
ASKERS_AT_ONCE, CANDIDATES_AT_ONCE = 256, 16_384


@dataclass(frozen=True)
class HeldTriples:
    edges: np.ndarray  # all of them, as the literature ranks them
    warm: np.ndarray  # those that meet the negatives
    negatives: np.ndarray
    one_way: np.ndarray  # those between nodes with a training edge whose reverse is no edge
    left_out: int  # edges that an earlier run trained on
    given: Contest | None  # the user's own negatives, as benchmarks define it

    @classmethod
    def of(cls, graph: Graph, split: str, inherited: np.ndarray | None = None) -> Self:
        stored = graph.pairs(split), graph.pairs(f"{split}_negatives")
        fresh = [~were_trained_on(graph, own, inherited) for own in stored]
        edges, negatives, given = stored[0][:, fresh[0]], stored[1][:, fresh[1]], None
        if f"{split}_negatives" in graph.manifest["given"]:
            given = Contest.given(*stored, fresh[0])
        one_way = graph.adjacency("train").degrees_of(edges[:2]).all(axis=0) & graph.types.directed
        one_way &= ~graph.adjacency("all").contains(*edges[[1, 0, 2]])
        warm = edges[:, graph.roles("train").are_warm(edges) | bool(given)]
        return cls(
            edges, warm, negatives, edges[:, one_way], stored[0].shape[1] - edges.shape[1], given
        )

    def __len__(self) -> int:
        return self.edges.shape[1]

    @property
    def contests(self) -> list[np.ndarray]:
        """Edges and their rivals: for existence, and then for direction."""
        return [self.warm, self.negatives, self.one_way, self.one_way[[1, 0, 2]]]


def degree_baselines(roles: Roles) -> dict[str, TripleScorer]:
    """Out-degree × in-degree within a relation, and for a direction alone also the in-degree."""

    def counts(at_both_ends: bool, nodes: np.ndarray, kinds: Any) -> np.ndarray:
        found = np.where(at_both_ends | (kinds % 2 == 1), roles.count(nodes, kinds) + 0.5, 1)
        return found.astype(np.float32)

    ways = {"preferential_attachment": True} | (
        {} if roles.types.relations else {"in_degree": False}
    )
    return {
        name: TripleScorer.of_degrees(roles.types, partial(counts, both))
        for name, both in ways.items()
    }


def within_relations(scores: Sequence[np.ndarray], edges: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Scores compare only within a relation, so each becomes its percentile there."""
    joined, relations = np.concatenate(scores), np.hstack(edges)[2]
    distinct, levels = np.unique(joined, return_inverse=True)
    first, keys = relations * len(distinct), relations * len(distinct) + levels
    below, up_to, start, stop = np.sort(keys).searchsorted(
        [keys, keys + 1, first, first + len(distinct)]
    )
    return np.split(((below + up_to) / 2 - start) / (stop - start), [len(scores[0])])


def filtered_ranks(
    graph: Graph,
    edges: np.ndarray,
    scorers: Sequence[TripleScorer],
    blends: Sequence[Sequence[float]] = ((1,),),
    among: np.ndarray | None = None,
    advance: Callable[[int], object] = lambda _: None,
) -> np.ndarray:
    """Blends × 2 × edges: the rank of each tail, then of each head, among the nodes that do not
    make a known edge. A tie counts half. A blend weighs the scorers; `among` limits the rivals.
    `advance` is told of every so many scores.
    """
    types, known, weights = (
        graph.types,
        graph.adjacency("all"),
        torch.tensor(blends, dtype=torch.float32),
    )
    askers, kinds = edges[:2].ravel(), np.concatenate([types.kind(edges[2], end) for end in (0, 1)])
    true = np.tile(weights.numpy() @ np.stack([scorer.scores(edges) for scorer in scorers]), 2)
    ranks, order = np.ones(true.shape), np.argsort(kinds, kind="stable")
    for side in graph.sides:
        nodes = (
            np.arange(side.start, side.stop)
            if among is None
            else among[(side.start <= among) & (among < side.stop)]
        )
        facing = (
            order[(askers[order] >= side.stop) | (askers[order] < side.start)]
            if graph.bipartite
            else order
        )
        for rows in map(facing.__getitem__, chunks(len(facing), ASKERS_AT_ONCE)):
            for candidates in map(nodes.__getitem__, chunks(len(nodes), CANDIDATES_AT_ONCE)):
                places, barred = known.neighbours(askers[rows], kinds[rows], candidates[[0, -1]])
                if not types.keeps_loops:
                    places, barred = (
                        np.append(places, np.arange(len(rows))),
                        np.append(barred, askers[rows]),
                    )
                barred = locate(candidates, barred)
                parts = torch.stack(
                    [own.matrix(askers[rows], kinds[rows], candidates) for own in scorers]
                )
                for blend, own in enumerate(weights):
                    rivals = (torch.tensordot(own, parts, 1) if scorers[1:] else parts[0]).numpy()
                    rivals[places[barred >= 0], barred[barred >= 0]] = -np.inf
                    ranks[blend, rows] += estimates.ranks(true[blend, rows], rivals, TIE / 4) - 1
                advance(len(rows) * len(candidates))
    return ranks.reshape(len(weights), 2, -1)


class TripleProtocols:
    def __init__(self, graph: Graph, held: HeldTriples) -> None:
        self.graph, self.held = graph, held
        most = max(LEAST_RANKED, MOST_SCORES // (2 * graph.num_nodes))
        self._ranked = held.edges[:, np.sort(sample_of(len(held), most))]

    def describe(self) -> dict[str, str]:
        held, ranked = self.held, self._ranked.shape[1]
        drawn = (
            "non-edges that the same relations could take"
            if self.graph.relations
            else "uniform non-edges"
        )
        drawn = "given non-edges" if held.given else drawn
        return ({"given": held.given.describe()} if held.given else {}) | {
            "auc": f"{held.negatives.shape[1]:,} {drawn}, for {held.warm.shape[1]:,} edges",
            "direction": f"their reverses, for {held.one_way.shape[1]:,} edges that run one way",
            "filtered": f"all nodes but known answers, as heads and as tails, for {ranked:,} edges",
        }

    @property
    def work(self) -> int:
        """The scores that one `judge` ranks."""
        return self._ranked.shape[1] * self.graph.num_nodes * (2 // len(self.graph.sides))

    def judge(
        self, scorer: TripleScorer, ks: list[int], advance: Callable[[int], object] = lambda _: None
    ) -> dict[str, Any]:
        graph, contests = self.graph, self.held.contests
        scores = list(map(scorer.scores, contests))
        positive, negative = within_relations(scores[:2], contests[:2])
        found = separation(positive, negative)
        if direction := separation(*within_relations(scores[2:], contests[2:])):
            found["auc_direction"] = direction["auc"]
        (ranks,) = filtered_ranks(graph, self._ranked, [scorer], advance=advance)
        by_relation = [
            {"relation": name, "edges": int(own.sum())} | reported(_ranking(ranks[:, own], HITS))
            for number, name in enumerate(graph.relations)
            if (own := self._ranked[2] == number).any()
        ]
        degrees = [
            np.minimum(*graph.adjacency("train").degrees_of(own[:2]))
            for own in (contests[0], self._ranked)
        ]
        bands = by_degree(degrees[0], positive, negative, np.tile(degrees[1], 2), ranks.ravel())
        found |= _ranking(ranks, sorted({*HITS, *ks}))
        found |= against_given(scorer.scores, self.held.given, ks)
        details = {"by_relation": by_relation, "by_degree": bands}
        return dict.fromkeys(["auc", "ap"]) | reported(found) | details


def _ranking(ranks: np.ndarray, ks: Sequence[int]) -> dict[str, estimates.Estimate]:
    """An edge's two ranks are not independent, so their mean is one draw."""
    found = {"mrr": 1 / ranks} | {f"hits@{k}": ranks <= k for k in ks}
    return {name: estimates.mean(values.mean(axis=0)) for name, values in found.items()}

"""What happens next: each query's first held-out event, among all nodes."""

import numpy as np

from biggae.graph import Graph, Schema, pack
from biggae.metrics.team import Team
from biggae.scoring import Scorer

TOP = 20
FIRST_FEW = 3  # of a query's events, where one would be too few to choose or to learn by


def first_events(schema: Schema, edges: np.ndarray, times: np.ndarray, most: int) -> np.ndarray:
    """Each query's first so many, as it sees them. Without a direction both ends ask."""
    both = schema.is_symmetric(edges[2])
    edges, times = (
        np.hstack([edges, schema.reversed(edges[:, both])]),
        np.append(times, times[both]),
    )
    order = np.lexsort([times, queries := pack(edges[2], edges[0])])
    turns = np.arange(len(order)) - queries[order].searchsorted(queries[order])
    return edges[:, order[turns < most]]


class NextEvents:
    def __init__(self, graph: Graph, edges: np.ndarray, team: Team) -> None:
        """An edge for each query, whose node must be warm. A cold target is never found."""
        self._edges, self._team = edges[:, np.argsort(edges[2], kind="stable")], team
        self._allowed, self._known = graph.warm_candidates(), graph.not_offered("train")
        self._kinds = {"next": np.ones(edges.shape[1], bool)}
        if graph.repeats:
            repeated = graph.adjacency("train").contains(*self._edges)
            self._kinds |= {"repeated": repeated, "new": ~repeated}
        self._kinds = {kind: own for kind, own in self._kinds.items() if own.any()}

    def describe(self) -> dict[str, str]:
        whose = {"next": "whose", "repeated": "that repeat a link with their"}
        whose["new"] = "that make a new link with their"
        return {
            kind: f"all warm nodes, for {own.sum():,} queries {whose[kind]} next event"
            + " is looked for" * (kind == "next")
            for kind, own in self._kinds.items()
        }

    def __call__(self, scorer: Scorer, ks: list[int]) -> dict[str, np.ndarray]:
        """Figures of each query."""
        if not self._kinds:
            return {}
        src, dst, etypes = self._edges[:, self._team.share(self._edges.shape[1])]
        top = scorer.top_among(src, self._allowed, self._known.neighbours, max(TOP, *ks), etypes)
        hits = (top.nodes == dst[:, None]) & (top.scores > -np.inf)
        ranks = self._team.joined(np.where(hits.any(axis=1), 1.0 + hits.argmax(axis=1), np.inf))
        found = {f"mrr@{TOP}": (ranks <= TOP) / ranks}
        for k in ks:
            found[f"hits@{k}"], found[f"ndcg@{k}"] = (
                (ranks <= k) * 1.0,
                (ranks <= k) / np.log2(1 + ranks),
            )
        return {
            f"{name}_{kind}": values[own]
            for kind, own in self._kinds.items()
            for name, values in found.items()
        }

"""Pair nodes off, each at most once and never with a neighbour, for the highest total score."""

import numpy as np

from biggae.graph import Nodes, Schema, are_together
from biggae.serving.links import Links, LinkSearch, best_distinct

OPTIMAL_TO_NODES = 1000  # on one side; the blossom algorithm is cubic
OPTIMAL_TO_SCORES = 5000**2  # between two
GREEDY_CANDIDATES = 20
GREEDY_ROUNDS = 50


def match_nodes(search: LinkSearch, schema: Schema) -> tuple[Links, str]:
    """The pairs, best first, and the method. A pair that would lower the total is not made.

    With a direction, a pair runs the way that scores higher.
    """
    src, dst = (ntype.nodes for ntype in schema.ends(search.etype))
    across, symmetric = schema.is_across(search.etype), schema.is_symmetric(search.etype)
    if len(src) * len(dst) > OPTIMAL_TO_SCORES if across else len(src) > OPTIMAL_TO_NODES:
        return _greedy(search, src, dst, symmetric), "greedy"
    scores = search.scorer.matrix(src, dst, search.etype).cpu().numpy()
    rows, neighbours = search.excluded(src, search.etype)
    scores[rows, neighbours - dst[0]] = 0
    if search.groups is not None:
        scores *= are_together(search.groups[src, None], search.groups[dst])
    if across:
        rows, columns = _assignment(scores)
    else:
        pairs = _blossom(np.maximum(scores, scores.T))
        rows, columns = np.where(scores[pairs] < scores.T[pairs], pairs[::-1], pairs)
    links = Links(src[rows], dst[columns], scores[rows, columns])
    return best_distinct(links.at(links.scores > 0), symmetric), "optimal"


def _assignment(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    from scipy.optimize import linear_sum_assignment

    return linear_sum_assignment(scores.clip(min=0), maximize=True)


def _blossom(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    import rustworkx

    scale = 2**30 / max(float(scores.max()), 1e-30)  # it takes integer weights
    graph = rustworkx.PyGraph.from_adjacency_matrix(np.triu(scores.clip(min=0), 1).astype(float))
    pairs = rustworkx.max_weight_matching(graph, weight_fn=lambda score: round(score * scale))
    # It gives each pair either way round, by chance.
    rows, columns = np.array(sorted(map(sorted, pairs)), np.int64).reshape(-1, 2).T
    return rows, columns


def _greedy(search: LinkSearch, src: Nodes, dst: Nodes, symmetric: bool) -> Links:
    """Take the best candidate pairs first. Those whose candidates were all taken search again."""
    taken, made = bytearray(len(search.retriever.z)), []
    for _ in range(GREEDY_ROUNDS):
        found = Links.joined(list(search.top(src, dst, GREEDY_CANDIDATES)))
        links = best_distinct(found, symmetric)
        links = links.at(links.scores > 0)
        chosen = []
        for place, (first, second) in enumerate(zip(links.src.data, links.dst.data, strict=True)):
            if not (taken[first] or taken[second]):
                taken[first] = taken[second] = True
                chosen.append(place)
        made.append(links.at(np.array(chosen, np.int64)))
        free = ~np.frombuffer(taken, bool)
        src, dst = src[free[src]], dst[free[dst]]
        if not (chosen and len(src) and len(dst)):
            break
    return best_distinct(Links.joined(made), symmetric)

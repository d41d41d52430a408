"""Pair nodes off, each at most once and never with a neighbour, for the highest total score."""

import numpy as np

from biggae.serving.links import Links, LinkSearch, best_distinct

OPTIMAL_TO_NODES = 1000  # on one side; the blossom algorithm is cubic
OPTIMAL_TO_SCORES = 5000**2  # between two
GREEDY_CANDIDATES = 20
GREEDY_ROUNDS = 50


def match_nodes(search: LinkSearch, src: np.ndarray, dst: np.ndarray) -> tuple[Links, str]:
    """The pairs, best first, and the method. A pair that would lower the total is not made."""
    one_side = src[0] == dst[0]
    if len(src) > OPTIMAL_TO_NODES if one_side else len(src) * len(dst) > OPTIMAL_TO_SCORES:
        return _greedy(search, src, dst), "greedy"
    scores = search.scorer.matrix(src, dst).numpy()
    rows, neighbours = search.known(src)
    scores[rows, neighbours - dst[0]] = 0
    rows, columns = _blossom(scores) if one_side else _assignment(scores)
    links = Links(src[rows], dst[columns], scores[rows, columns])
    return best_distinct(links.at(links.scores > 0)), "optimal"


def _assignment(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    from scipy.optimize import linear_sum_assignment

    return linear_sum_assignment(scores.clip(min=0), maximize=True)


def _blossom(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    import rustworkx

    scale = 2**30 / max(float(scores.max()), 1e-30)  # it takes integer weights
    graph = rustworkx.PyGraph.from_adjacency_matrix(np.triu(scores.clip(min=0), 1).astype(float))
    pairs = rustworkx.max_weight_matching(graph, weight_fn=lambda score: round(score * scale))
    rows, columns = np.array(sorted(pairs), np.int64).reshape(-1, 2).T
    return rows, columns


def _greedy(search: LinkSearch, src: np.ndarray, dst: np.ndarray) -> Links:
    """Take the best candidate pairs first. Those whose candidates were all taken search again."""
    taken, made = bytearray(len(search.z)), []
    for _ in range(GREEDY_ROUNDS):
        links = best_distinct(Links.joined(list(search.top(src, dst, GREEDY_CANDIDATES))))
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
    return best_distinct(Links.joined(made))

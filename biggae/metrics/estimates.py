"""Metrics from scores, each with a 95% confidence interval."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

Z95 = 1.96


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def reported(found: dict[str, Estimate]) -> dict:
    intervals = {name: [estimate.low, estimate.high] for name, estimate in found.items()}
    return {name: estimate.value for name, estimate in found.items()} | {"ci95": intervals}


def estimate(value: float, variance: float) -> Estimate:
    margin = Z95 * math.sqrt(variance)
    return Estimate(float(value), max(0.0, float(value) - margin), min(1.0, float(value) + margin))


def mean(values: np.ndarray) -> Estimate:
    """Of independent values between 0 and 1."""
    return estimate(values.mean(dtype=np.float64), _variance_of_mean(values))


def _variance_of_mean(values: np.ndarray) -> float:
    """With a 0 and a 1 added, so that a few equal values do not look certain."""
    return float(np.append(values, [0, 1]).var(ddof=1) / len(values))


def share_beaten(scores: np.ndarray, negatives: np.ndarray) -> np.ndarray:
    negatives = np.sort(negatives)
    below, up_to = negatives.searchsorted(scores, "left"), negatives.searchsorted(scores, "right")
    return (below + up_to) / (2 * len(negatives))


def within_etypes(scores: Sequence[np.ndarray], edges: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Of edges and their negatives. Scores compare only within an etype, so with several each
    becomes its percentile there.
    """
    joined, etypes = np.concatenate(scores), np.hstack(edges)[2]
    if not etypes.any():
        return list(scores)
    distinct, levels = np.unique(joined, return_inverse=True)
    first, keys = etypes * len(distinct), etypes * len(distinct) + levels
    below, up_to, start, stop = np.sort(keys).searchsorted(
        [keys, keys + 1, first, first + len(distinct)]
    )
    return np.split(((below + up_to) / 2 - start) / (stop - start), [len(scores[0])])


def auc(positive: np.ndarray, negative: np.ndarray) -> Estimate:
    """The area under the ROC curve, with DeLong's variance."""
    beaten, beating = share_beaten(positive, negative), share_beaten(negative, positive)
    return estimate(beaten.mean(), _variance_of_mean(beaten) + _variance_of_mean(beating))


def average_precision(positive: np.ndarray, negative: np.ndarray) -> Estimate:
    """As scikit-learn defines it, with a binomial interval over the positives."""
    positive, negative = np.sort(positive), np.sort(negative)
    true = len(positive) - positive.searchsorted(positive)
    false = len(negative) - negative.searchsorted(positive)
    value = (true / (true + false)).mean()
    shrunk = (value * len(positive) + 1) / (len(positive) + 2)
    return estimate(value, shrunk * (1 - shrunk) / len(positive))


def ranks(positive: Any, negatives: Any, tolerance: float = 0) -> Any:
    """Each positive's rank from 1 in its row of negatives, where -inf marks a gap.

    A tie counts half. A negative ties if it is within `tolerance` of the positive, relative to it.
    They are arrays, or tensors on any device.
    """
    column = positive[:, None]
    margin = tolerance * abs(column)
    narrow = {"dtype": np.int32} if isinstance(column, np.ndarray) else {}  # which is quicker
    above = (negatives > column + margin).sum(1, **narrow)
    level = (negatives >= column - margin).sum(1, **narrow)
    return 1 + (above + level) / 2


def ranking_metrics(rank: np.ndarray, ks: list[int]) -> dict[str, Estimate]:
    """With a row per end: an edge's two ranks are not independent, so their mean is one draw."""
    found = {"mrr": 1 / rank} | {f"hits@{k}": rank <= k for k in ks}
    return {name: mean(np.atleast_2d(values).mean(axis=0)) for name, values in found.items()}


def pooled_ranking_metrics(
    positive: np.ndarray, negative: np.ndarray, ks: list[int], pools: Any = (0, 0)
) -> dict[str, Estimate]:
    """Against a pool of negatives, as in the Open Graph Benchmark: a hit beats the K-th.

    `pools` may have a number for each positive and each negative. Only equal ones then meet.
    """
    distinct, levels = np.unique(np.append(positive, negative), return_inverse=True)
    ranked, others = np.split(levels, [len(positive)])
    first, others = pools[0] * len(distinct), np.sort(pools[1] * len(distinct) + others)
    stop = others.searchsorted(first + len(distinct))
    above, level = stop - others.searchsorted([first + ranked + 1, first + ranked])
    return {"mrr": mean(1 / (1 + (above + level) / 2))} | {f"hits@{k}": mean(level < k) for k in ks}


def retrieval_metrics(
    hits: np.ndarray, relevant: np.ndarray, ks: list[int]
) -> dict[str, np.ndarray]:
    """Of each query. `hits[i, r]` says whether its result r is one of its `relevant[i]` targets."""
    gains = 1 / np.log2(np.arange(2, max(ks) + 2))
    found = {}
    for k in ks:
        ideal = np.cumsum(gains)[np.minimum(relevant, k) - 1]
        found[f"recall@{k}"] = hits[:, :k].sum(axis=1) / relevant
        found[f"ndcg@{k}"] = hits[:, :k] @ gains[: hits[:, :k].shape[1]] / ideal
    return found


def difference(first: np.ndarray, second: np.ndarray) -> Estimate:
    """Of two scorers' means on the same queries. Easy and hard queries cancel, so it is sharp."""
    differences = first - second
    value = float(differences.mean())
    margin = Z95 * math.sqrt(np.append(differences, [-1, 1]).var(ddof=1) / len(differences))
    return Estimate(value, value - margin, value + margin)

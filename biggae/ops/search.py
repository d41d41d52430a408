"""Exact top-k search, in blocks."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from biggae.graph.pairs import locate
from biggae.io.spill import chunks
from biggae.ops.sparse import take

ASKERS_AT_ONCE = 1024
CANDIDATES_AT_ONCE = 8192
GROUP = 64

Scores = Callable[[np.ndarray, np.ndarray], Tensor]  # askers × candidates
Known = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]  # as Adjacency.neighbours


class Top(NamedTuple):
    """A row per asker, best first. Where candidates run out, the score is -inf."""

    nodes: np.ndarray
    scores: np.ndarray


def inner_products(z: Tensor) -> Scores:
    def rows(nodes: np.ndarray) -> Tensor:
        return take(z, torch.from_numpy(nodes))

    return lambda askers, candidates: rows(askers) @ rows(candidates).T


def exact_top(
    scores: Scores, askers: np.ndarray, candidates: np.ndarray, known: Known, k: int
) -> Top:
    """Each asker's best of the sorted `candidates`, apart from itself and its known neighbours."""
    k = min(k, len(candidates))
    found = Top(np.empty((len(askers), k), np.int64), np.empty((len(askers), k), np.float32))
    for part in chunks(len(askers), ASKERS_AT_ONCE):
        asking = askers[part]
        rows, columns = _barred(asking, candidates, known)
        best = torch.empty(len(asking), 0)
        places = torch.empty(len(asking), 0, dtype=torch.int64)
        for block in chunks(len(candidates), max(CANDIDATES_AT_ONCE, k)):
            matrix = scores(asking, candidates[block])
            barred = slice(*columns.searchsorted([block.start, block.stop]))
            matrix.numpy()[rows[barred], columns[barred] - block.start] = -np.inf
            values, at = _contenders(matrix, k)
            best, kept = torch.cat([best, values], dim=1).topk(k)
            places = torch.cat([places, at + block.start], dim=1).gather(1, kept)
        found.nodes[part], found.scores[part] = candidates[places.numpy()], best.numpy()
    return found


def _barred(
    askers: np.ndarray, candidates: np.ndarray, known: Known
) -> tuple[np.ndarray, np.ndarray]:
    """Places in the askers × candidates matrix, sorted by column."""
    rows, neighbours = known(askers)
    rows, nodes = np.append(rows, np.arange(len(askers))), np.append(neighbours, askers)
    order = np.argsort(nodes)
    rows, columns = rows[order], locate(candidates, nodes[order])
    return rows[columns >= 0], columns[columns >= 0]


def _contenders(matrix: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Values and columns that include each row's top k, which lie in its k best groups.

    A maximum is far cheaper than `topk` over all columns.
    """
    rows, width = matrix.shape
    if width % GROUP or width <= 2 * k * GROUP:
        return tuple(matrix.topk(min(k, width)))  # type: ignore[return-value]
    groups = width // GROUP
    chosen = matrix.view(rows, GROUP, groups).amax(dim=1).topk(k, sorted=False).indices
    columns = (chosen[:, :, None] + groups * torch.arange(GROUP)).flatten(1)
    values, kept = matrix.gather(1, columns).topk(k, sorted=False)
    return values, columns.gather(1, kept)

"""What validation, `evaluate`, the baselines and serving all ask for scores."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from biggae.graph import Adjacency, Candidates, Etypes, Events, Nodes, locate
from biggae.io.spill import chunks
from biggae.kernels import CPU, in_threads, keep_best, kernel_threads

if TYPE_CHECKING:
    from biggae.scoring.embeddings import EmbeddingScorer

CANDIDATES_AT_ONCE, CACHED_SCORES = 8192, 1 << 19
T = TypeVar("T")

# What queries may not be answered with, as `Adjacency.neighbours` gives it.
Excluded = Callable[[np.ndarray, Etypes], tuple[np.ndarray, np.ndarray]]


class Top(NamedTuple):
    """A row per query, best first. Where candidates run out, the score is -inf."""

    nodes: np.ndarray
    scores: np.ndarray


class Scorer(ABC):
    """Only `pairs` must be written. `etypes` is one for all queries, or one for each."""

    device = CPU  # of `matrix`
    costly = False  # whether a pair takes microseconds, so that `evaluate` must rank fewer
    queries_at_once = 512  # in `top`
    is_dense = False  # whether `matrix` is a dense product, which any thread may ask for

    @abstractmethod
    def pairs(self, src: Nodes, dst: Nodes, etypes: Etypes = 0) -> np.ndarray:
        """The float32 score of each pair of nodes."""

    def matrix(self, queries: Nodes, candidates: Nodes, etypes: Etypes = 0) -> Tensor:
        """The scores of all queries × candidates."""
        src, etypes = (a.repeat(len(candidates)) for a in np.broadcast_arrays(queries, etypes))
        scores = self.pairs(src, np.tile(candidates, len(queries)), etypes)
        return torch.from_numpy(scores).view(len(queries), len(candidates))

    def top(
        self, queries: Nodes, candidates: Nodes, excluded: Excluded, k: int, etypes: Etypes = 0
    ) -> Top:
        """Each query's best of the sorted candidates, but for itself and the `excluded`."""
        k, etypes = min(k, len(candidates)), np.broadcast_to(etypes, len(queries))
        found = Top(np.empty((len(queries), k), np.int64), np.empty((len(queries), k), np.float32))

        def search(part: slice) -> None:
            nodes, at_once = queries[part], CANDIDATES_AT_ONCE
            if self.is_dense and self.device == CPU:
                at_once = min(at_once, CACHED_SCORES // len(nodes))
            rows, columns = _cells(nodes, candidates, *excluded(nodes, etypes[part]))
            best: tuple[Tensor, Tensor] | None = None
            for block in chunks(len(candidates), max(at_once, k)):
                matrix = self.matrix(nodes, candidates[block], etypes[part]).contiguous()
                within = slice(*columns.searchsorted([block.start, block.stop]))
                cells = rows[within] * matrix.shape[1] + columns[within] - block.start
                matrix.view(-1).index_fill_(0, torch.from_numpy(cells).to(matrix.device), -np.inf)
                best = keep_best(best, matrix, block.start, k)
            assert best
            scores, places = (column.cpu().numpy() for column in best)
            found.nodes[part], found.scores[part] = candidates[places], scores

        self.each(search, len(queries), self.queries_at_once)
        return found

    def top_among(
        self, queries: Nodes, candidates: Candidates, excluded: Excluded, k: int, etypes: Etypes = 0
    ) -> Top:
        """`top`, where each query has the candidates of its own type and group."""
        k, etypes = min(k, len(candidates.nodes)), np.broadcast_to(etypes, len(queries))
        found = Top(queries[:, None].repeat(k, 1), np.full((len(queries), k), -np.inf, np.float32))
        for places, nodes in candidates.blocks(queries, etypes):
            top = self.top(queries[places], nodes, excluded, k, etypes[places])
            found.nodes[places, : len(nodes)], found.scores[places, : len(nodes)] = top
        return found

    def each(self, work: Callable[[slice], T], count: int, at_once: int) -> list[T]:
        """`work` with this scorer on each chunk of range(count), in threads where it allows."""
        if not (self.is_dense and self.device == CPU and count > at_once):
            return list(map(work, chunks(count, at_once)))
        with kernel_threads():
            return in_threads(work, count, at_once)


class Histories(NamedTuple):
    """Queries that bring their own edges. Their numbers follow those of the graph's nodes."""

    edges: Adjacency  # a row each, into the graph
    ids: np.ndarray  # the node that each is, or -1 if it is new
    parts: Tensor  # the encoder's, side by side
    z: Tensor  # those with their weights
    events: Events | None = None  # of `edges`, if the model goes by their order


class ModelScorer(Scorer):
    """A trained model's. The first stage retrieves candidates, and a second may rerank them."""

    first_stage: "EmbeddingScorer"

    @abstractmethod
    def adjusted(self, etype: int, popularity: Any, histories: Histories | None) -> "ModelScorer":
        """For one request: with the degree term scaled, by one number or by one per history."""

    @abstractmethod
    def on(self, device: torch.device) -> Self:
        """With its heavy work on that device."""

    @abstractmethod
    def arrays(self) -> dict[str, Any]:
        """What a MODEL folder stores of it."""

    def exhaustive(self) -> Self:
        """With every candidate on the shortlist."""
        return self

    def shortlist(self, k: int, candidates: int) -> int:
        """How many the first stage must find for a top k."""
        return k

    def rerank(
        self,
        found: Top,
        queries: Nodes,
        candidates: Nodes,
        excluded: Excluded,
        k: int,
        etypes: Etypes = 0,
    ) -> Top:
        return found


def prefixed(group: str, arrays: dict[str, Any]) -> dict[str, Any]:
    return {f"{group}-{name}": array for name, array in arrays.items()}


def unprefixed(group: str, arrays: dict[str, Any]) -> dict[str, Any]:
    return {name.partition("-")[2]: a for name, a in arrays.items() if name.startswith(f"{group}-")}


def _cells(
    queries: Nodes, candidates: Nodes, rows: np.ndarray, nodes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Where these entries and the queries themselves lie in queries × candidates, by column."""
    rows, nodes = np.append(rows, np.arange(len(queries))), np.append(nodes, queries)
    order = np.argsort(nodes)
    rows, columns = rows[order], locate(candidates, nodes[order])
    return rows[columns >= 0], columns[columns >= 0]

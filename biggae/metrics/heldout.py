"""A split's edges, and what they are ranked against."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from biggae.graph.adjacency import Adjacency
from biggae.graph.folder import Graph
from biggae.graph.lineage import were_trained_on
from biggae.graph.pairs import locate
from biggae.io.spill import chunks


@dataclass(frozen=True)
class HeldOut:
    edges: np.ndarray  # 2 × n: the node that asks, and the node that it should find
    negatives: np.ndarray
    left_out: int  # edges that an earlier run trained on
    negatives_per_edge: np.ndarray | None  # n × c nodes, if the user gave each edge its own

    @classmethod
    def of(cls, graph: Graph, split: str, inherited: np.ndarray | None = None) -> Self:
        edges, negatives = graph.pairs(split), graph.pairs(f"{split}_negatives")
        given = graph.manifest["given"]
        own = _own_negatives(edges, negatives) if f"{split}_negatives" in given else None
        if not graph.bipartite and f"{split}_edges" not in given:
            edges[:, 1::2] = edges[::-1, 1::2].copy()  # so that the order of ids has no say
        fresh = ~were_trained_on(graph, edges, inherited)
        return cls(
            edges[:, fresh], negatives, int((~fresh).sum()), own if own is None else own[fresh]
        )

    def __len__(self) -> int:
        return self.edges.shape[1]


def _own_negatives(edges: np.ndarray, negatives: np.ndarray) -> np.ndarray | None:
    """Each edge's negatives, if they come as the same number c ≥ 2 for every edge's source."""
    each, rest = divmod(negatives.shape[1], max(edges.shape[1], 1))
    if rest or each < 2 or not edges.size:
        return None
    by_edge, by_negative = (np.argsort(ends[0], kind="stable") for ends in (edges, negatives))
    src, dst = negatives[:, by_negative].reshape(2, -1, each)
    return dst[np.argsort(by_edge)] if (src == edges[0, by_edge, None]).all() else None


def sample_of(count: int, most: int) -> np.ndarray:
    """A fixed sample of positions, in random order."""
    return np.random.default_rng(0).permutation(count)[:most]


def known_places(
    known: Adjacency, askers: np.ndarray, candidates: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Where the askers × sorted candidates matrix has a node itself or one of its neighbours."""
    column_of = np.full(known.num_nodes, -1, np.int32)
    column_of[candidates] = np.arange(len(candidates))
    rows, columns = [np.arange(len(askers))], [locate(candidates, askers)]
    for part in chunks(len(askers), 1024):
        own_rows, neighbours = known.neighbours(askers[part])
        found = column_of[neighbours]
        rows.append(own_rows[found >= 0] + part.start)
        columns.append(found[found >= 0])
    row, column = np.concatenate(rows), np.concatenate(columns)
    return row[column >= 0], column[column >= 0]

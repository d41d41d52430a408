"""Sparse features as they are. A rare word that two nodes share is lost in a narrow embedding."""

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from biggae.config import EdgeSet
from biggae.graph import Adjacency, Graph, Nodes, Transform, digest
from biggae.io.spill import allocate, chunks
from biggae.kernels import in_threads
from biggae.kernels.compiled import Array, compiled
from biggae.rerank.walks import END, find_common, read_only

if TYPE_CHECKING:
    from scipy.sparse import csr_array

LENGTH = 64
COSINES = 3


class Words(NamedTuple):
    """The heaviest TF-IDF entries of each node, [:, 0], and of it with its neighbours, [:, 1]."""

    columns: np.ndarray  # sorted, and padded with END
    values: np.ndarray  # of unit length

    @classmethod
    def of(cls, graph: Graph, transform: Transform, edges: EdgeSet) -> Self:
        def write(folder: Path, _: Path) -> None:
            from scipy.sparse import csr_array

            x, shape = csr_array(graph.features(transform)), (graph.num_nodes, 2, LENGTH)
            columns = allocate(folder / "columns.npy", shape, np.int32)
            words = cls(columns, allocate(folder / "values.npy", shape, np.float32))
            counts = np.bincount(x.indices, minlength=x.shape[1])
            rarity = 1 + np.log((1 + graph.num_nodes) / (1 + counts))
            for at in chunks(graph.num_nodes, 4096):
                _keep_heaviest(csr_array(x[at] * rarity), words.columns[at, 0], words.values[at, 0])
            adjacency = graph.adjacency(edges).untyped()
            for at in chunks(graph.num_nodes, 4096):
                ids = np.arange(at.start, at.stop)
                words._around(adjacency.chunk(at), ids, words.columns[at, 1], words.values[at, 1])

        return cls(
            **graph.derived.get(f"words-{graph.distinct(edges)}-{digest(transform)[:12]}", write)
        )

    def of_histories(self, rows: Adjacency, ids: np.ndarray) -> Self:
        """A new node, whose id is -1, has no words of its own."""
        words = type(self)(self.columns[ids], self.values[ids] * (ids >= 0)[:, None, None])
        self._around(rows, ids, words.columns[:, 1], words.values[:, 1])
        return words

    def compare(self, others: Self, rows: np.ndarray, nodes: Nodes, into: np.ndarray) -> None:
        """Add the cosines of own words, of own with surrounding ones, and of surrounding ones."""
        ends = [Words(*map(read_only, words)) for words in (self, others)]

        def fill(at: slice) -> None:
            _compare(*ends, rows[at], nodes[at], np.empty((LENGTH + 1, 2), np.int64), into[at])

        in_threads(fill, len(rows), 8192)

    def _around(
        self, edges: Adjacency, ids: np.ndarray, columns: np.ndarray, values: np.ndarray
    ) -> None:
        rows, nodes = edges.neighbours(np.arange(len(ids)))
        rows, nodes = np.append(rows, np.flatnonzero(ids >= 0)), np.append(nodes, ids[ids >= 0])
        nodes, places = np.unique(nodes, return_inverse=True)
        node_columns, node_values = self.columns[nodes, 0], self.values[nodes, 0]
        real = node_columns != END
        shape = len(nodes), node_columns[real].max(initial=0) + 1
        from scipy.sparse import csr_array

        matrix = csr_array((node_values[real], (real.nonzero()[0], node_columns[real])), shape)
        sums = csr_array((np.ones(len(rows), np.float32), (rows, places)), (len(ids), len(nodes)))
        _keep_heaviest(sums @ matrix, columns, values)


def _keep_heaviest(matrix: "csr_array", columns: np.ndarray, values: np.ndarray) -> None:
    rows = np.repeat(np.arange(len(columns)), np.diff(matrix.indptr))
    order = np.lexsort([matrix.indices, -np.abs(matrix.data), rows])
    kept = order[np.arange(len(rows)) - matrix.indptr[rows] < LENGTH]
    kept = kept[np.lexsort([matrix.indices[kept], rows[kept]])]
    places = rows[kept], np.arange(len(kept)) - rows[kept].searchsorted(rows[kept])
    columns[:], values[:] = END, 0
    columns[places], values[places] = matrix.indices[kept], matrix.data[kept]
    values /= np.linalg.norm(values, axis=1, keepdims=True).clip(min=1e-12)


@compiled
def _compare(a: Words, b: Words, us: Array, vs: Array, places: Array, into: Array) -> None:
    for pair in range(len(us)):
        u, v = us[pair], vs[pair]
        for i in range(2):
            for j in range(2):
                for at in range(find_common(a.columns[u, i], b.columns[v, j], 1, places)):
                    first, second = places[at, 0], places[at, 1]
                    into[pair, i + j] += a.values[u, i, first] * b.values[v, j, second]

"""The training graph less some of its edges, which an encoder trained on it has never seen."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from biggae.config import EdgeSet
from biggae.graph import Adjacency, DerivedArrays, Features, Graph, Transform, digest, mix

SHARE, MOST_EDGES = 0.1, 50_000  # set aside by one fold, which must still resemble the graph
WANTED_EDGES = 15_000  # by all folds together, so that past 100,000 edges one is enough


def count_folds(graph: Graph) -> int:
    """None if the validation edges will do. Those that the user gave are for validation alone."""
    if graph.summary["val_edges"] >= WANTED_EDGES and "val_edges" not in graph.manifest["given"]:
        return 0
    edges = graph.summary["train_edges"]
    return int(np.clip(round(WANTED_EDGES / (SHARE * edges)), 1, 1 / SHARE))


class Fold(Graph):
    """Its validation edges and features are the whole graph's. Its own arrays lie in `folder`."""

    def __init__(self, whole: Graph, number: int, seed: int, folder: Path) -> None:
        super().__init__(whole.path, whole.manifest | {"hash": digest([whole.hash, number, seed])})
        self.derived = DerivedArrays(folder / "derived")
        self._whole, self._number, self._seed = whole, number, seed
        self._share = min(SHARE, MOST_EDGES / whole.summary["train_edges"])
        parts = (self._stored(c)[:, self._is_set_aside(c)] for c in whole.edge_chunks("train"))
        self.set_aside = self.schema.loaded(np.hstack(list(parts)))
        left = whole.summary["train_edges"] - self.set_aside.shape[1]
        self.summary = whole.summary | {"train_edges": left}

    def adjacency(self, edges: EdgeSet) -> Adjacency:
        return super().adjacency(edges) if edges == "train" else self._whole.adjacency(edges)

    def features(self, transform: Transform) -> Features:
        return self._whole.features(transform)

    def edge_chunks(self, edges: EdgeSet) -> Iterator[dict[str, np.ndarray]]:
        for chunk in self._whole.edge_chunks("train"):
            kept = ~self._is_set_aside(chunk)
            yield {name: column[kept] for name, column in chunk.items()}

    def _stored(self, chunk: dict[str, np.ndarray]) -> np.ndarray:
        return np.stack([chunk[name] for name in self.schema.columns])

    def _is_set_aside(self, chunk: dict[str, np.ndarray]) -> np.ndarray:
        keys = self.schema.pack(self._stored(chunk)).view(np.uint64)
        return mix(mix(keys) ^ np.uint64(self._seed)) / 2**64 // self._share == self._number

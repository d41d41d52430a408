"""The training graph less some of its edges, which an encoder trained on it has never seen."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from biggae.config import EdgeSet
from biggae.graph import (
    Adjacency,
    DerivedArrays,
    Features,
    Graph,
    Transform,
    digest,
    locate,
    mix,
    sorted_set,
)
from biggae.graph.mirrors import twin_keys
from biggae.graph.split import are_eligible

SHARE, MOST_EDGES = 0.1, 50_000  # set aside by one fold, which must still resemble the graph
WANTED_EDGES = 15_000  # by all folds together, so that past 100,000 edges one is enough


def count_folds(graph: Graph) -> int:
    """None if the validation edges will do. Those that the user gave are for validation alone."""
    if graph.summary["val_edges"] >= WANTED_EDGES and "val_edges" not in graph.manifest["given"]:
        return 0
    edges = graph.target_edges
    return int(np.clip(round(WANTED_EDGES / (SHARE * edges)), 1, 1 / SHARE))


class Fold(Graph):
    """Its validation edges and features are the whole graph's. Its own arrays lie in `folder`."""

    def __init__(self, whole: Graph, number: int, seed: int, folder: Path) -> None:
        super().__init__(whole.path, whole.manifest | {"hash": digest([whole.hash, number, seed])})
        self.derived = DerivedArrays(folder / "derived")
        self._whole = whole
        share, schema = min(SHARE, MOST_EDGES / whole.target_edges), self.schema
        chosen = []
        for keys in map(self._keys, whole.edge_chunks("train")):
            keys = keys[mix(mix(keys.view(np.uint64)) ^ np.uint64(seed)) / 2**64 // share == number]
            chosen.append(keys[are_eligible(schema, keys, whole.groups)])
        self.set_aside = schema.loaded(schema.unpack(keys := np.hstack(chosen)))
        self._gone = sorted_set(twin_keys(schema, whole.mirrors, keys)) if whole.mirrors else keys
        left = {
            "train_edges": whole.summary["train_edges"],
            "target_train_edges": whole.target_edges,
        }
        self.summary = whole.summary | {name: count - len(keys) for name, count in left.items()}

    def adjacency(self, edges: EdgeSet) -> Adjacency:
        return super().adjacency(edges) if edges == "train" else self._whole.adjacency(edges)

    def features(self, transform: Transform) -> Features:
        return self._whole.features(transform)

    def edge_chunks(self, edges: EdgeSet) -> Iterator[dict[str, np.ndarray]]:
        for chunk in self._whole.edge_chunks("train"):
            kept = locate(self._gone, self._keys(chunk)) < 0
            yield {name: column[kept] for name, column in chunk.items()}

    def _keys(self, chunk: dict[str, np.ndarray]) -> np.ndarray:
        return self.schema.pack([chunk[name] for name in self.schema.columns])

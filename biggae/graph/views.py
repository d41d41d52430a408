"""Graphs whose "train" means other edges, such as those up to a later time."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from biggae.config import EdgeSet
from biggae.graph.adjacency import Adjacency
from biggae.graph.derived import DerivedArrays
from biggae.graph.features import Features, Transform
from biggae.graph.folder import Graph


class OtherTraining(Graph):
    """A graph with other training edges, and so arrays of its own for those."""

    def __init__(self, whole: Graph, derived: DerivedArrays, **changes: Any) -> None:
        """`changes` are to the manifest."""
        super().__init__(whole.path, whole.manifest | changes)
        self.derived, self._whole = derived, whole

    def distinct(self, edges: EdgeSet) -> EdgeSet:
        return edges

    def adjacency(self, edges: EdgeSet) -> Adjacency:
        return super().adjacency(edges) if edges == "train" else self._whole.adjacency(edges)

    def features(self, transform: Transform) -> Features:
        return self._whole.features(transform)


class BeforeTest(OtherTraining):
    """Its validation edges count as training edges, since the last of them say most."""

    def __init__(self, whole: Graph) -> None:
        edges = whole.summary["train_edges"] + whole.summary["val_edges"]
        derived = DerivedArrays(whole.path / "derived", "before-test-")
        super().__init__(whole, derived, summary=whole.summary | {"train_edges": edges})

    def edge_chunks(self, edges: EdgeSet) -> Iterator[dict[str, np.ndarray]]:
        yield from self._whole.edge_chunks("train")
        chunk, merged = (
            self.held_chunk("val"),
            self.summary["duplicates"] + self.summary["reciprocal"],
        )
        if "weight" in chunk and merged and not self.repeats:  # it may count rows that came later
            chunk["weight"] = np.full_like(
                chunk["weight"], np.median(self.table("train", ["weight"])[0])
            )
        # The user's own splits may share an edge.
        unseen = ~np.isin(self.names_of(chunk), self.names_of(self.held_chunk("test")))
        yield {name: column[unseen] for name, column in chunk.items()}


class AllEdges(Graph):
    """With nothing held out."""

    def __init__(self, whole: Graph) -> None:
        super().__init__(whole.path, whole.manifest)
        self.derived, summary = whole.derived, whole.summary
        self.summary = summary | {"train_edges": summary["edges"], "val_edges": 0, "test_edges": 0}

    def distinct(self, edges: EdgeSet) -> EdgeSet:
        return "all"

    def edge_chunks(self, edges: EdgeSet) -> Iterator[dict[str, np.ndarray]]:
        return super().edge_chunks("all")

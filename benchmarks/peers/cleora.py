"""pycleora with its defaults, from a text edge list."""

from pathlib import Path

import numpy as np


def embed(edges: Path, dim: int) -> tuple[list[str], np.ndarray]:
    import pycleora

    graph = pycleora.SparseMatrix.from_files([str(edges)], "complex::reflexive::node")
    return graph.entity_ids, pycleora.embed(graph, feature_dim=dim).astype(np.float32)

"""pycleora with its defaults, from a text edge list to parquet."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq


def embed(edges: Path, output: Path, dim: int) -> None:
    import pycleora

    graph = pycleora.SparseMatrix.from_files([str(edges)], "complex::reflexive::node")
    z = pycleora.embed(graph, feature_dim=dim).astype(np.float32)
    z /= np.linalg.norm(z, axis=1, keepdims=True).clip(min=1e-12)  # it is meant for cosines
    vectors = pa.FixedSizeListArray.from_arrays(z.ravel(), dim)
    table = pa.table({"id": graph.entity_ids, "embedding": vectors})
    pq.write_table(table, output, compression="none", use_dictionary=False)

"""What a peer reads: the training edges of biggae's split, and the user's own node table."""

from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch
from torch import Tensor

HIDDEN, DIM, FANOUT, LR = 64, 32, 10, 0.01  # the VGAE that every contender trains


def training_edges(graph: Path) -> tuple[Tensor, Tensor, int]:
    table = pq.ParquetFile(graph / "train.parquet").read()
    src, dst = (torch.from_numpy(table[end].to_numpy().astype(np.int64)) for end in ("src", "dst"))
    return src, dst, pq.read_metadata(graph / "nodes-node.parquet").num_rows


def features(nodes: Path) -> Tensor:
    """In the order of sorted ids, as the split numbers them."""
    table = pq.ParquetFile(nodes).read(["id", "features"])
    values = table["features"].combine_chunks().flatten().to_numpy().reshape(table.num_rows, -1)
    return torch.from_numpy(values[np.argsort(table["id"].to_numpy())])

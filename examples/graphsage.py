"""GraphSAGE from DGL's own layers, as biggae's encoder.

python examples/graphsage.py EDGES [NODES]
torchrun --nproc-per-node 2 jobs/train_ddp.py GRAPH -o RUN --encoder examples.graphsage:Sage
"""

import sys

import torch
from dgl.nn import SAGEConv
from torch import nn

import biggae


class Sage(nn.Module):
    def __init__(self, in_dim: int, out_dim: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            [
                SAGEConv(in_dim, 128, "mean", activation=torch.relu),
                SAGEConv(128, out_dim, "mean", feat_drop=0.2),
            ]
        )


if __name__ == "__main__":
    edges, nodes = [*sys.argv[1:], None][:2]
    result = biggae.fit(edges, "sage.parquet", nodes=nodes, encoder=Sage)
    print(f"test AUC {result['test']['auc']:.3f}")
    print(biggae.load("sage.parquet.run", encoder=Sage).recommend(overall=5).to_pylist())

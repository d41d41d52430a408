"""Kipf and Welling's VGAE on Cora, in your own loop with DGL's sampler. The paper's AUC is 91.4."""

import dgl
import numpy as np
import pyarrow.parquet as pq
import torch
from dgl.dataloading import DataLoader, NeighborSampler, as_edge_prediction_sampler
from sklearn.metrics import roc_auc_score

import biggae
from biggae.models import GCN, VGAE, InnerProduct

torch.manual_seed(0)
dgl.seed(0)
files = biggae.dataset("cora", "cora")
x = torch.tensor(np.stack(pq.read_table(files["nodes_file"])["features"].to_numpy())).float()
cora = dgl.graph(tuple(torch.tensor(c.to_numpy()) for c in pq.read_table(files["edges_file"])))
cora = dgl.to_bidirected(cora.remove_self_loop())

# Hold out 15% of the edges, as the paper does, and as many non-edges.
edges = torch.stack(cora.edges())
edges = edges[:, edges[0] < edges[1]][:, torch.randperm(cora.num_edges() // 2)]
test, train = edges.tensor_split([int(0.15 * edges.shape[1])], dim=1)
non_edges = torch.stack(dgl.sampling.global_uniform_negative_sampling(cora, test.shape[1]))
graph = dgl.to_bidirected(dgl.graph(tuple(train), num_nodes=len(x)))

encoder = GCN(x.shape[1], 32, 16, degrees=graph.in_degrees(), variational=True)
model = VGAE(encoder, InnerProduct(), num_nodes=len(x))
optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
uniform = dgl.dataloading.negative_sampler.GlobalUniform(16)
sampler = as_edge_prediction_sampler(NeighborSampler([10, 10]), negative_sampler=uniform)
loader = DataLoader(graph, torch.arange(graph.num_edges()), sampler, batch_size=2048, shuffle=True)
for _ in range(20):
    for input_nodes, positive, negative, blocks in loader:
        optimiser.zero_grad()
        model.loss(blocks, x[input_nodes], positive.edges(), negative.edges()).backward()
        optimiser.step()

z = model.encode([graph, graph], x)  # a whole graph may stand for its blocks
scores = model.decode(z, torch.cat([test, non_edges], dim=1))
auc = roc_auc_score(torch.arange(len(scores)) < test.shape[1], scores.detach())
print(f"test AUC {100 * auc:.1f}")

"""PyTorch Geometric: LinkNeighborLoader on pyg-lib, GCNConv and VGAE."""

import itertools
from pathlib import Path

import pyg_lib  # noqa: F401  (without it PyG samples far more slowly)
import torch
from torch import Tensor, nn
from torch_geometric.data import Data
from torch_geometric.loader import LinkNeighborLoader
from torch_geometric.nn import VGAE, GCNConv

from benchmarks.peers.inputs import DIM, FANOUT, HIDDEN, LR, features, training_edges


class Encoder(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.heads = (
            GCNConv(width, HIDDEN, bias=False),
            GCNConv(HIDDEN, 2 * DIM, bias=False),
        )

    def forward(self, x: Tensor, edge_index: Tensor) -> tuple[Tensor, ...]:
        return self.heads(self.first(x, edge_index).relu(), edge_index).chunk(2, dim=1)


class Pyg:
    negatives = "1 per edge"

    def __init__(self, graph: Path, nodes: Path, batch_size: int, seed: int = 0) -> None:
        torch.manual_seed(seed)
        src, dst, _ = training_edges(graph)
        both_ways = torch.stack([torch.cat([src, dst]), torch.cat([dst, src])])
        self.data = Data(x=features(nodes), edge_index=both_ways)
        self.batch_size = min(batch_size, 2 * len(src))
        loader = LinkNeighborLoader(
            self.data, [FANOUT] * 2, batch_size=self.batch_size,
            neg_sampling_ratio=1.0, shuffle=True, drop_last=True,
        )  # fmt: skip
        self._batches = itertools.chain.from_iterable(itertools.repeat(loader))
        self.model = VGAE(Encoder(self.data.x.shape[1]))
        self._optimiser = torch.optim.Adam(self.model.parameters(), lr=LR)

    def step(self) -> None:
        batch = next(self._batches)
        z = self.model.train().encode(batch.x, batch.edge_index)
        pairs, real = batch.edge_label_index, batch.edge_label > 0
        loss = self.model.recon_loss(z, pairs[:, real], pairs[:, ~real])
        self._optimiser.zero_grad()
        (loss + self.model.kl_loss() / self.data.num_nodes).backward()
        self._optimiser.step()

    @torch.no_grad()
    def embeddings(self) -> Tensor:
        return self.model.eval().encode(self.data.x, self.data.edge_index)

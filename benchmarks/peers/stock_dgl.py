"""DGL's link-prediction recipe: an edge-prediction sampler, its DataLoader and GraphConv."""

import itertools
import os
from pathlib import Path

os.environ["DGLBACKEND"] = "pytorch"

import dgl
import torch
from dgl import dataloading
from dgl.nn import GraphConv
from torch import Tensor, nn
from torch.nn.functional import softplus

from benchmarks.peers.inputs import DIM, FANOUT, HIDDEN, LR, features, training_edges


class StockDgl:
    negatives, sampled_hops = "1 per edge", 2

    def __init__(self, graph: Path, nodes: Path, batch_size: int, seed: int = 0) -> None:
        torch.manual_seed(seed)
        dgl.seed(seed)
        src, dst, count = training_edges(graph)
        both_ways = dgl.graph((torch.cat([src, dst]), torch.cat([dst, src])), num_nodes=count)
        self.graph = dgl.add_self_loop(both_ways)
        self.graph.ndata["x"] = features(nodes)
        if self.sampled_hops == 1:
            propagate = GraphConv(1, 1, weight=False, bias=False)
            self.graph.ndata["x"] = propagate(self.graph, self.graph.ndata["x"])
        sampler = dataloading.as_edge_prediction_sampler(
            dataloading.NeighborSampler([FANOUT] * self.sampled_hops, prefetch_node_feats=["x"]),
            negative_sampler=dataloading.negative_sampler.Uniform(1),
        )
        self.batch_size = min(batch_size, 2 * len(src))
        loader = dataloading.DataLoader(
            self.graph, torch.arange(2 * len(src)), sampler,
            batch_size=self.batch_size, shuffle=True, drop_last=True,
        )  # fmt: skip
        self._batches = itertools.chain.from_iterable(itertools.repeat(loader))
        width = self.graph.ndata["x"].shape[1]
        # One layer serves both heads, so that the peer aggregates once.
        sizes = (width, HIDDEN), (HIDDEN, 2 * DIM)
        self.layers = nn.ModuleList(GraphConv(*size, bias=False) for size in sizes)
        self._optimiser = torch.optim.Adam(self.layers.parameters(), lr=LR)

    def _encode(self, blocks: list, x: Tensor) -> tuple[Tensor, ...]:
        return self.layers[1](blocks[1], self.layers[0](blocks[0], x).relu()).chunk(2, dim=1)

    def step(self) -> None:
        _, positive, negative, blocks = next(self._batches)
        mu, logstd = self._encode(blocks, blocks[0].srcdata["x"])
        logstd = logstd.clamp(max=10)
        z = mu + logstd.exp() * torch.randn_like(mu)
        edges, others = (dgl.ops.u_dot_v(pairs, z, z) for pairs in (positive, negative))
        kl = 0.5 * (mu.square() + (2 * logstd).exp() - 1 - 2 * logstd).sum(1).mean()
        loss = (softplus(-edges).mean() + softplus(others).mean()) / 2 + kl / self.graph.num_nodes()
        self._optimiser.zero_grad()
        loss.backward()
        self._optimiser.step()

    @torch.no_grad()
    def embeddings(self) -> Tensor:
        return self._encode([self.graph] * 2, self.graph.ndata["x"])[0]

    @torch.no_grad()
    def layerwise(self, batch_size: int) -> Tensor:
        """The guide's exact offline inference, of μ alone."""
        head = GraphConv(HIDDEN, DIM, bias=False)
        nodes, h = self.graph.nodes(), self.graph.ndata["x"]
        sampler = dataloading.MultiLayerFullNeighborSampler(1)
        for layer, width in ((self.layers[0], HIDDEN), (head, DIM)):
            result = torch.empty(len(nodes), width)
            for inputs, outputs, blocks in dataloading.DataLoader(
                self.graph, nodes, sampler, batch_size=batch_size
            ):
                part = layer(blocks[0], h[inputs])
                result[outputs[0] : outputs[-1] + 1] = part if layer is head else part.relu()
            h = result
        return h


class PrecomputedDgl(StockDgl):
    """As biggae does with dense features: ÂX is computed once, so one hop is sampled."""

    sampled_hops = 1

    def _encode(self, blocks: list, x: Tensor) -> tuple[Tensor, ...]:
        first = self.layers[0].get_parameter("weight")
        return self.layers[1](blocks[-1], (x @ first).relu()).chunk(2, dim=1)

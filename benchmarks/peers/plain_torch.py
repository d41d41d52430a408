"""biggae's featureless model as one would write it in plain torch, on nn.Embedding(sparse=True)."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.harness import DEVICE
from benchmarks.peers.inputs import FANOUT, training_edges

WIDTH, NEGATIVES, TEMPERATURE = 64, 256, 0.1


class PlainTorch:
    """One sampled hop over a table, the target hidden, and a cosine softmax with a degree prior."""

    negatives = f"{NEGATIVES} shared"

    def __init__(self, graph: Path, nodes: None, batch_size: int, seed: int = 0) -> None:
        torch.manual_seed(seed)
        src, dst, count = training_edges(graph)
        src, dst = src.to(DEVICE), dst.to(DEVICE)
        self.src, order = torch.cat([src, dst]).sort()
        self.dst = torch.cat([dst, src])[order]
        self.degrees = torch.bincount(self.src, minlength=count)
        self.starts = self.degrees.cumsum(0) - self.degrees
        self.scale = (self.degrees + 1).rsqrt()
        self.batch_size = batch_size
        self.table = nn.Embedding(count, WIDTH, sparse=True, device=DEVICE)
        nn.init.normal_(self.table.weight, std=WIDTH**-0.5)
        self._optimiser = torch.optim.Adagrad(self.table.parameters(), lr=0.05)

    def step(self) -> None:
        size = self.batch_size
        edges = torch.randint(len(self.src), (size,), device=DEVICE)
        src, dst, pool = (
            self.src[edges],
            self.dst[edges],
            torch.randint(len(self.degrees), (NEGATIVES,), device=DEVICE),
        )
        nodes, partners = torch.cat([src, dst, pool]), torch.cat([dst, src, -torch.ones_like(pool)])
        degrees = self.degrees[nodes]
        counts = degrees.clamp(max=FANOUT)
        rows = torch.repeat_interleave(counts)
        places = (
            torch.arange(len(rows), device=DEVICE)
            - (counts.cumsum(0) - counts)[rows]
            + torch.rand(len(nodes), device=DEVICE)[rows]
        )
        strides = (degrees / counts)[rows]
        offsets = torch.minimum((places * strides).long(), degrees[rows] - 1)
        neighbours = self.dst[self.starts[nodes][rows] + offsets]
        weights = strides * self.scale[neighbours] * (neighbours != partners[rows])
        h = self.table(nodes) * self.scale[nodes, None]
        z = functional.normalize(h.index_add(0, rows, self.table(neighbours) * weights[:, None]))

        prior = degrees.log1p()
        positive = (z[:size] * z[size : 2 * size]).sum(1).repeat(2) / TEMPERATURE + prior[
            : 2 * size
        ].roll(size)
        rivals = torch.addmm(prior[2 * size :], z[: 2 * size], z[2 * size :].T / TEMPERATURE)
        self._optimiser.zero_grad()
        functional.softplus(rivals.logsumexp(1) - positive).mean().backward()
        self._optimiser.step()

    @torch.no_grad()
    def embeddings(self) -> Tensor:
        h = self.table.weight * self.scale[:, None]
        prior = self.degrees.log1p()[:, None]
        popularity = 0.07**0.5 * (4 + (prior - prior.mean()) / 4)  # as in biggae
        return torch.cat(
            [functional.normalize(h.index_add(0, self.src, h[self.dst])), popularity], 1
        )

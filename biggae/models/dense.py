"""The full-batch reference: the paper's whole Â, and its loss over all N × N pairs.

It shares no aggregation or loss code with the sampled path, so that each is a check on the other.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from biggae.errors import UserError
from biggae.graph import Graph

MAX_NODES = 50_000
BLOCK_SCORES = 1 << 19  # the loss is summed over row blocks that stay in the cache


class DenseReference(nn.Module):
    def __init__(
        self,
        graph: Graph,
        variational: bool = False,
        use_features: bool = True,
        hidden: int = 32,
        dim: int = 16,
        seed: int = 0,
    ) -> None:
        super().__init__()
        n = graph.num_nodes
        if graph.schema.has_etypes:
            raise UserError("the dense reference knows no --directed and no --relation")
        if n > MAX_NODES or graph.schema.bipartite:
            raise UserError(
                f"the dense reference scores all N × N pairs of one side, up to {MAX_NODES:,} "
                f"nodes; {graph.path} has {n:,} on {len(graph.node_types)}. Use `biggae train`"
            )
        train = graph.table("train")
        src, dst = torch.from_numpy(graph.pairs("train"))
        weights = torch.ones(len(src))
        if "weight" in train.column_names:
            weights = torch.tensor(train["weight"].to_numpy())
            weights = (weights / weights.mean()).float()
        loops = torch.arange(n)
        self.rows, self.columns = torch.cat([src, dst, loops]), torch.cat([dst, src, loops])
        self.weights = torch.cat([weights, weights, torch.ones(n)])
        scale = torch.zeros(n).index_add_(0, self.rows, self.weights).rsqrt()
        normalised = scale[self.rows] * self.weights * scale[self.columns]
        self.a_hat = _sparse(self.rows, self.columns, normalised, (n, n))
        self.x = _features(graph) if use_features else None
        self.generator = torch.Generator().manual_seed(seed)
        self.first = self._glorot(n if self.x is None else self.x.shape[1], hidden)
        self.mu = self._glorot(hidden, dim)
        self.logstd = self._glorot(hidden, dim) if variational else None

    def _glorot(self, rows: int, columns: int) -> nn.Parameter:
        weight = nn.init.xavier_uniform_(torch.empty(rows, columns), generator=self.generator)
        return nn.Parameter(weight)

    def encode(self) -> tuple[Tensor, Tensor | None]:
        """μ and, for VGAE, log σ."""
        h = (self.a_hat @ (self.first if self.x is None else self.x @ self.first)).relu()
        logstd = None if self.logstd is None else (self.a_hat @ (h @ self.logstd)).clamp(max=10)
        return self.a_hat @ (h @ self.mu), logstd

    def loss(self, with_value: bool = True) -> Tensor:
        """Without its value only the gradient is right, which is all that training needs."""
        z, logstd = self.encode()
        n, m, kl = len(z), len(self.rows) - len(z), z.new_zeros(())
        if logstd is not None:
            kl = -0.5 / n * (1 + 2 * logstd - z.square() - logstd.exp().square()).sum(1).mean()
            z = z + logstd.exp() * torch.randn(z.shape, generator=self.generator)
        scores = (z.index_select(0, self.rows) * z.index_select(0, self.columns)).sum(dim=1)
        edges = (self.weights * functional.softplus(-scores)).sum() / (2 * m)
        others = _softplus_of_all_pairs(z, with_value) - functional.softplus(scores).sum()
        return edges + others / (2 * (n * n - m)) + kl

    def fit(self, steps: int = 200, lr: float = 0.01) -> Tensor:
        """Train as the paper does, and return the embeddings."""
        optimiser = torch.optim.Adam(self.parameters(), lr=lr)
        for _ in range(steps):
            optimiser.zero_grad()
            self.loss(with_value=False).backward()
            optimiser.step()
        return self.encode()[0].detach()


def _softplus_of_all_pairs(z: Tensor, with_value: bool) -> Tensor:
    """Σᵢⱼ softplus(zᵢ·zⱼ). Its gradient 2σ(ZZᵀ)Z is summed on the way, so no block is kept."""
    fixed = z.detach()
    total, gradient = 0.0, torch.empty_like(fixed)
    size = max(32, BLOCK_SCORES // len(z))
    for rows, into in zip(fixed.split(size), gradient.split(size), strict=True):
        scores = rows @ fixed.T
        if with_value:
            total += float(functional.softplus(scores).sum())
        into.copy_(2 * (scores.sigmoid_() @ fixed))
    return total + ((z - fixed) * gradient).sum()


def _features(graph: Graph) -> Tensor | None:
    x = graph.features(graph.transform) if graph.transform else None
    if x is None or isinstance(x, np.ndarray):
        return None if x is None else torch.tensor(x)
    rows = np.repeat(np.arange(graph.num_nodes), np.diff(x.indptr))
    return _sparse(torch.tensor(rows), torch.tensor(x.indices), torch.tensor(x.data), x.shape)


def _sparse(rows: Tensor, columns: Tensor, values: Tensor, shape: tuple[int, int]) -> Tensor:
    where = torch.stack([rows, columns])
    return torch.sparse_coo_tensor(where, values, shape, check_invariants=True).coalesce()

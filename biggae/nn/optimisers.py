"""Optimisers whose state is a flat dictionary of tensors. A table's cost the rows touched."""

from typing import Protocol

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from biggae.ops.sparse import fetch, take

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8


class Adam:
    """torch's Adam without `torch.optim.Optimizer`, whose first use imports the whole compiler."""

    def __init__(self, parameters: dict[str, nn.Parameter], lr: float) -> None:
        self._parameters, self.lr = parameters, lr
        self.state: dict[str, Tensor] = {}
        for name, parameter in self._parameters.items():
            self.state[f"{name}.mean"] = torch.zeros_like(parameter)
            self.state[f"{name}.square"] = torch.zeros_like(parameter)
            self.state[f"{name}.step"] = parameter.new_zeros(())

    def step(self) -> None:
        used = {name: p for name, p in self._parameters.items() if p.grad is not None}
        parameters: list[Tensor] = list(used.values())
        means, squares, steps = (
            [self.state[f"{name}.{part}"] for name in used] for part in ("mean", "square", "step")
        )
        grads = [parameter.grad for parameter in parameters if parameter.grad is not None]
        with torch.no_grad():
            adam(
                parameters, grads, means, squares, [], steps, fused=True, amsgrad=False,
                beta1=BETA1, beta2=BETA2, lr=self.lr, weight_decay=0, eps=EPSILON, maximize=False,
            )  # fmt: skip
        for parameter in parameters:
            parameter.grad = None


class TableOptimiser(Protocol):
    state: dict[str, Tensor]

    def step(self, rows: Tensor, grads: Tensor, step: int) -> None:
        """Update distinct rows. It may overwrite `grads`."""


class LazyAdam:
    """Adam on the touched rows alone, as `torch.optim.SparseAdam`."""

    def __init__(self, table: Tensor, lr: float) -> None:
        self._table, self._lr = table, lr
        self.state = {
            "table.mean": torch.zeros_like(table),
            "table.square": torch.zeros_like(table),
        }

    def step(self, rows: Tensor, grads: Tensor, step: int) -> None:
        means, squares = self.state.values()
        mean = fetch(means, rows).lerp_(grads, 1 - BETA1)
        square = fetch(squares, rows).lerp_(grads.square_(), 1 - BETA2)
        means.index_copy_(0, rows, mean)
        squares.index_copy_(0, rows, square)
        size = self._lr * (1 - BETA2**step) ** 0.5 / (1 - BETA1**step)
        updated = fetch(self._table, rows).addcdiv_(mean, square.sqrt_().add_(EPSILON), value=-size)
        self._table.index_copy_(0, rows, updated)


class RowAdagrad:
    """Adagrad with one accumulator per row, so that its state is a sliver of the table."""

    def __init__(self, table: Tensor, lr: float, batch_size: int) -> None:
        self._table, self._lr = table, lr
        # Keeps a row that a batch barely grazes from taking a whole first step.
        self._floor = 1e-3 / (2 * batch_size) ** 2
        self.state = {"table.square": table.new_zeros(len(table))}

    def step(self, rows: Tensor, grads: Tensor, step: int) -> None:
        squares = self.state["table.square"]
        total = torch.linalg.vector_norm(grads, dim=1).square_().add_(take(squares, rows))
        squares.scatter_(0, rows, total)
        rates = total.add_(self._floor).rsqrt_()[:, None]
        updated = fetch(self._table, rows).addcmul_(grads, rates, value=-self._lr)
        self._table.index_copy_(0, rows, updated)

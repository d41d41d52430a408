"""Optimisers whose state is a flat dictionary of tensors. The table's update only touched rows."""

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from biggae.kernels import ROWS_AT_ONCE, Csr, by_threads, fetch, formula, take, updates
from biggae.kernels.compiled import arrays, compiles, triton_for
from biggae.kernels.padding import full_rows
from biggae.kernels.updates import BETA1, BETA2, EPSILON

LOG_BETA1, LOG_BETA2 = math.log(BETA1), math.log(BETA2)


class Adam:
    """torch's Adam without `torch.optim.Optimizer`, whose first use imports the whole compiler."""

    def __init__(
        self,
        parameters: dict[str, nn.Parameter],
        lr_of: Callable[[str], float],
        decay_of: Callable[[str], float] = lambda _: 0.0,
    ) -> None:
        """These give a parameter's rate and weight decay from its name, at each step."""
        self._parameters = parameters
        self._group_of = lambda name: (lr_of(name), decay_of(name))
        self.state: dict[str, Tensor] = {}
        for name, parameter in self._parameters.items():
            self.state[f"{name}.mean"] = torch.zeros_like(parameter)
            self.state[f"{name}.square"] = torch.zeros_like(parameter)
            self.state[f"{name}.step"] = parameter.new_zeros(())

    def step(self) -> None:
        used = {name: p for name, p in self._parameters.items() if p.grad is not None}
        for group in set(map(self._group_of, used)):
            self._update({n: p for n, p in used.items() if self._group_of(n) == group}, *group)

    def _update(self, used: dict[str, nn.Parameter], lr: float, decay: float) -> None:
        parameters: list[Tensor] = list(used.values())
        means, squares, steps = (
            [self.state[f"{name}.{part}"] for name in used] for part in ("mean", "square", "step")
        )
        grads = [parameter.grad for parameter in parameters if parameter.grad is not None]
        with torch.no_grad():
            adam(
                parameters, grads, means, squares, [], steps, fused=True, amsgrad=False,
                beta1=BETA1, beta2=BETA2, lr=lr, weight_decay=decay, eps=EPSILON, maximize=False,
            )  # fmt: skip
        for parameter in parameters:
            parameter.grad = None


class RowGradient(NamedTuple):
    """The gradient of some rows of a table, as a product that is yet to be made.

    The rows are distinct, but for those whose row of a padded matrix is empty.
    """

    rows: Tensor
    matrix: Csr
    dense: Tensor

    def made(self) -> tuple[Tensor, Tensor]:
        """The rows and their gradients. Padding repeats others, so it writes what they write."""
        grads = self.matrix @ self.dense
        if not self.matrix.padded_width:
            return self.rows, grads
        full = full_rows(range(len(grads)), self.matrix.offsets)
        return take(self.rows, full), take(grads, full)

    def apply(self, kernel: Callable[..., None], state: list[Tensor], *rates: float) -> None:
        entries = self.matrix.in_parts()
        (rows, dense, *states) = arrays(self.rows, self.dense, *state)

        def update(at: slice) -> None:
            (spare,) = arrays(torch.empty(dense.shape[1]))
            kernel(entries(at), rows[at], dense, spare, *states, *rates)

        by_threads(update, len(rows), 4 * ROWS_AT_ONCE)


class TableOptimiser(Protocol):
    state: dict[str, Tensor]

    def step(self, gradient: RowGradient, step: int | Tensor) -> None: ...


class LazyAdam:
    """Adam on the touched rows alone, as `torch.optim.SparseAdam`."""

    def __init__(self, table: Tensor, lr: float) -> None:
        self._table, self._lr = table, lr
        mean = torch.zeros_like(table, dtype=torch.float32)
        self.state = {"table.mean": mean, "table.square": torch.zeros_like(mean)}

    def step(self, gradient: RowGradient, step: int | Tensor) -> None:
        (means, squares), table = self.state.values(), self._table
        step = step if isinstance(step, Tensor) else torch.full((), step, device=table.device)
        size = _adam_size(step.view(1), self._lr)
        if compiles(table):
            gradient.apply(updates.adam, [table, means, squares], float(size))
            return
        if gpu := triton_for(table):
            gpu.adam(*gradient, table, means, squares, size)
            return
        rows, grads = gradient.made()
        mean = fetch(means, rows).lerp_(grads, 1 - BETA1)
        square = fetch(squares, rows).lerp_(grads.square_(), 1 - BETA2)
        means.index_copy_(0, rows, mean)
        squares.index_copy_(0, rows, square)
        updated = fetch(table, rows).addcdiv_(mean.mul_(-size), square.sqrt_().add_(EPSILON))
        table.index_copy_(0, rows, updated.to(table.dtype))


@formula(torch.float32)
def _adam_size(step: Tensor, lr: float) -> Tensor:
    return lr * (1 - (step * LOG_BETA2).exp()).sqrt() / (1 - (step * LOG_BETA1).exp())


class RowAdagrad:
    """Adagrad with one accumulator per row, so that its state is a sliver of the table."""

    def __init__(self, table: Tensor, lr: float, floor: float) -> None:
        """`floor` is added to each row's accumulator."""
        self._table, self._lr, self._floor = table, lr, floor
        self.state = {"table.square": table.new_zeros(len(table), dtype=torch.float32)}

    def step(self, gradient: RowGradient, step: int | Tensor) -> None:
        squares, table = self.state["table.square"], self._table
        if compiles(table):
            gradient.apply(updates.adagrad, [table, squares], float(self._lr), self._floor)
            return
        if gpu := triton_for(table):
            gpu.adagrad(*gradient, table, squares, float(self._lr), self._floor)
            return
        rows, grads = gradient.made()
        total = torch.linalg.vector_norm(grads, dim=1).square_().add_(take(squares, rows))
        squares.scatter_(0, rows, total)
        rates = total.add_(self._floor).rsqrt_()[:, None]
        updated = fetch(table, rows).addcmul_(grads, rates, value=-self._lr)
        table.index_copy_(0, rows, updated.to(table.dtype))

"""A table's start: noise, propagated until neighbours agree."""

from collections.abc import Iterator

import torch
from torch import Tensor

from biggae.ops.kernels import TINY_NORM
from biggae.ops.memory import large_matrix
from biggae.ops.propagation import Span, WholeGraph

MAX_SKEW = 3.0  # the largest variance of a direction over the mean, before whitening is worth it


def smooth(table: Tensor, graph: WholeGraph, lazy: bool) -> Iterator[Tensor]:
    """Yield the table after each further propagation, with rows of unit length. It is overwritten.

    Propagation alone would turn all rows one way. Whitening keeps the directions in use.
    A `lazy` walk stays put half the time; between two sides a plain one would oscillate.
    """
    operators = [(rows, Span(graph, rows).aggregate) for rows in graph.spans]
    spare = large_matrix(*table.shape)
    while True:
        whitening = _whitening(table)
        for rows, propagate in operators:
            part = propagate(table).add_(table[rows]) if lazy else propagate(table)
            part = part if whitening is None else part @ whitening
            norms = torch.linalg.vector_norm(part, dim=1, keepdim=True).clamp_(min=TINY_NORM)
            torch.mul(part, norms.reciprocal_(), out=spare[rows])
        table, spare = spare, table
        yield table


def _whitening(table: Tensor) -> Tensor | None:
    sample = table[:: 1 + len(table) // 20_000].contiguous()
    variances, directions = torch.linalg.eigh((sample.T @ sample).double())
    if variances[-1] <= MAX_SKEW * variances.mean():
        return None
    scales = (variances / variances[-1]).clamp(min=1e-4).rsqrt()
    return (directions * scales @ directions.T).float()

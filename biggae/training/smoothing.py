"""A table's start: noise, propagated until neighbours agree."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from biggae.kernels import Csr, WholeGraph, dense_product, spare_like, take, unit
from biggae.training.table import Table

MAX_SKEW = 3.0  # the largest variance of a direction over the mean, before whitening is worth it
KEPT_EDGES = 1 << 23  # a larger Â is worked out again each round


def smooth(table: Table, graph: WholeGraph, lazy: bool) -> Iterator[Table]:
    """Yield the table after each further propagation, with rows of unit length. It is overwritten.

    Propagation alone would turn all rows one way. Whitening keeps the directions in use.
    A `lazy` walk stays put half the time; between two node types a plain one would oscillate.
    """

    def operator(start: int, stop: int) -> Csr:
        chunk = graph.chunk(slice(start, stop))
        entries = chunk.plus_identity(lazy)
        if chunk.segments:  # a row per node, whatever the etypes
            return replace(entries, offsets=take(entries.offsets, chunk.segments.offsets))
        return entries

    operators = cache(operator) if len(graph.a_hat.indices) <= KEPT_EDGES else operator
    rows, first = table.rows, table.shard.start
    spare = spare_like(rows, graph.scratch) if rows.device.type == "cpu" else torch.empty_like(rows)
    while True:
        whitening = _whitening(table)
        with table.shared():
            for chunk in graph.chunks_of(table.shard):
                entries = operators(chunk.start, chunk.stop)
                into = spare[chunk.start - first : chunk.stop - first]
                if whitening is not None:
                    into.copy_(unit(dense_product(table.product(entries), whitening)))
                elif table.ranks.world > 1:
                    into.copy_(unit(table.product(entries)))
                else:
                    entries.times(table.rows, into, factors=entries.values.new_empty(len(into)))
        table, spare = replace(table, rows=spare), table.rows
        yield table


def _whitening(table: Table) -> Tensor | None:
    stride = 1 + table.num_nodes // 20_000
    sample = table.rows[-table.shard.start % stride :: stride].float().cpu().contiguous()
    products = torch.stack(table.ranks.gather(sample.T @ sample)).double().sum(dim=0)
    variances, directions = torch.linalg.eigh(products)
    if variances[-1] <= MAX_SKEW * variances.mean():
        return None
    scales = (variances / variances[-1]).clamp(min=1e-4).rsqrt()
    return (directions * scales @ directions.T).float().to(table.rows.device)

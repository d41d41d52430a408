"""A table's start: noise, propagated until neighbours agree."""

import numpy as np
import torch
from torch import Tensor

from biggae.graph import Schema
from biggae.graph import mix as hashed
from biggae.kernels import WholeGraph, in_threads, large_matrix, plain_relaxed, relax, take, unit
from biggae.kernels.compiled import compiles
from biggae.kernels.functional import TILE_ROWS
from biggae.training.table import Table

PHASES, OVERSHOOT = 4, 1.5
MAX_SKEW = 3.0  # the largest variance of a direction over the mean, before whitening is worth it


class Smoother:
    """Each round moves T to unit(ÂT) and somewhat beyond, in place, a quarter of the nodes at once.

    A phase reads what those before it wrote. That is successive over-relaxation: it needs about a
    quarter of the rounds, and does not oscillate between two node types. Phases go by a hash, since
    a pattern in the ids could put all neighbours in one.
    """

    def __init__(self, table: Table, graph: WholeGraph, schema: Schema) -> None:
        self._table, self._a_hat, rows = table, graph.a_hat, table.rows
        count = count_phases(schema)
        self._share = OVERSHOOT if count > 1 else 1.0
        self._phases: list[list[Tensor]] = [[] for _ in range(count)]
        for chunk in graph.chunks_of(table.shard):
            nodes = np.arange(chunk.start, chunk.stop)
            phases = hashed(nodes.view(np.uint64)) % np.uint64(count)
            for phase, chunks in enumerate(self._phases):
                if (chosen := nodes[phases == phase]).size:
                    chunks.append(torch.from_numpy(chosen).to(rows.device))
        height = max(sum(map(len, chunks)) for chunks in self._phases)
        self._moved = large_matrix(height, rows.shape[1], rows.device, rows.dtype)

    def round(self) -> None:
        """All ranks do this together."""
        rows, matrix = self._table.rows, whitening(self._table)
        if matrix is not None:
            mix(rows, rows, 1, matrix)
        for chunks in self._phases:
            self._phase(chunks)

    def _phase(self, chunks: list[Tensor]) -> None:
        table, rows, first = self._table, self._table.rows, self._table.shard.start
        whole = table.ranks.world == 1 and compiles(rows)
        sizes = list(map(len, chunks))
        work = list(zip(chunks, self._moved[: sum(sizes)].split(sizes), strict=True))

        def move(at: slice) -> None:
            for nodes, into in work[at]:
                if whole:
                    relax(self._a_hat, nodes, rows, self._share, into)
                else:
                    own = take(rows, nodes - first)
                    into.copy_(plain_relaxed(self._a_hat, nodes, own, table.product, self._share))

        def write(at: slice) -> None:
            for nodes, moved in work[at]:
                rows.index_copy_(0, nodes - first, moved)

        with table.shared():  # whose exchanges must come from one thread
            in_threads(move, len(work), 1 if whole else max(1, len(work)))
        in_threads(write, len(work), 1)


def count_phases(schema: Schema) -> int:
    """A relation often joins nodes that are unlike. Within one node type, only plain rounds, of all
    nodes at once, keep the directions that tell those apart.
    """
    return 1 if schema.relations and not schema.bipartite else PHASES


def mix(rows: Tensor, others: Tensor, share: float, matrix: Tensor | None) -> None:
    """Move each row this share of the way to unit(other·matrix), and give it unit length."""

    def move(at: slice) -> None:
        aim = others[at].float() if matrix is None else unit(others[at].float() @ matrix)
        rows[at] = aim if share == 1 else unit(rows[at].float().lerp(aim, share))

    in_threads(move, len(rows), TILE_ROWS)


def whitening(table: Table) -> Tensor | None:
    """Propagation alone would turn all rows one way. This matrix keeps the directions in use."""
    stride, rows = 1 + table.num_nodes // 20_000, table.rows
    sample = rows[-table.shard.start % stride :: stride].float().cpu().contiguous()
    products = torch.stack(table.ranks.gather(sample.T @ sample)).double().sum(dim=0)
    variances, directions = torch.linalg.eigh(products)
    if variances[-1] <= MAX_SKEW * variances.mean():
        return None
    scales = (variances / variances[-1]).clamp(min=1e-4).rsqrt()
    return (directions * scales @ directions.T).float().to(rows.device)

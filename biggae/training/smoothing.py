"""A table's start: noise, propagated until neighbours agree."""

import torch
from torch import Tensor

from biggae.kernels import WholeGraph, in_threads, large_matrix, plain_relaxed, relax, unit
from biggae.kernels.compiled import compiles
from biggae.kernels.functional import TILE_ROWS
from biggae.training.table import Table

PHASES, OVERSHOOT = 4, 1.5
MAX_SKEW = 3.0  # the largest variance of a direction over the mean, before whitening is worth it


class Smoother:
    """Each round moves T to unit(ÂT) and somewhat beyond, in place, every fourth node at a time.

    A phase reads what those before it wrote. That is successive over-relaxation: it needs about a
    quarter of the rounds, and does not oscillate between two node types.

    A relation often joins nodes that are unlike. Only plain rounds, of all nodes at once, keep the
    directions that tell those apart.
    """

    def __init__(self, table: Table, graph: WholeGraph, relations: bool) -> None:
        self._table, self._a_hat, rows = table, graph.a_hat, table.rows
        self._chunks = graph.chunks_of(table.shard)
        self._phases, self._share = (1, 1.0) if relations else (PHASES, OVERSHOOT)
        height = -(-len(rows) // self._phases)
        self._moved = large_matrix(height, rows.shape[1], rows.device, rows.dtype)

    def round(self) -> None:
        """All ranks do this together."""
        for phase in range(self._phases):
            self._phase(phase)
        _whiten(self._table)

    def _phase(self, phase: int) -> None:
        table, first, phases = self._table, self._table.shard.start, self._phases
        rows = table.rows[(phase - first) % phases :: phases]
        whole = table.ranks.world == 1 and compiles(rows)

        def move(chunks: slice) -> None:
            for chunk in self._chunks[chunks]:
                nodes = range(chunk.start + (phase - chunk.start) % phases, chunk.stop, phases)
                at = slice(place := (nodes.start - first) // phases, place + len(nodes))
                if nodes and whole:
                    relax(self._a_hat, nodes, table.rows, self._share, self._moved[at])
                elif nodes:
                    moved = plain_relaxed(self._a_hat, nodes, rows[at], table.product, self._share)
                    self._moved[at] = moved

        with table.shared():  # whose exchanges must come from one thread
            in_threads(move, len(self._chunks), 1 if whole else max(1, len(self._chunks)))
        in_threads(lambda at: rows[at].copy_(self._moved[at]), len(rows), 16 * TILE_ROWS)


def mix(rows: Tensor, others: Tensor, share: float) -> None:
    """Move each row this share of the way to the other, and give it unit length."""

    def move(at: slice) -> None:
        rows[at] = unit(rows[at].float().lerp(others[at].float(), share))

    in_threads(move, len(rows), TILE_ROWS)


def _whiten(table: Table) -> None:
    """Propagation alone would turn all rows one way. This keeps the directions in use."""
    stride, rows = 1 + table.num_nodes // 20_000, table.rows
    sample = rows[-table.shard.start % stride :: stride].float().cpu().contiguous()
    products = torch.stack(table.ranks.gather(sample.T @ sample)).double().sum(dim=0)
    variances, directions = torch.linalg.eigh(products)
    if variances[-1] > MAX_SKEW * variances.mean():
        scales = (variances / variances[-1]).clamp(min=1e-4).rsqrt()
        matrix: Tensor = (directions * scales @ directions.T).float().to(rows.device)
        in_threads(lambda at: rows[at].copy_(unit(rows[at].float() @ matrix)), len(rows), TILE_ROWS)

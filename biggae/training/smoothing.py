"""A table's start: noise, propagated until neighbours agree."""

import numpy as np
import torch
from torch import Tensor

from biggae.graph import Schema
from biggae.graph import mix as hashed
from biggae.kernels import (
    AHat,
    chunks_by_edges,
    fetch,
    in_tiles,
    large_matrix,
    move,
    offsets_of,
    product,
    put,
)
from biggae.kernels.compiled import compiles, triton_for
from biggae.kernels.relaxation import move_towards, relax
from biggae.training.table import Table

PHASES, OVERSHOOT = 4, 1.5
MAX_SKEW = 3.0  # the largest variance of a direction over the mean, before whitening is worth it


class Smoother:
    """Each round moves T to unit(ÂT) and somewhat beyond, in place, a quarter of the nodes at once.

    A phase reads what those before it wrote. That is successive over-relaxation: it needs about a
    quarter of the rounds, and does not oscillate between two node types. Phases go by a hash, since
    a pattern in the ids could put all neighbours in one.
    """

    def __init__(self, table: Table, a_hat: AHat, schema: Schema) -> None:
        self._table, self._a_hat, rows = table, a_hat, table.rows
        count, own = count_phases(schema), table.shard.nodes().numpy()
        self._share = OVERSHOOT if count > 1 else 1.0
        phases = hashed(own.view(np.uint64)) % np.uint64(count)
        self._phases = [torch.from_numpy(own[phases == n]).to(a_hat.device) for n in range(count)]
        height = max(map(len, self._phases))
        self._moved = large_matrix(height, rows.shape[1], rows.device, rows.dtype)

    def round(self) -> None:
        """All ranks do this together."""
        rows, matrix = self._table.rows, whitening(self._table)
        if matrix is not None:
            mix(rows, rows, 1, matrix)
        for nodes in self._phases:
            self._phase(nodes)

    def _phase(self, nodes: Tensor) -> None:
        table, a_hat, moved = self._table, self._a_hat, self._moved[: len(nodes)]
        own = table.shard.rows_of(nodes).to(moved.device)
        with table.shared():
            if table.shards is not None and compiles(table.rows):
                relax(a_hat, nodes, table.shards, self._share, moved)
            else:
                for at in chunks_by_edges(a_hat, offsets_of(a_hat.degrees(nodes)).cpu().numpy()):
                    matrix = move(a_hat.rows(nodes[at]).by_node, moved.device)
                    if table.shards is not None and (gpu := triton_for(moved)):
                        gpu.relax(matrix, table.rows, self._share, moved[at])
                    else:
                        sums = table.product(matrix)
                        move_towards(fetch(table.rows, own[at]), sums, self._share, moved[at])
        put(table.rows, own, moved)


def count_phases(schema: Schema) -> int:
    """A relation often joins nodes that are unlike. Within one node type, only plain rounds, of all
    nodes at once, keep the directions that tell those apart.
    """
    return 1 if schema.relations and not schema.node_types[1:] else PHASES


def mix(rows: Tensor, others: Tensor, share: float, matrix: Tensor | None) -> None:
    """Move each row this share of the way to unit(other·matrix), and give it unit length."""

    def mix_tile(at: slice) -> None:
        aims = others[at].float() if matrix is None else product(others[at].float(), matrix)
        move_towards(rows[at], aims, share, rows[at])

    in_tiles(mix_tile, len(rows), rows)


def whitening(table: Table) -> Tensor | None:
    """Propagation alone would turn all rows one way. This matrix keeps the directions in use."""
    rows, shard = table.rows, table.shard
    nodes = torch.arange(0, table.num_nodes, 1 + table.num_nodes // 20_000)
    sample = fetch(rows, shard.rows_of(nodes[shard.holds(nodes)]).to(rows.device))
    products = torch.stack(table.ranks.gather(product(sample.T, sample).cpu())).double().sum(dim=0)
    variances, directions = torch.linalg.eigh(products)
    if variances[-1] <= MAX_SKEW * variances.mean():
        return None
    scales = (variances / variances[-1]).clamp(min=1e-4).rsqrt()
    return (directions * scales @ directions.T).float().to(rows.device)

"""The paper's first layer on precomputed features, from the gather to the sum over neighbours.

A few entries' features are gathered at a time, and the next are fetched while these are multiplied.
Of the hidden layer only the signs are kept for the gradient, as bits.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import Function
from torch.nn.functional import pad

from biggae.kernels.compiled import Array, arrays, compiled, inlined
from biggae.kernels.functional import product_type, summed
from biggae.kernels.lanes import LANES, load, positive, prefetch_row, relu, scale_into, store, where
from biggae.kernels.registers import BLOCK_ROWS, block_product, paired
from biggae.kernels.rows import AHEAD, Entries
from biggae.kernels.sparse import Csr
from biggae.kernels.threads import in_threads

ROWS_AT_ONCE, ENTRIES_AT_ONCE = 1024, 96


def rectified_sums(matrix: Csr, x: Tensor, weight: Tensor) -> Tensor:
    """`dense(matrix) @ relu(x @ weight)`, on the host. It reads only the rows that it needs."""
    return _RectifiedSums.apply(weight, matrix, x)


class _RectifiedSums(Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, matrix: Csr, x: Tensor) -> Tensor:
        dtype, count = product_type(), len(matrix.columns)
        result, panels = torch.empty(matrix.height, weight.shape[1]), _panels(weight, dtype)
        ctx.entries, ctx.per_word, ctx.shape = matrix.in_parts(), 4 // dtype.itemsize, weight.shape
        ctx.kept = *arrays(x), np.empty(count, np.int32), np.empty((count, len(panels)), np.uint32)

        def tile(at: slice) -> None:
            rows = torch.zeros(BLOCK_ROWS, panels.shape[1])
            given = arrays(panels, rows.view(dtype), rows, result[at])
            _sum_rectified(ctx.entries(at), *ctx.kept, *given)

        in_threads(tile, matrix.height, ROWS_AT_ONCE)
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (grad,), (inputs, width), depth = arrays(grads[0]), ctx.shape, ENTRIES_AT_ONCE

        def tile(at: slice) -> Tensor:
            of_weight, rows = torch.zeros(inputs, width), torch.empty(depth, inputs)
            room = arrays(rows, torch.empty(depth, LANES), of_weight)
            _sum_gradient(ctx.entries(at), *ctx.kept, grad[at], *room, ctx.per_word)
            return of_weight

        return summed(in_threads(tile, len(grad), ROWS_AT_ONCE)), None, None


def _panels(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """As `block_product` takes them, for each LANES columns."""
    per_word = 4 // dtype.itemsize
    whole = pad(weight, (0, -weight.shape[1] % LANES, 0, -len(weight) % per_word)).to(dtype)
    grouped = whole.view(len(whole) // per_word, per_word, -1, LANES).permute(2, 0, 3, 1)
    return grouped.contiguous().flatten(2).view(torch.float32)


@compiled
def _sum_rectified(
    matrix: Entries,
    x: Array,
    entry_rows: Array,
    active: Array,
    panels: Array,
    gathered: Array,
    words: Array,
    into: Array,
) -> None:
    """`words` is `gathered`, seen as float32."""
    offsets, nodes, values = matrix
    last = offsets[-1] - 1
    for row in range(len(into)):
        entry_rows[offsets[row] : offsets[row + 1]] = row
        into[row] = 0
    for first in range(offsets[0], offsets[-1], BLOCK_ROWS):
        for place in range(BLOCK_ROWS):
            prefetch_row(x, nodes[min(first + place + 2 * AHEAD, len(nodes) - 1)])
            scale_into(gathered[place], x[nodes[min(first + place, last)]], np.float32(1))
        for number, panel in enumerate(panels):
            block = block_product(words, 0, panel, gathered.itemsize == 2)
            for entry, h in enumerate(block, first):
                if entry <= last:
                    sums, at = into[np.uint32(entry_rows[np.uint64(entry)])], number * LANES
                    active[np.uint64(entry), number] = positive(h)
                    store(sums, at, load(sums, at) + relu(h) * values[np.uint64(entry)])


@compiled
def _sum_gradient(
    matrix: Entries,
    x: Array,
    entry_rows: Array,
    active: Array,
    grad: Array,
    gathered: Array,
    panel: Array,
    into: Array,
    per_word: int,
) -> None:
    offsets, nodes, values = matrix
    last, step = offsets[-1] - 1, len(panel) * per_word
    fetches = 1 + step * BLOCK_ROWS // (len(into) * active.shape[1])  # for each block
    for first in range(offsets[0], offsets[-1], step):
        count = min(step, offsets[-1] - first)
        for place in range(0, count, 2):
            one, two = x[nodes[first + place]], x[nodes[min(first + place + 1, last)]]
            for at in range(0, len(one), LANES):
                _store_two(gathered, place, at, load(one, at), load(two, at), per_word)
        part, coming = gathered[: -(-count // per_word)].T, first + step
        for number in range(active.shape[1]):
            at = number * LANES
            for place in range(0, count, 2):
                a, b = np.uint64(first + place), np.uint64(min(first + place + 1, last))
                of_a = load(grad[np.uint32(entry_rows[a])], at) * values[a]
                of_b = load(grad[np.uint32(entry_rows[b])], at) * (values[b] * (a != b))
                of_a, of_b = where(active[a, number], of_a), where(active[b, number], of_b)
                _store_two(panel, place, 0, of_a, of_b, per_word)
            for top in range(0, len(into), BLOCK_ROWS):
                for entry in range(coming, min(coming + fetches, first + 2 * step, last)):
                    prefetch_row(x, nodes[entry])
                coming += fetches
                for row, sums in enumerate(block_product(part, top, panel, per_word == 2), top):
                    if row < len(into):
                        store(into[row], at, load(into[row], at) + sums)


@inlined
def _store_two(matrix: Array, row: int, at: int, first: Any, second: Any, per_word: int) -> None:
    if per_word == 2:
        store(matrix[np.uint64(row >> 1)], at, paired(first, second))
    else:
        store(matrix[np.uint64(row)], at, first)
        store(matrix[np.uint64(row + 1)], at, second)

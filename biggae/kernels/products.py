"""Products of thin float32 matrices. On AMD's processors torch's own reach half of this rate."""

import platform

import numpy as np
import torch
from torch import Tensor

from biggae.kernels.compiled import Array, compiled, compiles
from biggae.kernels.lanes import LANES, filled, load, store
from biggae.kernels.registers import BLOCK_ROWS, block_product
from biggae.kernels.threads import in_threads

PANEL_ROWS, ROWS_AT_ONCE = 128, 2048  # which stay in the first and the second cache
LEAST_ROWS = 32  # to pay for copying the panels
_X86 = platform.machine() in ("x86_64", "AMD64")  # on ARM torch has other libraries


def product(first: Tensor, second: Tensor, result: Tensor | None = None) -> Tensor:
    """`first @ second`, with no gradient. Either may be a transposed view.

    A float32 `result` may have room for the first rows alone, if the others are padding.
    """
    usual = _X86 and compiles(first) and first.dtype == second.dtype == torch.float32
    if not (usual and len(first) >= LEAST_ROWS and len(second)):
        found = first.detach() @ second.detach()
        return found if result is None else result.copy_(found[: len(result)])
    result = torch.empty(len(first), second.shape[1]) if result is None else result
    rows, columns, into = (tensor.detach().numpy() for tensor in (first, second, result))

    def multiply(at: slice) -> None:
        panel = torch.empty(PANEL_ROWS, LANES).numpy()  # unlike numpy's, it starts at a cache line
        _multiply(rows[at], columns, into[at], panel)

    in_threads(multiply, len(rows), ROWS_AT_ONCE)
    return result


@compiled
def _multiply(first: Array, second: Array, into: Array, panel: Array) -> None:
    """Each sum is made in one order, whatever other rows there are."""
    for start in range(0, len(second), PANEL_ROWS):
        left = first[:, start : start + PANEL_ROWS]
        for at in range(0, second.shape[1], LANES):
            for row in range(left.shape[1]):
                store(panel[row], 0, filled(0))
                for column in range(np.uint64(min(LANES, second.shape[1] - at))):
                    panel[row, column] = second[start + row, np.uint64(at) + column]
            for top in range(0, len(left), BLOCK_ROWS):
                for row, sums in enumerate(block_product(left, top, panel, False), top):
                    if row < len(into):
                        store(into[row], at, load(into[row], at) + sums if start else sums)

"""Starting a kernel, of which each program takes some consecutive items."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

# The interpreter takes milliseconds for a program, whatever its size.
SPAN = 64 if triton.knobs.runtime.interpret else 1
NUMBERS_AT_ONCE = 512  # in a program's rows


def launch(kernel: Any, like: Tensor, at_once: int, *given: Any, **constants: Any) -> None:
    """With an item for each row of `like`. The kernel is also given `count` and `AT_ONCE`."""
    if count := len(like):
        constants |= {"count": count, "AT_ONCE": at_once * SPAN}
        with torch.cuda.device_of(like):  # Triton goes by the current device, not its arguments'
            start(kernel, triton.cdiv(count, at_once * SPAN), given, constants)


def launch_on_rows(kernel: Any, like: Tensor, width: int, *given: Any) -> None:
    """For a kernel that holds whole rows. It is also given `width` and `WIDTH`."""
    block = triton.next_power_of_2(width)
    at_once = max(1, min(32, NUMBERS_AT_ONCE // block))
    launch(kernel, like, at_once, *given, width=width, WIDTH=block)


def start(kernel: Any, programs: int, given: tuple, named: dict[str, Any]) -> None:
    kernel[(programs,)](*given, **named, enable_fp_fusion=True)


@triton.jit
def items(count, AT_ONCE: tl.constexpr):
    """This program's, and which of them there are."""
    at = tl.program_id(0).to(tl.int64) * AT_ONCE + tl.arange(0, AT_ONCE)
    return at, at < count


@triton.jit
def load_rows(matrix, rows, wanted, width, WIDTH: tl.constexpr):
    """As float32, and 0 where a row is not wanted."""
    columns = tl.arange(0, WIDTH)[None, :]
    cells = matrix + rows[:, None] * width + columns
    return tl.load(cells, wanted[:, None] & (columns < width), 0.0).to(tl.float32)


@triton.jit
def store_rows(matrix, rows, wanted, values, width, WIDTH: tl.constexpr):
    columns = tl.arange(0, WIDTH)[None, :]
    tl.debug_barrier()  # in a small block, other warps may still be reading what this one replaces
    tl.store(matrix + rows[:, None] * width + columns, values, wanted[:, None] & (columns < width))

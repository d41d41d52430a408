"""Elementwise work that is written once: it runs as plain torch, or as one Triton kernel.

A formula has no gradient. It may use operators (`//` and `%` on what is not negative), `len`, tests
for None, loops over a `range`, numeric constants, helpers that keep to the same rules, and the
functions that `gpu/formulas.py` lists.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from biggae.kernels.compiled import triton_for

Formula = Callable[..., Any]


def formula(*dtypes: torch.dtype, each: int = 1) -> Callable[[Formula], Formula]:
    """It sees one element of `each` of its first arguments, which are vectors or ranges from 0.

    The others are numbers, None, or tensors to look into. Its results have these `dtypes`.
    """

    def decorate(function: Formula) -> Formula:
        @wraps(function)
        def call(*given: Any) -> Any:
            like = next(value for value in given if isinstance(value, Tensor))
            if gpu := triton_for(like):
                return gpu.evaluate(function, given[:each], given[each:], dtypes, like)
            vectors = [
                torch.arange(len(value), device=like.device) if isinstance(value, range) else value
                for value in given[:each]
            ]
            return function(*vectors, *given[each:])

        return call

    return decorate


def take(values: Tensor, positions: Tensor) -> Tensor:
    return values.index_select(0, positions)


def only(value: Tensor) -> Tensor:
    """The number in a tensor without dimensions, which the host must not wait for."""
    return value

"""A formula as a Triton kernel: its own source, with other meanings for the names in it."""

from functools import cache
from types import FunctionType
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from biggae.kernels.formulas import Formula, only, take
from biggae.kernels.gpu.launch import items, launch
from biggae.kernels.searching import (
    first_from,
    halving,
    halving_by_etype,
    how_many_below,
    last_up_to,
)

# A tensor that a formula looks into is a pair: its address and its length.


@triton.jit
def _length(values):
    return values[1]


@triton.jit
def _take(values, positions):
    return tl.load(values[0] + positions)


@triton.jit
def _only(value):
    return tl.load(value[0])


@triton.jit
def _log1p(x):
    return tl.log(x + 1.0)


@triton.jit
def searchsorted(values, wanted):
    low, size = tl.zeros(wanted.shape, tl.int64), tl.zeros((), tl.int64) + values[1]
    while size > 1:
        half = size >> 1
        low += tl.where(tl.load(values[0] + low + half - 1) < wanted, half, 0)
        size -= half
    return low + tl.where(tl.load(values[0] + low, low < values[1], wanted) < wanted, 1, 0)


@triton.jit
def _clamp_min(x, least):
    return tl.maximum(x, least)


@triton.jit
def _clamp_max(x, most):
    return tl.minimum(x, most)


@triton.jit
def _where(condition, x, y):
    return tl.where(condition, x, y)


MEANINGS = {
    take: _take,
    only: _only,
    torch.searchsorted: searchsorted,
    how_many_below: searchsorted,
    torch.where: _where,
    torch.clamp_min: _clamp_min,
    torch.clamp_max: _clamp_max,
    torch.log1p: _log1p,
}


@cache
def translated(function: Any) -> Any:
    if function in MEANINGS:
        return MEANINGS[function]
    function = {last_up_to: halving, first_from: halving_by_etype}.get(function, function)
    names = {"__name__": function.__module__, "tl": tl, "len": _length}
    names |= dict.fromkeys(["Tensor", "Any"], tl.tensor)  # Triton reads annotations too
    for name in function.__globals__.keys() & function.__code__.co_names:
        value = function.__globals__[name]
        names[name] = translated(value) if callable(value) else tl.constexpr(value)
    return triton.jit(FunctionType(function.__code__, names))


def evaluate(function: Formula, each: tuple, shared: tuple, dtypes: tuple, like: Tensor) -> Any:
    results = tuple(like.new_empty(len(each[0]), dtype=dtype) for dtype in dtypes)
    vectors = tuple(None if isinstance(value, range) else value.contiguous() for value in each)
    shared = tuple((v.contiguous(), v.numel()) if isinstance(v, Tensor) else v for v in shared)
    launch(_evaluate, results[0], 128, results, vectors, shared, FORMULA=translated(function))
    return results if results[1:] else results[0]


@triton.jit
def _element(vector, at):
    return at if vector is None else tl.load(vector + at)


@triton.jit
def _evaluate(results, vectors, shared, count, AT_ONCE: tl.constexpr, FORMULA: tl.constexpr):
    at, wanted = items(count, AT_ONCE)
    within = tl.minimum(at, count - 1)  # the lanes past the end repeat the last one's reads
    found = FORMULA(*[_element(vector, within) for vector in vectors], *shared)
    if len(results) == 1:
        tl.store(results[0] + at, found, wanted)
    else:
        for place in tl.static_range(len(results)):
            tl.store(results[place] + at, found[place], wanted)

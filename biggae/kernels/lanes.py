"""A vector of floats for kernels, which LLVM maps to the processor's own.

Numba's own vectorising leaves a third of a row of 63 to scalar code, and knows no bfloat16.
A row here holds float32, or the bits of bfloat16. Lanes past its end read as 0 and are not written.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import overload

from biggae.kernels.compiled import Array, compiled
from biggae.kernels.vector_ir import (
    BYTE,
    FLOAT,
    FLOATS,
    HALVES,
    INT,
    INTS,
    LANES,
    LANES_TYPE,
    call,
    intrinsic,
    load_first,
    place_in,
    repeated,
    rounded_halves,
    store_first,
)

CACHE_LINE = 64


def _is_row(kind: Any) -> bool:
    return (kind.ndim, kind.layout) == (1, "C") and kind.dtype in (types.float32, types.uint16)


@intrinsic
def load(_: Any, row: Any, start: Any) -> Any:
    def code(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        place = place_in(context, builder, row, *given)
        if row.dtype == types.float32:
            return load_first(context, builder, *place, FLOATS)
        stored = load_first(context, builder, *place, HALVES)
        return builder.bitcast(builder.shl(builder.zext(stored, INTS), INTS(16)), FLOATS)

    return (LANES_TYPE(row, types.intp), code) if _is_row(row) else None


@intrinsic
def store(_: Any, row: Any, start: Any, lanes: Any) -> Any:
    def code(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        value = given[2]
        if row.dtype == types.uint16:
            value = builder.trunc(rounded_halves(builder, value), HALVES)
        store_first(context, builder, *place_in(context, builder, row, *given[:2]), value)

    return (types.void(row, types.intp, LANES_TYPE), code) if _is_row(row) else None


def lanewise(emit: Callable[..., Any], result: Any = LANES_TYPE) -> Any:
    """An operation on one or two lanes. A number stands for lanes that all hold it."""

    @intrinsic
    def operation(_: Any, first: Any, second: Any = None) -> Any:
        def code(context: Any, builder: Any, signature: Any, given: Any) -> Any:
            operands = [
                value
                if kind == LANES_TYPE
                else repeated(builder, context.cast(builder, value, kind, types.float32))
                for kind, value in zip(signature.args, given, strict=True)
                if kind != types.none
            ]
            return emit(builder, *operands)

        return result(first, second or types.none), code

    return operation


def _as_operator(name: str, instruction: str) -> None:
    apply = lanewise(lambda builder, a, b: getattr(builder, instruction)(a, b, flags=["contract"]))
    for function in (getattr(operator, name), getattr(operator, f"i{name}")):
        overload(function)(
            lambda a, b: (lambda a, b: apply(a, b)) if LANES_TYPE in (a, b) else None
        )


for _names in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _as_operator(*_names)


def _choose(builder: Any, comparison: str, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(comparison, a, b), b, a)  # NaN in `a` stays


def _exp(builder: Any, x: Any) -> Any:
    """2ᵏ·exp(r), to 4 parts in a million, with x held between −60 and 60."""
    x = _choose(builder, ">", _choose(builder, "<", x, FLOATS(-60.0)), FLOATS(60.0))
    k = call(builder, f"llvm.rint.v{LANES}f32", FLOATS, builder.fmul(x, FLOATS(1 / math.log(2))))

    def multiply_add(a: Any, b: Any, c: Any) -> Any:
        return call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, a, b, c)

    r, series = multiply_add(k, FLOATS(-math.log(2)), x), FLOATS(1 / 120)
    for power in range(4, -1, -1):
        series = multiply_add(series, r, FLOATS(1 / math.factorial(power)))
    exponent = builder.shl(builder.add(builder.fptosi(k, INTS), INTS(127)), INTS(23))
    return builder.fmul(series, builder.bitcast(exponent, FLOATS))


def _total(builder: Any, x: Any) -> Any:
    name = f"llvm.vector.reduce.fadd.v{LANES}f32"
    return call(builder, name, FLOAT, FLOAT(0), x, fastmath=["reassoc"])


def _positive(builder: Any, x: Any) -> Any:
    return builder.bitcast(builder.fcmp_ordered(">", x, FLOATS(None)), INT)


@intrinsic
def where(_: Any, bits: Any, lanes: Any) -> Any:
    """The lanes that `positive` has marked, and 0 in the others."""

    def code(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        mask = builder.bitcast(given[0], ir.VectorType(ir.IntType(1), LANES))
        return builder.select(mask, given[1], FLOATS(None))

    return LANES_TYPE(types.uint32, LANES_TYPE), code


filled = lanewise(lambda builder, x: x)
exp = lanewise(_exp)
sqrt = lanewise(lambda builder, x: call(builder, f"llvm.sqrt.v{LANES}f32", FLOATS, x))
total = lanewise(_total, types.float32)
positive = lanewise(_positive, types.uint32)  # a bit per lane
relu = lanewise(lambda builder, x: _choose(builder, "<", x, FLOATS(None)))


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    def code(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        pointer = builder.inttoptr(given[0], BYTE.as_pointer())
        call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, INT(0), INT(3), INT(1))

    return types.void(types.intp), code


@compiled
def prefetch_row(matrix: Array, row: int) -> None:
    """Scattered rows wait on memory, unless they are asked for well ahead."""
    size = matrix.strides[0]
    first = np.intp(matrix.ctypes.data) + row * size
    for offset in range(0, size, CACHE_LINE):
        prefetch(first + offset)
    prefetch(first + size - 1)


@compiled
def dot(first: Array, second: Array) -> float:
    sums = filled(0)
    for at in range(0, len(first), LANES):
        sums += load(first, at) * load(second, at)
    return total(sums)


@compiled
def scale_into(into: Array, row: Array, factor: float) -> None:
    for at in range(0, len(row), LANES):
        store(into, at, load(row, at) * factor)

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
from numba.core.cgutils import get_or_insert_function
from numba.extending import intrinsic, models, overload, register_model

from biggae.kernels.compiled import Array, compiled

LANES = 32
CACHE_LINE = 64
_INT, _FLOAT = ir.IntType(32), ir.FloatType()
_FLOATS, _INTS, _HALVES = (ir.VectorType(kind, LANES) for kind in (_FLOAT, _INT, ir.IntType(16)))
_PAIRS = ir.VectorType(_INT, LANES // 2)
_lanes = type("Lanes", (types.Type,), {})("lanes")
register_model(type(_lanes))(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))


def _intrinsic(function: Callable[..., Any]) -> Any:
    return intrinsic(function)  # callers leave out the first argument, which mypy cannot know


def _call(builder: Any, name: str, result: Any, *given: Any, **flags: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in given])
    return builder.call(get_or_insert_function(builder.module, kind, name), given, **flags)


def _all(builder: Any, value: Any, lanes: int = LANES) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, lanes)(None), value, _INT(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INT, lanes)(None))


def _row(context: Any, builder: Any, kind: Any, row: Any, start: Any) -> tuple[Any, Any]:
    """The address of a row's lanes, and how many of its numbers are left from there."""
    array = context.make_array(kind)(context, builder, row)
    return builder.gep(array.data, [start]), builder.trunc(builder.sub(array.nitems, start), _INT)


def _first(builder: Any, count: Any, lanes: int) -> Any:
    """A mask."""
    numbers = ir.VectorType(_INT, lanes)(list(range(lanes)))
    return builder.icmp_signed("<", numbers, _all(builder, count, lanes))


def _load_first(builder: Any, address: Any, count: Any, kind: Any) -> Any:
    name = f"llvm.masked.load.v{kind.count}{kind.element.intrinsic_name}.p0"
    address, mask = builder.bitcast(address, kind.as_pointer()), _first(builder, count, kind.count)
    return _call(builder, name, kind, address, _INT(1), mask, kind(None))


def _is_row(kind: Any) -> bool:
    return (kind.ndim, kind.layout) == (1, "C") and kind.dtype in (types.float32, types.uint16)


@_intrinsic
def load(_: Any, row: Any, start: Any) -> Any:
    def code(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        address, left = _row(context, builder, row, *given)
        if row.dtype == types.float32:
            return _load_first(builder, address, left, _FLOATS)
        # AVX2 has no masks for 16 bits, so these are read in pairs, and an odd last one by itself.
        pairs = _load_first(builder, address, builder.ashr(left, _INT(1)), _PAIRS)
        final = builder.sub(left, _INT(1))
        last = _all(builder, builder.load(builder.gep(address, [final])))
        places = _INTS(list(range(LANES))), _all(builder, final)
        is_last = builder.icmp_signed("==", *places)
        stored = builder.select(is_last, last, builder.bitcast(pairs, _HALVES))
        return builder.bitcast(builder.shl(builder.zext(stored, _INTS), _INTS(16)), _FLOATS)

    return (_lanes(row, types.intp), code) if _is_row(row) else None


@_intrinsic
def store(_: Any, row: Any, start: Any, lanes: Any) -> Any:
    def code(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        (address, left), value = _row(context, builder, row, *given[:2]), given[2]
        if row.dtype == types.uint16:
            rounded = builder.add(builder.bitcast(value, _INTS), _INTS(0x8000))
            value = builder.trunc(builder.lshr(rounded, _INTS(16)), _HALVES)
        address = builder.bitcast(address, value.type.as_pointer())
        name = f"llvm.masked.store.v{LANES}{value.type.element.intrinsic_name}.p0"
        # Before AVX-512 a masked store is many times slower than a plain one.
        with builder.if_else(builder.icmp_signed(">=", left, _INT(LANES))) as (whole, partly):
            with whole:
                builder.store(value, address, align=1)
            with partly:
                mask = _first(builder, left, LANES)
                _call(builder, name, ir.VoidType(), value, address, _INT(1), mask)

    return (types.void(row, types.intp, _lanes), code) if _is_row(row) else None


def _lanewise(emit: Callable[..., Any], result: Any = _lanes) -> Any:
    """An operation on one or two lanes. A number stands for lanes that all hold it."""

    @_intrinsic
    def operation(_: Any, first: Any, second: Any = None) -> Any:
        def code(context: Any, builder: Any, signature: Any, given: Any) -> Any:
            operands = [
                value
                if kind == _lanes
                else _all(builder, context.cast(builder, value, kind, types.float32))
                for kind, value in zip(signature.args, given, strict=True)
                if kind != types.none
            ]
            return emit(builder, *operands)

        return result(first, second or types.none), code

    return operation


def _as_operator(name: str, instruction: str) -> None:
    apply = _lanewise(lambda builder, a, b: getattr(builder, instruction)(a, b, flags=["contract"]))
    for function in (getattr(operator, name), getattr(operator, f"i{name}")):
        overload(function)(lambda a, b: (lambda a, b: apply(a, b)) if _lanes in (a, b) else None)


for _names in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _as_operator(*_names)


def _choose(builder: Any, comparison: str, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(comparison, a, b), b, a)  # NaN in `a` stays


def _exp(builder: Any, x: Any) -> Any:
    """2ᵏ·exp(r), to 4 parts in a million, with x held between −60 and 60."""
    x = _choose(builder, ">", _choose(builder, "<", x, _FLOATS(-60.0)), _FLOATS(60.0))
    k = _call(builder, f"llvm.rint.v{LANES}f32", _FLOATS, builder.fmul(x, _FLOATS(1 / math.log(2))))

    def multiply_add(a: Any, b: Any, c: Any) -> Any:
        return _call(builder, f"llvm.fmuladd.v{LANES}f32", _FLOATS, a, b, c)

    r, series = multiply_add(k, _FLOATS(-math.log(2)), x), _FLOATS(1 / 120)
    for power in range(4, -1, -1):
        series = multiply_add(series, r, _FLOATS(1 / math.factorial(power)))
    exponent = builder.shl(builder.add(builder.fptosi(k, _INTS), _INTS(127)), _INTS(23))
    return builder.fmul(series, builder.bitcast(exponent, _FLOATS))


def _total(builder: Any, x: Any) -> Any:
    name = f"llvm.vector.reduce.fadd.v{LANES}f32"
    return _call(builder, name, _FLOAT, _FLOAT(0), x, fastmath=["reassoc"])


def _positive(builder: Any, x: Any) -> Any:
    return builder.bitcast(builder.fcmp_ordered(">", x, _FLOATS(None)), _INT)


@_intrinsic
def where(_: Any, bits: Any, lanes: Any) -> Any:
    """The lanes that `positive` has marked, and 0 in the others."""

    def code(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        mask = builder.bitcast(given[0], ir.VectorType(ir.IntType(1), LANES))
        return builder.select(mask, given[1], _FLOATS(None))

    return _lanes(types.uint32, _lanes), code


filled = _lanewise(lambda builder, x: x)
exp = _lanewise(_exp)
sqrt = _lanewise(lambda builder, x: _call(builder, f"llvm.sqrt.v{LANES}f32", _FLOATS, x))
total = _lanewise(_total, types.float32)
positive = _lanewise(_positive, types.uint32)  # a bit per lane
relu = _lanewise(lambda builder, x: _choose(builder, "<", x, _FLOATS(None)))


@_intrinsic
def prefetch(_: Any, address: Any) -> Any:
    def code(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        pointer = builder.inttoptr(given[0], ir.IntType(8).as_pointer())
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, _INT(0), _INT(3), _INT(1))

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

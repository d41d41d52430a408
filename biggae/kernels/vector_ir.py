"""What `lanes.py` and `registers.py` write LLVM's instructions with."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core.cgutils import alloca_once, alloca_once_value, get_or_insert_function, is_true

LANES, PAGE = 32, 4096
BYTE, INT, ADDRESS, FLOAT = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.FloatType()
FLOATS, INTS, HALVES = (ir.VectorType(kind, LANES) for kind in (FLOAT, INT, ir.IntType(16)))
LANES_TYPE = type("Lanes", (types.Type,), {})("lanes")
extending.register_model(type(LANES_TYPE))(
    lambda manager, kind: extending.models.PrimitiveModel(manager, kind, FLOATS)
)


def intrinsic(function: Callable[..., Any]) -> Any:
    return extending.intrinsic(function)  # callers leave out the first argument, unknown to mypy


def call(builder: Any, name: str, result: Any, *given: Any, **flags: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in given])
    return builder.call(get_or_insert_function(builder.module, kind, name), given, **flags)


def repeated(builder: Any, value: Any, lanes: int = LANES) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, lanes)(None), value, INT(0))
    return builder.shuffle_vector(first, first, ir.VectorType(INT, lanes)(None))


def place_in(context: Any, builder: Any, kind: Any, row: Any, start: Any) -> tuple[Any, Any]:
    """The address of a row's lanes, and how many of its numbers are left from there."""
    array = context.make_array(kind)(context, builder, row)
    return builder.gep(array.data, [start]), builder.trunc(builder.sub(array.nitems, start), INT)


def _first(builder: Any, count: Any) -> Any:
    """A mask."""
    return builder.icmp_signed("<", INTS(list(range(LANES))), repeated(builder, count))


def has_feature(context: Any, name: str) -> bool:
    """Of the processor that it compiles for, which NUMBA_CPU_FEATURES may describe."""
    return f"+{name}" in context.codegen().magic_tuple()[2].split(",")


def pointer(builder: Any, address: Any, kind: Any) -> Any:
    return builder.bitcast(address, kind.as_pointer())


def in_memory(builder: Any, value: Any) -> Any:
    """The address of a copy, which the compiler cannot move into a register."""
    builder.store(value, address := alloca_once(builder, value.type))
    builder.asm(ir.FunctionType(ir.VoidType(), [address.type]), "", "r,~{memory}", [address], True)
    return address


def _masked(builder: Any, access: str, kind: Any, result: Any, *given: Any) -> Any:
    """Before AVX-512, and on ARM, this is slow or becomes a branch for each lane."""
    name = f"llvm.masked.{access}.v{LANES}{kind.element.intrinsic_name}.p0"
    return call(builder, name, result, *given)


def _copy_first(builder: Any, into: Any, source: Any, count: Any, number: Any) -> None:
    """Fewer than LANES numbers, in pieces whose sizes are powers of two."""
    with builder.if_then(builder.icmp_signed(">", count, INT(0))):
        for size in (LANES >> halvings for halvings in range(1, LANES.bit_length())):
            with builder.if_then(is_true(builder, builder.and_(count, INT(size)))):
                at, piece = builder.and_(count, INT(-2 * size)), ir.VectorType(number, size)
                to, start = (builder.gep(pointer(builder, p, number), [at]) for p in (into, source))
                value = builder.load(pointer(builder, start, piece), align=1)
                builder.store(value, pointer(builder, to, piece), align=1)


def load_first(context: Any, builder: Any, address: Any, count: Any, kind: Any) -> Any:
    found = alloca_once(builder, kind)
    with _if_whole(builder, count) as (whole, partly):
        with whole:
            builder.store(builder.load(pointer(builder, address, kind), align=1), found)
        with partly:
            builder.store(_load_part(context, builder, address, count, kind), found)
    return builder.load(found)


def _if_whole(builder: Any, count: Any) -> Any:
    """Even with AVX-512, a branch costs less than a mask."""
    return builder.if_else(builder.icmp_signed(">=", count, INT(LANES)), likely=True)


def _load_part(context: Any, builder: Any, address: Any, count: Any, kind: Any) -> Any:
    vector, mask = pointer(builder, address, kind), _first(builder, count)
    if has_feature(context, "avx512bw"):
        return _masked(builder, "load", kind, kind, vector, INT(1), mask, kind(None))
    # Reading past the row's end is safe within the page of its last number.
    ends, spare = (builder.sub(count, INT(1)), INT(LANES - 1)), alloca_once(builder, kind)
    last, beyond = (builder.ptrtoint(builder.gep(address, [n]), ADDRESS) for n in ends)
    crosses = builder.icmp_unsigned(">=", builder.xor(last, beyond), ADDRESS(PAGE))
    with builder.if_then(crosses, likely=False):
        _copy_first(builder, spare, address, count, kind.element)
    read = builder.load(builder.select(crosses, spare, vector), align=1)
    return builder.select(mask, read, kind(None))


def store_first(context: Any, builder: Any, address: Any, count: Any, value: Any) -> None:
    kind, vector = value.type, pointer(builder, address, value.type)
    with _if_whole(builder, count) as (whole, partly):
        with whole:
            builder.store(value, vector, align=1)
        with partly:
            if has_feature(context, "avx512bw"):
                given = value, vector, INT(1), _first(builder, count)
                _masked(builder, "store", kind, ir.VoidType(), *given)
            else:
                spare = alloca_once_value(builder, value)
                _copy_first(builder, address, spare, count, kind.element)


def rounded_halves(builder: Any, floats: Any) -> Any:
    """The bits of the nearest bfloat16, in the low half of each word."""
    return builder.lshr(builder.add(builder.bitcast(floats, INTS), INTS(0x8000)), INTS(16))

"""The core of a matrix product: a block of its result, summed in the processor's registers."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core.cgutils import alloca_once_value, for_range, unpack_tuple

from biggae.kernels import vector_ir as v
from biggae.kernels.compiled import Array, inlined
from biggae.kernels.lanes import lanewise

BLOCK_ROWS = 6
_WIDTH = 16  # of a register with AVX-512. Elsewhere the registers hold one such column of sums
_SUMS, _WORDS = ir.VectorType(v.FLOAT, _WIDTH), ir.VectorType(v.INT, _WIDTH)


@inlined
def block_product(matrix: Array, first: int, panel: Array, in_pairs: bool) -> Any:
    """Lanes for BLOCK_ROWS rows of `matrix @ panel`, from the `first`. The last row may repeat.

    Both hold float32, or else words from `paired`. The panel is contiguous and LANES wide.
    """
    return _of_pairs(matrix, first, panel) if in_pairs else _of_floats(matrix, first, panel)


def _paired(builder: Any, first: Any, second: Any) -> Any:
    low, high = v.rounded_halves(builder, first), v.rounded_halves(builder, second)
    return builder.bitcast(builder.or_(low, builder.shl(high, v.INTS(16))), v.FLOATS)


paired = lanewise(_paired)  # two bfloat16 in each word, which are consecutive terms of a sum


def _add_floats(context: Any, builder: Any, a: Any, b: Any, sums: Any) -> Any:
    return v.call(builder, f"llvm.fmuladd.v{_WIDTH}f32", _SUMS, a, b, sums)


def _add_pairs(context: Any, builder: Any, a: Any, b: Any, sums: Any) -> Any:
    words = [builder.bitcast(factor, _WORDS) for factor in (a, b)]
    if v.has_feature(context, "avx512bf16"):
        return v.call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", _SUMS, sums, *words)
    lows = [builder.shl(word, _WORDS(16)) for word in words]
    highs = [builder.and_(word, _WORDS(-1 << 16)) for word in words]
    for a, b in (lows, highs):
        a, b = builder.bitcast(a, _SUMS), builder.bitcast(b, _SUMS)
        sums = _add_floats(context, builder, a, b, sums)
    return sums


def _block(multiply_add: Any) -> Any:
    def code(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        left, right = (
            context.make_array(signature.args[n])(context, builder, given[n]) for n in (0, 2)
        )
        height, depth = unpack_tuple(builder, left.shape)
        down, along = unpack_tuple(builder, left.strides)
        last, base = builder.sub(height, v.ADDRESS(1)), v.pointer(builder, left.data, v.BYTE)
        rows = [builder.add(given[1], v.ADDRESS(row)) for row in range(BLOCK_ROWS)]
        rows = [v.call(builder, "llvm.smin.i64", v.ADDRESS, row, last) for row in rows]
        rows = [builder.gep(base, [builder.mul(row, down)]) for row in rows]
        sums = [[alloca_once_value(builder, _SUMS(None)) for _ in rows] for _ in range(2)]
        for halves in [[0, 1]] if v.has_feature(context, "avx512bw") else [[0], [1]]:
            with for_range(builder, depth) as loop:
                places = (builder.gep(row, [builder.mul(loop.index, along)]) for row in rows)
                numbers = [builder.load(v.pointer(builder, at, v.FLOAT)) for at in places]
                for half in halves:
                    at = builder.add(builder.shl(loop.index, v.ADDRESS(1)), v.ADDRESS(half))
                    at = builder.gep(v.pointer(builder, right.data, _SUMS), [at])
                    factors = builder.load(at, align=1)
                    for number, total in zip(numbers, sums[half], strict=True):
                        terms = v.repeated(builder, number, _WIDTH), factors, builder.load(total)
                        builder.store(multiply_add(context, builder, *terms), total)
            if len(halves) == 1:  # with so few registers, the compiler would spill within the loop
                sums[half] = [v.in_memory(builder, builder.load(total)) for total in sums[half]]
        both = ([builder.load(total) for total in row] for row in zip(*sums, strict=True))
        found = [builder.shuffle_vector(*row, v.INTS(list(range(v.LANES)))) for row in both]
        return context.make_tuple(builder, signature.return_type, found)

    @v.intrinsic
    def block(_: Any, matrix: Any, first: Any, panel: Any) -> Any:
        return types.UniTuple(v.LANES_TYPE, BLOCK_ROWS)(matrix, types.intp, panel), code

    return block


_of_floats, _of_pairs = _block(_add_floats), _block(_add_pairs)

"""Sixteen-lane float32 vectors for Numba kernels.

Numba's own vectorizer fails on gathers, short runtime loops and 16-bit floats. These intrinsics
emit portable LLVM vector operations, which become AVX-512, AVX2 or NEON. Arrays must be C-ordered
and are indexed flat, without bounds checks.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic, models, overload, register_model

LANES = 16

_I32, _I64 = ir.IntType(32), ir.IntType(64)
_FLOATS, _INTS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(_I32, LANES)


class VectorType(types.Type):
    """The Numba type of an LLVM vector."""

    def __init__(self, llvm_type: Any) -> None:
        super().__init__(f"{llvm_type.element.intrinsic_name}x{llvm_type.count}")
        self.llvm_type = llvm_type


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, numba_type.llvm_type)


_VECTOR, INDEX, ARRAY = VectorType(_FLOATS), types.int64, None


def define_intrinsic(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Makes an intrinsic of ``emit(builder, *values)``. An array is passed as (data, dtype)."""

    def decorate(emit: Callable[..., Any]) -> Any:
        def typer(_: Any, *actual: Any) -> Any:
            argument_types = [
                expected or argument_type
                for expected, argument_type in zip(parameters, actual, strict=True)
            ]

            def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
                values = [
                    (
                        context.make_array(argument_type)(context, builder, value).data,
                        argument_type.dtype,
                    )
                    if isinstance(argument_type, types.Array)
                    else value
                    for argument_type, value in zip(argument_types, values, strict=True)
                ]
                return emit(builder, *values)

            return result(*argument_types), generate

        # Numba reads the signature through `wraps`, and drops its first parameter.
        return intrinsic(functools.wraps(emit)(typer))

    return decorate


def call_function(builder: Any, name: str, result: Any, *values: Any) -> Any:
    """Calls the LLVM function ``name``, whose return type is ``result``."""
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)


def shuffle_lanes(builder: Any, left: Any, right: Any, lanes: list[int]) -> Any:
    """The given ``lanes`` of the concatenation of two vectors."""
    return builder.shuffle_vector(left, right, ir.VectorType(_I32, len(lanes))(lanes))


def repeat_scalar(builder: Any, scalar: Any, lanes: int = LANES) -> Any:
    """A vector with ``scalar`` in every lane."""
    first = builder.insert_element(ir.VectorType(scalar.type, lanes)(None), scalar, _I32(0))
    return shuffle_lanes(builder, first, first, [0] * lanes)


def _make_lane_mask(builder: Any, count: Any) -> Any:
    count = repeat_scalar(builder, builder.trunc(count, _I32))
    return builder.icmp_signed("<", _INTS(list(range(LANES))), count)


def _branch_on_full_vector(builder: Any, count: Any) -> Any:
    """With AVX2, masked stores are slow, and masked 16-bit loads take one branch per lane."""
    return builder.if_else(builder.icmp_signed(">=", count, _I64(LANES)), likely=True)


def get_address(builder: Any, array: Any, index: Any, vector_type: Any) -> Any:
    """A pointer to the vector that starts at ``array[index]``."""
    return builder.bitcast(builder.gep(array[0], [index]), vector_type.as_pointer())


def _load_stored(builder: Any, array: Any, index: Any, lanes: int, count: Any = None) -> Any:
    """``lanes`` elements in the array's own format, of which only the first ``count`` are read."""
    element = ir.FloatType() if array[1] == types.float32 else ir.IntType(16)
    stored = ir.VectorType(element, lanes)
    address = get_address(builder, array, index, stored)
    if count is None:
        return builder.load(address, align=1)
    mask = _make_lane_mask(builder, count)
    mask = shuffle_lanes(builder, mask, mask, list(range(lanes)))
    name = f"llvm.masked.load.v{lanes}{element.intrinsic_name}.p0"
    return call_function(builder, name, stored, address, _I32(1), mask, stored(None))


def _extend_to_float32(builder: Any, raw: Any, dtype: Any) -> Any:
    if dtype == types.uint16:
        return _extend_float16(builder, raw)
    if dtype == types.int16:
        return builder.bitcast(builder.shl(builder.zext(raw, _INTS), _INTS(16)), _FLOATS)
    return raw


def _load_vector(builder: Any, array: Any, index: Any, count: Any = None) -> Any:
    return _extend_to_float32(builder, _load_stored(builder, array, index, LANES, count), array[1])


def _transpose_pieces(builder: Any, pieces: list[Any]) -> list[Any]:
    """Turns 16 pieces of 128 bits into one vector per column.

    No shuffle crosses a 128-bit boundary, because those are slow with AVX2.
    """
    size = pieces[0].type.count
    vectors = pieces
    while len(vectors) > size:
        lanes = list(range(2 * vectors[0].type.count))
        pairs = [(r, r + size) for r in range(len(vectors)) if r // size % 2 == 0]
        vectors = [shuffle_lanes(builder, vectors[a], vectors[b], lanes) for a, b in pairs]
    interleavings = [
        [i // size * size + half + i % size // 2 + i % 2 * LANES for i in range(LANES)]
        for half in (0, size // 2)
    ]
    for _ in range(size.bit_length() - 1):
        vectors = [
            shuffle_lanes(builder, vectors[r], vectors[r + size // 2], lanes)
            for r in range(size // 2)
            for lanes in interleavings
        ]
    return vectors


def get_x86_features() -> list[str] | None:
    """The features that Numba compiles for, such as "+avx2", or None on another architecture."""
    triple, _, features = cpu_target.target_context.codegen().magic_tuple()
    return features.split(",") if triple.startswith("x86") else None


def _extend_float16(builder: Any, raw: Any) -> Any:
    if (features := get_x86_features()) is None or "+f16c" in features:
        return builder.fpext(builder.bitcast(raw, ir.VectorType(ir.HalfType(), LANES)), _FLOATS)
    # Without F16C, LLVM would call a runtime function that Numba doesn't link, and abort.
    bits = builder.zext(raw, _INTS)
    magnitude = builder.shl(builder.and_(bits, _INTS(0x7FFF)), _INTS(13))
    # The product corrects the exponent's bias. The highest exponent means infinity or NaN.
    finite = builder.fmul(builder.bitcast(magnitude, _FLOATS), _FLOATS(2.0**112))
    is_finite = builder.icmp_unsigned("<", magnitude, _INTS(0x7C00 << 13))
    magnitude = builder.select(
        is_finite, builder.bitcast(finite, _INTS), builder.or_(magnitude, _INTS(0x7F800000))
    )
    sign = builder.shl(builder.lshr(bits, _INTS(15)), _INTS(31))
    return builder.bitcast(builder.or_(sign, magnitude), _FLOATS)


def _fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call_function(builder, "llvm.fmuladd.v16f32", _FLOATS, a, b, c)


def _select_lanes(builder: Any, comparison: str, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(comparison, a, b), a, b)


def _reduce_lanes(builder: Any, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
    for half in (8, 4, 2, 1):
        low = shuffle_lanes(builder, vector, vector, list(range(half)))
        vector = combine(low, shuffle_lanes(builder, vector, vector, list(range(half, 2 * half))))
    return builder.extract_element(vector, _I32(0))


@define_intrinsic(_VECTOR, types.float32)
def splat(builder: Any, scalar: Any) -> Any:
    """The scalar in every lane."""
    return repeat_scalar(builder, scalar)


@define_intrinsic(_VECTOR, ARRAY, INDEX)
def broadcast(builder: Any, array: Any, index: Any) -> Any:
    """One float32 element in every lane."""
    return repeat_scalar(builder, builder.load(builder.gep(array[0], [index])))


@define_intrinsic(_VECTOR, ARRAY, INDEX)
def load(builder: Any, array: Any, index: Any) -> Any:
    """Sixteen elements. A uint16 array is read as float16, and an int16 one as bfloat16."""
    return _load_vector(builder, array, index)


@define_intrinsic(_VECTOR, ARRAY, INDEX, INDEX)
def load_first(builder: Any, array: Any, index: Any, count: Any) -> Any:
    """Like `load`, but reads at most ``count`` elements, and leaves the other lanes zero."""
    slot = cgutils.alloca_once(builder, _FLOATS)
    with _branch_on_full_vector(builder, count) as branches:
        for branch, limit in zip(branches, (None, count), strict=True):
            with branch:
                builder.store(_load_vector(builder, array, index, limit), slot)
    return builder.load(slot)


@define_intrinsic(types.void, ARRAY, INDEX, _VECTOR)
def store(builder: Any, array: Any, index: Any, vector: Any) -> None:
    """Writes all lanes to a float32 array."""
    builder.store(vector, get_address(builder, array, index, _FLOATS), align=1)


@define_intrinsic(types.void, ARRAY, INDEX, INDEX, _VECTOR)
def store_first(builder: Any, array: Any, index: Any, count: Any, vector: Any) -> None:
    """Writes at most ``count`` lanes."""
    address, mask = get_address(builder, array, index, _FLOATS), _make_lane_mask(builder, count)
    with _branch_on_full_vector(builder, count) as (if_full, if_partial):
        with if_full:
            builder.store(vector, address, align=1)
        with if_partial:
            name = "llvm.masked.store.v16f32.p0"
            call_function(builder, name, ir.VoidType(), vector, address, _I32(1), mask)


@define_intrinsic(types.void, ARRAY, INDEX)
def prefetch(builder: Any, array: Any, index: Any) -> None:
    """Starts loading an element's cache line. Any index is safe."""
    address = get_address(builder, array, index, ir.IntType(8))
    call_function(builder, "llvm.prefetch.p0", ir.VoidType(), address, _I32(0), _I32(3), _I32(1))


@define_intrinsic(types.void, ARRAY, ARRAY, INDEX, INDEX, ARRAY, INDEX, INDEX)
def gather_transposed(
    builder: Any,
    table: Any,
    starts: Any,
    column: Any,
    count: Any,
    out: Any,
    first: Any,
    stride: Any,
) -> None:
    """Sets ``out[first + c * stride + r] = table[starts[r] + column + c]`` for ``r, c < 16``.

    Columns from ``count`` on are not read, and come out as zeros.
    """
    size = 128 // table[1].bitwidth

    def emit_columns(offset: int, limit: Any) -> None:
        start = builder.add(column, _I64(offset))
        rows = (builder.load(builder.gep(starts[0], [_I64(row)])) for row in range(LANES))
        pieces = [_load_stored(builder, table, builder.add(r, start), size, limit) for r in rows]
        for position, raw in enumerate(_transpose_pieces(builder, pieces), offset):
            index = builder.add(first, builder.mul(stride, _I64(position)))
            vector = _extend_to_float32(builder, raw, table[1])
            builder.store(vector, get_address(builder, out, index, _FLOATS), align=1)

    for offset in range(0, LANES, size):
        remaining = builder.sub(count, _I64(offset))
        with builder.if_else(builder.icmp_signed(">=", remaining, _I64(size)), True) as branches:
            for branch, limit in zip(branches, (None, remaining), strict=True):
                with branch:
                    emit_columns(offset, limit)


@define_intrinsic(_VECTOR, _VECTOR, _VECTOR, _VECTOR)
def fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    """``a * b + c``."""
    return _fma(builder, a, b, c)


@define_intrinsic(_VECTOR, _VECTOR, _VECTOR)
def maximum(builder: Any, a: Any, b: Any) -> Any:
    """The larger lanes, or ``b``'s where either is NaN."""
    return _select_lanes(builder, ">", a, b)


@define_intrinsic(_VECTOR, _VECTOR, _VECTOR)
def minimum(builder: Any, a: Any, b: Any) -> Any:
    """The smaller lanes, or ``b``'s where either is NaN."""
    return _select_lanes(builder, "<", a, b)


@define_intrinsic(_VECTOR, _VECTOR, _VECTOR, _VECTOR, _VECTOR)
def select_ge(builder: Any, a: Any, b: Any, if_true: Any, if_false: Any) -> Any:
    """``if_true`` where ``a >= b``, else ``if_false``."""
    return builder.select(builder.fcmp_ordered(">=", a, b), if_true, if_false)


@define_intrinsic(_VECTOR, _VECTOR, INDEX, types.float32)
def fill_tail(builder: Any, vector: Any, count: Any, fill: Any) -> Any:
    """The first ``count`` lanes, and ``fill`` in the others."""
    return builder.select(_make_lane_mask(builder, count), vector, repeat_scalar(builder, fill))


@define_intrinsic(_VECTOR, _VECTOR)
def exp(builder: Any, x: Any) -> Any:
    """``e**x`` for ``x <= 88``, to float32 precision. It is exactly 0 below -87."""
    n = call_function(builder, "llvm.rint.v16f32", _FLOATS, builder.fmul(x, _FLOATS(1.442695041)))
    # ln 2 is split in two so that the reduction loses no digits.
    remainder = _fma(builder, n, _FLOATS(2.12194440e-4), _fma(builder, n, _FLOATS(-0.693359375), x))
    series = _FLOATS(1 / 5040)
    for coefficient in (1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = _fma(builder, series, remainder, _FLOATS(coefficient))
    # Adding 2**23 + 127 leaves the biased exponent in the low bits.
    biased = builder.bitcast(builder.fadd(n, _FLOATS(2.0**23 + 127)), _INTS)
    result = builder.fmul(series, builder.bitcast(builder.shl(biased, _INTS(23)), _FLOATS))
    return builder.select(builder.fcmp_ordered("<", x, _FLOATS(-87.0)), _FLOATS(None), result)


@define_intrinsic(types.float32, _VECTOR)
def reduce_sum(builder: Any, vector: Any) -> Any:
    """The sum of the lanes."""
    return _reduce_lanes(builder, vector, builder.fadd)


@define_intrinsic(types.float32, _VECTOR)
def reduce_max(builder: Any, vector: Any) -> Any:
    """The largest lane."""
    return _reduce_lanes(builder, vector, lambda a, b: _select_lanes(builder, ">", a, b))


@define_intrinsic(types.float32, _VECTOR)
def reduce_min(builder: Any, vector: Any) -> Any:
    """The smallest lane."""
    return _reduce_lanes(builder, vector, lambda a, b: _select_lanes(builder, "<", a, b))


@define_intrinsic(INDEX, _VECTOR, _VECTOR)
def compare_ge(builder: Any, a: Any, b: Any) -> Any:
    """One bit per lane, set where ``a >= b``."""
    return builder.zext(builder.bitcast(builder.fcmp_ordered(">=", a, b), ir.IntType(LANES)), _I64)


@define_intrinsic(INDEX, INDEX)
def count_bits(builder: Any, bits: Any) -> Any:
    """The number of set bits."""
    return builder.ctpop(bits)


@define_intrinsic(INDEX, INDEX)
def find_lowest_bit(builder: Any, bits: Any) -> Any:
    """The position of the lowest set bit."""
    return builder.cttz(bits, ir.IntType(1)(0))


@define_intrinsic(INDEX, ARRAY)
def fetch_and_increment(builder: Any, counter: Any) -> Any:
    """Atomically adds 1 to an int64 array's first element, and returns its previous value."""
    return builder.atomic_rmw("add", counter[0], _I64(1), "monotonic")


@define_intrinsic(INDEX, _VECTOR)
def pack_bytes(builder: Any, vector: Any) -> Any:
    """The int64 whose bytes are the last eight lanes, each an integer from 0 to 255."""
    lanes = builder.fptosi(
        shuffle_lanes(builder, vector, vector, list(range(8, 16))), ir.VectorType(_I32, 8)
    )
    return builder.bitcast(builder.trunc(lanes, ir.VectorType(ir.IntType(8), 8)), _I64)


def _overload_arithmetic(symbol: Callable[..., Any], instruction: str) -> None:
    apply = define_intrinsic(_VECTOR, _VECTOR, _VECTOR)(
        lambda ir, a, b: getattr(ir, instruction)(a, b)
    )
    overload(symbol)(lambda a, b: (lambda a, b: apply(a, b)) if a == b == _VECTOR else None)


_overload_arithmetic(operator.add, "fadd")
_overload_arithmetic(operator.sub, "fsub")
_overload_arithmetic(operator.mul, "fmul")
_overload_arithmetic(operator.truediv, "fdiv")

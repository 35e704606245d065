"""Vectors of 32 int16 lanes for Numba kernels, under the rules of `torchrec_ext.ops.cpu.simd`."""

from typing import Any

from llvmlite import ir
from numba import types

from torchrec_ext.ops.cpu.simd import (
    ARRAY,
    INDEX,
    VectorType,
    call_function,
    define_intrinsic,
    get_address,
    repeat_scalar,
    shuffle_lanes,
)

LANES = 32
_SHORTS = ir.VectorType(ir.IntType(16), LANES)
_VECTOR = VectorType(_SHORTS)


@define_intrinsic(_VECTOR, types.int16)
def splat(builder: Any, scalar: Any) -> Any:
    """The scalar in every lane."""
    return repeat_scalar(builder, scalar, LANES)


@define_intrinsic(_VECTOR, ARRAY, INDEX)
def broadcast_pair(builder: Any, array: Any, index: Any) -> Any:
    """An int32 element in every pair of lanes. Unlike a 16-bit broadcast, it is only a load."""
    pair = builder.load(builder.gep(array[0], [index]))
    return builder.bitcast(repeat_scalar(builder, pair, LANES // 2), _SHORTS)


@define_intrinsic(_VECTOR, ARRAY, INDEX)
def load(builder: Any, array: Any, index: Any) -> Any:
    """Reads all lanes."""
    return builder.load(get_address(builder, array, index, _SHORTS), align=1)


@define_intrinsic(types.void, ARRAY, INDEX, _VECTOR)
def store(builder: Any, array: Any, index: Any, vector: Any) -> None:
    """Writes all lanes."""
    builder.store(vector, get_address(builder, array, index, _SHORTS), align=1)


@define_intrinsic(_VECTOR, _VECTOR, _VECTOR, _VECTOR)
def add_byte_products(builder: Any, unsigned: Any, signed: Any, total: Any) -> Any:
    """Adds to each lane the dot product of its two bytes, which must fit int16. It needs AVX2."""
    operands = [builder.bitcast(v, ir.VectorType(ir.IntType(8), 64)) for v in (unsigned, signed)]
    name, half_type = "llvm.x86.avx2.pmadd.ub.sw", ir.VectorType(ir.IntType(16), LANES // 2)
    low, high = (
        call_function(
            builder, name, half_type, *(shuffle_lanes(builder, v, v, half) for v in operands)
        )
        for half in (list(range(32)), list(range(32, 64)))
    )
    return builder.add(total, shuffle_lanes(builder, low, high, list(range(LANES))))


@define_intrinsic(_VECTOR, _VECTOR, _VECTOR)
def add(builder: Any, a: Any, b: Any) -> Any:
    """``a + b``, which wraps around."""
    return builder.add(a, b)


@define_intrinsic(_VECTOR, _VECTOR, _VECTOR, _VECTOR, _VECTOR)
def select_gt(builder: Any, a: Any, b: Any, if_true: Any, if_false: Any) -> Any:
    """``if_true`` where ``a > b``, else ``if_false``."""
    return builder.select(builder.icmp_signed(">", a, b), if_true, if_false)


@define_intrinsic(_VECTOR, _VECTOR, _VECTOR)
def maximum(builder: Any, a: Any, b: Any) -> Any:
    """The larger lanes."""
    return builder.select(builder.icmp_signed(">", a, b), a, b)


@define_intrinsic(INDEX, _VECTOR, _VECTOR)
def compare_gt(builder: Any, a: Any, b: Any) -> Any:
    """One bit per lane, set where ``a > b``."""
    bits = builder.bitcast(builder.icmp_signed(">", a, b), ir.IntType(LANES))
    return builder.zext(bits, ir.IntType(64))

"""A vector of LANES float32 values for Numba code, with loads, stores and arithmetic.

Each function here emits a few LLVM instructions, and exists only inside compiled code.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from gpt2_serve.engine.kernels.cpu.host import LANES, compiled

I32 = ir.IntType(32)
FLOATS = ir.VectorType(ir.FloatType(), LANES)
HALVES = ir.VectorType(ir.HalfType(), LANES)
INTS = ir.VectorType(I32, LANES)


class _VectorType(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__(name=f"float32x{LANES}")


VECTOR = _VectorType()


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, FLOATS)


def _emit_load(builder: Any, address: Any) -> Any:
    return builder.load(builder.bitcast(address, FLOATS.as_pointer()), align=4)


def _emit_splat(builder: Any, scalar: Any) -> Any:
    first = builder.insert_element(FLOATS(ir.Undefined), scalar, I32(0))
    return builder.shuffle_vector(first, first, INTS([0] * LANES))


def _emit_fma(builder: Any, *operands: Any) -> Any:
    signature = ir.FunctionType(FLOATS, [FLOATS] * 3)
    return builder.call(
        cgutils.get_or_insert_function(builder.module, signature, f"llvm.fma.v{LANES}f32"), operands
    )


def _emit_maximum(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _emit_add(builder: Any, a: Any, b: Any) -> Any:
    return builder.fadd(a, b)


def _as_vectors(context: Any, builder: Any, signature: Any, values: Any) -> list[Any]:
    """A scalar operand is rounded to float32, and stands for a vector of itself."""
    return [
        value if kind == VECTOR else _emit_splat(builder, context.cast(builder, value, kind, types.float32))
        for kind, value in zip(signature.args, values, strict=True)
    ]


def _lanewise(emit: Callable[..., Any]) -> Callable[..., Any]:
    return lambda context, builder, *call: emit(builder, *_as_vectors(context, builder, *call))


def _define_operator(function: Any, instruction: str) -> None:
    type_callable(function)(lambda _: lambda a, b: VECTOR if VECTOR in (a, b) else None)
    for operands in ((VECTOR, VECTOR), (VECTOR, types.Number), (types.Number, VECTOR)):
        lower_builtin(function, *operands)(
            _lanewise(lambda builder, a, b: getattr(builder, instruction)(a, b))
        )


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@intrinsic
def load(_: Any, pointer: Any, offset: Any) -> Any:
    """Loads a vector, from float16 where the pointer is to 16 bits."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = builder.gep(values[0], [values[1]])
        if address.type.pointee == ir.IntType(16):
            return builder.fpext(builder.load(builder.bitcast(address, HALVES.as_pointer()), align=2), FLOATS)
        return _emit_load(builder, address)

    return VECTOR(pointer, types.intp), emit


@intrinsic
def store(_: Any, pointer: Any, offset: Any, vector: Any) -> Any:
    """Stores a vector, as float16 where the pointer is to 16 bits."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address, vector = builder.gep(values[0], [values[1]]), values[2]
        if address.type.pointee == ir.IntType(16):
            vector = builder.fptrunc(vector, HALVES)
        builder.store(vector, builder.bitcast(address, vector.type.as_pointer()), align=2)

    return types.void(pointer, types.intp, VECTOR), emit


@intrinsic
def put(_: Any, pointer: Any, offset: Any, scalar: Any) -> Any:
    """Stores one value, as float16 where the pointer is to 16 bits."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address, value = builder.gep(values[0], [values[1]]), values[2]
        if address.type.pointee == ir.IntType(16):
            value = builder.bitcast(builder.fptrunc(value, ir.HalfType()), ir.IntType(16))
        builder.store(value, address)

    return types.void(pointer, types.intp, types.float32), emit


@intrinsic(prefer_literal=True)
def store_bits(_: Any, pointer: Any, offset: Any, vector: Any, shift: Any) -> Any:
    """Stores some bits of each lane: as many as the pointer's integers have, from bit `shift` up."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = builder.gep(values[0], [values[1]])
        narrow = ir.VectorType(address.type.pointee, LANES)
        bits = builder.lshr(builder.bitcast(values[2], INTS), INTS([shift.literal_value] * LANES))
        builder.store(builder.trunc(bits, narrow), builder.bitcast(address, narrow.as_pointer()), align=1)

    return types.void(pointer, types.intp, VECTOR, shift), emit


@intrinsic
def splat(_: Any, scalar: Any) -> Any:
    return VECTOR(scalar), _lanewise(lambda builder, vector: vector)


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """Returns a * b + c, rounded once."""
    return VECTOR(a, b, c), _lanewise(_emit_fma)


@intrinsic
def maximum(_: Any, a: Any, b: Any) -> Any:
    """Returns the larger of each pair of lanes, or b where either is NaN."""
    return VECTOR(a, b), _lanewise(_emit_maximum)


@intrinsic
def where_below(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """Returns `then if a < b else otherwise`, lane by lane."""
    return VECTOR(a, b, then, otherwise), _lanewise(
        lambda builder, a, b, then, otherwise: builder.select(
            builder.fcmp_ordered("<", a, b), then, otherwise
        )
    )


@intrinsic
def where_set(_: Any, bits: Any, then: Any, otherwise: Any) -> Any:
    """Returns `then` in each lane whose bit is set, and `otherwise` in the rest. Lane 0 has the lowest."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        spread = builder.bitcast(_emit_splat(builder, builder.bitcast(values[0], ir.FloatType())), INTS)
        own = builder.and_(spread, INTS([1 << lane for lane in range(LANES)]))
        return builder.select(builder.icmp_signed("!=", own, INTS([0] * LANES)), *values[1:])

    return VECTOR(types.int32, VECTOR, VECTOR), emit


@intrinsic
def lanes_between(_: Any, pointer: Any, offset: Any, low: Any, high: Any) -> Any:
    """Loads LANES integers, and returns a bit for each: whether low <= value <= high."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        loaded = builder.bitcast(_emit_load(builder, builder.gep(values[0], [values[1]])), INTS)
        low, high = (
            builder.bitcast(_emit_splat(builder, builder.bitcast(bound, ir.FloatType())), INTS)
            for bound in values[2:]
        )
        inside = builder.and_(builder.icmp_signed("<=", low, loaded), builder.icmp_signed("<=", loaded, high))
        return builder.zext(builder.bitcast(inside, ir.IntType(LANES)), ir.IntType(64))

    return types.int64(pointer, types.intp, types.int32, types.int32), emit


@intrinsic
def any_below(_: Any, a: Any, b: Any) -> Any:
    """Returns whether a < b in any lane."""

    def emit(builder: Any, a: Any, b: Any) -> Any:
        lanes = builder.bitcast(builder.fcmp_ordered("<", a, b), ir.IntType(LANES))
        return builder.icmp_unsigned("!=", lanes, lanes.type(0))

    return types.boolean(a, b), _lanewise(emit)


@intrinsic
def lane_numbers(_: Any) -> Any:
    return VECTOR(), _lanewise(lambda builder: FLOATS([float(lane) for lane in range(LANES)]))


@intrinsic
def hadamard(_: Any, vector: Any) -> Any:
    """Returns the Walsh-Hadamard transform of the lanes, not normalized."""

    def emit(builder: Any, vector: Any) -> Any:
        for step in (1, 2, 4, 8):
            partners = builder.shuffle_vector(vector, vector, INTS([i ^ step for i in range(LANES)]))
            signs = FLOATS([-1.0 if i & step else 1.0 for i in range(LANES)])
            vector = _emit_fma(builder, vector, signs, partners)
        return vector

    return VECTOR(VECTOR), _lanewise(emit)


@intrinsic
def absolute(_: Any, vector: Any) -> Any:
    def emit(builder: Any, vector: Any) -> Any:
        return builder.bitcast(builder.and_(builder.bitcast(vector, INTS), INTS([2**31 - 1] * LANES)), FLOATS)

    return VECTOR(VECTOR), _lanewise(emit)


def _reduction(combine: Callable[..., Any]) -> Callable[..., Any]:
    def emit(builder: Any, vector: Any) -> Any:
        for step in (8, 4, 2, 1):
            rotated = builder.shuffle_vector(vector, vector, INTS([(i + step) % LANES for i in range(LANES)]))
            vector = combine(builder, vector, rotated)
        return builder.extract_element(vector, I32(0))

    return _lanewise(emit)


@intrinsic
def total(_: Any, vector: Any) -> Any:
    return types.float32(VECTOR), _reduction(_emit_add)


@intrinsic
def largest(_: Any, vector: Any) -> Any:
    return types.float32(VECTOR), _reduction(_emit_maximum)


@intrinsic
def _into_exponent(_: Any, vector: Any) -> Any:
    def emit(builder: Any, vector: Any) -> Any:
        return builder.bitcast(builder.shl(builder.bitcast(vector, INTS), INTS([23] * LANES)), FLOATS)

    return VECTOR(VECTOR), _lanewise(emit)


_ROUNDER = 1.5 * 2**23 + 127  # adding it rounds to an integer n, and leaves n + 127 in the lowest bits
_LN2_HIGH = 0.693359375
_LN2_LOW = float(np.log(2)) - _LN2_HIGH


@compiled
def exp(x: Any) -> Any:
    """Returns e**x to about 2e-7: 0 below -60, so that no product is subnormal, and saturated above 60."""
    bounded = where_below(60.0, x, 60.0, maximum(-60.0, x))
    shifted = fma(bounded, 1.4426950408889634, _ROUNDER)
    n = shifted - _ROUNDER
    r = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, bounded))  # x = n ln 2 + r, with r within 0.35 of 0
    series = fma(fma(fma(fma(r, 1 / 5040, 1 / 720), r, 1 / 120), r, 1 / 24), r, 1 / 6)
    series = fma(fma(fma(series, r, 1 / 2), r, 1.0), r, 1.0)
    return where_below(x, -60.0, 0.0, series * _into_exponent(shifted))


@compiled
def round_up(count: int) -> int:
    return (count + LANES - 1) // LANES * LANES


@compiled
def peak(values: Any, count: int) -> Any:
    """Returns the largest of `count` values, a whole number of vectors."""
    best = load(values, 0)
    for i in range(LANES, count, LANES):
        best = maximum(load(values, i), best)
    return largest(best)

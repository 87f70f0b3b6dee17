"""The vector operations that only the loading of weights needs. As in vector.py, each is a little LLVM."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gpt2_serve.engine.kernels.cpu.host import LANES
from gpt2_serve.engine.kernels.cpu.vector import FLOATS, I32, INTS, VECTOR

HALF_LANES = LANES // 2
DOUBLES = ir.VectorType(ir.DoubleType(), LANES)
HALF_FLOATS = ir.VectorType(ir.FloatType(), HALF_LANES)


def _load(builder: Any, pointer: Any, kind: Any) -> Any:
    return builder.load(builder.bitcast(pointer, kind.as_pointer()), align=4)


def _store(builder: Any, pointer: Any, vector: Any) -> None:
    builder.store(vector, builder.bitcast(pointer, vector.type.as_pointer()), align=4)


def _shuffle(builder: Any, a: Any, b: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.VectorType(I32, len(lanes))(lanes))


def _fold_lanes(builder: Any, vector: Any, steps: tuple[int, ...]) -> Any:
    """Adds each lane to the one a step away, for each step in turn, and returns the first."""
    for step in steps:
        partners = _shuffle(builder, vector, vector, [i ^ step for i in range(vector.type.count)])
        vector = builder.fadd(vector, partners)
    return builder.extract_element(vector, I32(0))


def _load_first(builder: Any, pointer: Any, offset: Any, count: Any) -> Any:
    start, left = builder.gep(pointer, [offset]), builder.sub(count, offset)
    result = cgutils.alloca_once(builder, FLOATS)
    with builder.if_else(builder.icmp_signed(">=", left, left.type(LANES)), likely=True) as (whole, partial):
        with whole:
            builder.store(_load(builder, start, FLOATS), result)
        with partial:
            lanes = cgutils.alloca_once(builder, FLOATS)
            builder.store(FLOATS(None), lanes)
            with builder.if_then(builder.icmp_signed(">", left, left.type(0))):
                cgutils.raw_memcpy(builder, lanes, start, left, 4)
            builder.store(builder.load(lanes), result)
    return builder.load(result)


@intrinsic
def load_first(_: Any, pointer: Any, offset: Any, count: Any) -> Any:
    """Loads a vector from an array of `count` values. Lanes past its end are zero, and are not read."""
    return VECTOR(pointer, types.intp, types.intp), lambda _, builder, __, values: _load_first(
        builder, *values
    )


@intrinsic
def larger_magnitude(_: Any, vector: Any, magnitudes: Any) -> Any:
    """Returns the larger of each lane's absolute value and its magnitude so far. NaN is the largest."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        a, b = (builder.bitcast(value, INTS) for value in values)
        a = builder.and_(a, INTS([2**31 - 1] * LANES))
        return builder.bitcast(builder.select(builder.icmp_signed(">", a, b), a, b), FLOATS)

    return VECTOR(VECTOR, VECTOR), emit


@intrinsic
def transpose(_: Any, source: Any, stride: Any, target: Any, target_stride: Any) -> Any:
    """Transposes a square of HALF_LANES, which fits the registers of every processor."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        def row(start: Any, stride: Any, number: int) -> Any:
            return builder.gep(start, [builder.mul(stride, stride.type(number))])

        lanes = range(HALF_LANES)
        rows = [_load(builder, row(values[0], values[1], r), HALF_FLOATS) for r in lanes]
        for step in (4, 2, 1):  # each exchanges the off-diagonal blocks of that size
            upper = [HALF_LANES + i - step if i & step else i for i in lanes]
            lower = [HALF_LANES + i if i & step else i + step for i in lanes]
            rows = [
                _shuffle(builder, rows[r & ~step], rows[r | step], lower if r & step else upper)
                for r in lanes
            ]
        for r in lanes:
            _store(builder, row(values[2], values[3], r), rows[r])

    return types.void(source, types.intp, target, types.intp), emit


@intrinsic
def sum_of_squares(_: Any, pointer: Any, count: Any) -> Any:
    """Sums in HALF_LANES lanes, adds those in pairs, and then adds what is left in order."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def add_squares(sums: Any, start: Any, end: Any, step: int) -> Any:
            slot = cgutils.alloca_once_value(builder, sums)
            with cgutils.for_range_slice(builder, start, end, end.type(step)) as (i, _):
                value = _load(builder, builder.gep(values[0], [i]), sums.type)
                builder.store(builder.fadd(builder.load(slot), builder.fmul(value, value)), slot)
            return builder.load(slot)

        count = values[1]
        whole = builder.and_(count, count.type(-HALF_LANES))
        lanes = add_squares(HALF_FLOATS(None), count.type(0), whole, HALF_LANES)
        return add_squares(_fold_lanes(builder, lanes, (1, 2, 4)), whole, count, 1)

    return types.float32(pointer, types.intp), emit


@intrinsic
def add_wide(_: Any, sums: Any, vector: Any) -> Any:
    """Adds a vector to LANES float64 sums."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        sums, vector = values
        _store(builder, sums, builder.fadd(_load(builder, sums, DOUBLES), builder.fpext(vector, DOUBLES)))

    return types.void(sums, VECTOR), emit


@intrinsic
def wide_dot(_: Any, pointer: Any, factors: Any, count: Any) -> Any:
    """Multiplies `count` values by float64 factors, which are padded with zeros, and sums in float64."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        (pointer, factors, count), sums = values, cgutils.alloca_once_value(builder, DOUBLES(None))
        with cgutils.for_range_slice(builder, count.type(0), count, count.type(LANES)) as (i, _):
            wide = builder.fpext(_load_first(builder, pointer, i, count), DOUBLES)
            products = builder.fmul(wide, _load(builder, builder.gep(factors, [i]), DOUBLES))
            builder.store(builder.fadd(builder.load(sums), products), sums)
        return _fold_lanes(builder, builder.load(sums), (8, 4, 2, 1))

    return types.float64(pointer, factors, types.intp), emit


@intrinsic
def centred(_: Any, vector: Any, means: Any, gains: Any, centre: Any) -> Any:
    """Returns (vector - means) * gains - centre. It loads the two, and computes in float64."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        means, gains = (_load(builder, pointer, DOUBLES) for pointer in values[1:3])
        centre = builder.insert_element(DOUBLES(ir.Undefined), values[3], I32(0))
        wide = builder.fmul(builder.fsub(builder.fpext(values[0], DOUBLES), means), gains)
        return builder.fptrunc(builder.fsub(wide, _shuffle(builder, centre, centre, [0] * LANES)), FLOATS)

    return VECTOR(VECTOR, means, gains, types.float64), emit

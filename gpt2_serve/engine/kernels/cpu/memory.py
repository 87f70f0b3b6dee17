"""Raw pointers and atomic operations for compiled code. An operation's arguments are plain integers."""

import time
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gpt2_serve.engine.kernels.cpu.arrays import CACHE_LINE
from gpt2_serve.engine.kernels.cpu.host import ARM


def _pointer_to(dtype: Any) -> Any:
    @intrinsic
    def cast(_: Any, address: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return builder.inttoptr(values[0], context.get_value_type(signature.return_type))

        return types.CPointer(dtype)(types.int64), emit

    return cast


floats = _pointer_to(types.float32)
doubles = _pointer_to(types.float64)
halves = _pointer_to(types.uint16)  # Numba has no float16
bytes_ = _pointer_to(types.int8)
shorts = _pointer_to(types.int16)
ints = _pointer_to(types.int32)
longs = _pointer_to(types.int64)


@intrinsic
def at(_: Any, source: Any, offset: Any) -> Any:
    """Points `offset` elements past a pointer, or into a contiguous array, which it does not keep alive."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        is_array = isinstance(source, types.Array)
        start = context.make_array(source)(context, builder, values[0]).data if is_array else values[0]
        return builder.gep(start, [values[1]])

    return types.CPointer(source.dtype)(source, types.intp), emit


@intrinsic(prefer_literal=True)
def unpack(_: Any, pointer: Any, count: Any) -> Any:
    """Loads the first `count` values, as a tuple."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        items = [
            builder.load(builder.gep(values[0], [ir.IntType(32)(i)])) for i in range(count.literal_value)
        ]
        return context.make_tuple(builder, signature.return_type, items)

    return types.UniTuple(pointer.dtype, count.literal_value)(pointer, count), emit


def _on_stack(dtype: Any) -> Any:
    @intrinsic(prefer_literal=True)
    def allocate(_: Any, count: Any) -> Any:
        """Reserves `count` values until the caller returns. Tasks use no heap, so none can fail."""

        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            slot = cgutils.alloca_once(builder, context.get_value_type(dtype), size=count.literal_value)
            slot.align = 64
            return slot

        return types.CPointer(dtype)(count), emit

    return allocate


stack_floats = _on_stack(types.float32)
stack_doubles = _on_stack(types.float64)
stack_longs = _on_stack(types.int64)


@intrinsic
def address_of(_: Any, pointer: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.ptrtoint(values[0], ir.IntType(64))

    return types.int64(pointer), emit


@intrinsic
def call(_: Any, address: Any, arguments: Any) -> Any:
    """Calls the Kernel at an address with a tuple of arguments, which are pointers and 64-bit integers."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        convention, kinds = context.call_conv, tuple(arguments)
        function = builder.inttoptr(values[0], convention.get_function_type(types.none, kinds).as_pointer())
        convention.call_function(
            builder, function, types.none, kinds, cgutils.unpack_tuple(builder, values[1])
        )

    return types.void(types.int64, arguments), emit


def _prefetch(locality: int) -> Any:
    @intrinsic
    def fetch(_: Any, pointer: Any, count: Any) -> Any:
        """Starts to fetch `count` values into the caches. It cannot fault, so it may point past an array."""

        def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
            start, count = values
            byte_pointer, word = ir.IntType(8).as_pointer(), ir.IntType(32)
            kind = ir.FunctionType(ir.VoidType(), [byte_pointer, word, word, word])
            function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
            line = count.type(8 * CACHE_LINE // pointer.dtype.bitwidth)
            with cgutils.for_range_slice(builder, count.type(0), count, line) as (i, _):
                address = builder.bitcast(builder.gep(start, [i]), byte_pointer)
                builder.call(function, [address, word(0), word(locality), word(1)])

        return types.void(pointer, types.intp), emit

    return fetch


prefetch, prefetch_to_l2 = _prefetch(3), _prefetch(2)


@intrinsic
def atomic_increment(_: Any, pointer: Any) -> Any:
    """Adds one to a counter. Whoever reads the new value sees all that this thread wrote before."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.atomic_rmw("add", values[0], ir.IntType(32)(1), "acq_rel")

    return types.int32(pointer), emit


@intrinsic
def compare_and_swap(_: Any, pointer: Any, expected: Any, new: Any) -> Any:
    """Stores `new` if the counter holds `expected`. Of the threads that try, one is told True."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.extract_value(builder.cmpxchg(*values, "acq_rel", "acquire"), 1)

    return types.boolean(pointer, types.int32, types.int32), emit


@intrinsic
def atomic_read(_: Any, pointer: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load_atomic(values[0], "acquire", 4)

    return types.int32(pointer), emit


def _call(name: str, *arguments: Any) -> Any:
    @intrinsic
    def invoke(_: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
            kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
            builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)

        return types.void(), emit

    return invoke


# Arm's own hint, YIELD, does nothing on most cores. An instruction barrier does idle them.
pause = _call("llvm.aarch64.isb", ir.IntType(32)(15)) if ARM else _call("llvm.x86.sse2.pause")
sleep_briefly = _call("usleep", ir.IntType(32)(30))


@intrinsic
def monotonic_ns(_: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        word, clock = ir.IntType(64), ir.IntType(32)(time.CLOCK_MONOTONIC)
        timespec = cgutils.alloca_once(builder, word, size=2)
        kind = ir.FunctionType(clock.type, [clock.type, timespec.type])
        builder.call(cgutils.get_or_insert_function(builder.module, kind, "clock_gettime"), [clock, timespec])
        seconds, nanoseconds = (builder.load(builder.gep(timespec, [word(i)])) for i in range(2))
        return builder.add(builder.mul(seconds, word(10**9)), nanoseconds)

    return types.int64(), emit

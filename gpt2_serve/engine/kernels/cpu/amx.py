"""Multiplies integers with Intel's AMX, whose eight tile registers each hold 16 rows of 64 bytes.

It reads the same bytes as the register tile does with vpdpbusd, and gives the same bits. That one is used for
a few rows, and for all if this one fails its check at start.
"""

from functools import cache
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gpt2_serve.engine.kernels.cpu.arrays import CACHE_LINE, PANEL
from gpt2_serve.engine.kernels.cpu.formats import GROUP, WeightFormat
from gpt2_serve.engine.kernels.cpu.host import LANES, Kernel
from gpt2_serve.engine.kernels.cpu.linear import MULTIPLIER
from gpt2_serve.engine.kernels.cpu.memory import (
    address_of,
    at,
    atomic_read,
    bytes_,
    floats,
    ints,
    prefetch_to_l2,
    shorts,
    stack_floats,
)
from gpt2_serve.engine.kernels.cpu.thread_pool import FINISHED
from gpt2_serve.engine.kernels.cpu.tile_pass import I8, I32, POINTER
from gpt2_serve.engine.kernels.cpu.vector import FLOATS, INTS, VECTOR, fma, load, splat, store

AMX_ROWS = 16  # it reads whole tiles of inputs, so they need spare rows after them
LEAST_AMX_ROWS = 4  # with fewer, the register tile takes fewer cycles
PREFIX = "llvm.x86."  # of the instructions' names

_ROW_BYTES = 64
_PRODUCTS = 3 * AMX_ROWS * PANEL  # the int32 sums of a slab: of high bytes, of both kinds, and of low bytes


def _instruction(name: str, *registers: int) -> Any:
    """Returns a function that runs an instruction on these tile registers, and on (address, stride)."""

    @intrinsic
    def run(_: Any, memory: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
            given = cgutils.unpack_tuple(builder, values[0])
            operands = [*map(I8, registers), *(builder.inttoptr(a, POINTER) for a in given[:1]), *given[1:]]
            kind = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
            builder.call(cgutils.get_or_insert_function(builder.module, kind, PREFIX + name), operands)

        return types.void(memory), emit

    return run


_configure, _release = _instruction("ldtilecfg"), _instruction("tilerelease")
_zero0, _zero1, _zero2, _zero3 = (_instruction("tilezero", n) for n in range(4))
_store0, _store1, _store2, _store3 = (_instruction("tilestored64", n) for n in range(4))
_load4, _load5, _load6, _load7 = (_instruction("tileloadd64", n) for n in range(4, 8))
# As in `_add_1_4_7`: register 1 += register 4, which is signed, @ register 7, which is unsigned.
_add_0_4_6, _add_1_4_7, _add_2_4_6, _add_3_4_7, _add_1_5_6, _add_2_5_7 = (
    _instruction("tdpbsud", *map(int, registers)) for registers in ("046", "147", "246", "347", "156", "257")
)


@intrinsic(prefer_literal=True)
def _exact_sums(_: Any, products: Any, correction: Any, planes: Any) -> Any:
    """Puts LANES sums together from their planes' products, modulo 2**32, and converts them to float32."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        sums = INTS(None)
        for part in range(2 * planes.literal_value - 1):
            address = builder.bitcast(
                builder.gep(values[0], [I32(part * AMX_ROWS * PANEL)]), INTS.as_pointer()
            )
            sums = builder.add(builder.shl(sums, INTS([8] * LANES)), builder.load(address, align=4))
        first = builder.insert_element(INTS(None), values[1], I32(0))
        return builder.sitofp(builder.add(sums, builder.shuffle_vector(first, first, INTS(None))), FLOATS)

    return VECTOR(products, types.int32, planes), emit


@cache
def amx_multiplier(format: WeightFormat) -> Kernel:
    """Returns the MULTIPLIER that uses AMX, for a whole panel."""
    planes, record, slab_bytes = format.planes, format.record_bytes, format.slab_bytes
    step, line = 4 * PANEL * planes, 4 * PANEL  # the bytes between rows of a tile of weights, and of products

    def multiply(
        rows: int, depth: int, x: int, x_stride: int, slab: int, column: int,
        bias: Any, sums: Any, stride: int, state: Any,
    ) -> None:  # fmt: skip
        # The registers are set up at each call, since another library may use them on this thread.
        products = stack_floats(_PRODUCTS)
        out = address_of(products)
        store(products, 0, splat(0.0))
        bytes_(out)[0] = 1  # the palette
        for register in range(8):
            shorts(out)[8 + register], bytes_(out)[48 + register] = _ROW_BYTES, AMX_ROWS
        _configure((out,))
        share = slab_bytes // rows + CACHE_LINE  # of the next slab, which each row prefetches
        for k in range(0, depth, GROUP):
            if atomic_read(state) == FINISHED:
                break
            count, scales, w = min(GROUP, depth - k), floats(slab), slab + 4 * PANEL
            slab = w + count * PANEL * planes
            for first in range(0, rows, AMX_ROWS):
                inputs = x + first * record
                if planes == 1:  # four registers of sums, one for each strip
                    _zero0(()), _zero1(()), _zero2(()), _zero3(())
                    for i in range(0, count, _ROW_BYTES):
                        _load4((inputs + i, record))
                        _load6((w + i * PANEL, step)), _add_0_4_6(())
                        _load7((w + i * PANEL + 64, step)), _add_1_4_7(())
                        _load6((w + i * PANEL + 128, step)), _add_2_4_6(())
                        _load7((w + i * PANEL + 192, step)), _add_3_4_7(())
                    _store0((out, line)), _store1((out + 64, line))
                    _store2((out + 128, line)), _store3((out + 192, line))
                else:  # a strip at a time, with three registers of sums
                    for strip in range(0, line, _ROW_BYTES):
                        _zero0(()), _zero1(()), _zero2(())
                        for i in range(0, count, _ROW_BYTES):
                            high = w + 2 * i * PANEL + strip
                            _load4((inputs + i, record)), _load6((high, step)), _add_0_4_6(())
                            _load7((high + 4 * PANEL, step)), _add_1_4_7(())
                            _load5((inputs + GROUP + i, record)), _add_1_5_6(()), _add_2_5_7(())
                        _store0((out + strip, line))
                        _store1((out + AMX_ROWS * line + strip, line))
                        _store2((out + 2 * AMX_ROWS * line + strip, line))
                for r in range(first, min(first + AMX_ROWS, rows)):
                    prefetch_to_l2(bytes_(slab + r * slab_bytes // rows), share)
                    end, own = x + (r + 1) * record - CACHE_LINE, at(sums, r * stride)
                    for c in range(0, PANEL, LANES):
                        exact = _exact_sums(at(products, (r - first) * PANEL + c), ints(end)[1], planes)
                        store(
                            own, c, fma(exact * load(scales, c), floats(end)[0], load(own if k else bias, c))
                        )
            x += x_stride
        _release(())

    return Kernel(multiply, *MULTIPLIER, variant=f"_amx_{format.name}")

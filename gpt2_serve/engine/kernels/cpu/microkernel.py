"""Generates the register tile behind every matmul, as an LLVM function for a given processor.

    out[r, c] = start[r, c] + x[r, 0] * w[0, c] + x[r, 1] * w[1, c] + ...

A tile is up to MAX_ROWS rows by PANEL columns. It is computed in passes over as many columns as the
registers hold. Each output is summed in order of k, in runs of a fixed length, so neither the tile's shape
nor the registers' width changes a bit.

Float weights meet float32 inputs in fused multiply-adds. An integer tile covers one group: its sum is exact
whatever instruction makes it, and is then multiplied by the weights' scale and the inputs'. formats.py has
the layouts of both operands.

Numba code calls the function through `packed_tile` and `strips_tile`, whose strides count elements.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gpt2_serve.engine.kernels.cpu.formats import WeightFormat
from gpt2_serve.engine.kernels.cpu.host import TARGET
from gpt2_serve.engine.kernels.cpu.integer_passes import (
    BytePass,
    LowBitPass,
    MatrixPass,
    WinogradPass,
    WordPass,
)
from gpt2_serve.engine.kernels.cpu.tile_pass import I64, POINTER, FloatPass, Pass, RegisterTile

MAX_ROWS = 6
LOW_BIT_ROWS = 2  # drafts are for few sequences, and their long loops are slow to compile

# LLVM does not always detect Arm's instructions, and it splits vpdpwssd in two unless it is tuning for Zen.
_ATTRIBUTES = {
    "vnni": '"tune-cpu"="znver4"',
    "sdot": '"target-features"="+dotprod"',
    "smmla": '"target-features"="+i8mm"',
}


def tile_height(format: WeightFormat) -> int:
    return LOW_BIT_ROWS if format.low_bit else MAX_ROWS


def kind_of_pass(format: WeightFormat) -> type[Pass]:
    if format.low_bit:
        return LowBitPass
    if format.planes:
        return MatrixPass if format.target.dot_product == "smmla" else BytePass
    return WinogradPass if format.winograd else WordPass if format.integer else FloatPass


def pass_width(tile: RegisterTile, rows: int) -> int:
    """Returns the most columns for which the registers hold the sums, the weights, an input and a product."""
    target = tile.format.target
    if kind_of_pass(tile.format) is MatrixPass:  # which takes rows in pairs
        rows += rows % 2
    spare = 8 if tile.format.low_bit else 2  # which also needs masks
    widths = (n * target.lanes for n in (8, 4, 2, 1) if (rows + 1) * n + spare <= target.registers)
    return next(width for width in widths if width <= tile.width)


def define_tile(module: ir.Module, tile: RegisterTile) -> ir.Function:
    """Adds the function to a module, once. It is never inlined, so it compiles alike wherever it is used."""
    if tile.name in module.globals:
        return module.globals[tile.name]
    kinds = [I64 if p in ("rows", "depth") or p.endswith("stride") else POINTER for p in tile.parameters]
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), kinds), tile.name)
    function.linkage = "linkonce_odr"
    function.attributes.add("noinline")
    if attribute := _ATTRIBUTES.get(tile.format.target.dot_product):
        set.add(function.attributes, attribute)  # llvmlite's own `add` takes no attribute with a value

    builder = ir.IRBuilder(function.append_basic_block("entry"))
    given = dict(zip(tile.parameters, function.args, strict=True))
    done = function.append_basic_block("done")
    switch = builder.switch(given["rows"], done)
    for rows in range(1, tile_height(tile.format) + 1):
        switch.add_case(rows, case := function.append_basic_block(f"rows{rows}"))
        builder.position_at_end(case)
        width = pass_width(tile, rows)
        for first in range(0, tile.width, width):
            columns = range(first, first + width, tile.format.target.lanes)
            kind_of_pass(tile.format)(builder, tile, given, rows, columns).emit()
        builder.branch(done)
    builder.position_at_end(done)
    builder.ret_void()
    return function


def packed_tile(tile: RegisterTile) -> Any:
    @intrinsic
    def multiply(
        _: Any, rows: Any, depth: Any, x: Any, start: Any, out: Any, w: Any, ahead: Any, scales: Any
    ) -> Any:
        """Multiplies by one slab, and prefetches the slab at `ahead` as it goes.

        x, start, out and ahead are (pointer, stride). Only integer weights read `scales`.
        """
        operands = *map(_strided, (x, start, out)), w, _strided(ahead), scales
        return types.void(types.intp, types.intp, *operands), _calling(tile)

    return multiply


@intrinsic
def strips_tile(_: Any, rows: Any, depth: Any, x: Any, start: Any, out: Any, w: Any, ahead: Any) -> Any:
    """Multiplies by four strips of float columns, and prefetches the four strips at `ahead` as it goes.

    x, start and out are (pointer, stride), and w is (four pointers, stride).
    """
    tile = RegisterTile(WeightFormat(f"float{ahead.dtype.dtype.bitwidth}", TARGET), packed=False)
    return types.void(types.intp, types.intp, *map(_strided, (x, start, out, w)), ahead), _calling(tile)


def _strided(pair: Any) -> Any:
    return types.Tuple((pair[0], types.intp))


def _calling(tile: RegisterTile) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        arguments, itemsize = [], 1
        for kind, value in _flattened(builder, signature.args, values):
            if isinstance(kind, types.CPointer):
                arguments.append(builder.bitcast(value, POINTER))
                itemsize = kind.dtype.bitwidth // 8
            else:  # a stride follows its pointer
                arguments.append(builder.mul(value, I64(itemsize)))
        builder.call(define_tile(builder.module, tile), arguments)

    return emit


def _flattened(builder: Any, kinds: Any, values: Any) -> Any:
    for kind, value in zip(kinds, values, strict=True):
        if isinstance(kind, types.BaseTuple):
            yield from _flattened(builder, kind.types, cgutils.unpack_tuple(builder, value))
        else:
            yield kind, value

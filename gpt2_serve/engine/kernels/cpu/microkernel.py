"""Generates the register tile behind every matmul, as an LLVM function for a given processor.

    out[r, c] = start[r, c] + x[r, 0] * w[0, c] + x[r, 1] * w[1, c] + ...

A tile is up to MAX_ROWS rows by PANEL columns. It is computed in passes over as many columns as the
registers hold. Each output is summed in order of k, in runs of a fixed length, so neither the tile's shape
nor the registers' width changes a bit.

Float weights meet float32 inputs in fused multiply-adds. An integer tile covers one group: its sum is exact
whatever instruction makes it, and is then multiplied by the weights' scale and the inputs'. formats.py has
the layouts of both operands.
"""

from llvmlite import ir

from gpt2_serve.engine.kernels.cpu.formats import WeightFormat
from gpt2_serve.engine.kernels.cpu.integer_passes import BytePass, MatrixPass, WinogradPass, WordPass
from gpt2_serve.engine.kernels.cpu.tile_pass import I64, POINTER, FloatPass, Pass, Tile

MAX_ROWS = 6

# LLVM does not always detect Arm's instructions, and it splits vpdpwssd in two unless it is tuning for Zen.
_ATTRIBUTES = {
    "vnni": '"tune-cpu"="znver4"',
    "sdot": '"target-features"="+dotprod"',
    "smmla": '"target-features"="+i8mm"',
}


def kind_of_pass(format: WeightFormat) -> type[Pass]:
    if format.planes:
        return MatrixPass if format.target.dot_product == "smmla" else BytePass
    return WinogradPass if format.winograd else WordPass if format.integer else FloatPass


def pass_width(tile: Tile, rows: int) -> int:
    """Returns the most columns for which the registers hold the sums, the weights, an input and a product."""
    target, rows = tile.format.target, rows + rows % 2 * (kind_of_pass(tile.format) is MatrixPass)
    widths = (n * target.lanes for n in (8, 4, 2, 1) if (rows + 1) * n + 2 <= target.registers)
    return next(width for width in widths if width <= tile.width)


def define_tile(module: ir.Module, tile: Tile) -> ir.Function:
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
    for rows in range(1, MAX_ROWS + 1):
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

"""Matmuls on packed weights, with the bias, the activation and what follows them fused.

A task is some columns for one block of rows. It goes through each panel's weights a slab at a time, and all
its tiles read that slab from the first-level cache while they prefetch the next. It sums on its own stack,
and an epilogue then does something with the sums while they are still in the cache.
"""

from functools import cache
from typing import Any

from gpt2_serve.engine.kernels.cpu.arrays import CACHE_LINE, PANEL
from gpt2_serve.engine.kernels.cpu.formats import GROUP, WeightFormat
from gpt2_serve.engine.kernels.cpu.host import COUNTER, FLOATS, INTEGER, LANES, WORDS, Kernel, kernel
from gpt2_serve.engine.kernels.cpu.memory import (
    address_of,
    at,
    atomic_increment,
    atomic_read,
    bytes_,
    call,
    compare_and_swap,
    floats,
    stack_floats,
    unpack,
)
from gpt2_serve.engine.kernels.cpu.microkernel import packed_tile, tile_height
from gpt2_serve.engine.kernels.cpu.quantize import ROUNDING_WORDS
from gpt2_serve.engine.kernels.cpu.thread_pool import CLAIMED, FINISHED
from gpt2_serve.engine.kernels.cpu.tile_pass import STREAM_DISTANCE, STRIPS, RegisterTile
from gpt2_serve.engine.kernels.cpu.vector import load, store

BLOCK_ROWS = 144  # the most in one task

_SUMS_FLOATS = BLOCK_ROWS * GROUP

# Fills sums [rows, columns] with bias + x @ panel, unless another thread finishes the task meanwhile. Takes
# rows, depth, x, x_stride, panel, the first column in it, bias, sums, their stride, and the task's state.
MULTIPLIER = *[INTEGER] * 6, FLOATS, FLOATS, INTEGER, COUNTER
# Takes its own arguments, and then sums [rows, count] with their first row, rows, first column and count.
epilogue = kernel(WORDS, FLOATS, *[INTEGER] * 4)


@kernel(WORDS, INTEGER, COUNTER, COUNTER, WORDS)
def linear(arguments: Any, task: int, state: Any, done: Any, scratch: Any) -> None:
    """Computes a claimed task of activation(x @ weights + bias + delta), and hands it to the epilogue.

    Any number of threads may run one task at once, each on its own stack. The first to finish runs the
    epilogue, and the others give up. Where `unrounded` is given, each thread rounds that one row for itself.
    Only the first to finish reads the adapters, which a late thread might find freed.
    """
    weights, panel_bytes, depth, width, bias, activate, activation = unpack(arguments, 7)
    multiply, columns, all_rows, blocks, x, row_bytes, x_stride, unrounded = unpack(at(arguments, 7), 8)
    (expand, records, record_width), rounding = unpack(at(arguments, 15), 3), at(arguments, 18)
    finishing = at(rounding, ROUNDING_WORDS)
    if unrounded:
        x = address_of(scratch) + CACHE_LINE
        if not scratch[0]:
            call(rounding[0], (rounding, unrounded, 0, 1, 0, depth, x, x_stride))
            scratch[0] = 1
    column, block = task // blocks * columns, task % blocks
    first, count = block * all_rows // blocks, min(columns, width - column)
    rows, sums = (block + 1) * all_rows // blocks - first, stack_floats(_SUMS_FLOATS)
    for c in range(column, column + count, PANEL):
        operands = x + first * row_bytes, x_stride, weights + c // PANEL * panel_bytes, c % PANEL
        call(multiply, (rows, depth, *operands, at(floats(bias), c), at(sums, c - column), count, state))
    if activate and not expand:
        call(activate, (sums, rows * count, activation))
    if compare_and_swap(state, CLAIMED, FINISHED):
        if expand:
            call(expand, (records + 4 * first * record_width, record_width, sums, rows, column, count))
            if activate:
                call(activate, (sums, rows * count, activation))
        call(finishing[0], (at(finishing, 1), sums, first, rows, column, count))
        atomic_increment(done)


@cache
def multiplier(format: WeightFormat, width: int) -> Kernel:
    """Returns the MULTIPLIER that uses the register tile, for a whole panel or for a strip of LANES columns.

    x_stride is the bytes between the rows of float inputs, and between the groups of integer ones.
    """
    tile = RegisterTile(format, width=width)
    run_tile, integer, record_bytes = packed_tile(tile), format.integer, format.record_bytes
    slab_depth, slab_bytes, slab_steps = format.slab_depth, format.slab_bytes, format.slab_steps
    header_bytes, column_bytes = format.header_bytes, format.terms * (1 if format.planes else format.itemsize)
    streams, height = 1 if format.target.non_temporal == "all" else STRIPS, tile_height(format)

    def multiply(
        rows: int, depth: int, x: int, x_stride: int, slab: int, column: int,
        bias: Any, sums: Any, stride: int, state: Any,
    ) -> None:  # fmt: skip
        tiles = (rows + height - 1) // height
        row_bytes, slab_inputs = (record_bytes, x_stride) if integer else (x_stride, 4 * slab_depth)
        # Each tile prefetches its part of the next slab, so that memory is never idle. Each stream moves on
        # by `share` bytes at every one of a tile's steps.
        part = slab_bytes // (streams * tiles)
        share, (least, taller) = part // slab_steps + (part % slab_steps > 0), divmod(rows, tiles)
        lead = STREAM_DISTANCE - part if streams == 1 else 0
        for k in range(0, depth, slab_depth):
            if atomic_read(state) == FINISHED:
                return
            count, first = min(slab_depth, depth - k), 0
            w, scales = bytes_(slab + header_bytes + column * column_bytes), bytes_(slab + 4 * column)
            slab += header_bytes + count * (slab_bytes - header_bytes) // slab_depth
            for i in range(tiles):
                size, out = least + (i < taller), (at(sums, first * stride), stride)
                inputs, ahead = (
                    (bytes_(x + first * row_bytes), row_bytes),
                    (bytes_(slab + lead + i * part), share),
                )
                run_tile(size, count, inputs, out if k else (bias, 0), out, w, ahead, scales)
                first += size
            x += slab_inputs

    return Kernel(multiply, *MULTIPLIER, variant=f"_{tile.name}")


@epilogue
def store_sums(arguments: Any, sums: Any, first: int, rows: int, column: int, count: int) -> None:
    """Stores the sums plus a residual, or plus a shift for each row. An address of 0 is none."""
    out, stride, residual, shifts = unpack(arguments, 4)
    for row in range(rows):
        for c in range(0, count, LANES):
            y, offset = load(sums, row * count + c), (first + row) * stride + column + c
            if residual:
                y = y + load(floats(residual), offset)
            elif shifts:
                y = y + floats(shifts)[first + row]
            store(floats(out), offset, y)


@epilogue
def round_sums(arguments: Any, sums: Any, first: int, rows: int, column: int, count: int) -> None:
    """Rounds the sums, which are one group, as the inputs of the next matmul."""
    (out, group_stride, record_bytes), rounding = unpack(arguments, 3), at(arguments, 3)
    records = out + column // GROUP * group_stride + first * record_bytes
    call(rounding[0], (rounding, address_of(sums), count, rows, column, count, records, 0))

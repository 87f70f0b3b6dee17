"""Matmuls on packed weights, with the bias, activation and residual fused.

A task is one panel of columns for one block of rows. It goes through the panel's weights a slab at a time,
and all its tiles read that slab from the first-level cache while they prefetch the next.
"""

from typing import Any

import numpy as np

from gpt2_serve.engine.kernels.cpu.activations import activate
from gpt2_serve.engine.kernels.cpu.arrays import PANEL, padded
from gpt2_serve.engine.kernels.cpu.host import LANES, TARGET, compiled, entry_point
from gpt2_serve.engine.kernels.cpu.memory import (
    at,
    atomic_read,
    bytes_,
    compare_and_swap,
    floats,
    halves,
    shorts,
    stack_floats,
    unpack,
)
from gpt2_serve.engine.kernels.cpu.microkernel import FLOAT_SLAB, GROUP, INTEGER_SLAB, MAX_ROWS, RUN
from gpt2_serve.engine.kernels.cpu.tile import packed_tile
from gpt2_serve.engine.kernels.cpu.vector import fma, load, put, splat, store

BLOCK_ROWS = 22 * MAX_ROWS  # the most in one task
FREE, CLAIMED, FINISHED = range(3)  # a task's states

_BLOCK_SIZE = BLOCK_ROWS * PANEL


def pack(weight: np.ndarray) -> np.ndarray:
    """Turns [K, N] into panels [N / PANEL, K, PANEL]. In int8, the terms of one step lie side by side."""
    terms = TARGET.terms_per_step if weight.dtype == np.int8 else 1
    return padded(weight).reshape(len(weight) // terms, terms, -1, PANEL).transpose(2, 0, 3, 1)


def pack_floats(weight: np.ndarray, panels: np.ndarray) -> None:
    """Writes `pack(weight)` into float32 or float16 `panels`, many times faster than NumPy converts."""
    weight = weight if weight.flags.f_contiguous else np.ascontiguousarray(weight)
    steps = (stride // weight.itemsize for stride in weight.strides)
    _pack_floats(weight.ctypes.data, *weight.shape, *steps, panels.ctypes.data, panels.itemsize)


@entry_point
def _pack_floats(
    weight: int, depth: int, width: int, row_step: int, column_step: int, panels: int, itemsize: int
) -> None:
    """Packs the weights a square at a time, which suits row-major and column-major sources alike."""
    for first in range(0, depth, PANEL):
        for column in range(0, width, PANEL):
            count = min(PANEL, width - column)
            for k in range(first, min(first + PANEL, depth)):
                source = at(floats(weight), k * row_step + column * column_step)
                if itemsize == 2:
                    _pack_row(source, column_step, count, at(halves(panels), column * depth + k * PANEL))
                else:
                    _pack_row(source, column_step, count, at(floats(panels), column * depth + k * PANEL))


@compiled
def _pack_row(source: Any, step: int, count: int, target: Any) -> None:
    if step == 1:  # apart, so that it is compiled to vector instructions
        for c in range(count):
            put(target, c, source[c])
    else:
        for c in range(count):
            put(target, c, source[c * step])
    for c in range(count, PANEL):
        put(target, c, np.float32(0))


def row_blocks(rows: int, panels: int, threads: int) -> int:
    """Returns how many blocks to cut the rows into: more than they need, if threads would lack tasks."""
    return max(-(-rows // BLOCK_ROWS), min(-(-4 * threads // panels), rows // (2 * MAX_ROWS)))


@compiled
def linear(arguments: Any, task: int, state: Any) -> bool:
    """Computes a claimed task of out = activation(x @ weights + bias) + residual. A residual of 0 is none.

    Any number of threads may run one task at once, each on its own stack. The first to finish writes the
    result and returns True, and the others give up.
    """
    weights, scales, itemsize, depth, bias, activation = unpack(arguments, 6)
    x, x_stride, x_scales, all_rows, blocks, residual, out, stride = unpack(at(arguments, 6), 8)
    column, block, tiles = task // blocks * PANEL, task % blocks, -(-all_rows // MAX_ROWS)
    first = block * tiles // blocks * MAX_ROWS
    rows = min((block + 1) * tiles // blocks * MAX_ROWS, all_rows) - first
    sums, biases = stack_floats(_BLOCK_SIZE), at(floats(bias), column)
    if itemsize == 1:
        zeros = stack_floats(PANEL)
        for c in range(0, PANEL, LANES):
            store(zeros, c, splat(0.0))
        inputs = at(shorts(x), first * x_stride), x_stride
        w = at(bytes_(weights), column * depth), at(floats(scales), column * (depth // GROUP)), INTEGER_SLAB
        _multiply(rows, depth, inputs, w, zeros, sums, state)
        for i in range(0, rows * PANEL, LANES):
            store(sums, i, fma(load(sums, i), floats(x_scales)[first + i // PANEL], load(biases, i % PANEL)))
    else:
        unrounded = at(floats(x), first * x_stride), x_stride
        if itemsize == 2:
            w16 = at(halves(weights), column * depth), biases, FLOAT_SLAB
            _multiply(rows, depth, unrounded, w16, biases, sums, state)
        else:
            w32 = at(floats(weights), column * depth), biases, FLOAT_SLAB
            _multiply(rows, depth, unrounded, w32, biases, sums, state)
    activate(sums, rows * PANEL, activation)
    if not compare_and_swap(state, CLAIMED, FINISHED):
        return False
    for row in range(rows):
        for c in range(0, PANEL, LANES):
            y, offset = load(sums, row * PANEL + c), (first + row) * stride + column + c
            store(floats(out), offset, y + load(floats(residual), offset) if residual else y)
    return True


@compiled
def _multiply(rows: int, depth: int, inputs: Any, weights: Any, start: Any, sums: Any, state: Any) -> None:
    """Fills `sums` [rows, PANEL], unless another thread finishes the task meanwhile."""
    (x, x_stride), (w, scales, slab) = inputs, weights
    tiles = -(-rows // MAX_ROWS)
    # Each tile prefetches its share of the next slab, so that memory is never idle. The slab is
    # fetched as four streams, which each move on by `share` at every one of a tile's 128 steps.
    share = -(-(slab * LANES) // (RUN * tiles))
    for k in range(0, depth, slab):
        if atomic_read(state) == FINISHED:
            return
        count, first = min(slab, depth - k), 0
        for i in range(tiles):
            size = rows // tiles + (i < rows % tiles)
            out = at(sums, first * PANEL), PANEL
            ahead = at(w, (k + slab) * PANEL + i * slab * LANES // tiles), share
            so_far, tile_inputs = out if k else (start, 0), (at(x, first * x_stride + k), x_stride)
            slab_scales = at(scales, k // GROUP * PANEL)
            packed_tile(size, count, tile_inputs, so_far, out, at(w, k * PANEL), ahead, slab_scales)
            first += size

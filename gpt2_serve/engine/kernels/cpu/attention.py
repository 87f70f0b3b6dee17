"""Causal attention over the paged KV cache. Prefill and decode take one path, a tile of rows at a time.

A block holds LANES positions of each head. Keys are stored [blocks, heads, d, LANES], and values
[blocks, heads, LANES, d padded], which makes each block the weights of a small matmul. Blocks are read in
fours, which memory serves faster than one at a time.

One operation writes the step's keys and values, and the next attends. In both, a task is one head of every
nth tile, so that there can be more tasks than heads.
"""

from functools import cache
from typing import Any

import numpy as np

from gpt2_serve.engine.batch import BLOCK_SIZE
from gpt2_serve.engine.kernels.cpu.arrays import PANEL, padded_width
from gpt2_serve.engine.kernels.cpu.host import INTEGER, LANES, WORDS, Kernel, compiled
from gpt2_serve.engine.kernels.cpu.memory import at, floats, halves, ints, longs, prefetch, unpack
from gpt2_serve.engine.kernels.cpu.microkernel import MAX_ROWS
from gpt2_serve.engine.kernels.cpu.tile import strips_tile
from gpt2_serve.engine.kernels.cpu.vector import exp, fma, lane_numbers, load, peak, put, splat, store, total

assert BLOCK_SIZE == LANES


def scores_span(context: int) -> int:
    """Returns the stride between rows of scores, which would evict each other if they were 4 KiB apart."""
    return padded_width(context) + LANES


def scratch_width(span: int, d_padded: int) -> int:
    """Returns the floats that one task needs: zeros, sums, and a tile's scores and mixed values."""
    return PANEL + LANES + MAX_ROWS * (span + d_padded)


_scratch_width = compiled(scratch_width)


@cache
def operations(itemsize: int) -> tuple[Kernel, Kernel]:
    """Returns the operation that writes a cache of float16 or float32, and the one that attends."""
    pointer = halves if itemsize == 2 else floats

    def write(arguments: Any, task: int) -> None:
        _run_task(at(arguments, 2), task, True, pointer(arguments[0]), pointer(arguments[1]))

    def attend(arguments: Any, task: int) -> None:
        _run_task(at(arguments, 2), task, False, pointer(arguments[0]), pointer(arguments[1]))

    return Kernel(write, WORDS, INTEGER, variant=str(itemsize)), Kernel(
        attend, WORDS, INTEGER, variant=str(itemsize)
    )


@compiled
def _run_task(arguments: Any, task: int, writing: bool, all_keys: Any, all_values: Any) -> None:
    heads, d, d_padded, step, splits, qkv, stride = unpack(arguments, 7)
    _, positions, tiles, tables, num_tiles, table_width, span = unpack(longs(step), 7)
    head, first_tile = divmod(task, splits)
    # From here on, everything is this head's own.
    keys = at(all_keys, head * d * LANES), heads * d * LANES
    values = at(all_values, head * LANES * d_padded), heads * LANES * d_padded
    for t in range(first_tile, num_tiles, splits):
        sequence, first, rows = unpack(at(ints(tiles), 3 * t), 3)
        table, position = at(ints(tables), sequence * table_width), ints(positions)[first]
        queries = at(floats(qkv), first * stride + head * d)
        # Blocks are scattered, so the processor is told which come next: the next tile's, or the next head's.
        last = t + splits >= num_tiles
        next_sequence, next_row = unpack(at(ints(tiles), 3 * (first_tile if last else t + splits)), 2)
        next_table = at(ints(tables), next_sequence * table_width)
        next_keys = at(keys[0], last * d * LANES), keys[1]
        if writing:
            next_block, next_offset = divmod(ints(positions)[next_row], LANES)
            next_value = at(_block(values, next_table[next_block]), (last * LANES + next_offset) * d_padded)
            prefetch(_block(next_keys, next_table[next_block]), d * LANES)
            prefetch(next_value, d_padded)
            for r in range(rows):
                key = at(queries, r * stride + heads * d)
                _write(key, at(key, heads * d), d, d_padded, keys, values, table, position + r)
        else:
            scaling, scratch, out, out_stride = unpack(at(arguments, 7), 4)
            result = at(floats(out), first * out_stride + head * d), out_stride
            tile = rows, position, (queries, stride), result
            sizes, upcoming = (d, d_padded, span), _four(next_keys, next_table, 0, table_width)
            memory = at(floats(scratch), task * _scratch_width(span, d_padded))
            scale, slope = floats(scaling)[0], floats(scaling)[1 + head]
            _attend(tile, sizes, (scale, slope), keys, values, table, upcoming, memory)


@compiled
def _attend(
    tile: Any, sizes: Any, scaling: Any, keys: Any, values: Any, table: Any, upcoming: Any, scratch: Any
) -> None:
    """Attends with one head of one tile. It prefetches its keys, its values, and then `upcoming`."""
    (rows, position, queries, (result, result_stride)), (d, d_padded, span) = tile, sizes
    zeros, sums, scores = (scratch, 0), at(scratch, PANEL), at(scratch, PANEL + LANES)
    mixed = at(scores, MAX_ROWS * span)  # scores is [MAX_ROWS, span], and this [MAX_ROWS, d_padded]
    for i in range(0, PANEL, LANES):
        store(scratch, i, splat(0.0))
    blocks = -(-(position + rows) // LANES)

    for b in range(0, blocks, 4):
        ahead = _four(keys, table, b + 4, blocks) if b + 4 < blocks else _four(values, table, 0, blocks)
        w = _four(keys, table, b, blocks), LANES
        strips_tile(rows, d, queries, zeros, (at(scores, b * LANES), span), w, ahead)

    for r in range(rows):
        sums[r] = _softmax(at(scores, r * span), position + r + 1, blocks * LANES, *scaling)

    # The later positions of a tile have weight zero in its earlier rows, and so change no bit of them.
    for b in range(blocks):
        x, depth = (at(scores, b * LANES), span), min(LANES, position + rows - b * LANES)
        next_four = b // 4 * 4 + 4
        ahead = _four(values, table, next_four, blocks) if next_four < blocks else upcoming
        quarter = b % 4 * LANES * LANES
        ahead = at(ahead[0], quarter), at(ahead[1], quarter), at(ahead[2], quarter), at(ahead[3], quarter)
        for c in range(0, d_padded, PANEL):
            v, so_far = at(_block(values, table[b]), c), (at(mixed, c), d_padded)
            w = (v, at(v, LANES), at(v, 2 * LANES), at(v, 3 * LANES)), d_padded
            strips_tile(rows, depth, x, so_far if b else zeros, so_far, w, ahead)

    for r in range(rows):
        divisor, source, target = sums[r], at(mixed, r * d_padded), at(result, r * result_stride)
        for i in range(d):
            target[i] = source[i] / divisor


@compiled
def _write(
    key: Any, value: Any, d: int, d_padded: int, keys: Any, values: Any, table: Any, position: int
) -> None:
    block, offset = table[position // LANES], position % LANES
    key_slot, value_slot = at(_block(keys, block), offset), at(_block(values, block), offset * d_padded)
    for i in range(d):
        put(key_slot, i * LANES, key[i])
    for i in range(d):
        put(value_slot, i, value[i])
    for i in range(d, d_padded):
        put(value_slot, i, np.float32(0))


@compiled
def _block(blocks: Any, index: int) -> Any:
    start, stride = blocks
    return at(start, index * stride)


@compiled
def _four(blocks: Any, table: Any, first: int, count: int) -> Any:
    """Returns four blocks in a row. Past the table's `count`, its last block stands in."""
    return (
        _block(blocks, table[first]),
        _block(blocks, table[min(first + 1, count - 1)]),
        _block(blocks, table[min(first + 2, count - 1)]),
        _block(blocks, table[min(first + 3, count - 1)]),
    )


@compiled
def _softmax(scores: Any, visible: int, count: int, scale: Any, slope: Any) -> Any:
    """Turns scores into weights in place, all but the division. Returns their sum."""
    if slope:  # ALiBi. Distances count back from the query, so near keys lose no bits late in a long text
        for i in range(0, count, LANES):
            store(scores, i, fma(lane_numbers() + (i + 1 - visible), slope, load(scores, i) * scale))
        scale = np.float32(1)
    for i in range(visible, count):
        scores[i] = -np.inf
    best = peak(scores, count)
    sums = splat(0.0)
    for i in range(0, count, LANES):
        weights = exp((load(scores, i) - best) * scale)
        store(scores, i, weights)
        sums = sums + weights
    return total(sums)

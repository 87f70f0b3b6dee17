"""Causal attention over the paged KV cache. Prefill and decode take one path, a tile of rows at a time.

A block holds LANES positions of each head. Keys are stored [blocks, heads, d, LANES], and values
[blocks, heads, LANES, d padded], which makes each block the weights of a small matmul. Blocks are read in
fours, which memory serves faster than one at a time.

One operation writes the step's keys and values, and the next attends. In both, a task is one head of every
nth tile, so that there can be more tasks than heads.

A lone row is cut finer where there are more threads than heads, with the same bits. The first operation then
also scores the keys, and a task is every nth four of a head's blocks. In the second, it is LANES values.
"""

from functools import cache
from typing import Any

import numpy as np

from gpt2_serve.engine.batch import BLOCK_SIZE
from gpt2_serve.engine.kernels.cpu.arrays import PANEL, padded_width
from gpt2_serve.engine.kernels.cpu.host import INTEGER, LANES, WORDS, Kernel, compiled
from gpt2_serve.engine.kernels.cpu.memory import at, floats, halves, ints, longs, prefetch, unpack
from gpt2_serve.engine.kernels.cpu.microkernel import MAX_ROWS, strips_tile
from gpt2_serve.engine.kernels.cpu.vector import (
    exp,
    fma,
    lane_numbers,
    load,
    peak,
    put,
    splat,
    store,
    total,
    where_below,
)

assert BLOCK_SIZE == LANES


def scores_span(context: int) -> int:
    """Returns the stride between rows of scores, which would evict each other if they were 4 KiB apart."""
    return padded_width(context) + LANES


def scratch_width(span: int, d_padded: int) -> int:
    """Returns the floats that one task needs: zeros, sums, and a tile's scores and mixed values."""
    return PANEL + LANES + MAX_ROWS * (span + d_padded)


_scratch_width = compiled(scratch_width)


@cache
def operations(itemsize: int, lone_row: bool) -> tuple[Kernel, Kernel]:
    """Returns the two operations, for a cache of float16 or float32. Both take the same arguments."""
    pointer = halves if itemsize == 2 else floats

    def kernel(run: Any) -> Kernel:
        def task(arguments: Any, number: int) -> None:
            all_keys, all_values, heads, d, d_padded, splits = unpack(arguments, 6)
            head, split = number // splits, number % splits
            # A head's own blocks: the first, and the stride between them.
            keys = at(pointer(all_keys), head * d * LANES), heads * d * LANES
            values = at(pointer(all_values), head * LANES * d_padded), heads * LANES * d_padded
            run(at(arguments, 2), head, split, keys, values)

        return Kernel(task, WORDS, INTEGER, variant=f"{run.__name__}_{itemsize}")

    first, second = (_score_lone_row, _mix_lone_row) if lone_row else (_write_tiles, _attend_tiles)
    return kernel(first), kernel(second)


@compiled
def _write_tiles(arguments: Any, head: int, split: int, keys: Any, values: Any) -> None:
    heads, d, d_padded, splits, step, qkv, stride = unpack(arguments, 7)
    _, positions, tiles, tables, num_tiles, table_width = unpack(longs(step), 6)
    for t in range(split, num_tiles, splits):
        # Blocks are scattered, so the processor is told which come next: the next tile's, or the next head's.
        last = t + splits >= num_tiles
        sequence, first = unpack(at(ints(tiles), 3 * (split if last else t + splits)), 2)
        position = ints(positions)[first]
        block = ints(tables)[sequence * table_width + position // LANES]
        prefetch(at(_block(keys, block), last * d * LANES), d * LANES)
        prefetch(at(_block(values, block), (last * LANES + position % LANES) * d_padded), d_padded)

        sequence, first, rows = unpack(at(ints(tiles), 3 * t), 3)
        for row in range(first, first + rows):
            key, table = (
                at(floats(qkv), row * stride + (heads + head) * d),
                at(ints(tables), sequence * table_width),
            )
            prefetch(at(key, MAX_ROWS * splits * stride), d)
            prefetch(at(key, MAX_ROWS * splits * stride + heads * d), d)
            _write(key, at(key, heads * d), d, d_padded, keys, values, table, ints(positions)[row])


@compiled
def _attend_tiles(arguments: Any, head: int, split: int, keys: Any, values: Any) -> None:
    _, d, d_padded, splits, step, qkv, stride, scaling, scratch, out, out_stride = unpack(arguments, 11)
    _, positions, tiles, tables, num_tiles, table_width, span = unpack(longs(step), 7)
    memory = at(floats(scratch), (head * splits + split) * _scratch_width(span, d_padded))
    scale_and_slope = floats(scaling)[0], floats(scaling)[1 + head]
    for t in range(split, num_tiles, splits):
        last = t + splits >= num_tiles
        next_sequence, next_row, next_rows = unpack(at(ints(tiles), 3 * (split if last else t + splits)), 3)
        next_keys = at(keys[0], last * d * LANES), keys[1]
        upcoming = _four(next_keys, at(ints(tables), next_sequence * table_width), 0, table_width)
        for row in range(next_row, next_row + next_rows):
            prefetch(at(floats(qkv), row * stride + (head + last) * d), d)

        sequence, first, rows = unpack(at(ints(tiles), 3 * t), 3)
        queries = at(floats(qkv), first * stride + head * d), stride
        result = at(floats(out), first * out_stride + head * d), out_stride
        tile, table = (
            (rows, ints(positions)[first], queries, result),
            at(ints(tables), sequence * table_width),
        )
        _attend(tile, (d, d_padded, span), scale_and_slope, keys, values, table, upcoming, memory)


@compiled
def _score_lone_row(arguments: Any, head: int, split: int, keys: Any, values: Any) -> None:
    """Each task's scratch has zeros and then a row of weights. A head's scores follow those of its first."""
    heads, d, d_padded, splits, step, qkv, _, _, scratch = unpack(arguments, 9)
    _, positions, _, tables, _, _, span = unpack(longs(step), 7)
    position, table, query = ints(positions)[0], ints(tables), at(floats(qkv), head * d)
    if position // PANEL % splits == split:  # this task alone reads that key
        _write(at(query, heads * d), at(query, 2 * heads * d), d, d_padded, keys, values, table, position)
    first, blocks = at(floats(scratch), head * splits * _scratch_width(span, d_padded)), position // LANES + 1
    zeros = _zeros(at(first, split * _scratch_width(span, d_padded)))
    for b in range(4 * split, blocks, 4 * splits):
        ahead = _four(keys, table, min(b + 4 * splits, blocks - 1), blocks)
        scores = at(first, PANEL + span + b * LANES), 0
        strips_tile(1, d, (query, 0), zeros, scores, (_four(keys, table, b, blocks), LANES), ahead)


@compiled
def _mix_lone_row(arguments: Any, head: int, split: int, keys: Any, values: Any) -> None:
    _, d, d_padded, splits, step, _, _, scaling, scratch, out = unpack(arguments, 10)
    _, positions, _, tables, _, _, span = unpack(longs(step), 7)
    visible, first = (
        ints(positions)[0] + 1,
        at(floats(scratch), head * splits * _scratch_width(span, d_padded)),
    )
    weights, blocks = (
        at(first, split * _scratch_width(span, d_padded) + PANEL),
        (visible + LANES - 1) // LANES,
    )
    for i in range(0, visible, LANES):
        store(weights, i, load(first, PANEL + span + i))
    scale, best = _mask(weights, visible, blocks * LANES, floats(scaling)[0], floats(scaling)[1 + head])
    divisor, mixed = _exponentiate(weights, blocks * LANES, scale, best), splat(0.0)
    for b in range(blocks):  # in the order of the register tile
        block, part = at(_block(values, ints(tables)[b]), split * LANES), splat(0.0)
        ahead = at(_block(values, ints(tables)[min(b + 2, blocks - 1)]), split * LANES)
        for i in range(min(LANES, visible - b * LANES)):
            prefetch(at(ahead, i * d_padded), LANES)
            part = fma(weights[b * LANES + i], load(block, i * d_padded), part)
        mixed = mixed + part
    store(weights, 0, mixed)
    _divide(weights, divisor, min(LANES, d - split * LANES), at(floats(out), head * d + split * LANES))


@compiled
def _attend(
    tile: Any, sizes: Any, scaling: Any, keys: Any, values: Any, table: Any, upcoming: Any, scratch: Any
) -> None:
    """Attends with one head of one tile. It prefetches its keys, its values, and then `upcoming`."""
    (rows, position, queries, (result, result_stride)), (d, d_padded, span) = tile, sizes
    zeros, sums, scores = _zeros(scratch), at(scratch, PANEL), at(scratch, PANEL + LANES)
    mixed = at(scores, MAX_ROWS * span)  # scores is [MAX_ROWS, span], and this [MAX_ROWS, d_padded]
    blocks = (position + rows + LANES - 1) // LANES

    for b in range(0, blocks, 4):
        ahead = _four(keys, table, b + 4, blocks) if b + 4 < blocks else _four(values, table, 0, blocks)
        w = _four(keys, table, b, blocks), LANES
        strips_tile(rows, d, queries, zeros, (at(scores, b * LANES), span), w, ahead)

    # In two loops, so that each row's horizontal maximum overlaps the next row's work.
    scale = scaling[0]
    for r in range(rows):
        scale, sums[r] = _mask(at(scores, r * span), position + r + 1, blocks * LANES, *scaling)
    for r in range(rows):
        sums[r] = _exponentiate(at(scores, r * span), blocks * LANES, scale, sums[r])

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
        _divide(at(mixed, r * d_padded), sums[r], d, at(result, r * result_stride))


@compiled
def _zeros(scratch: Any) -> Any:
    """Returns a tile's start, with stride 0."""
    for i in range(0, PANEL, LANES):
        store(scratch, i, splat(0.0))
    return scratch, 0


@compiled
def _divide(source: Any, divisor: Any, count: int, target: Any) -> None:
    for i in range(0, count - LANES + 1, LANES):
        store(target, i, load(source, i) / divisor)
    for i in range(count // LANES * LANES, count):
        target[i] = source[i] / divisor


@compiled
def _write(
    key: Any, value: Any, d: int, d_padded: int, keys: Any, values: Any, table: Any, position: int
) -> None:
    block, offset = table[position // LANES], position % LANES
    key_slot, value_slot = at(_block(keys, block), offset), at(_block(values, block), offset * d_padded)
    for i in range(d):
        put(key_slot, i * LANES, key[i])
    for i in range(0, d_padded, LANES):
        store(value_slot, i, where_below(lane_numbers(), d - i, load(value, i), 0.0) if i < d else splat(0.0))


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
def _mask(scores: Any, visible: int, count: int, scale: Any, slope: Any) -> tuple[Any, Any]:
    """Hides the scores of later positions. Returns the scale that is left to apply, and the largest score."""
    if slope:  # ALiBi. Distances count back from the query, so near keys lose no bits late in a long text
        for i in range(0, count, LANES):
            store(scores, i, fma(lane_numbers() + (i + 1 - visible), slope, load(scores, i) * scale))
        scale = np.float32(1)
    for i in range(visible // LANES * LANES, count, LANES):
        store(scores, i, where_below(lane_numbers(), visible - i, load(scores, i), -np.inf))
    return scale, peak(scores, count)


@compiled
def _exponentiate(scores: Any, count: int, scale: Any, best: Any) -> Any:
    """Turns scores into the softmax's weights in place, all but the division. Returns their sum."""
    sums = splat(0.0)
    for i in range(0, count, LANES):
        weights = exp((load(scores, i) - best) * scale)
        store(scores, i, weights)
        sums = sums + weights
    return total(sums)

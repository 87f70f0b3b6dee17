"""Adds each row's low-rank product to a matmul, in two stages, as Punica's kernels do.

`shrink` is an operation before the matmul. It multiplies a row by its adapter's `down`, and leaves a *record*
of RECORD_HEADER floats and then the products. The header has two int64: the address of `up`, and the rank,
which is 0 if the row has no delta. `expand` runs inside the matmul's tasks, on sums that are still in the
cache. Both sum each output in one fixed order, in float32, so a row's bits depend on nothing else.

An adapter is one array. It starts with a table of ENTRY int64 for each target: the rank, and the addresses of

    scales      float32 [rank]
    down        [rank, inputs]
    up          panels of [rank, PANEL], as the register tile reads them

whose inputs and outputs are padded with zeros to whole panels. Its handle is the table's address.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from gpt2_serve.engine.adapter import StoredAdapter
from gpt2_serve.engine.kernels.cpu.arrays import CACHE_LINE, PANEL, address, aligned, padded
from gpt2_serve.engine.kernels.cpu.command_buffer import Buffer, CommandBuffer
from gpt2_serve.engine.kernels.cpu.formats import WeightFormat
from gpt2_serve.engine.kernels.cpu.host import FLOATS, INTEGER, LANES, WORDS, Kernel
from gpt2_serve.engine.kernels.cpu.memory import at, bytes_, floats, halves, ints, longs, unpack
from gpt2_serve.engine.kernels.cpu.microkernel import MAX_ROWS, packed_tile
from gpt2_serve.engine.kernels.cpu.rowwise import NormWords, normalize
from gpt2_serve.engine.kernels.cpu.tile_pass import RegisterTile
from gpt2_serve.engine.kernels.cpu.vector import fma, lane_numbers, load, splat, total, where_below
from gpt2_serve.engine.kernels.low_rank import stored_as
from gpt2_serve.models.formats.lora import MATRICES, AdapterWeights

ENTRY = 4
RECORD_HEADER = 4
AT_ONCE = 4  # rows of `down`, whose sums then fit the registers of every processor


class CpuDelta(NamedTuple):
    handles: int  # the address of a word that holds the address of the step's handles
    rows: int  # the address of the step's rows that the matmul has, or 0 if it has them all
    target: int
    rank: int  # no row's is higher


def _precision(model: WeightFormat) -> str:
    return "float32" if model.precision == "float32" else "float16"


def kernels_for(model: WeightFormat) -> list[Kernel]:
    return [shrinker(_precision(model)), expander(model, PANEL), expander(model, LANES)]


def store(weights: AdapterWeights, model: WeightFormat) -> StoredAdapter:
    table = np.zeros((weights.sizes.layers * len(MATRICES), ENTRY), np.int64)
    parts = [table]
    for factors in weights.factors.values():
        down, up, scales = stored_as(factors, _precision(model))
        parts += scales, padded(down), padded(up).reshape(len(up), -1, PANEL).swapaxes(0, 1)
    starts = np.cumsum([0, *(-(-part.nbytes // CACHE_LINE) * CACHE_LINE for part in parts)])
    memory, targets = aligned(starts[-1], dtype=np.uint8), list(weights.factors)
    table[targets, 0] = [len(factors.down) for factors in weights.factors.values()]
    table[targets, 1:] = address(memory) + starts[1:-1].reshape(-1, ENTRY - 1)
    for part, start in zip(parts, starts, strict=False):
        np.ndarray(part.shape, part.dtype, memory, start)[:] = part
    return StoredAdapter(memory, address(memory), memory.nbytes)


def queue_shrink(
    commands: CommandBuffer, model: WeightFormat, delta: CpuDelta, x: Buffer, inputs: int, norm: NormWords
) -> Buffer:
    """Returns the rows' records. The `norm` is one that x has not been through yet, or NO_NORM."""
    parts = max(min(commands.pool.threads // max(x.rows, 1), delta.rank // LANES), 1)
    records = commands.buffer(x.rows, RECORD_HEADER + delta.rank)
    normal = commands.buffer(x.rows * parts if norm.width else 1, x.width)
    arguments = *delta[:3], parts, x.address, x.width, inputs, normal.address, records.address, records.width
    shrink = shrinker(_precision(model))
    commands.add(shrink, x.rows * parts, *arguments, *norm)
    return records


@cache
def shrinker(precision: str) -> Kernel:
    """Returns the operation that writes the records. A task is one of `parts` shares of a row's rank."""
    pointer = floats if precision == "float32" else halves

    def shrink(arguments: Any, task: int) -> None:
        handles, rows, target, parts, x, stride, inputs, normal, records, record_width = unpack(arguments, 10)
        norm, row, part = at(arguments, 10), task // parts, task % parts
        handle = longs(longs(handles)[0])[ints(rows)[row] if rows else row]
        rank, scales, down, up = unpack(at(longs(handle), target * ENTRY), ENTRY) if handle else (0, 0, 0, 0)
        record = records + 4 * row * record_width
        if not part:
            longs(record)[0], longs(record)[1] = up, rank
        if rank <= part * AT_ONCE:
            return
        values, out = at(floats(x), row * stride), at(floats(record), RECORD_HEADER)
        if norm[0]:
            normalize(norm, values, stride, at(floats(normal), task * stride))
            values = at(floats(normal), task * stride)
        for r0 in range(part * AT_ONCE, rank, parts * AT_ONCE):
            r1, r2, r3 = min(r0 + 1, rank - 1), min(r0 + 2, rank - 1), min(r0 + 3, rank - 1)
            a = b = c = d = splat(0.0)
            for i in range(0, inputs, LANES):
                v, column = load(values, i), at(pointer(down), i)
                if i + LANES > inputs:  # what lies past a row's end may be NaN
                    v = where_below(lane_numbers(), inputs - i, v, 0.0)
                a, b = fma(v, load(column, r0 * stride), a), fma(v, load(column, r1 * stride), b)
                c, d = fma(v, load(column, r2 * stride), c), fma(v, load(column, r3 * stride), d)
            out[r0], out[r1] = total(a) * floats(scales)[r0], total(b) * floats(scales)[r1]
            out[r2], out[r3] = total(c) * floats(scales)[r2], total(d) * floats(scales)[r3]

    return Kernel(shrink, WORDS, INTEGER, variant=f"_{precision}")


@cache
def expander(model: WeightFormat, width: int) -> Kernel:
    """Returns the kernel that adds the deltas to a task's sums [rows, count], which start at `column`."""
    tile = RegisterTile(WeightFormat(_precision(model), model.target), width=width)
    run_tile, itemsize = packed_tile(tile), tile.format.itemsize

    def expand(records: int, record_width: int, sums: Any, rows: int, column: int, count: int) -> None:
        first = 0
        while first < rows:  # a tile is consecutive rows of one adapter
            record, size = records + 4 * first * record_width, 1
            up, rank = unpack(longs(record), 2)
            while size < min(MAX_ROWS, rows - first) and longs(record + 4 * size * record_width)[0] == up:
                size += 1
            for c in range(0, count if rank else 0, width):
                panel, offset = divmod(column + c, PANEL)
                w, out = (
                    bytes_(up + (panel * PANEL * rank + offset) * itemsize),
                    (at(sums, first * count + c), count),
                )
                inputs = at(floats(record), RECORD_HEADER), record_width
                run_tile(size, rank, inputs, out, out, w, (w, 0), w)
            first += size

    return Kernel(expand, INTEGER, INTEGER, FLOATS, INTEGER, INTEGER, INTEGER, variant=f"_{tile.name}")

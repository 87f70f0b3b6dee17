"""Packs a matrix into the panels of its format, or copies a table. A task is PANEL columns, or rows.

Floats are checked as they are stored. The weights of an integer matrix have been checked by `balance`.
"""

from typing import Any

import numpy as np

from gpt2_serve.engine.batch import Floats
from gpt2_serve.engine.kernels.cpu.arrays import CACHE_LINE, PANEL, padded, padded_width
from gpt2_serve.engine.kernels.cpu.command_buffer import CommandBuffer
from gpt2_serve.engine.kernels.cpu.formats import GROUP, PAIRED, WeightFormat
from gpt2_serve.engine.kernels.cpu.host import FLOATS, INTEGER, LANES, compiled, kernel, operation
from gpt2_serve.engine.kernels.cpu.memory import (
    address_of,
    at,
    bytes_,
    call,
    floats,
    halves,
    ints,
    prefetch,
    shorts,
    stack_floats,
    unpack,
)
from gpt2_serve.engine.kernels.cpu.packing_vector import HALF_LANES, larger_magnitude, load_first, transpose
from gpt2_serve.engine.kernels.cpu.quantize import Rounding
from gpt2_serve.engine.kernels.cpu.source import SOURCE_WORDS, Source
from gpt2_serve.engine.kernels.cpu.vector import load, splat, store
from gpt2_serve.engine.kernels.cpu.weights import Address
from gpt2_serve.engine.kernels.interface import check_range

_STRIDE = GROUP + LANES  # of a slab's columns while they are rounded, so that they do not evict each other
_RECORD = 2 * GROUP + CACHE_LINE
_SLAB_FLOATS, _RECORDS_FLOATS, _BAND_FLOATS = PANEL * _STRIDE, PANEL * _RECORD // 4, PANEL * HALF_LANES
_HEADER_WORD = 2 * GROUP // 4  # of a record
_ROWS_AHEAD, _FLOATS_AHEAD = 16, 1024  # that are prefetched, of a panel and of a table


def pack_table(commands: CommandBuffer, table: Floats) -> Address:
    """Stores an embedding table, with zeros after each row."""
    rows, width = table.shape
    address = commands.weights.address_of(commands.weights.allocate(rows, padded_width(width)))
    largest = np.empty((-(-rows // PANEL), LANES), np.float32)
    arguments = commands.hold(table), rows, width, address, padded_width(width), commands.hold(largest)
    commands.add(_copy_rows, len(largest), *arguments)
    commands.run()
    check_range(largest.max())
    return address


def pack_floats(commands: CommandBuffer, format: WeightFormat, source: Source) -> Address:
    panels, address, arguments = _panels_for(commands, format, source)
    largest = np.empty((panels, LANES), np.float32)
    commands.add(_pack_floats, panels, *arguments, commands.hold(largest))
    commands.run()
    check_range(largest.max(), format.precision)
    return address


def pack_integers(
    commands: CommandBuffer, format: WeightFormat, source: Source, factors: Floats, row: Floats | None = None
) -> tuple[Address, Floats]:
    """Stores the weights times `factors` [K]. On the way it computes `row` @ weights, if they lie by rows."""
    (depth, width), (panels, address, arguments) = source.weight.shape, _panels_for(commands, format, source)
    product = np.zeros(panels * PANEL, np.float32)
    planes = format.planes or format.itemsize % 2  # int8 weights are bytes, even where inputs are words
    unit = format.terms * (1 if planes else 2)
    layout = max(planes, 1), unit, 0x80808080 if format.offset else 0, format.winograd
    rounding = Rounding.of_inputs(format, depth, commands.hold(padded(factors)))
    rounding = rounding._replace(planes=planes, offset=0, record_bytes=_RECORD)
    multiplied = 0 if row is None else commands.hold(row), commands.hold(product)
    commands.add(_pack_integers, panels, *arguments, *multiplied, *layout, *rounding)
    commands.run()
    return address, product[:width]


def _panels_for(
    commands: CommandBuffer, format: WeightFormat, source: Source
) -> tuple[int, Address, tuple[int, ...]]:
    """Allocates the panels. Returns their number, their address, and the first arguments of a packing."""
    depth, width = source.weight.shape
    panels, panel_bytes = padded_width(width) // PANEL, format.panel_bytes(depth)
    address = commands.weights.address_of(commands.weights.allocate(panels, panel_bytes, dtype=np.uint8))
    layout = address.value, panel_bytes, format.itemsize, _transpose.address
    return panels, address, (*source.words(commands), *layout)


@operation
def _copy_rows(arguments: Any, task: int) -> None:
    table, rows, width, out, stride, largest = unpack(arguments, 6)
    top = splat(0.0)
    for row in range(task * PANEL, min((task + 1) * PANEL, rows)):
        source = at(floats(table), row * width)
        for i in range(0, stride, LANES):
            prefetch(at(source, _FLOATS_AHEAD + i), LANES)
            values = load_first(source, i, width)
            top = larger_magnitude(values, top)
            store(floats(out), row * stride + i, values)
    store(floats(largest), task * LANES, top)


@kernel(FLOATS, INTEGER, INTEGER, INTEGER, FLOATS, INTEGER)
def _transpose(source: Any, stride: int, rows: int, columns: int, target: Any, target_stride: int) -> None:
    """Moves words of 32 bits, in whole squares of HALF_LANES."""
    for r in range(0, rows, HALF_LANES):
        for c in range(0, columns, HALF_LANES):
            transpose(at(source, r * stride + c), stride, at(target, c * target_stride + r), target_stride)


@operation
def _pack_floats(arguments: Any, panel: int) -> None:
    read_column, weight, depth, width = unpack(arguments, 4)
    panels, panel_bytes, itemsize, transposer, largest = unpack(at(arguments, SOURCE_WORDS), 5)
    count, target = min(PANEL, width - panel * PANEL), panels + panel * panel_bytes
    columns, rows, top = stack_floats(_SLAB_FLOATS), stack_floats(_SLAB_FLOATS), splat(0.0)
    for first in range(0, depth, GROUP):
        size, source, stride = min(GROUP, depth - first), rows, PANEL
        if read_column:
            for c in range(count):
                call(read_column, (arguments, panel * PANEL + c, first, size, at(columns, c * _STRIDE)))
            call(transposer, (columns, _STRIDE, count, size, rows, PANEL))
        else:
            source, stride = at(floats(weight), first * width + panel * PANEL), width
        for k in range(size):
            prefetch(at(source, (k + _ROWS_AHEAD) * stride), PANEL + LANES)
            for c in range(0, PANEL, LANES):
                values = load_first(at(source, k * stride), c, count)
                top = larger_magnitude(values, top)
                if itemsize == 2:
                    store(halves(target), (first + k) * PANEL + c, values)
                else:
                    store(floats(target), (first + k) * PANEL + c, values)
    store(floats(largest), panel * LANES, top)


@operation
def _pack_integers(arguments: Any, panel: int) -> None:
    """Rounds each slab's columns as rows of inputs are rounded, and then interleaves them."""
    read_column, weight, depth, width = unpack(arguments, 4)
    panels, panel_bytes, itemsize, transposer, row, product = unpack(at(arguments, SOURCE_WORDS), 6)
    layout, rounding = at(arguments, SOURCE_WORDS + 6), at(arguments, SOURCE_WORDS + 10)
    count, slab = min(PANEL, width - panel * PANEL), panels + panel * panel_bytes
    columns, records = stack_floats(_SLAB_FLOATS), stack_floats(_RECORDS_FLOATS)
    band, sums = stack_floats(_BAND_FLOATS), at(floats(product), panel * PANEL)
    for first in range(0, depth, GROUP):
        size = min(GROUP, depth - first)
        if read_column:
            for c in range(count):
                call(read_column, (arguments, panel * PANEL + c, first, size, at(columns, c * _STRIDE)))
            for i in range(count * _STRIDE, _SLAB_FLOATS, LANES):
                store(columns, i, splat(0.0))
        else:
            for top in range(first, first + size, HALF_LANES):
                for k in range(top, min(top + HALF_LANES, depth)):
                    source = at(floats(weight), k * width + panel * PANEL)
                    prefetch(at(source, _ROWS_AHEAD * width), PANEL + LANES)
                    for c in range(0, PANEL, LANES):
                        values = load_first(source, c, count)
                        store(band, (k - top) * PANEL + c, values)
                        if row:
                            store(sums, c, load(sums, c) + values * floats(row)[k])
                call(transposer, (band, PANEL, HALF_LANES, PANEL, at(columns, top - first), _STRIDE))
        unrounded = address_of(columns), _STRIDE, PANEL, first, size
        call(rounding[0], (rounding, *unrounded, address_of(records), 0))
        call(transposer, (records, _RECORD // 4, PANEL, _HEADER_WORD + HALF_LANES, columns, PANEL))
        slab = _write_slab(columns, (size + PANEL - 1) // PANEL * PANEL, itemsize, layout, slab)


@compiled
def _write_slab(words: Any, size: int, itemsize: int, layout: Any, slab: int) -> int:
    """Stores a slab from its columns' records, transposed to [words, PANEL]. Returns where it ends.

    `unit` is the bytes of one column in one plane of one step. `flip` adds the format's offset to four bytes.
    """
    planes, unit, flip, winograd = unpack(layout, 4)
    for i in range(0, (1 + winograd) * PANEL, LANES):  # the header: scales, and corrections
        store(floats(slab), i, load(words, _HEADER_WORD * PANEL + i))
    slab += 4 * (1 + winograd) * PANEL
    for step in range(size * itemsize // (planes * unit)):
        in_threes = winograd and size == GROUP and step < 3 * PAIRED // 2
        start = unit * (step // 3 + step % 3 * PAIRED // 2 if in_threes else step)
        for plane in range(planes):
            source = at(ints(address_of(words)), (plane * GROUP + start) // 4 * PANEL)
            if unit == 4:
                for c in range(PANEL):
                    ints(slab)[c] = source[c] ^ flip
            elif unit == 8:
                for c in range(PANEL):
                    ints(slab)[2 * c], ints(slab)[2 * c + 1] = source[c], source[PANEL + c]
            elif unit == 2:
                for c in range(PANEL):
                    shorts(slab)[c] = source[c] >> 8 * (start % 4)
            else:
                for c in range(PANEL):
                    bytes_(slab)[c] = source[c] >> 8 * (start % 4)
            slab += PANEL * unit
    return slab

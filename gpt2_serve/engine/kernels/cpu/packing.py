"""Packs a matrix into the panels of its format, at load. A task is one panel."""

from typing import Any

import numpy as np

from gpt2_serve.engine.batch import Floats
from gpt2_serve.engine.kernels.cpu.arrays import CACHE_LINE, PANEL, padded, padded_width
from gpt2_serve.engine.kernels.cpu.command_buffer import CommandBuffer
from gpt2_serve.engine.kernels.cpu.formats import GROUP, PAIRED, WeightFormat
from gpt2_serve.engine.kernels.cpu.host import LANES, compiled, operation
from gpt2_serve.engine.kernels.cpu.memory import (
    address_of,
    at,
    bytes_,
    call,
    floats,
    halves,
    ints,
    stack_floats,
    unpack,
)
from gpt2_serve.engine.kernels.cpu.quantize import Rounding
from gpt2_serve.engine.kernels.cpu.vector import put
from gpt2_serve.engine.kernels.cpu.weights import Address

_STRIDE = GROUP + LANES  # of a slab's columns while they are rounded, so that they do not evict each other
_RECORD = 2 * GROUP + CACHE_LINE
_SLAB_FLOATS, _RECORDS_FLOATS = PANEL * _STRIDE, PANEL * _RECORD // 4


def pack(
    commands: CommandBuffer, format: WeightFormat, weight: Floats, factors: Floats | None = None
) -> Address:
    """Stores weights [K, N], and returns their address. Integer ones are multiplied by `factors` [K]."""
    (depth, width), panel_bytes = weight.shape, format.panel_bytes(len(weight))
    panels = padded_width(width) // PANEL
    address = commands.weights.address_of(commands.weights.allocate(panels, panel_bytes, dtype=np.uint8))
    by_columns = weight.flags.f_contiguous
    source = (commands.hold(weight.T), 1, depth) if by_columns else (commands.hold(weight), width, 1)
    arguments = *source, depth, width, address, panel_bytes, format.itemsize
    if factors is None:
        commands.add(_pack_floats, panels, *arguments)
    else:
        planes = format.planes or format.itemsize % 2  # int8 weights are bytes, even where inputs are words
        unit = format.terms * (1 if planes else 2)
        rounding = Rounding.of_inputs(format, depth, commands.hold(padded(factors)))
        layout = max(planes, 1), unit, 0x80808080 if format.offset else 0, format.winograd
        rounding = rounding._replace(planes=planes, offset=0, record_bytes=_RECORD)
        commands.add(_pack_integers, panels, *arguments, *layout, *rounding)
    commands.run()
    return address


@operation
def _pack_floats(arguments: Any, panel: int) -> None:
    weight, row_step, column_step, depth, width, panels, panel_bytes, itemsize = unpack(arguments, 8)
    count, target = min(PANEL, width - panel * PANEL), panels + panel * panel_bytes
    for k in range(depth):
        source = at(floats(weight), k * row_step + panel * PANEL * column_step)
        if itemsize == 2:
            _pack_row(source, column_step, count, at(halves(target), k * PANEL))
        else:
            _pack_row(source, column_step, count, at(floats(target), k * PANEL))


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


@operation
def _pack_integers(arguments: Any, panel: int) -> None:
    """Rounds each slab's columns as rows of inputs are rounded, and then interleaves them.

    `unit` is the bytes of one column in one plane of one step. `flip` adds the format's offset to four bytes.
    """
    weight, row_step, column_step, depth, width, panels, panel_bytes, itemsize = unpack(arguments, 8)
    (planes, unit, flip, winograd), settings = unpack(at(arguments, 8), 4), at(arguments, 12)
    count, slab = min(PANEL, width - panel * PANEL), panels + panel * panel_bytes
    columns, records = stack_floats(_SLAB_FLOATS), address_of(stack_floats(_RECORDS_FLOATS))
    for i in range(count * _STRIDE, _SLAB_FLOATS):
        columns[i] = 0
    for first in range(0, depth, GROUP):
        size = min(GROUP, depth - first)
        source = at(floats(weight), first * row_step + panel * PANEL * column_step)
        if row_step == 1:
            for c in range(count):
                for k in range(size):
                    columns[c * _STRIDE + k] = source[c * column_step + k]
        else:
            for k in range(size):
                for c in range(count):
                    columns[c * _STRIDE + k] = source[k * row_step + c]
        call(settings[0], (settings, address_of(columns), _STRIDE, PANEL, first, size, records, 0))
        for part in range(1 + winograd):  # the header: scales, and corrections
            for c in range(PANEL):
                ints(slab)[c] = ints(records + (c + 1) * _RECORD - CACHE_LINE)[part]
            slab += 4 * PANEL
        size = (size + PANEL - 1) // PANEL * PANEL
        for step in range(size * itemsize // (planes * unit)):
            in_threes = winograd and size == GROUP and step < 3 * PAIRED // 2
            start = unit * (step // 3 + step % 3 * PAIRED // 2 if in_threes else step)
            for plane in range(planes):
                record = records + plane * GROUP + start
                if unit == 4:
                    for c in range(PANEL):
                        ints(slab)[c] = ints(record + c * _RECORD)[0] ^ flip
                else:
                    for i in range(unit):
                        for c in range(PANEL):
                            bytes_(slab)[c * unit + i] = bytes_(record)[c * _RECORD + i]
                slab += PANEL * unit

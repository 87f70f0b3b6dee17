"""The low-bit copy of an integer model, which drafts tokens.

It is rounded from the model's packed weights, which are already balanced and rotated. So it needs no
checkpoint, and each group of them is nearly Gaussian, for which the best step between levels is known.

The head is a third of GPT-2's weights, and few of its logits matter. Its copy is coarser than the layers',
and only shortlists: the likeliest strips of LANES tokens are computed again from the model's own weights.
"""

import math
import mmap
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from gpt2_serve.engine.batch import Floats, Ints, SamplingBatch
from gpt2_serve.engine.kernels.cpu import linear
from gpt2_serve.engine.kernels.cpu.arrays import PANEL
from gpt2_serve.engine.kernels.cpu.command_buffer import Buffer, CommandBuffer, Pinned
from gpt2_serve.engine.kernels.cpu.formats import BUNDLE, GROUP, PAIRED, WeightFormat
from gpt2_serve.engine.kernels.cpu.host import INTEGER, LANES, WORDS, Kernel, compile_all, compiled, operation
from gpt2_serve.engine.kernels.cpu.matrix import Matrix, Packed
from gpt2_serve.engine.kernels.cpu.memory import (
    address_of,
    at,
    bytes_,
    call,
    floats,
    ints,
    shorts,
    stack_floats,
    stack_longs,
    unpack,
)
from gpt2_serve.engine.kernels.cpu.quantize import Rounding
from gpt2_serve.engine.kernels.cpu.vector import any_below, largest, load, store
from gpt2_serve.engine.kernels.interface import LowBitCopy

BITS = {"int16": (5, 3), "int8": (4, 2)}  # of the layers and of the head, by the model's precision
# For a unit Gaussian in 2 to 6 bits: the step with the least squared error, and that error (Max, 1960).
STEPS = (0.9957, 0.5860, 0.3352, 0.1881, 0.1041)
ERRORS = (0.1188, 0.03744, 0.01154, 0.00349, 0.00104)
SHORTLISTS, SHORTLIST_STRIPS = 8, 8  # every SHORTLISTS-th strip competes for one, so threads share the work

_SLAB_FLOATS = GROUP * PANEL

Formats = tuple[WeightFormat, WeightFormat]
Replay = Callable[[], tuple[Ints, Floats]]


def formats_for(exact: WeightFormat) -> Formats | None:
    """Returns the formats of the layers' copy and of the head's, or None if there can be no copy."""
    target = exact.target
    if exact.precision not in BITS or (target.arm and target.dot_product == "plain"):
        return None
    target = replace(target, dot_product="sdot") if target.arm else target
    layers, head = (WeightFormat(f"int{bits}", target) for bits in BITS[exact.precision])
    return layers, head


def kernels_for(exact: WeightFormat) -> list[Kernel]:
    """Returns the kernels that only a copy needs."""
    if not (formats := formats_for(exact)):
        return []
    tiles = linear.multiplier(exact, LANES), *(linear.multiplier(format, PANEL) for format in formats)
    return [requantizer(exact), refine_shortlist, *tiles]


class CpuCopy(LowBitCopy[Buffer]):
    def __init__(
        self,
        commands: CommandBuffer,
        layers: list[Matrix],
        head: Matrix,
        formats: Formats,
        record_picks: Callable[[Buffer, SamplingBatch, int], Replay],
    ) -> None:
        self._commands, self._record_picks = commands, record_picks
        self._formats = dict.fromkeys(layers, formats[0]) | {head: formats[1]}
        self._memory: mmap.mmap | None = None
        self.is_made = False
        self.nbytes = sum(_size(matrix, format) for matrix, format in self._formats.items())
        self.share = self.nbytes / sum(_size(matrix, matrix.exact.format) for matrix in self._formats)

    def make(self) -> None:
        # It keeps its addresses when it is released, since recordings hold them.
        self._memory = self._memory or self._commands.weights.map(self.nbytes)
        self._commands.clear()  # of whatever a step that failed had queued
        address, self.is_made = Pinned(np.frombuffer(self._memory, np.uint8)).address, True
        for matrix, format in self._formats.items():
            exact, rounding = matrix.exact, matrix.exact.rounding
            inputs = Rounding.of_inputs(format, rounding.width, rounding.factors, rounding.epsilon)
            matrix.draft = Packed(format, address, inputs)
            source = exact.address, exact.format.panel_bytes(matrix.inputs)
            arguments = *source, address, format.panel_bytes(matrix.inputs), matrix.depth, format.bits
            self._commands.add(requantizer(exact.format), matrix.width // PANEL, *arguments)
            address += _size(matrix, format)
        self._commands.run()
        compile_all(*kernels_for(exact.format))  # so that the first draft does not wait for them
        if not self.is_made:  # another thread released it meanwhile
            self.release()

    def release(self) -> None:
        self.is_made = False
        if self._memory:
            self._memory.madvise(mmap.MADV_DONTNEED)

    def record(self, logits: Callable[[], Buffer], rows: SamplingBatch, vocab_size: int) -> Replay:
        self._commands.drafting = True
        try:
            return self._record_picks(logits(), rows, vocab_size)
        finally:
            self._commands.drafting = False


def _size(matrix: Matrix, format: WeightFormat) -> int:
    return matrix.width // PANEL * format.panel_bytes(matrix.inputs)


@cache
def requantizer(exact: WeightFormat) -> Kernel:
    """Returns the operation that rounds one panel of this format to fewer bits."""
    terms, itemsize, planes, header_bytes = exact.terms, exact.itemsize, exact.planes, exact.header_bytes
    winograd, flip = exact.winograd, -128 if exact.offset else 0

    def requantize(arguments: Any, panel: int) -> None:
        source, source_bytes, target, target_bytes, depth, bits = unpack(arguments, 6)
        source, target = source + panel * source_bytes, target + panel * target_bytes
        values = stack_floats(_SLAB_FLOATS)
        for first in range(0, depth, GROUP):
            size = min(GROUP, depth - first)
            for k in range(size):
                step, row = k // terms, at(values, k * PANEL)
                if winograd and size == GROUP and k < 3 * PAIRED:
                    step = k % PAIRED // 2 * 3 + k // PAIRED
                start = source + header_bytes + step * PANEL * terms * itemsize
                for c in range(PANEL):
                    i = c * terms + k % terms
                    if itemsize == 1:
                        row[c] = bytes_(start)[i] ^ flip
                    elif planes:
                        row[c] = 256 * (bytes_(start)[i] ^ flip) + (bytes_(start)[PANEL * terms + i] ^ flip)
                    else:
                        row[c] = shorts(start)[i]
            _write_slab(values, size, floats(source), bits, target)
            source += header_bytes + size * PANEL * itemsize
            target += 4 * PANEL + size * PANEL * bits // 8

    return Kernel(requantize, WORDS, INTEGER, variant=f"_{exact.name}")


@compiled
def _write_slab(values: Any, size: int, scales: Any, bits: int, slab: int) -> None:
    """Rounds values [size, PANEL], whose columns have the given scales, into a low-bit slab."""
    factors, words = stack_floats(PANEL), ints(slab + 4 * PANEL)
    for c in range(0, PANEL, LANES):
        squares = load(values, c) * load(values, c)
        for k in range(1, size):
            squares = squares + load(values, k * PANEL + c) * load(values, k * PANEL + c)
        store(factors, c, squares)
    for c in range(PANEL):
        step = math.sqrt(factors[c] / size) * STEPS[bits - 2]
        # Rounding shrinks a Gaussian by its squared error, which the scale makes up for.
        floats(slab)[c] = scales[c] * step / 2 / (1 - ERRORS[bits - 2])
        factors[c] = 1 / step if step else 0
    for i in range(size * PANEL * bits // 32):
        words[i] = 0
    middle, top = np.float32(1 << (bits - 1)), np.float32((1 << bits) - 1)
    for k in range(size):
        stored, shift = divmod(k // 4 % BUNDLE * bits, 8)
        row, out = at(values, k * PANEL), at(words, (k // (4 * BUNDLE) * bits + stored) * PANEL)
        for part in range(1 + (shift + bits > 8)):
            up, down, place = np.uint32(shift), np.uint32(8 * part), np.uint32(8 * (k % 4))
            for c in range(PANEL):
                q = np.int32(min(max(row[c] * factors[c] + middle, np.float32(0)), top))
                out[part * PANEL + c] |= np.uint32(np.uint32(np.uint32(q << up) >> down) & 255) << place


def refine(
    commands: CommandBuffer, head: Matrix, x: Buffer, shifts: Buffer, logits: Buffer, vocab_size: int
) -> None:
    """Replaces the likeliest of the copy's logits with the model's."""
    format, inputs = head.exact.format, head.rounded(x, head.exact)
    weights = head.exact.address, format.panel_bytes(head.inputs), head.depth, head.bias
    rows = inputs.records.address, format.record_bytes, x.rows, shifts.address, logits.address, logits.width
    multiply = linear.multiplier(format, LANES).address
    commands.add(refine_shortlist, x.rows * SHORTLISTS, multiply, *weights, *rows, vocab_size)


@operation
def refine_shortlist(arguments: Any, task: int) -> None:
    multiply, weights, panel_bytes, depth, bias = unpack(arguments, 5)
    x, record_bytes, rows, shifts, logits, stride, vocab_size = unpack(at(arguments, 5), 7)
    r, own = task // SHORTLISTS, task % SHORTLISTS
    row, peaks = at(floats(logits), r * stride), stack_floats(SHORTLIST_STRIPS)
    columns, state, weakest = stack_longs(SHORTLIST_STRIPS), ints(address_of(stack_longs(1))), 0
    for i in range(SHORTLIST_STRIPS):
        peaks[i], columns[i], state[0] = -np.inf, -1, 0
    for c in range(own * LANES, vocab_size, SHORTLISTS * LANES):
        if any_below(peaks[weakest], load(row, c)):
            peaks[weakest], columns[weakest] = largest(load(row, c)), c
            for i in range(SHORTLIST_STRIPS):
                weakest = i if peaks[i] < peaks[weakest] else weakest
    for i in range(SHORTLIST_STRIPS):
        c = columns[i]
        if c >= 0:
            operands = (
                x + r * record_bytes,
                rows * record_bytes,
                weights + c // PANEL * panel_bytes,
                c % PANEL,
            )
            call(multiply, (1, depth, *operands, at(floats(bias), c), at(row, c), LANES, state))
            store(row, c, load(row, c) + floats(shifts)[r])

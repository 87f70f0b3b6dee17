"""Rounds the operands of an integer matmul: the weights at load, and the inputs at each step.

Both go through `round_rows`, in three steps. The first two change no sum of products.

1. Each value is multiplied by its input's factor, which moves range from one operand to the other.
   balance.py chooses those.
2. Each group is rotated by a Hadamard transform, which spreads an outlier over all of its values.
3. Each group gets a scale. In int8 its largest value becomes 127. In int16 its Euclidean norm becomes
   LARGEST_NORM, or less if a value would pass LARGEST_INT16. By the Cauchy-Schwarz inequality, the sum of two
   such groups' products then fits int32.
"""

import math
from typing import Any, NamedTuple, SupportsIndex

import numpy as np

from gpt2_serve.engine.kernels.cpu.arrays import CACHE_LINE, PANEL
from gpt2_serve.engine.kernels.cpu.formats import GROUP, PAIRED, WeightFormat
from gpt2_serve.engine.kernels.cpu.host import INTEGER, LANES, WORDS, compiled, kernel, operation
from gpt2_serve.engine.kernels.cpu.memory import (
    at,
    bytes_,
    call,
    floats,
    ints,
    prefetch,
    shorts,
    stack_floats,
    unpack,
)
from gpt2_serve.engine.kernels.cpu.rowwise import moments
from gpt2_serve.engine.kernels.cpu.vector import (
    absolute,
    fma,
    hadamard,
    lane_numbers,
    largest,
    load,
    maximum,
    splat,
    store,
    store_bits,
    total,
    where_below,
)

LARGEST_NORM = 46_300  # rounding can add 8 to it, and 46,340 squared is still below 2**31
LARGEST_INT16 = 2**14 - 1  # so that an input plus a weight is an int16 too, as Winograd's method needs
_LEAST_SCALE = 1e-20  # squares that underflow are far too small to matter at this scale
_ROUNDER = 1.5 * 2**23  # adding it rounds to an integer, and leaves that in the lowest bits
AT_ONCE = 4  # rows, so that one's horizontal sums and divisions overlap the next one's work
_GROUPS_FLOATS, _NUMBERS = AT_ONCE * GROUP, 3 * AT_ONCE


class Rounding(NamedTuple):
    """The settings of `round_rows`. Kernels unpack them in this order, and call the first."""

    kernel: int
    width: int
    factors: SupportsIndex
    epsilon: SupportsIndex  # the address of a layer norm's, if the rows are to be normalized too
    itemsize: int
    planes: int
    offset: int
    record_bytes: int
    winograd: int

    @classmethod
    def of_inputs(
        cls, format: WeightFormat, width: int, factors: SupportsIndex, epsilon: SupportsIndex = 0
    ) -> "Rounding":
        layout = format.itemsize, format.planes, format.offset, format.record_bytes, format.winograd
        return cls(round_rows.address, width, factors, epsilon, *layout)


ROUNDING_WORDS = len(Rounding._fields)


@operation
def round_inputs(arguments: Any, task: int) -> None:
    """Rounds one task's share of the rows."""
    (x, stride, width, rows, tasks, out, record), rounding = unpack(arguments, 7), at(arguments, 7)
    first, end = task * rows // tasks, (task + 1) * rows // tasks
    source = x + 4 * first * stride, stride, end - first
    call(rounding[0], (rounding, *source, 0, width, out + first * record, rows * record))


@kernel(WORDS, *[INTEGER] * 7)
def round_rows(
    settings: Any, x: int, stride: int, rows: int, column: int, count: int, out: int, group_stride: int
) -> None:
    """Rounds `count` columns of each row, which start at `x`, and are the whole matrix's from `column` on.

    A group that is not finite gets the scale NaN.
    """
    _, width, all_factors, epsilon, itemsize, planes, offset, record_bytes, winograd = unpack(
        settings, ROUNDING_WORDS
    )
    groups, numbers = stack_floats(_GROUPS_FLOATS), stack_floats(_NUMBERS)
    means, gains, scales = numbers, at(numbers, AT_ONCE), at(numbers, 2 * AT_ONCE)
    for r in range(min(rows, AT_ONCE)):  # other cores wrote much of it
        prefetch(at(floats(x), r * stride), count)
    for top in range(0, rows, AT_ONCE):
        source, height = at(floats(x), top * stride), min(AT_ONCE, rows - top)
        for r in range(height):
            row = at(source, r * stride)
            means[r], gains[r] = moments(row, width, floats(epsilon)[0]) if epsilon else (0.0, 1.0)
        for first in range(0, count, GROUP):
            size, real = min(GROUP, (count - first + PANEL - 1) // PANEL * PANEL), width - column - first
            factors = at(floats(all_factors), column + first)
            for r in range(height):
                row, values = at(source, r * stride + first), at(groups, r * GROUP)
                if top + r + AT_ONCE < rows:
                    prefetch(at(row, AT_ONCE * stride), GROUP)
                _transform(row, means[r], factors, size, real, values)
                scales[r] = _scale(values, size, itemsize)
            norm = 1 / 16 if size == GROUP else 1 / 8  # of the rotation
            for r in range(height):
                record = out + first // GROUP * group_stride + (top + r) * record_bytes
                line, factor = record + record_bytes - CACHE_LINE, np.float32(1) / scales[r]
                ints(line)[1] = -offset * _write(at(groups, r * GROUP), size, factor, planes, record)
                if winograd and size == GROUP:
                    ints(line)[1] = -_paired_products(shorts(record))
                floats(line)[0] = scales[r] * gains[r] * norm


@compiled
def _transform(source: Any, mean: Any, factors: Any, size: int, real: int, values: Any) -> None:
    """Centres, balances and rotates a group, of which the first `real` values exist.

    The rotation is a Hadamard transform of a whole group, or of each PANEL of a shorter one. It is not
    normalized.
    """
    for i in range(0, size, PANEL):
        a, b = _balanced(source, mean, factors, i, real), _balanced(source, mean, factors, i + LANES, real)
        c = _balanced(source, mean, factors, i + 2 * LANES, real)
        d = _balanced(source, mean, factors, i + 3 * LANES, real)
        _store_four(at(values, i), LANES, *_butterflies(hadamard(a), hadamard(b), hadamard(c), hadamard(d)))
    if size == GROUP:
        for i in range(0, PANEL, LANES):
            part = at(values, i)
            four = load(part, 0), load(part, PANEL), load(part, 2 * PANEL), load(part, 3 * PANEL)
            _store_four(part, PANEL, *_butterflies(*four))


@compiled
def _balanced(source: Any, mean: Any, factors: Any, i: int, real: int) -> Any:
    values = (load(source, i) - mean) * load(factors, i)
    # What lies past a row's end may be NaN.
    return values if i + LANES <= real else where_below(lane_numbers(), real - i, values, 0.0)


@compiled
def _butterflies(a: Any, b: Any, c: Any, d: Any) -> Any:
    a, b, c, d = a + b, a - b, c + d, c - d
    return a + c, b + d, a - c, b - d


@compiled
def _store_four(values: Any, stride: int, a: Any, b: Any, c: Any, d: Any) -> None:
    store(values, 0, a)
    store(values, stride, b)
    store(values, 2 * stride, c)
    store(values, 3 * stride, d)


@compiled
def _scale(values: Any, size: int, itemsize: int) -> Any:
    top, squares = splat(0.0), splat(0.0)
    for i in range(0, size, 2 * LANES):
        a, b = load(values, i), load(values, i + LANES)
        top, squares = maximum(maximum(absolute(a), absolute(b)), top), squares + fma(a, a, b * b)
    norm = math.sqrt(total(squares))
    if itemsize == 1:
        scale = largest(top) * (1 / 127)
    else:
        scale = max(largest(top) * (1 / LARGEST_INT16), norm * (1 / LARGEST_NORM))
    return np.float32(max(scale, _LEAST_SCALE) + 0 * norm)


@compiled
def _write(values: Any, size: int, factor: Any, planes: int, record: int) -> int:
    """Stores a group's integers as words, or as planes of bytes. Returns their sum."""
    sums = splat(0.0)
    for i in range(0, size, LANES):
        rounded = fma(load(values, i), factor, _ROUNDER)
        sums = sums + (rounded - _ROUNDER)
        if planes == 0:
            store_bits(shorts(record), i, rounded, 0)
        else:
            store_bits(bytes_(record), (planes - 1) * GROUP + i, rounded, 0)
            if planes == 2:
                store_bits(bytes_(record), i, rounded + 128.0, 8)
    return int(total(sums))


@compiled
def _paired_products(words: Any) -> int:
    products = 0
    for i in range(PAIRED):
        products += words[i] * words[i + PAIRED]
    return products

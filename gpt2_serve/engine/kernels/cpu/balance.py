"""Chooses the factors that move range between an integer matmul's inputs and its weights.

They come from each input's sum of squared weights. The order of those sums decides the rounded weights' last
bits, so it is fixed, whatever the processor and the threads.
"""

import hashlib
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np

from gpt2_serve.engine.batch import Floats
from gpt2_serve.engine.kernels.cpu.arrays import PANEL, padded_width
from gpt2_serve.engine.kernels.cpu.command_buffer import CommandBuffer
from gpt2_serve.engine.kernels.cpu.formats import GROUP
from gpt2_serve.engine.kernels.cpu.host import LANES, operation
from gpt2_serve.engine.kernels.cpu.memory import at, call, floats, ints, prefetch, stack_floats, unpack
from gpt2_serve.engine.kernels.cpu.packing_vector import HALF_LANES, sum_of_squares
from gpt2_serve.engine.kernels.cpu.source import SOURCE_WORDS, Source
from gpt2_serve.engine.kernels.cpu.vector import load, store
from gpt2_serve.engine.kernels.interface import check_range

_LONGEST_RUN = 128  # of a row, that pairwise summation does not halve
_FLOATS_AHEAD = 1024  # that are prefetched


def balance(
    commands: CommandBuffer, source: Source, gain: Floats | float, precision: str
) -> tuple[Floats, Floats]:
    """Returns a factor [K] for each input, and one for the weights [K, N] that it meets.

    The two multiply to `gain`. An input's rounding matters more the larger its weights are, so it is
    multiplied by a power of their root mean square. On GPT-2 the error is least near 1/2 in int16, and near
    5/8 in int8. The factors have random signs, or the rotation would gather a group's mean into one value.
    """
    depth, width = source.weight.shape
    squares = _by_columns(commands, source) if source.by_columns else _by_rows(commands, source)
    check_range(squares.max())
    # Square roots, and no pow: the bits must not depend on the processor.
    factors = np.sqrt(np.sqrt(squares / width) * np.abs(gain))
    if precision == "int8":
        factors *= np.sqrt(np.sqrt(factors))
    factors *= np.frombuffer(hashlib.shake_128(b"signs").digest(depth), np.uint8) % 2 * 2.0 - 1
    return factors.astype(np.float32), (gain / np.where(factors, factors, np.inf)).astype(np.float32)


def _by_columns(commands: CommandBuffer, source: Source) -> np.ndarray:
    """Sums each part's squares in order, and then the parts in float64."""
    bounds, depth = source.parts(), len(source.weight)
    sums = np.zeros((len(bounds) - 1, padded_width(depth)), np.float32)
    arguments = commands.hold(bounds), commands.hold(sums), sums.shape[1]
    commands.add(_square_columns, len(sums), *source.words(commands), *arguments)
    commands.run()
    return np.asarray(sums[:, :depth].sum(axis=0, dtype=np.float64))


def _by_rows(commands: CommandBuffer, source: Source) -> np.ndarray:
    """Sums each row's squares pairwise, as NumPy does. The threads sum the runs, which are then joined."""
    depth, width = source.weight.shape
    runs = np.array(_runs(width), np.int32)
    sums = np.empty((len(runs), depth), np.float32)
    arguments = commands.hold(runs), len(runs), commands.hold(sums)
    commands.add(_square_rows, -(-depth // PANEL), *source.words(commands), *arguments)
    commands.run()
    with np.errstate(over="ignore"):
        return _joined(iter(sums), width).astype(np.float64)


def _halves(length: int) -> tuple[int, int]:
    first = length // (2 * HALF_LANES) * HALF_LANES
    return first, length - first


@cache
def _runs(length: int) -> tuple[int, ...]:
    return (length,) if length <= _LONGEST_RUN else sum(map(_runs, _halves(length)), ())


def _joined(sums: Iterator[Floats], length: int) -> Floats:
    if length <= _LONGEST_RUN:
        return next(sums)
    first, second = _halves(length)
    return _joined(sums, first) + _joined(sums, second)


@operation
def _square_rows(arguments: Any, task: int) -> None:
    _, weight, depth, width = unpack(arguments, 4)
    runs, count, sums = unpack(at(arguments, SOURCE_WORDS), 3)
    for k in range(task * PANEL, min((task + 1) * PANEL, depth)):
        values = at(floats(weight), k * width)
        for run in range(count):
            length = ints(runs)[run]
            prefetch(at(values, _FLOATS_AHEAD), length)
            floats(sums)[run * depth + k] = sum_of_squares(values, length)
            values = at(values, length)


@operation
def _square_columns(arguments: Any, part: int) -> None:
    read_column, _, depth = unpack(arguments, 3)
    bounds, sums, stride = unpack(at(arguments, SOURCE_WORDS), 3)
    values = stack_floats(GROUP)
    for column in range(np.int64(ints(bounds)[part]), ints(bounds)[part + 1]):
        for first in range(0, depth, GROUP):
            size, own = min(GROUP, depth - first), at(floats(sums), part * stride + first)
            call(read_column, (arguments, column, first, size, values))
            for k in range(0, size, LANES):
                store(own, k, load(own, k) + load(values, k) * load(values, k))

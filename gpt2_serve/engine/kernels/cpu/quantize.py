"""Rounds the operands of an integer matmul: weights to 8 bits at load, and inputs to 16 bits at each step."""

from typing import Any

import numpy as np

from gpt2_serve.engine.kernels.cpu.host import LANES, TARGET, compiled
from gpt2_serve.engine.kernels.cpu.memory import at, bytes_, floats, prefetch, shorts, unpack
from gpt2_serve.engine.kernels.cpu.microkernel import GROUP
from gpt2_serve.engine.kernels.cpu.vector import (
    fma,
    lane_numbers,
    largest,
    load,
    maximum,
    splat,
    store_bits,
    total,
    where_below,
)

LARGEST_INPUT = 127 * 256  # so that an input is also 256 * high + low, in two signed bytes
_ROUNDER = 1.5 * 2**23  # adding it rounds to an integer, and leaves that in the lowest bits
_AS_BYTES = TARGET.multiplies_bytes


def quantize_weights(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Turns [K, N] into int8 [K, N] and float32 scales [K / GROUP, N]. K is padded to whole groups."""
    scales = np.empty((-(-len(weight) // GROUP), weight.shape[1]), np.float32)
    rounded = np.zeros((len(scales) * GROUP, weight.shape[1]), np.int8)
    for group, scale in enumerate(scales):
        part = weight[group * GROUP : (group + 1) * GROUP]
        scale[:] = np.abs(part).max(axis=0) / 127
        rounded[group * GROUP :][: len(part)] = np.rint(part / np.where(scale > 0, scale, 1))
    return rounded, scales


@compiled
def quantize_row(arguments: Any, row: int) -> None:
    """Rounds one row of inputs to int16, with one scale. A row that is not finite gets the scale NaN.

    Where the processor multiplies bytes, each group is stored as its high bytes and then its low ones.
    """
    width, x, stride, out, scales = unpack(arguments, 5)
    values, top, zero_or_nan = at(floats(x), row * stride), splat(1e-20), splat(0.0)
    prefetch(values, width)  # other cores wrote much of it
    for i in range(0, width, LANES):
        value = _input(values, i, width)
        top = maximum(maximum(value, 0.0 - value), top)
        zero_or_nan = fma(value, 0.0, zero_or_nan)
    floats(scales)[row] = largest(top) / np.float32(LARGEST_INPUT) + total(zero_or_nan)
    factor, padded = np.float32(LARGEST_INPUT) / largest(top), -(-width // GROUP) * GROUP
    for i in range(0, padded, LANES):
        rounded = fma(_input(values, i, width), factor, _ROUNDER)
        if _AS_BYTES:
            offset = 2 * row * padded + i // GROUP * GROUP + i
            store_bits(bytes_(out), offset, rounded + 128.0, 8)
            store_bits(bytes_(out), offset + GROUP, rounded, 0)
        else:
            store_bits(shorts(out), row * padded + i, rounded, 0)


@compiled
def _input(values: Any, i: int, width: int) -> Any:
    """Loads a vector, with zeros past the row's end."""
    return where_below(lane_numbers(), width - i, load(values, i), 0.0) if i < width else splat(0.0)

"""The operations that treat each row alone. A task is one row."""

import math
from typing import Any

from gpt2_serve.engine.kernels.cpu.host import LANES, compiled, operation
from gpt2_serve.engine.kernels.cpu.memory import at, floats, ints, longs, unpack
from gpt2_serve.engine.kernels.cpu.vector import fma, lane_numbers, load, splat, store, total, where_below


@operation
def embed(arguments: Any, row: int) -> None:
    """Adds a token's embedding to its position's. A position table of 0 is none."""
    token_table, position_table, step, stride, out = unpack(arguments, 5)
    tokens, positions = unpack(longs(step), 2)
    token = at(floats(token_table), ints(tokens)[row] * stride)
    position = at(floats(position_table), ints(positions)[row] * stride)
    for i in range(0, stride, LANES):
        x = load(token, i)
        store(floats(out), row * stride + i, x + load(position, i) if position_table else x)


@operation
def take(arguments: Any, row: int) -> None:
    """Copies one row. The stride must be whole vectors."""
    x, rows, stride, out = unpack(arguments, 4)
    source = at(floats(x), ints(rows)[row] * stride)
    for i in range(0, stride, LANES):
        store(floats(out), row * stride + i, load(source, i))


@operation
def layer_norm(arguments: Any, row: int) -> None:
    """Normalizes the first `width` columns. The padding of x, gain and bias is zero."""
    width, gain, bias, epsilon, x, stride, out = unpack(arguments, 7)
    values, result = at(floats(x), row * stride), at(floats(out), row * stride)
    mean, scale = moments(values, width, floats(epsilon)[0])
    for i in range(0, stride, LANES):
        store(result, i, fma((load(values, i) - mean) * scale, load(floats(gain), i), load(floats(bias), i)))


@compiled
def moments(values: Any, width: int, epsilon: Any) -> tuple[float, float]:
    """Returns a row's mean, and what a layer norm multiplies its deviations by. Its padding is zero."""
    sums = splat(0.0)
    for i in range(0, width, LANES):
        sums = sums + load(values, i)
    mean = total(sums) / width
    sums = splat(0.0)
    for i in range(0, width, LANES):
        deviation = where_below(lane_numbers(), width - i, load(values, i) - mean, 0.0)
        sums = fma(deviation, deviation, sums)
    return mean, 1 / math.sqrt(total(sums) / width + epsilon)


@operation
def dot(arguments: Any, row: int) -> None:
    """Multiplies one row by a vector."""
    x, stride, vector, out = unpack(arguments, 4)
    sums = splat(0.0)
    for i in range(0, stride, LANES):
        sums = fma(load(floats(x), row * stride + i), load(floats(vector), i), sums)
    floats(out)[row] = total(sums)

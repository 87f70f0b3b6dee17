"""The operations that treat each row alone. A task is one row."""

import math
from typing import Any, NamedTuple, SupportsIndex

from gpt2_serve.engine.kernels.cpu.command_buffer import CommandBuffer
from gpt2_serve.engine.kernels.cpu.host import LANES, compiled, operation
from gpt2_serve.engine.kernels.cpu.memory import at, floats, ints, longs, unpack
from gpt2_serve.engine.kernels.cpu.vector import fma, lane_numbers, load, splat, store, total, where_below
from gpt2_serve.engine.kernels.interface import LayerNorm


class NormWords(NamedTuple):
    """A layer norm, as `normalize` unpacks it. All but the width are addresses."""

    width: int
    gain: SupportsIndex
    bias: SupportsIndex
    epsilon: SupportsIndex

    @classmethod
    def keep(cls, commands: CommandBuffer, norm: LayerNorm) -> "NormWords":
        keep = commands.keep
        return cls(len(norm.gain), keep(norm.gain), keep(norm.bias), keep([norm.epsilon]))


NO_NORM = NormWords(0, 0, 0, 0)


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
    x, stride, out = unpack(arguments, 3)
    normalize(at(arguments, 3), at(floats(x), row * stride), stride, at(floats(out), row * stride))


@compiled
def normalize(norm: Any, values: Any, stride: int, result: Any) -> None:
    """Normalizes the first `width` columns of a row. The padding of the values, gain and bias is zero."""
    width, gain, bias, epsilon = unpack(norm, 4)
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

"""Activation functions, applied to a tile's output while it is in the first-level cache."""

import math
from typing import Any

from gpt2_serve.engine.config import ACTIVATIONS
from gpt2_serve.engine.kernels.cpu.host import LANES, compiled
from gpt2_serve.engine.kernels.cpu.vector import exp, fma, load, store

(
    LINEAR, GELU_NEW, GELU, GELU_10, QUICK_GELU, SILU, MISH, HARDSWISH,
    RELU, RELU2, RELU6, LEAKY_RELU, SIGMOID, TANH, LAPLACE, SQRTSOFTPLUS,
) = range(len(ACTIVATIONS))  # fmt: skip

_GELU_SCALE = -2 * math.sqrt(2 / math.pi)


@compiled
def activate(values: Any, count: int, kind: int) -> None:
    """Applies an activation in place. `kind` is an index into ACTIVATIONS."""
    if kind == GELU_NEW:  # GPT-2's own: x / 2 * (1 + tanh(u)), which is x * sigmoid(2u)
        for i in range(0, count, LANES):
            x = load(values, i)
            store(values, i, x / (1.0 + exp(x * fma(x * x, 0.044715 * _GELU_SCALE, _GELU_SCALE))))
    elif kind != LINEAR:
        for i in range(count):
            values[i] = _rare(values[i] * 1.0, kind)


@compiled
def _rare(x: float, kind: int) -> float:
    if kind in (GELU, GELU_10):
        y = x / 2 * (1 + math.erf(x / math.sqrt(2)))
        return min(y, 10.0) if kind == GELU_10 else y
    if kind in (QUICK_GELU, SILU, SIGMOID):
        gate = 1 / (1 + math.exp(-1.702 * x if kind == QUICK_GELU else -x))
        return gate if kind == SIGMOID else x * gate
    if kind in (MISH, SQRTSOFTPLUS):
        softplus = x if x > 20 else math.log1p(math.exp(x))
        return x * math.tanh(softplus) if kind == MISH else math.sqrt(softplus)
    if kind == HARDSWISH:
        return x * min(max(x + 3, 0.0), 6.0) / 6
    if kind == TANH:
        return math.tanh(x)
    if kind == LAPLACE:
        return (1 + math.erf((x - 0.707107) / (0.282095 * math.sqrt(2)))) / 2
    if x < 0:  # only the ReLUs are left
        return x / 100 if kind == LEAKY_RELU else 0.0
    return x * x if kind == RELU2 else min(x, 6.0) if kind == RELU6 else x

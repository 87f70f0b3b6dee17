"""Activation functions, applied to a tile's output while it is in the first-level cache."""

import math
from typing import Any

from gpt2_serve.engine.kernels.cpu.host import FLOATS, INTEGER, LANES, Kernel, compiled, kernel
from gpt2_serve.engine.kernels.cpu.vector import exp, fma, load, maximum, store, where_below
from gpt2_serve.models.config import ACTIVATIONS

(
    LINEAR, GELU_NEW, GELU, GELU_10, QUICK_GELU, SILU, MISH, HARDSWISH,
    RELU, RELU2, RELU6, LEAKY_RELU, SIGMOID, TANH, LAPLACE, SQRTSOFTPLUS,
) = range(len(ACTIVATIONS))  # fmt: skip

_GELU_SCALE = -2 * math.sqrt(2 / math.pi)
# The normal distribution's tail beyond a is exp(-a * a / 2) * t * P(t), where t = 2.5 / (2.5 + a). These are
# P's coefficients, from the highest: a minimax fit, with a relative error under 4e-8 * (1 + a * a / 2).
_TAIL = (
    -0.03701552003622055, 0.18813581764698029, -0.34832775592803955, 0.2226831018924713,
    0.006452095229178667, 0.150797039270401, 0.157602459192276, 0.15967276692390442,
)  # fmt: skip


_activation = kernel(FLOATS, INTEGER, INTEGER)  # it changes `count` values in place


def activation_kernel(kind: int) -> Kernel:
    """Returns the kernel for an index into ACTIVATIONS."""
    return {GELU_NEW: _apply_gelu_new, GELU: _apply_gelu}.get(kind, _apply_rare)


@_activation
def _apply_gelu_new(values: Any, count: int, kind: int) -> None:
    """Applies GPT-2's own: x / 2 * (1 + tanh(u)), which is x * sigmoid(2u)."""
    for i in range(0, count, LANES):
        x = load(values, i)
        store(values, i, x / (1.0 + exp(x * fma(x * x, 0.044715 * _GELU_SCALE, _GELU_SCALE))))


@_activation
def _apply_gelu(values: Any, count: int, kind: int) -> None:
    for i in range(0, count, LANES):
        store(values, i, _gelu(load(values, i)))


@_activation
def _apply_rare(values: Any, count: int, kind: int) -> None:
    for i in range(count):
        values[i] = _rare(values[i] * 1.0, kind)


@compiled
def _gelu(x: Any) -> Any:
    """Returns exact GELU, as max(x, 0) - |x| * tail(|x|). Unlike 1 + erf, that never cancels."""
    a = maximum(x, 0.0 - x)
    a = where_below(a, 12.0, a, 12.0)  # the tail is 0 by then, and infinity times 0 would be NaN
    t = 2.5 / (2.5 + a)
    series = fma(fma(fma(fma(t, _TAIL[0], _TAIL[1]), t, _TAIL[2]), t, _TAIL[3]), t, _TAIL[4])
    series = fma(fma(fma(series, t, _TAIL[5]), t, _TAIL[6]), t, _TAIL[7])
    return maximum(0.0, x) - a * t * series * exp(a * a * -0.5)


@compiled
def _rare(x: float, kind: int) -> float:
    if kind == GELU_10:
        return min(x / 2 * (1 + math.erf(x / math.sqrt(2))), 10.0)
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

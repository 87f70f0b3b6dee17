"""The residual stream, kept so that a layer norm needs no launch.

With the norm's gain folded into the weights, and each of their columns centred, a norm is one factor for each
row of the next matmul's sums. So whatever writes the stream also writes it in float16, for that matmul to
read, and adds up each row's *moments*: its sum, and its sum of squares. They are integers, so the programs of
a row may add their parts in any order.

As in transformers' float16, a value past 65,504 becomes infinite. GPT-2's reach about 4,000.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

# Of a moment. It is far below a row's sum of squares, and 2,048 of float16's largest squares still fit.
UNIT = tl.constexpr(2.0**-20)
HALVINGS = tl.constexpr(4)  # so runs of 16 columns, the narrowest tile's, are summed as floats


class Residual(NamedTuple):
    """The stream's rows. A matmul adds to them in place, and swaps the last two."""

    values: Tensor  # [T, D]
    rounded: Tensor  # to float16
    moments: Tensor  # [T, 2]
    zeros: Tensor  # for the next moments


def values_of(x: Tensor | Residual) -> Tensor:
    return x.values if isinstance(x, Residual) else x


@triton.jit
def moments_of(x: tl.tensor) -> tl.tensor:
    """Returns the moments [rows, 2] of a tile of the stream, which must be zero past the stream's width."""
    return tl.join(_row_sums(x), _row_sums(x * x))


@triton.jit
def in_units(x: tl.tensor) -> tl.tensor:
    return (x * (1 / UNIT)).to(tl.int64)


@triton.jit
def _row_sums(x: tl.tensor) -> tl.tensor:
    """Floats are added only in pairs, since a longer sum's order would depend on the tile."""
    for _ in tl.static_range(HALVINGS):
        x = tl.sum(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)), 2)
    return tl.sum(in_units(x), 1)


@triton.jit
def mean_of(moment: tl.tensor, real: tl.tensor, width: tl.tensor) -> tl.tensor:
    return tl.load(moment, real, other=0).to(tl.float32) * (UNIT / width)


@triton.jit
def norm_factors(moments: tl.tensor, real: tl.tensor, width: tl.tensor, epsilon: tl.tensor) -> tl.tensor:
    """Returns one over each row's standard deviation, from pointers to its moments."""
    mean, mean_square = mean_of(moments, real, width), mean_of(moments + 1, real, width)
    return tl.rsqrt(tl.maximum(mean_square - mean * mean, 0.0) + epsilon)

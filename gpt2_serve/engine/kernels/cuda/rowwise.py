"""Embedding, and the layer norms that no matmul takes. A program is one row, which fits in BLOCK."""

import triton
import triton.language as tl

from gpt2_serve.engine.kernels.cuda.residual import in_units


@triton.jit
def embed(
    token_table: tl.tensor,
    position_table: tl.tensor | None,
    tokens: tl.tensor,
    picked: tl.tensor,  # by the step before: a token below zero stands for picked[~token]
    positions: tl.tensor,
    width: tl.tensor,
    out: tl.tensor,  # from here, a Residual
    rounded: tl.tensor,
    moments: tl.tensor,
    zeros: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row, i = tl.program_id(0), tl.arange(0, BLOCK)
    given = tl.load(tokens + row)
    fed = tl.load(picked - 1 - given, given < 0, other=0)
    token_id = tl.maximum(tl.where(given < 0, fed, given), 0)  # a pick that failed is -1
    x = tl.load(token_table + token_id * width + i, i < width, other=0.0)
    if position_table is not None:
        x += tl.load(position_table + tl.load(positions + row) * width + i, i < width, other=0.0)
    tl.store(out + row * width + i, x, i < width)
    tl.store(rounded + row * width + i, x.to(tl.float16), i < width)
    tl.store(moments + 2 * row, in_units(tl.sum(x, 0)))
    tl.store(moments + 2 * row + 1, in_units(tl.sum(x * x, 0)))
    tl.store(zeros + 2 * row + tl.arange(0, 2), 0)


@triton.jit
def _normalized(x: tl.tensor, width: tl.tensor, epsilon: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    i = tl.arange(0, BLOCK)
    values = tl.load(x + i, i < width, other=0.0)
    deviations = tl.where(i < width, values - tl.sum(values, 0) / width, 0.0)
    return deviations / tl.sqrt(tl.sum(deviations * deviations, 0) / width + epsilon)


@triton.jit
def layer_norm(
    x: tl.tensor,
    gain: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    epsilon: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    start, i = tl.program_id(0) * width, tl.arange(0, BLOCK)
    normal = _normalized(x + start, width, epsilon, BLOCK)
    result = normal * tl.load(gain + i, i < width) + tl.load(bias + i, i < width)
    tl.store(out + start + i, result.to(tl.float16), i < width)


@triton.jit
def head_norm(
    x: tl.tensor,
    rows: tl.tensor | None,  # of x, if not all
    shift: tl.tensor,
    out: tl.tensor,
    shifts: tl.tensor,
    width: tl.tensor,
    epsilon: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Computes the folded head's input, and each row's shift, which is taken before the rounding."""
    row, i = tl.program_id(0), tl.arange(0, BLOCK)
    normal = _normalized(x + (row if rows is None else tl.load(rows + row)) * width, width, epsilon, BLOCK)
    tl.store(out + row * width + i, normal.to(tl.float16), i < width)
    tl.store(shifts + row, tl.sum(normal * tl.load(shift + i, i < width, other=0.0), 0))

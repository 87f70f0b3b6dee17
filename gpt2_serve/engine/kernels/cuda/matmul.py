"""The matmuls, with the bias, layer norm, deltas, GELU, cache write, residual and the head's shift fused.

What follows the sums is chosen at run time, so that a tile compiles only once for each type of result.
"""

import triton
import triton.language as tl

from gpt2_serve.engine.kernels.cuda.residual import moments_of, norm_factors


@triton.jit(do_not_specialize=["num_rows", "gelu", "adapted"])
def matmul_float16(
    x: tl.tensor,  # [num_rows, depth]
    weight: tl.tensor,  # [columns, depth], both padded with zeros to whole tiles
    bias: tl.tensor,
    out: tl.tensor,  # [num_rows, width]
    num_rows: tl.tensor,
    depth: tl.tensor,
    padded_depth: tl.tensor,
    width: tl.tensor,
    adapted: tl.tensor,  # whether to add the deltas that `low_rank` has put in the next two
    deltas: tl.tensor,
    ranks: tl.tensor,
    moments: tl.tensor | None,  # of x, if the weights have a norm folded in
    epsilon: tl.tensor,
    gelu: tl.tensor,
    cache: tl.tensor,  # [slots, cache_width]: it takes the columns past `width`
    slots: tl.tensor,
    cache_width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    K_TILE: tl.constexpr,
    EXACT_GELU: tl.constexpr,  # a binary apart: with both GELUs, Hopper's largest tile needs more registers
) -> None:
    rows, columns, sums = _sums(x, weight, num_rows, depth, padded_depth, ROWS, COLUMNS, K_TILE)
    real = rows < num_rows
    if moments is not None:
        sums *= norm_factors(moments + 2 * rows, real, depth, epsilon)
    sums += tl.load(bias + columns)
    if adapted:
        sums = _with_deltas(sums, deltas, ranks, rows, columns, real, width + cache_width)
    slot = tl.load(slots + rows, rows < tl.where(cache_width > 0, num_rows, 0), other=0)
    if EXACT_GELU:
        sums *= tl.fma(tl.erf(0.7071067811865476 * sums), 0.5, 0.5)
    elif gelu:  # x / 2 * (1 + tanh(u)) is x * sigmoid(2u)
        sums *= tl.sigmoid(1.5957691216057308 * sums * tl.fma(0.044715 * sums, sums, 1.0))
    result = sums.to(tl.float16)
    tl.store(out + rows * width + columns, result, real & (columns < width))
    if cache_width > 0:
        cached = cache + slot.to(tl.int64) * cache_width + (columns - width)
        tl.store(cached, result, real & (columns >= width) & (columns < width + cache_width))


@triton.jit(do_not_specialize=["num_rows", "residual", "adapted"])
def matmul_float32(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    depth: tl.tensor,
    padded_depth: tl.tensor,
    width: tl.tensor,
    adapted: tl.tensor,
    deltas: tl.tensor,
    ranks: tl.tensor,
    residual: tl.tensor,  # whether to add to a Residual, which is `out` and the next three
    rounded: tl.tensor,
    old_moments: tl.tensor,
    moments: tl.tensor,
    shifts: tl.tensor,  # otherwise, what to add to each row
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    K_TILE: tl.constexpr,
) -> None:
    rows, columns, sums = _sums(x, weight, num_rows, depth, padded_depth, ROWS, COLUMNS, K_TILE)
    sums += tl.load(bias + columns)
    real, offsets = rows < num_rows, rows * width + columns
    inside = real & (columns < width)
    if adapted:
        sums = _with_deltas(sums, deltas, ranks, rows, columns, real, width)
    if residual:
        sums += tl.load(out + offsets, inside, other=0.0)
        tl.debug_barrier()  # the thread that stores a value need not be the only one that loads it
        tl.store(out + offsets, sums, inside)
        tl.store(rounded + offsets, sums.to(tl.float16), inside)
        pairs = 2 * rows + tl.arange(0, 2)[None, :]
        tl.atomic_add(moments + pairs, moments_of(sums), real, sem="relaxed")
        if tl.program_id(1) == 0:
            tl.store(old_moments + pairs, 0, real)
    else:
        tl.store(out + offsets, sums + tl.load(shifts + rows, real, other=0.0), inside)


@triton.jit
def _sums(
    x: tl.tensor,
    weight: tl.tensor,
    num_rows: tl.tensor,
    depth: tl.tensor,
    padded_depth: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    K_TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns this program's rows [ROWS, 1], its columns [1, COLUMNS], and their sums."""
    # Rows vary fastest, so programs that share weights run together and find them cached.
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    k = tl.arange(0, K_TILE)
    inputs, weights = x + rows * depth + k[None, :], weight + columns * padded_depth + k[:, None]
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, padded_depth, K_TILE):
        part = tl.load(inputs + start, (rows < num_rows) & (start + k[None, :] < depth), other=0.0)
        sums = tl.dot(part, tl.load(weights + start), sums)
    return rows, columns, sums


@triton.jit
def _with_deltas(
    sums: tl.tensor,
    deltas: tl.tensor,
    ranks: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    real: tl.tensor,
    width: tl.tensor,
) -> tl.tensor:
    changed = tl.load(ranks + rows, real, other=0) > 0
    return tl.where(changed, sums + tl.load(deltas + rows * width + columns, real & (columns < width)), sums)

"""The matmul, with its bias, GELU, residual and the head's shift fused."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["num_rows"])
def matmul(
    x: tl.tensor,  # [num_rows, depth]
    weight: tl.tensor,  # [width, depth], both padded with zeros to whole tiles
    bias: tl.tensor,
    addend: tl.tensor,
    out: tl.tensor,  # [num_rows, width]
    num_rows: tl.tensor,
    depth: tl.tensor,
    padded_depth: tl.tensor,
    width: tl.tensor,
    ADDEND: tl.constexpr,  # "none"; "residual", shaped as out; or "shift", one for each row
    GELU: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    K_TILE: tl.constexpr,
) -> None:
    # Rows vary fastest, so programs that share weights run together and find them cached.
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    k = tl.arange(0, K_TILE)
    real = rows[:, None] < num_rows
    inputs = x + rows[:, None] * depth + k[None, :]
    weights = weight + columns[None, :] * padded_depth + k[:, None]
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, padded_depth, K_TILE):
        part = tl.load(inputs + start, real & (start + k[None, :] < depth), other=0.0)
        sums = tl.dot(part, tl.load(weights + start), sums)

    sums += tl.load(bias + columns)[None, :]
    if GELU:  # x / 2 * (1 + tanh(u)) is x * sigmoid(2u)
        sums *= tl.sigmoid(1.5957691216057308 * sums * tl.fma(0.044715 * sums, sums, 1.0))
    offsets = rows[:, None] * width + columns[None, :]
    inside = real & (columns[None, :] < width)
    if ADDEND == "residual":
        sums += tl.load(addend + offsets, inside, other=0.0)
    if ADDEND == "shift":
        sums += tl.load(addend + rows, rows < num_rows, other=0.0)[:, None]
    tl.store(out + offsets, sums.to(out.dtype.element_ty), inside)

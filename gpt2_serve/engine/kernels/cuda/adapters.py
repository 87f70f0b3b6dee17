"""LoRA adapters on a GPU: how one is stored, and the kernel that computes a matmul's deltas.

An adapter is one array, and its handle is that array's address. So a CUDA graph reads only a handle for each
row, and serves any mix of adapters. The array starts with a table of (rank, offset in bytes), by target. At a
target's offset are its StoredFactors: `down`, `up`, and the scales.
"""

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from gpt2_serve.engine.adapter import StoredAdapter
from gpt2_serve.engine.kernels.cuda.residual import mean_of, norm_factors
from gpt2_serve.engine.kernels.low_rank import stored_as
from gpt2_serve.models.formats.lora import MATRICES, AdapterWeights

ALIGNMENT = tl.constexpr(16)  # bytes, of a target's factors and of its scales
ROWS = RANKS = tl.constexpr(16)  # the least that tensor cores take


class Target(NamedTuple):
    """Names the deltas of one matmul."""

    handles: Tensor  # [T]: each row's adapter, or 0
    number: int


class Norm(NamedTuple):
    """The layer norm before a matmul. The base's weights have it folded in, and an adapter's do not."""

    gain: Tensor | None = None
    bias: Tensor | None = None
    epsilon: float = 0.0


NO_NORM = Norm()


def store(weights: AdapterWeights, device: str) -> StoredAdapter:
    table = np.zeros((len(MATRICES) * weights.sizes.layers, 2), np.int32)
    parts, size = [table.reshape(-1).view(np.uint8)], table.nbytes
    for target, factors in weights.factors.items():
        down, up, scales = stored_as(factors, np.float16)
        table[target] = len(scales), size
        for part in (np.append(down, up), scales):
            parts.append(np.pad(part.view(np.uint8), (0, -part.nbytes % ALIGNMENT.value)))
            size += len(parts[-1])
    memory = torch.from_numpy(np.concatenate(parts)).to(device)
    return StoredAdapter(memory, memory.data_ptr(), size)


@triton.jit(do_not_specialize=["target", "num_rows"])
def low_rank(
    x: tl.tensor,  # [num_rows, depth]
    handles: tl.tensor,
    target: tl.tensor,
    deltas: tl.tensor,  # [num_rows, width]. A row whose rank is 0 is left as it is
    ranks: tl.tensor,  # [num_rows]
    num_rows: tl.tensor,
    depth: tl.tensor,
    width: tl.tensor,
    moments: tl.tensor | None,  # of x, if the next three normalize it
    gain: tl.tensor | None,
    bias: tl.tensor | None,
    epsilon: tl.tensor,
    K_TILE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Computes deltas over a grid of (row, tile of columns).

    Neighbouring rows with one adapter, within an aligned tile of ROWS, are a *run*. Its first row's programs
    compute all of it, and the others end at once. A row's sums do not depend on its place in a run.
    """
    first = tl.program_id(0)
    handle = tl.load(handles + first)
    if tl.load(handles + first - 1, first % ROWS > 0, other=-1) == handle:
        return
    rows = first + tl.arange(0, ROWS)[:, None]
    others = tl.load(handles + rows, (rows < num_rows) & (rows // ROWS == first // ROWS), other=-1)
    real = rows < tl.min(tl.where(others == handle, first + ROWS, rows))
    entry = handle.to(tl.pointer_type(tl.int32)) + 2 * target
    rank, offset = tl.load(entry, handle != 0, other=0), tl.load(entry + 1, handle != 0, other=0)
    down = tl.multiple_of((handle + offset).to(tl.pointer_type(tl.float16)), ALIGNMENT)
    size = rank * (depth + width)
    if tl.program_id(1) == 0:
        tl.store(ranks + rows, rank, real)
    if rank == 0:
        return

    up = down + rank * depth
    scales = (handle + offset + tl.cdiv(2 * size, ALIGNMENT) * ALIGNMENT).to(tl.pointer_type(tl.float32))
    if moments is not None:
        mean = mean_of(moments + 2 * rows, real, depth)
        factor = norm_factors(moments + 2 * rows, real, depth, epsilon)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    sums, done = tl.zeros((ROWS, COLUMNS), tl.float32), 0
    while done < rank:
        r = done + tl.arange(0, RANKS)
        low = tl.zeros((ROWS, RANKS), tl.float32)
        for start in range(0, depth, K_TILE):
            k = start + tl.arange(0, K_TILE)
            part = tl.load(x + rows * depth + k[None, :], real & (k[None, :] < depth), other=0.0)
            if moments is not None:
                gains, biases = tl.load(gain + k, k < depth, 0.0), tl.load(bias + k, k < depth, 0.0)
                part = ((part - mean) * factor * gains[None, :] + biases[None, :]).to(tl.float16)
            used = (k[:, None] < depth) & (r[None, :] < rank)
            low = tl.dot(part, tl.load(down + r[None, :] * depth + k[:, None], used, other=0.0), low)
        low *= tl.load(scales + r, r < rank, other=0.0)[None, :]
        ups = tl.load(up + r[:, None] * width + columns, (r[:, None] < rank) & (columns < width), other=0.0)
        sums = tl.dot(low.to(tl.float16), ups, sums)
        done += RANKS
    tl.store(deltas + rows * width + columns, sums.to(tl.float16), real & (columns < width))

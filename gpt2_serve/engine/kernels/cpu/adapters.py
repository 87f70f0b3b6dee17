"""Adds each row's low-rank product to a matmul, in two stages, as Punica's kernels do.

`shrink` is an operation before the matmul, which multiplies each row by its adapter's `down`. `expand` runs
inside the matmul's tasks, and adds those products times `up` to sums that are still in the cache. Both sum
each output in one fixed order, in float32, so a row's bits depend on nothing else in the step. Where each row
has its own adapter they are bound by reading it, so both prefetch for the rows that come next.

An adapter is one array, and its handle is the address. It starts with a table of ENTRY int64 for each target:
the rank, or 0, and the addresses of

    up          panels of [rank, PANEL]
    down        [rank, inputs]
    scales      float32 [rank]

whose inputs and outputs are padded with zeros to whole panels. `shrink` leaves a *record* for each row: the
rank and the address of `up`, as two int64, and then the products.
"""

import mmap
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from gpt2_serve.engine.adapter import StoredAdapter
from gpt2_serve.engine.kernels.cpu.arrays import CACHE_LINE, PANEL, address, padded
from gpt2_serve.engine.kernels.cpu.command_buffer import Buffer, CommandBuffer
from gpt2_serve.engine.kernels.cpu.host import FLOATS, INTEGER, LANES, WORDS, Kernel, compiled
from gpt2_serve.engine.kernels.cpu.memory import at, floats, halves, ints, longs, prefetch, unpack
from gpt2_serve.engine.kernels.cpu.rowwise import NormWords, normalize
from gpt2_serve.engine.kernels.cpu.vector import fma, lane_numbers, load, splat, store, total, where_below
from gpt2_serve.engine.kernels.low_rank import factor_type, stored_as
from gpt2_serve.models.formats.lora import MATRICES, AdapterWeights

ENTRY = 4
RECORD_HEADER = 4  # floats, before the products
AT_ONCE = 4  # rows of `down`, whose sums then fit the registers of every processor
ROWS_AHEAD = 4  # that `expand` prefetches for
HUGE_PAGE = 2 << 20


class CpuDelta(NamedTuple):
    handles: int  # the address of a word that holds the address of the step's handles
    rows: int  # the address of the step's rows that the matmul has, or 0 if it has them all
    target: int
    rank: int  # no row's is higher
    dtype: str  # of the factors


class Shrunk(NamedTuple):
    """What a matmul needs to add a delta."""

    expand: Kernel
    records: Buffer


def kernels_for(precision: str) -> list[Kernel]:
    return [shrinker(factor_type(precision)), expander(factor_type(precision))]


def pack_adapter(weights: AdapterWeights, precision: str) -> StoredAdapter:
    table = np.zeros((weights.sizes.layers * len(MATRICES), ENTRY), np.int64)
    parts: list[np.ndarray] = [table]
    for factors in weights.factors.values():
        down, up, scales = stored_as(factors, factor_type(precision))
        parts += padded(up).reshape(len(up), -1, PANEL).swapaxes(0, 1), padded(down), scales
    starts = np.cumsum([0, *(-(-part.nbytes // CACHE_LINE) * CACHE_LINE for part in parts)])
    memory, targets = _mapped(int(starts[-1])), list(weights.factors)
    table[targets, 0] = [len(factors.down) for factors in weights.factors.values()]
    table[targets, 1:] = address(memory) + starts[1:-1].reshape(-1, ENTRY - 1)
    for part, start in zip(parts, starts, strict=False):
        np.ndarray(part.shape, part.dtype, memory, start)[:] = part
    return StoredAdapter(memory, address(memory), memory.nbytes)


def _mapped(size: int) -> np.ndarray:
    """Returns bytes that go back to the system when they are freed, in as many huge pages as they fill."""
    huge = size - size % HUGE_PAGE
    mapping = mmap.mmap(-1, size + min(huge, HUGE_PAGE), flags=mmap.MAP_PRIVATE)
    start = -address(np.frombuffer(mapping, np.uint8)) % HUGE_PAGE if huge else 0
    with suppress(AttributeError, OSError):  # not Linux, or built without huge pages
        mapping.madvise(mmap.MADV_HUGEPAGE, start, huge)
    return np.frombuffer(mapping, np.uint8, size, start)


def queue_shrink(commands: CommandBuffer, delta: CpuDelta, x: Buffer, inputs: int, norm: NormWords) -> Shrunk:
    """The `norm` is one that x has not been through yet, or NO_NORM."""
    parts = max(min(commands.pool.threads // max(x.rows, 1), delta.rank // LANES), 1)
    records = commands.buffer(x.rows, RECORD_HEADER + delta.rank)
    normal = commands.buffer(x.rows * parts if norm.width else 1, x.width)
    arguments = x.rows, parts, x.address, x.width, inputs, normal.address, records.address, records.width
    commands.add(shrinker(delta.dtype), x.rows * parts, *delta[:3], *arguments, *norm)
    return Shrunk(expander(delta.dtype), records)


@cache
def shrinker(dtype: str) -> Kernel:
    """Returns the operation that writes the records. A task is one of `parts` shares of a row's rank."""
    pointer = floats if dtype == "float32" else halves

    def shrink(arguments: Any, task: int) -> None:
        rows, parts, x, stride, inputs, normal, records, record_width = unpack(at(arguments, 3), 8)
        norm, row, part = at(arguments, 11), task // parts, task % parts
        (rank, up, down, scales), record = _entry(arguments, row), records + 4 * row * record_width
        if not part:
            longs(record)[0], longs(record)[1] = rank, up
        if rank <= part * AT_ONCE:
            return
        values, out = at(floats(x), row * stride), at(floats(record), RECORD_HEADER)
        if norm[0]:
            normalize(norm, values, stride, at(floats(normal), task * stride))
            values = at(floats(normal), task * stride)
        following = _entry(arguments, min(row + 1, rows - 1))[2] or down
        for r0 in range(part * AT_ONCE, rank, parts * AT_ONCE):
            r1, r2, r3 = min(r0 + 1, rank - 1), min(r0 + 2, rank - 1), min(r0 + 3, rank - 1)
            later = r0 + parts * AT_ONCE
            ahead = at(pointer(down), later * stride) if later < rank else pointer(following)
            a = b = c = d = splat(0.0)
            for i in range(0, inputs, LANES):
                v, column = load(values, i), at(pointer(down), i)
                if i + LANES > inputs:  # what lies past a row's end may be NaN
                    v = where_below(lane_numbers(), inputs - i, v, 0.0)
                prefetch(at(ahead, AT_ONCE * i), AT_ONCE * LANES)
                a, b = fma(v, load(column, r0 * stride), a), fma(v, load(column, r1 * stride), b)
                c, d = fma(v, load(column, r2 * stride), c), fma(v, load(column, r3 * stride), d)
            out[r0], out[r1] = total(a) * floats(scales)[r0], total(b) * floats(scales)[r1]
            out[r2], out[r3] = total(c) * floats(scales)[r2], total(d) * floats(scales)[r3]

    return Kernel(shrink, WORDS, INTEGER, variant=f"_{dtype}")


@compiled
def _entry(delta: Any, row: int) -> Any:
    """Returns the table's entry for one row of a matmul, given the first three words of its CpuDelta."""
    handles, rows, target = unpack(delta, 3)
    handle = longs(longs(handles)[0])[ints(rows)[row] if rows else row]
    return unpack(at(longs(handle), target * ENTRY), ENTRY) if handle else (0, 0, 0, 0)


@cache
def expander(dtype: str) -> Kernel:
    """Returns the kernel that adds the deltas to a task's sums [rows, count], which start at `column`."""
    pointer = floats if dtype == "float32" else halves

    def expand(records: int, record_width: int, sums: Any, rows: int, column: int, count: int) -> None:
        for panel in range(column - column % PANEL, column + count, PANEL):
            for row in range(rows):
                record, later = records + 4 * row * record_width, row + min(ROWS_AHEAD, rows)
                rank, up = unpack(longs(record), 2)
                if not rank:
                    continue
                later, its_panel = (later, panel) if later < rows else (later - rows, panel + PANEL)
                its_rank, its_up = unpack(longs(records + 4 * later * record_width), 2)
                w, ahead = at(pointer(up), panel * rank), at(pointer(its_up or up), its_panel * its_rank)
                a = b = c = d = splat(0.0)
                for r in range(rank):
                    product, i = floats(record)[RECORD_HEADER + r], r * PANEL
                    prefetch(at(ahead, i), PANEL)
                    a, b = fma(product, load(w, i), a), fma(product, load(w, i + LANES), b)
                    c, d = fma(product, load(w, i + 2 * LANES), c), fma(product, load(w, i + 3 * LANES), d)
                out, first = at(sums, row * count), panel - column
                _add(out, first, count, a)
                _add(out, first + LANES, count, b)
                _add(out, first + 2 * LANES, count, c)
                _add(out, first + 3 * LANES, count, d)

    return Kernel(expand, INTEGER, INTEGER, FLOATS, INTEGER, INTEGER, INTEGER, variant=f"_{dtype}")


@compiled
def _add(sums: Any, offset: int, count: int, vector: Any) -> None:
    """Adds to one vector of a row's sums, if the task has it: many threads share a panel in strips."""
    if 0 <= offset < count:
        store(sums, offset, load(sums, offset) + vector)

"""The paged KV cache, [slots, 2, heads, d], and causal attention over it.

A sequence's tiles of keys are dealt in turn to SPLITS *splits*. Each split is summed alone, and the splits
are then merged in order. One program may do all that, or several may share the splits: the bits are the same.
"""

import triton
import triton.language as tl

from gpt2_serve.engine.sizing import ATTENTION_SPLITS

QUERY_TILE = 16  # the least that tensor cores take, so a decoding row runs the very code that a prompt's does
SPLITS = tl.constexpr(ATTENTION_SPLITS)
LOADED_TOGETHER = tl.constexpr(4)  # splits, in a merge
NO_PEAK = tl.constexpr(-1e30)  # of a row with no keys. Unlike -inf, it can be subtracted from itself


@triton.jit
def write_cache(
    qkv: tl.tensor, slots: tl.tensor, cache: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """Stores a step's keys and values in their slots, after cuBLAS. A program is one key or one value."""
    row, part, i = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK)
    slot = tl.load(slots + row).to(tl.int64)
    values = tl.load(qkv + (3 * row + 1 + part) * width + i, i < width)
    tl.store(cache + (2 * slot + part) * width + i, values, i < width)


@triton.jit(do_not_specialize=["table_width"])
def attend(
    queries: tl.tensor,  # [T, stride]
    cache: tl.tensor,
    positions: tl.tensor,
    tiles: tl.tensor,  # (sequence, first row, rows), as Batch.tiles gives them
    tables: tl.tensor,
    out: tl.tensor,
    # These three are used only where programs share the splits.
    split_sums: tl.tensor,  # [T * heads * SPLITS, D]
    split_weights: tl.tensor,  # [T * heads * SPLITS, (peak, total)]
    arrivals: tl.tensor,  # [tiles, heads], which are zero before and after a launch
    stride: tl.tensor,
    table_width: tl.tensor,
    width: tl.tensor,
    scale: tl.tensor,
    slopes: tl.tensor | None,  # ALiBi's, one for each head
    D: tl.constexpr,
    D_PADDED: tl.constexpr,
    CACHE_BLOCK: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Attends over a grid of (tile, head, share of splits). Keys beyond a row's position change no bit of it.

    Programs that share a tile store their splits, and the last to arrive merges them. None waits for another.
    """
    tile, head, split = tiles + 3 * tl.program_id(0), tl.program_id(1), tl.program_id(2)
    table = tables + tl.load(tile) * table_width
    first, count = tl.load(tile + 1), tl.load(tile + 2)
    position = tl.load(positions + first, count > 0, other=0)  # a tile that pads a graph has no rows
    splits = tl.minimum(tl.cdiv(position + count, KEYS), SPLITS)
    programs = tl.minimum(tl.num_programs(2), splits)
    if split >= programs:
        return
    q, d = tl.arange(0, QUERIES)[:, None], tl.arange(0, D_PADDED)[None, :]
    columns, real = head * D + d, (q < count) & (d < D)
    query = tl.load(queries + (first + q) * stride + columns, real, other=0.0)
    stored = (first * tl.num_programs(1) + head * count) * SPLITS  # then by split, and by row

    merged = _no_keys(QUERIES, D_PADDED)
    while split < splits:
        peak, total, mixed = _no_keys(QUERIES, D_PADDED)
        start = split * KEYS
        while start < position + count:
            at = start + tl.arange(0, KEYS)
            cached = at < position + count
            blocks = tl.load(table + at // CACHE_BLOCK, cached, other=0).to(tl.int64)
            pointers = cache + (blocks * CACHE_BLOCK + at % CACHE_BLOCK)[:, None] * 2 * width + columns
            readable = cached[:, None] & (d < D)
            scores = tl.dot(query, tl.trans(tl.load(pointers, readable, other=0.0))) * scale
            if slopes is not None:
                scores += tl.load(slopes + head) * (at[None, :] - (position + q)).to(tl.float32)
            scores = tl.where(at[None, :] <= position + q, scores, -float("inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
            weights, shrink = tl.exp(scores - new_peak), tl.exp(peak - new_peak)
            peak, total = new_peak, total * shrink + tl.sum(weights, 1, keep_dims=True)
            values = tl.load(pointers + width, readable, other=0.0)
            mixed = tl.dot(weights.to(tl.float16), values, mixed * shrink)
            start += SPLITS * KEYS
        if programs == 1:
            merged = _merge(*merged, peak, total, mixed)
        else:
            tl.store(split_weights + 2 * (stored + split * count + q), peak, q < count)
            tl.store(split_weights + 2 * (stored + split * count + q) + 1, total, q < count)
            tl.store(split_sums + (stored + split * count + q) * D + d, mixed, real)
        split += programs

    results = out + (first + q) * width + columns
    if programs == 1:
        _store_result(results, merged[1], merged[2], real)
    else:
        counter = arrivals + tl.program_id(0) * tl.num_programs(1) + head
        tl.debug_barrier()  # one thread counts, and so publishes what all have stored
        if tl.atomic_add(counter, 1, sem="acq_rel") == programs - 1:
            tl.store(counter, 0)
            loaded, split = _no_keys(QUERIES, D_PADDED), 0
            while split < splits:
                for _ in tl.static_range(LOADED_TOGETHER):
                    places, used = stored + split * count + q, q < tl.where(split < splits, count, 0)
                    loaded = _merge(
                        *loaded,
                        _load_shared(split_weights + 2 * places, used, NO_PEAK),
                        _load_shared(split_weights + 2 * places + 1, used, 0.0),
                        _load_shared(split_sums + places * D + d, used & (d < D), 0.0),
                    )
                    split += 1
            _store_result(results, loaded[1], loaded[2], real)


@triton.jit
def _store_result(results: tl.tensor, total: tl.tensor, mixed: tl.tensor, real: tl.tensor) -> None:
    tl.store(results, (mixed / tl.where(real, total, 1.0)).to(tl.float16), real)


@triton.jit
def _no_keys(QUERIES: tl.constexpr, D_PADDED: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Returns empty sums: each row's top score, its total weight relative to that, and its mixed values."""
    peak = tl.full((QUERIES, 1), NO_PEAK, tl.float32)
    return peak, tl.zeros_like(peak), tl.zeros((QUERIES, D_PADDED), tl.float32)


@triton.jit
def _merge(
    old_peak: tl.tensor,
    old_total: tl.tensor,
    old_mixed: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    mixed: tl.tensor,
) -> tuple[tl.tensor, ...]:
    """Adds a split to those before it. One with no keys changes nothing."""
    new_peak = tl.maximum(old_peak, peak)
    old, new = tl.exp(old_peak - new_peak), tl.exp(peak - new_peak)
    return new_peak, old_total * old + total * new, old_mixed * old + mixed * new


@triton.jit
def _load_shared(pointers: tl.tensor, mask: tl.tensor, other: tl.constexpr) -> tl.tensor:
    """Loads what another program has stored, past this multiprocessor's own cache."""
    return tl.load(pointers, mask, other=other, cache_modifier=".cg")

"""Sampling and the log-softmax's sum. A program is one row, which it reads a BLOCK at a time."""

import triton
import triton.language as tl

from gpt2_serve.engine.batch import SAMPLING_COLUMNS

NUM_COLUMNS = tl.constexpr(len(SAMPLING_COLUMNS))
INVERSE_TEMPERATURE = tl.constexpr(SAMPLING_COLUMNS["inverse_temperature"])
UNIFORM = tl.constexpr(SAMPLING_COLUMNS["uniform"])
TOP_K = tl.constexpr(SAMPLING_COLUMNS["top_k"])
TOP_P = tl.constexpr(SAMPLING_COLUMNS["top_p"])
MIN_P = tl.constexpr(SAMPLING_COLUMNS["min_p"])


@triton.jit
def sample(
    logits: tl.tensor,
    scratch: tl.tensor,  # shaped as logits
    out: tl.tensor,
    edit_starts: tl.tensor,  # from here to `all_params`, a SamplingBatch
    edit_tokens: tl.tensor,
    edit_values: tl.tensor,
    all_params: tl.tensor,
    stride: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    r = tl.program_id(0)
    row = scratch + r * stride
    finite = _copy(logits + r * stride, row, VOCAB, BLOCK)
    tl.debug_barrier()  # threads of this program read what others of it wrote
    _edit(row, edit_tokens, edit_values, tl.load(edit_starts + r), tl.load(edit_starts + r + 1))
    tl.debug_barrier()
    peak, token = _likeliest(row, VOCAB, BLOCK)
    params = all_params + r * NUM_COLUMNS
    inverse_temperature = tl.load(params + INVERSE_TEMPERATURE)
    if finite & (inverse_temperature > 0):
        limit = tl.full((), 0x7F7FFFFF, tl.int32)  # the bits of the widest gap below the peak that is kept
        top_k, top_p, min_p = tl.load(params + TOP_K), tl.load(params + TOP_P), tl.load(params + MIN_P)
        if (top_k > 0) & (top_k < VOCAB):  # at infinite temperature every token weighs 1
            limit = _cut_off(row, peak, 0.0, limit, top_k, VOCAB, BLOCK)
        if top_p < 1:
            wanted = top_p * _mass(row, peak, inverse_temperature, limit, 0.0, VOCAB, BLOCK)
            limit = _cut_off(row, peak, inverse_temperature, limit, wanted, VOCAB, BLOCK)
        point = tl.load(params + UNIFORM) * _mass(row, peak, inverse_temperature, limit, min_p, VOCAB, BLOCK)
        token = _token_at(row, peak, inverse_temperature, limit, min_p, point, VOCAB, BLOCK)
    tl.store(out + r, tl.where(finite, token, -1))


@triton.jit
def log_sum_exp(
    logits: tl.tensor, out: tl.tensor, stride: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Sums each row in a fixed order. PyTorch's order may depend on a row's alignment, and so its index."""
    row = logits + tl.program_id(0) * stride
    peak, _ = _likeliest(row, VOCAB, BLOCK)
    sums = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, VOCAB, BLOCK):
        i = start + tl.arange(0, BLOCK)
        sums += tl.exp(tl.load(row + i, i < VOCAB, other=-float("inf")) - peak)
    tl.store(out + tl.program_id(0), peak + tl.log(tl.sum(sums, 0)))


@triton.jit
def details(
    logits: tl.tensor,
    tokens: tl.tensor,
    marks: tl.tensor,
    out: tl.tensor,  # [R, 3]: a row's Details
    stride: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    r = tl.program_id(0)
    row = logits + r * stride
    chosen = tl.load(row + tl.load(tokens + r))
    peak, _ = _likeliest(row, VOCAB, BLOCK)
    likelier, mass = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    weighted_gaps, marked = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, VOCAB, BLOCK):
        i = start + tl.arange(0, BLOCK)
        values = tl.load(row + i, i < VOCAB, other=-float("inf"))
        weights = tl.exp(values - peak)
        likelier += tl.where(values > chosen, 1.0, 0.0)
        mass += weights
        weighted_gaps += weights * tl.where(i < VOCAB, peak - values, 0.0)
        marked += weights * tl.load(marks + i, i < VOCAB, other=0.0)
    whole = tl.sum(mass, 0)
    tl.store(out + 3 * r, tl.sum(likelier, 0) + 1)
    tl.store(out + 3 * r + 1, tl.log(whole) + tl.sum(weighted_gaps, 0) / whole)
    tl.store(out + 3 * r + 2, tl.log(tl.maximum(tl.sum(marked, 0) / whole, 1e-37)))


@triton.jit
def _copy(source: tl.tensor, row: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """Copies a row of logits, and returns whether it is finite."""
    sizes = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, VOCAB, BLOCK):
        i = start + tl.arange(0, BLOCK)
        values = tl.load(source + i, i < VOCAB, other=0.0)
        tl.store(row + i, values, i < VOCAB)
        sizes += tl.abs(values)
    return tl.sum(sizes, 0) < float("inf")


@triton.jit
def _edit(row: tl.tensor, tokens: tl.tensor, values: tl.tensor, start: tl.tensor, end: tl.tensor) -> None:
    while start < end:
        e = start + tl.arange(0, 512)
        token = tl.load(tokens + e, e < end, other=0)
        logit = tl.load(row + token, e < end, other=0.0) + tl.load(values + 3 * e, e < end, other=0.0)
        repetition = tl.load(values + 3 * e + 1, e < end, other=1.0)
        logit = tl.where(logit < 0, logit * repetition, logit / repetition)
        tl.store(row + token, logit - tl.load(values + 3 * e + 2, e < end, other=0.0), e < end)
        start += 512


@triton.jit
def _likeliest(row: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the largest logit, and the lowest id that has it."""
    best = tl.full((BLOCK,), -float("inf"), tl.float32)
    ids = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, VOCAB, BLOCK):
        i = start + tl.arange(0, BLOCK)
        values = tl.load(row + i, i < VOCAB, other=-float("inf"))
        ids = tl.where(values > best, i, ids)
        best = tl.where(values > best, values, best)
    peak = tl.max(best, 0)
    return peak, tl.min(tl.where(best == peak, ids, VOCAB), 0)


@triton.jit
def _weights(
    row: tl.tensor,
    i: tl.tensor,
    peak: tl.tensor,
    inverse_temperature: tl.tensor,
    limit: tl.tensor,
    min_p: tl.tensor,
    VOCAB: tl.constexpr,
) -> tl.tensor:
    """Returns probabilities relative to the likeliest token's, and 0 for those that are filtered out."""
    gaps = tl.abs(peak - tl.load(row + i, i < VOCAB, other=-float("inf")))
    kept = gaps.to(tl.int32, bitcast=True) <= limit  # non-negative floats order as their bits do
    weights = tl.exp(-tl.where(kept, gaps, 0.0) * inverse_temperature)
    return tl.where(kept & (weights >= min_p), weights, 0.0)


@triton.jit
def _mass(
    row: tl.tensor,
    peak: tl.tensor,
    inverse_temperature: tl.tensor,
    limit: tl.tensor,
    min_p: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    sums = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, VOCAB, BLOCK):
        sums += _weights(row, start + tl.arange(0, BLOCK), peak, inverse_temperature, limit, min_p, VOCAB)
    return tl.sum(sums, 0)


@triton.jit
def _cut_off(
    row: tl.tensor,
    peak: tl.tensor,
    inverse_temperature: tl.tensor,
    high: tl.tensor,
    wanted: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Finds the lowest limit whose tokens weigh `wanted`, by bisection: nothing is sorted."""
    low = tl.full((), 0, tl.int32)
    while low < high:
        middle = low + (high - low) // 2
        enough = _mass(row, peak, inverse_temperature, middle, 0.0, VOCAB, BLOCK) >= wanted
        high = tl.where(enough, middle, high)
        low = tl.where(enough, low, middle + 1)
    return high


@triton.jit
def _token_at(
    row: tl.tensor,
    peak: tl.tensor,
    inverse_temperature: tl.tensor,
    limit: tl.tensor,
    min_p: tl.tensor,
    point: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Returns the last token with weight whose share starts at or before `point`. The first starts at 0."""
    below = tl.full((), 0.0, tl.float32)
    picked = tl.full((BLOCK,), -1, tl.int32)
    for start in range(0, VOCAB, BLOCK):
        i = start + tl.arange(0, BLOCK)
        weights = _weights(row, i, peak, inverse_temperature, limit, min_p, VOCAB)
        picked = tl.where((weights > 0) & (below + (tl.cumsum(weights, 0) - weights) <= point), i, picked)
        below += tl.sum(weights, 0)
    return tl.max(picked, 0)

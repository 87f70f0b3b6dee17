"""Sampling and the log-softmax's sum. A program is one row, which it reads a BLOCK at a time.

A token's *gap* is how far its logit is below the largest, and its *weight* is its probability relative to the
likeliest token's. top_k and top_p each lower a *limit*, the widest gap that is kept. typical_p may drop the
likeliest tokens too, so it makes the gaps of those that it drops infinite.
"""

import triton
import triton.language as tl

from gpt2_serve.engine.batch import NOISE_GROUP, SAMPLING_COLUMNS

NUM_COLUMNS = tl.constexpr(len(SAMPLING_COLUMNS))
INVERSE_TEMPERATURE = tl.constexpr(SAMPLING_COLUMNS["inverse_temperature"])
KEY_LOW = tl.constexpr(SAMPLING_COLUMNS["key_low"])  # key_high follows it
MASK = tl.constexpr(SAMPLING_COLUMNS["mask"])
TOP_K = tl.constexpr(SAMPLING_COLUMNS["top_k"])
TOP_P = tl.constexpr(SAMPLING_COLUMNS["top_p"])
MIN_P = tl.constexpr(SAMPLING_COLUMNS["min_p"])
TYPICAL_P = tl.constexpr(SAMPLING_COLUMNS["typical_p"])
GROUP = tl.constexpr(NOISE_GROUP)
LOG2_E = tl.constexpr(1.4426950408889634)
OCTAVE = tl.constexpr(1 << 23)  # between the bits of a float and those of its double


@triton.jit
def sample(
    logits: tl.tensor,
    scratch: tl.tensor,  # [R, PADDED]
    out: tl.tensor,
    edit_starts: tl.tensor,  # from here to `all_params`, a SamplingBatch
    edit_tokens: tl.tensor,
    edit_values: tl.tensor,
    masks: tl.tensor,
    all_params: tl.tensor,
    stride: tl.tensor,
    VOCAB: tl.constexpr,
    PADDED: tl.constexpr,  # to whole blocks
    BLOCK: tl.constexpr,
    GROUPS: tl.constexpr,  # of ids, which are weighed side by side. It divides BLOCK
) -> None:
    r = tl.program_id(0)
    row, gaps = logits + r.to(tl.int64) * stride, scratch + r.to(tl.int64) * PADDED
    peak, token, finite = _likeliest(row, stride, VOCAB, BLOCK)
    first_edit, end_of_edits = tl.load(edit_starts + r), tl.load(edit_starts + r + 1)
    params = all_params + r * NUM_COLUMNS
    mask_number = tl.load(params + MASK).to(tl.int32)
    if (first_edit < end_of_edits) | (mask_number > 0):
        mask, masked = masks + (mask_number - 1) * ((VOCAB + 31) // 32), tl.minimum(mask_number, 1) * VOCAB
        for start in range(0, PADDED, BLOCK):
            i = start + tl.arange(0, BLOCK)
            allowed = tl.load(mask + i // 32, i < masked, other=-1) >> i % 32 & 1
            tl.store(gaps + i, tl.where(allowed == 1, _logits(row, i, stride, VOCAB), -float("inf")))
        row = gaps
        tl.debug_barrier()  # threads of this program read what others of it wrote
        _edit(row, edit_tokens, edit_values, first_edit, end_of_edits)
        tl.debug_barrier()
        peak, token, _ = _likeliest(row, stride, VOCAB, BLOCK)
        finite &= peak > -float("inf")
    inverse_temperature = tl.load(params + INVERSE_TEMPERATURE)
    if finite & (inverse_temperature > 0):
        limit = _store_gaps(row, gaps, peak, stride, VOCAB, PADDED, BLOCK)
        tl.debug_barrier()
        decay = -inverse_temperature * LOG2_E  # a weight is 2 ** (gap * decay)
        top_k, top_p = tl.load(params + TOP_K), tl.load(params + TOP_P)
        if (top_k > 0) & (top_k < VOCAB):
            limit = _cut_off(gaps, None, limit, tl.full((), VOCAB, tl.float32), top_k, PADDED, BLOCK)
        if top_p < 1:
            mass = _mass(gaps, decay, limit, PADDED, BLOCK)
            limit = _cut_off(gaps, decay, limit, mass, top_p * mass, PADDED, BLOCK)
        min_p, typical_p = tl.load(params + MIN_P), tl.load(params + TYPICAL_P)
        if typical_p < 1:
            _drop_atypical(gaps, decay, limit, min_p, typical_p, PADDED, BLOCK)
            tl.debug_barrier()
        token = _pick(gaps, decay, limit, min_p, params, PADDED, BLOCK, GROUPS)
    tl.store(out + r, tl.where(finite, token, -1))


@triton.jit
def log_sum_exp(
    logits: tl.tensor, out: tl.tensor, stride: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Sums each row in a fixed order. PyTorch's order may depend on a row's alignment, and so its index."""
    row = logits + tl.program_id(0).to(tl.int64) * stride
    peak, _, _ = _likeliest(row, stride, VOCAB, BLOCK)
    sums = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, VOCAB, BLOCK):
        i = start + tl.arange(0, BLOCK)
        sums += tl.exp(_logits(row, i, stride, VOCAB) - peak)
    tl.store(out + tl.program_id(0), peak + tl.log(tl.sum(sums, 0)))


@triton.jit
def details(
    logits: tl.tensor,
    tokens: tl.tensor,
    marks: tl.tensor,
    out: tl.tensor,  # [R, 4]: a row's Details
    stride: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    r = tl.program_id(0)
    row = logits + r.to(tl.int64) * stride
    chosen = tl.load(row + tl.load(tokens + r))
    peak, _, _ = _likeliest(row, stride, VOCAB, BLOCK)
    likelier, mass = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    weighted_gaps, marked = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, VOCAB, BLOCK):
        i = start + tl.arange(0, BLOCK)
        values = _logits(row, i, stride, VOCAB)
        weights = tl.exp(values - peak)
        likelier += tl.where(values > chosen, 1.0, 0.0)
        mass += weights
        weighted_gaps += weights * tl.where(i < VOCAB, peak - values, 0.0)
        marked += weights * tl.load(marks + i, i < VOCAB, other=0.0)
    whole = tl.sum(mass, 0)
    mean_gap = tl.sum(weighted_gaps, 0) / whole
    tl.store(out + 4 * r, tl.sum(likelier, 0) + 1)
    tl.store(out + 4 * r + 1, tl.log(whole) + mean_gap)
    tl.store(out + 4 * r + 2, tl.log(tl.maximum(tl.sum(marked, 0) / whole, 1e-37)))
    # A second pass sums squares about the mean. The mean square less the squared mean would cancel.
    squares = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, VOCAB, BLOCK):
        i = start + tl.arange(0, BLOCK)
        values = _logits(row, i, stride, VOCAB)
        deviations = tl.where(i < VOCAB, peak - values - mean_gap, 0.0)
        squares += tl.exp(values - peak) * deviations * deviations
    tl.store(out + 4 * r + 3, tl.sum(squares, 0) / whole)


@triton.jit
def _logits(row: tl.tensor, i: tl.tensor, stride: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    """Loads logits, with -inf past the vocabulary. A mask that ended there would stop vector loads."""
    return tl.where(i < VOCAB, tl.load(row + i, i < stride, other=0.0), -float("inf"))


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
def _likeliest(
    row: tl.tensor, stride: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the largest logit, the lowest id that has it, and whether the row is finite."""
    best = tl.full((BLOCK,), -float("inf"), tl.float32)
    ids, sizes = tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, VOCAB, BLOCK):
        i = start + tl.arange(0, BLOCK)
        values = _logits(row, i, stride, VOCAB)
        ids = tl.where(values > best, i, ids)
        best = tl.where(values > best, values, best)
        sizes = tl.where(i < VOCAB, sizes + tl.abs(values), sizes)
    peak = tl.max(best, 0)
    return peak, tl.min(tl.where(best == peak, ids, VOCAB), 0), tl.sum(sizes, 0) < float("inf")


@triton.jit
def _store_gaps(
    row: tl.tensor,
    gaps: tl.tensor,  # which may be `row`
    peak: tl.tensor,
    stride: tl.tensor,
    VOCAB: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Stores the gaps, which are infinite in the padding, and returns the widest finite one."""
    widest = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, PADDED, BLOCK):
        i = start + tl.arange(0, BLOCK)
        gap = tl.abs(peak - _logits(row, i, stride, VOCAB))
        tl.store(gaps + i, gap)
        widest = tl.where(gap < float("inf"), tl.maximum(widest, gap), widest)
    return tl.max(widest, 0)


@triton.jit
def _cut_off(
    gaps: tl.tensor,
    decay: tl.tensor,  # None makes every token weigh 1
    limit: tl.tensor,
    mass: tl.tensor,  # no less than the tokens within `limit` weigh
    wanted: tl.tensor,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Lowers the limit until it keeps the fewest tokens that weigh `wanted`. Nothing is sorted.

    Each pass weighs the tokens within three lower limits. It searches among their bits, which order as
    non-negative floats do: an octave apart at first, twice as far while all three are too wide, and then in
    quarters of what is left. It ends once the surplus is less than any kept token weighs.
    """
    low = tl.full((), 0, tl.int32)
    high = tl.where(wanted > 1, limit.to(tl.int32, bitcast=True), 0)  # the likeliest token weighs 1
    step = tl.full((), OCTAVE // 2, tl.int32)
    while (low < high) & (mass - wanted >= _weight(_from_bits(high), decay)):
        step = tl.minimum((high - low + 3) // 4, 2 * step)
        wide, middle, narrow = high - step, tl.maximum(high - 2 * step, low), tl.maximum(high - 3 * step, low)
        in_wide, in_middle, in_narrow = _three_masses(
            gaps, decay, _from_bits(wide), _from_bits(middle), _from_bits(narrow), PADDED, BLOCK
        )
        low, high, mass = _narrowed(low, high, mass, wide, in_wide, wanted)
        low, high, mass = _narrowed(low, high, mass, middle, in_middle, wanted)
        low, high, mass = _narrowed(low, high, mass, narrow, in_narrow, wanted)
    return _from_bits(high)


@triton.jit
def _from_bits(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _weight(gap: tl.tensor, decay: tl.tensor) -> tl.tensor:
    return 1.0 if decay is None else tl.exp2(gap * decay)


@triton.jit
def _narrowed(
    low: tl.tensor, high: tl.tensor, mass: tl.tensor, tried: tl.tensor, found: tl.tensor, wanted: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the bounds, and the mass within the upper one, given the mass `found` within `tried`."""
    enough = found >= wanted
    low = tl.where(enough, low, tl.maximum(low, tried + 1))
    return low, tl.where(enough, tried, high), tl.where(enough, found, mass)


@triton.jit
def _three_masses(
    gaps: tl.tensor,
    decay: tl.tensor,
    wide: tl.tensor,
    middle: tl.tensor,
    narrow: tl.tensor,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    in_wide = tl.zeros((BLOCK,), tl.float32)
    in_middle, in_narrow = in_wide, in_wide
    for start in range(0, PADDED, BLOCK):
        gap = tl.load(gaps + start + tl.arange(0, BLOCK))
        weights = _weight(gap, decay)
        in_wide = tl.where(gap <= wide, in_wide + weights, in_wide)
        in_middle = tl.where(gap <= middle, in_middle + weights, in_middle)
        in_narrow = tl.where(gap <= narrow, in_narrow + weights, in_narrow)
    return tl.sum(in_wide, 0), tl.sum(in_middle, 0), tl.sum(in_narrow, 0)


@triton.jit
def _kept_weights(gap: tl.tensor, decay: tl.tensor, limit: tl.tensor, min_p: tl.tensor) -> tl.tensor:
    weights = _weight(gap, decay)
    return tl.where((gap <= limit) & (weights >= min_p), weights, 0.0)


@triton.jit
def _drop_atypical(
    gaps: tl.tensor,
    decay: tl.tensor,
    limit: tl.tensor,
    min_p: tl.tensor,
    typical_p: tl.tensor,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Keeps the fewest tokens nearest the mean gap that hold `typical_p`, by bisecting a distance's bits.

    A gap's distance from the mean is that of the token's surprisal from the entropy, times the temperature.
    """
    masses, weighted = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, PADDED, BLOCK):
        gap = tl.load(gaps + start + tl.arange(0, BLOCK))
        weights = _kept_weights(gap, decay, limit, min_p)
        masses += weights
        weighted += weights * tl.where(weights > 0, gap, 0.0)
    mass = tl.sum(masses, 0)
    mean, wanted = tl.sum(weighted, 0) / mass, tl.maximum(typical_p * mass, 1e-30)
    low, high = tl.full((), 0, tl.int32), tl.maximum(limit, mean).to(tl.int32, bitcast=True)
    while low < high:
        middle = low + (high - low) // 2
        masses = tl.zeros((BLOCK,), tl.float32)
        for start in range(0, PADDED, BLOCK):
            gap = tl.load(gaps + start + tl.arange(0, BLOCK))
            near = tl.abs(gap - mean) <= _from_bits(middle)
            masses += tl.where(near, _kept_weights(gap, decay, limit, min_p), 0.0)
        low, high, mass = _narrowed(low, high, mass, middle, tl.sum(masses, 0), wanted)
    tl.debug_barrier()
    for start in range(0, PADDED, BLOCK):
        i = start + tl.arange(0, BLOCK)
        gap = tl.load(gaps + i)
        tl.store(gaps + i, tl.where(tl.abs(gap - mean) <= _from_bits(high), gap, float("inf")))


@triton.jit
def _mass(
    gaps: tl.tensor, decay: tl.tensor, limit: tl.tensor, PADDED: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    sums = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, PADDED, BLOCK):
        sums += _kept_weights(tl.load(gaps + start + tl.arange(0, BLOCK)), decay, limit, 0.0)
    return tl.sum(sums, 0)


@triton.jit
def _pick(
    gaps: tl.tensor,
    decay: tl.tensor,
    limit: tl.tensor,
    min_p: tl.tensor,
    params: tl.tensor,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUPS: tl.constexpr,
) -> tl.tensor:
    """Returns a token, by the Gumbel-max that SamplingBatch describes, or -1 if none has any weight."""
    best, group = tl.full((), 0, tl.float32), tl.full((), 0, tl.int32)
    for first in range(0, (PADDED + GROUP - 1) // GROUP, GROUPS):
        groups, sums = first + tl.arange(0, GROUPS), tl.zeros((GROUPS, BLOCK // GROUPS), tl.float32)
        for start in range(0, min(GROUP, PADDED), BLOCK // GROUPS):
            i = groups[:, None] * GROUP + start + tl.arange(0, BLOCK // GROUPS)[None, :]
            sums += _kept_weights(tl.load(gaps + i, i < PADDED, other=float("inf")), decay, limit, min_p)
        score, place = tl.max(tl.sum(sums, 1) / _draws(2 * groups + 1, params), 0, return_indices=True)
        best, group = tl.maximum(best, score), tl.where(score > best, first + place, group)
    ids = group * GROUP + tl.arange(0, GROUP)
    weights = _kept_weights(tl.load(gaps + ids, ids < PADDED, other=float("inf")), decay, limit, min_p)
    return tl.where(best > 0, group * GROUP + tl.argmax(weights / _draws(2 * ids, params), 0), -1)


@triton.jit
def _draws(counters: tl.tensor, params: tl.tensor) -> tl.tensor:
    """Returns exponential draws, from the bits that `noise_bits` gives."""
    x = counters.to(tl.uint32) * 0x9E3779B1
    for half in tl.static_range(2):
        x ^= tl.load(params + KEY_LOW + half).to(tl.uint32)
        x = (x ^ x >> 16) * 0x85EBCA6B
        x = (x ^ x >> 13) * 0xC2B2AE35
        x ^= x >> 16
    uniform = ((x >> 9).to(tl.float32) + 0.5) * (1.0 / 2**23)  # exact, and so below 1
    return tl.maximum(-tl.log(uniform), 1 - uniform)  # a true bound, which keeps a rough log's draw above 0

"""Sampling and log-probabilities. A task is one row, or part of one, and nothing is sorted."""

import math
from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from gpt2_serve.engine.batch import NOISE_GROUP, SAMPLING_COLUMNS, noise_bits
from gpt2_serve.engine.kernels.cpu.host import LANES, compiled, operation
from gpt2_serve.engine.kernels.cpu.logprobs import SPAN, log_sum_exp
from gpt2_serve.engine.kernels.cpu.memory import address_of, at, floats, ints, stack_doubles, unpack
from gpt2_serve.engine.kernels.cpu.vector import (
    any_below,
    exp,
    lane_numbers,
    lanes_between,
    load,
    maximum,
    peak,
    round_up,
    splat,
    store,
    total,
    where_below,
    where_set,
)

NUM_COLUMNS = len(SAMPLING_COLUMNS)
INVERSE_TEMPERATURE = SAMPLING_COLUMNS["inverse_temperature"]
KEY_LOW = SAMPLING_COLUMNS["key_low"]
KEY_HIGH = SAMPLING_COLUMNS["key_high"]
MASK = SAMPLING_COLUMNS["mask"]
TOP_K = SAMPLING_COLUMNS["top_k"]
TOP_P = SAMPLING_COLUMNS["top_p"]
MIN_P = SAMPLING_COLUMNS["min_p"]
TYPICAL_P = SAMPLING_COLUMNS["typical_p"]

_BUCKETS = 1 << 11
EDIT, WEIGH, PICK = 1, 2, 4  # the phases of `sample`

_noise_bits = compiled(noise_bits)


@operation
def sample(arguments: Any, task: int) -> None:
    """Runs some phases of picking a row's token. One task may run them all.

    Or else each is an operation, and in the first two a task is one of `parts` ranges of the vocabulary. A
    row's scratch holds its weights, its gaps, each vector's mass and each part's peak.
    """
    phases, parts, logits, stride, vocab_size, scratch, scratch_stride, out, margins = unpack(arguments, 9)
    r, part = (task, 0) if phases & PICK else (task // parts, task % parts)
    batch = at(arguments, 9)  # a SamplingBatch, of which `params` is the last
    params, count = at(floats(batch[4]), r * NUM_COLUMNS), round_up(vocab_size)
    row = weights = at(floats(scratch), r * scratch_stride)
    gaps, masses, peaks = at(row, stride), at(row, 2 * stride), at(row, 2 * stride + stride // LANES)
    first, end = _part(part, parts, count)
    if phases & EDIT:
        finite = _copy_row(
            at(floats(logits), r * stride + first), min(end, vocab_size) - first, at(row, first)
        )
        _edit(row, vocab_size, batch, r, first, end)
        peaks[part] = peak(at(row, first), end - first) if finite else np.nan
    if phases == EDIT:
        return
    best, best_part = np.float32(-np.inf), 0
    for other in range(parts):
        if peaks[other] > best or math.isnan(peaks[other]):
            best, best_part = peaks[other], other
    if not best > -np.inf:
        ints(out)[r] = -1
    elif params[INVERSE_TEMPERATURE] == 0:
        if phases & PICK:
            first, end = _part(best_part, parts, count)
            ids = ints(address_of(masses))
            _most_likely(at(row, first), end - first, 0.0, np.int64(2), ids, gaps)
            for other in range(parts):
                gaps[1] = gaps[1] if other == best_part else max(gaps[1], peaks[other])
            ints(out)[r], floats(margins)[r] = first + ids[0], best - gaps[1]
    else:
        if phases & WEIGH:
            for i in range(first, end, LANES):
                gap = best - load(row, i) + 0.0  # adding 0 turns -0, whose bits would sort last, into 0
                weight = exp(gap * -params[INVERSE_TEMPERATURE])  # the likeliest token has 1
                store(gaps, i, gap)
                store(weights, i, weight)
                masses[i // LANES] = total(weight)
        if phases & PICK:
            _filter((gaps, ints(address_of(gaps)), weights), masses, vocab_size, params)
            ints(out)[r], floats(margins)[r] = _pick(weights, masses, count, params)


@compiled
def _part(part: int, parts: int, count: int) -> tuple[int, int]:
    return part * (count // LANES) // parts * LANES, (part + 1) * (count // LANES) // parts * LANES


@compiled
def _filter(rows: Any, masses: Any, vocab_size: int, params: Any) -> None:
    """Zeroes the weights of the tokens that the filters drop. `rows` is gaps, their bits, and weights."""
    (gaps, _, weights), count, histogram = rows, round_up(vocab_size), stack_doubles(_BUCKETS)
    if 0 < params[TOP_K] < vocab_size:
        _keep_first(rows, masses, count, np.float64(params[TOP_K]), np.False_, histogram)
    if params[TOP_P] < 1:
        _keep_first(rows, masses, count, params[TOP_P] * _sum(masses, count), np.True_, histogram)
    if params[MIN_P] > 0:
        for i in range(0, count, LANES):
            store(weights, i, where_below(load(weights, i), params[MIN_P], 0.0, load(weights, i)))
            masses[i // LANES] = total(load(weights, i))
    if params[TYPICAL_P] < 1:
        mass = _sum(masses, count)
        _center(gaps, weights, count, mass)
        _keep_first(rows, masses, count, max(params[TYPICAL_P] * mass, 1e-30), np.True_, histogram)


@operation
def top_tokens(arguments: Any, r: int) -> None:
    """Fills row r of a TopTokens."""
    logits, stride, vocab_size, width, scratch, num_top, ids, scores, own = unpack(arguments, 9)
    row, count = at(floats(scratch), r * stride), round_up(width)
    finite = _copy_row(at(floats(logits), r * stride), width, row)
    log_sum = log_sum_exp(row, count) if finite else np.nan
    for i in range(0, count, LANES):
        store(row, i, load(row, i) - log_sum)
    _edit(row, vocab_size, at(arguments, 9), r, np.int64(0), count)
    _most_likely(row, vocab_size, 0.0, num_top, at(ints(ids), r * num_top), at(floats(scores), r * num_top))
    for i in range(r * num_top, (r + 1) * num_top):
        floats(own)[i] = floats(logits)[r * stride + ints(ids)[i]] - log_sum


@operation
def logprobs(arguments: Any, r: int) -> None:
    """Fills row r of a RowLogprobs."""
    logits, stride, vocab_size, scratch, tokens, each, num_top, chosen, top_ids, top = unpack(arguments, 10)
    row, count = at(floats(scratch), r * stride), round_up(vocab_size)
    finite = _copy_row(at(floats(logits), r * stride), vocab_size, row)
    log_sum = log_sum_exp(row, count) if finite else np.nan
    for i in range(r * each, (r + 1) * each):
        floats(chosen)[i] = row[ints(tokens)[i]] - log_sum
    if num_top:
        _most_likely(
            row, count, log_sum, num_top, at(ints(top_ids), r * num_top), at(floats(top), r * num_top)
        )


@operation
def details(arguments: Any, r: int) -> None:
    """Fills row r of a Details."""
    logits, stride, vocab_size, scratch, tokens, marks, rank, entropy, marked, variance = unpack(
        arguments, 10
    )
    row, count = at(floats(scratch), r * stride), round_up(vocab_size)
    _copy_row(at(floats(logits), r * stride), vocab_size, row)
    best, chosen = peak(row, count), row[ints(tokens)[r]]
    likelier, mass, weighted_gaps = splat(0.0), 0.0, 0.0
    for first in range(0, count, SPAN):  # each is summed in float32, and the spans in float64
        masses, gaps = splat(0.0), splat(0.0)
        for i in range(first, min(first + SPAN, count), LANES):
            values = load(row, i)
            likelier = likelier + where_below(chosen, values, 1.0, 0.0)
            weights = exp(values - best)
            masses, gaps = masses + weights, gaps + where_below(0.0, weights, weights * (best - values), 0.0)
        mass, weighted_gaps = mass + total(masses), weighted_gaps + total(gaps)
    # A second pass sums squares about the mean. The mean square less the squared mean would cancel.
    mean_gap, squares = weighted_gaps / mass, 0.0
    for first in range(0, count, SPAN):
        sums = splat(0.0)
        for i in range(first, min(first + SPAN, count), LANES):
            values = load(row, i)
            weights, deviations = exp(values - best), best - values - mean_gap
            sums = sums + where_below(0.0, weights, weights * deviations * deviations, 0.0)
            store(row, i, where_below(0.0, load(floats(marks), i), values, -np.inf))
        squares += total(sums)
    ints(rank)[r] = int(total(likelier)) + 1
    floats(entropy)[r] = math.log(mass) + mean_gap
    floats(variance)[r] = squares / mass
    floats(marked)[r] = log_sum_exp(row, count) - (best + math.log(mass))


@compiled
def _copy_row(source: Any, vocab_size: int, row: Any) -> bool:
    """Copies a row of logits, and pads it with -inf. Returns whether the logits are finite."""
    sums = splat(0.0)
    for i in range(0, vocab_size, LANES):
        sums = sums + where_below(lane_numbers(), vocab_size - i, load(source, i), 0.0)
        store(row, i, where_below(lane_numbers(), vocab_size - i, load(source, i), -np.inf))
    return math.isfinite(total(sums))


@compiled
def _edit(row: Any, vocab_size: int, batch: Any, r: int, first: int, end: int) -> None:
    """Applies the edits and the mask that a SamplingBatch has for row r, to the tokens in a range."""
    starts, tokens, edits, masks, all_params = unpack(batch, 5)
    for e in range(ints(starts)[r], ints(starts)[r + 1]):
        token = ints(tokens)[e]
        if not first <= token < end:
            continue
        bias, repetition, penalty = unpack(at(floats(edits), 3 * e), 3)
        logit = row[token] + bias
        row[token] = (logit * repetition if logit < 0 else logit / repetition) - penalty
    number = int(floats(all_params)[r * NUM_COLUMNS + MASK])
    if number:
        mask = at(ints(masks), (number - 1) * ((vocab_size + 31) // 32))
        for i in range(first, min(end, vocab_size), LANES):
            store(row, i, where_set(np.int32(mask[i // 32] >> i % 32), load(row, i), splat(-np.inf)))


@compiled
def _center(gaps: Any, weights: Any, count: int, mass: float) -> None:
    """Replaces each gap with its distance from the mean gap.

    That is the distance of the token's surprisal from the entropy, times the temperature.
    """
    weighted = 0.0
    for i in range(0, count, LANES):
        weighted += total(where_below(0.0, load(weights, i), load(weights, i) * load(gaps, i), 0.0))
    mean = weighted / mass
    for i in range(0, count, LANES):
        store(gaps, i, maximum(load(gaps, i) - mean, mean - load(gaps, i)))


@compiled
def _keep_first(rows: Any, masses: Any, count: int, wanted: float, by_weight: bool, histogram: Any) -> None:
    """Zeroes all but the fewest tokens, by rising gap, whose number or weight reaches `wanted`.

    A radix select: the bits of non-negative floats order as the floats do, so three histograms find the
    last gap to keep, 11 bits at a time.
    """
    gaps, keys, weights = rows
    limit, highest = 0, np.float32(_gap_past(gaps, weights, count, wanted, by_weight)).view(np.int32)
    for shift in (22, 11, 0):
        for digit in range(_BUCKETS):
            histogram[digit] = 0
        low = limit << (shift + 11)
        high = min(low + (_BUCKETS << shift) - 1, highest)
        for i in range(0, count, LANES):
            lanes = lanes_between(keys, i, low, high)
            while lanes:
                token = i + trailing_zeros(lanes)
                histogram[keys[token] >> shift & (_BUCKETS - 1)] += weights[token] if by_weight else 1.0
                lanes &= lanes - 1
        digit = 0
        while digit < _BUCKETS - 1 and histogram[digit] < wanted:
            wanted -= histogram[digit]
            digit += 1
        limit = limit << 11 | digit
    for token in range(count):
        weights[token] = weights[token] if keys[token] <= limit else np.float32(0)
    for i in range(0, count, LANES):
        masses[i // LANES] = total(load(weights, i))


@compiled
def _gap_past(gaps: Any, weights: Any, count: int, wanted: float, by_weight: bool) -> float:
    """Returns a gap that is surely past the last to keep, so that most tokens need no histogram."""
    for bound in (4.0, 6.0, 8.0, 10.0, 12.0, 15.0, 20.0):
        sums = splat(0.0)
        for i in range(0, count, LANES):
            sums = sums + where_below(
                load(gaps, i), bound, load(weights, i) if by_weight else splat(1.0), 0.0
            )
        if total(sums) > 1.002 * wanted:  # by more than these sums' rounding
            return bound
    return np.inf


@compiled
def _sum(masses: Any, count: int) -> float:
    result = 0.0
    for i in range(count // LANES):
        result += masses[i]
    return result


@compiled
def _pick(weights: Any, masses: Any, count: int, params: Any) -> tuple[int, float]:
    """Returns a token, by the Gumbel-max that SamplingBatch describes, and its margin."""
    groups = -1, 0.0, 0.0
    for group in range((count + NOISE_GROUP - 1) // NOISE_GROUP):
        first = group * NOISE_GROUP
        mass = _sum(at(masses, first // LANES), min(NOISE_GROUP, count - first))
        groups = _compete(groups, group, mass, 2 * group + 1, params)
    tokens, first = (-1, 0.0, 0.0), max(groups[0], 0) * NOISE_GROUP
    for token in range(first, min(first + NOISE_GROUP, count)):
        tokens = _compete(tokens, token, np.float64(weights[token]), 2 * token, params)
    lead = min(groups[1] / groups[2], tokens[1] / tokens[2])
    return tokens[0], math.log(lead) / params[INVERSE_TEMPERATURE]


@compiled
def _compete(leading: Any, candidate: int, weight: float, counter: int, params: Any) -> Any:
    """`leading` is the winner so far, its score and the runner-up's. Returns them after this candidate."""
    winner, best, second = leading
    if weight > 0:
        uniform = (_noise_bits(counter, np.int64(params[KEY_LOW]), np.int64(params[KEY_HIGH])) + 0.5) / 2**23
        if weight > second * (1 - uniform):  # a draw is at least 1 - uniform, so most need no logarithm
            score = weight / -math.log(uniform)
            return (candidate, score, best) if score > best else (winner, best, max(score, second))
    return winner, best, second


@compiled
def _most_likely(row: Any, count: int, log_sum: float, num_top: int, ids: Any, top: Any) -> None:
    """Finds the top log-probabilities by insertion sort. Among equals the lower id comes first."""
    for i in range(num_top):
        ids[i], top[i] = 0, -np.inf
    for first in range(0, count, LANES):
        if any_below(top[num_top - 1], load(row, first)):
            for token in range(first, min(first + LANES, count)):
                if row[token] > top[num_top - 1]:
                    i = num_top - 1
                    while i and row[token] > top[i - 1]:
                        ids[i], top[i] = ids[i - 1], top[i - 1]
                        i -= 1
                    ids[i], top[i] = token, row[token]
    for i in range(num_top):
        top[i] = top[i] - log_sum

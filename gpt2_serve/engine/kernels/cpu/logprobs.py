"""The log-softmax of a row of logits, whether they are stored or are still a matmul's sums.

A row is cut into spans. Each is summarized by its largest logit and by the mass of the others relative to
that, and the summaries are merged in order. So a token's log-probability has the same bits from the scoring
head, which keeps only the summaries, as from stored logits.
"""

import math
from typing import Any

import numpy as np

from gpt2_serve.engine.kernels.cpu.formats import GROUP
from gpt2_serve.engine.kernels.cpu.host import LANES, compiled, operation
from gpt2_serve.engine.kernels.cpu.linear import epilogue
from gpt2_serve.engine.kernels.cpu.memory import at, floats, ints, unpack
from gpt2_serve.engine.kernels.cpu.vector import exp, load, peak, splat, store, total

SPAN = GROUP
_LOWEST = -3e38  # stands for the largest of logits that are all -inf


@epilogue
def summarize_sums(arguments: Any, sums: Any, first: int, rows: int, column: int, count: int) -> None:
    """Keeps each row's summary of one span, and its token's logit if that lies in it."""
    summaries, stride, shifts, tokens, chosen, vocab_size = unpack(arguments, 6)
    for r in range(first, first + rows):
        logits, token = at(sums, (r - first) * count), ints(tokens)[r] - column
        for i in range(0, count, LANES):
            store(logits, i, load(logits, i) + floats(shifts)[r])
        for i in range(vocab_size - column, count):
            logits[i] = -np.inf
        if 0 <= token < count:
            floats(chosen)[r] = logits[token]
        summary = at(floats(summaries), r * stride + column // SPAN * 2)
        summary[0], summary[1] = _summarize(logits, count)


@operation
def subtract_log_sum(arguments: Any, r: int) -> None:
    """Turns row r's chosen logit into its log-probability."""
    summaries, stride, chosen = unpack(arguments, 3)
    row, best, mass = at(floats(summaries), r * stride), _LOWEST, 0.0
    for i in range(0, stride, 2):
        best, mass = _merge(best, mass, row[i], row[i + 1])
    floats(chosen)[r] = floats(chosen)[r] - (best + math.log(mass))


@compiled
def log_sum_exp(values: Any, count: int) -> float:
    best, mass = _LOWEST, 0.0
    for i in range(0, count, SPAN):
        best, mass = _merge(best, mass, *_summarize(at(values, i), min(SPAN, count - i)))
    return best + math.log(mass)


@compiled
def _summarize(values: Any, count: int) -> tuple[Any, Any]:
    best, sums = max(peak(values, count), np.float32(_LOWEST)), splat(0.0)
    for i in range(0, count, LANES):
        sums = sums + exp(load(values, i) - best)
    return best, total(sums)


@compiled
def _merge(best: float, mass: float, other_best: float, other_mass: float) -> tuple[float, float]:
    ratio = math.exp(-abs(best - other_best))
    return max(best, other_best * 1.0), (
        mass * ratio + other_mass if other_best > best else mass + other_mass * ratio
    )

"""Finds the best next tokens of all the beams in a step, for whichever searches they belong to."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gpt2_serve.engine.batch import SamplingBatch
from gpt2_serve.engine.beam_search import BeamSearch, NextTokens
from gpt2_serve.engine.model import Model
from gpt2_serve.engine.sequence import Sequence
from gpt2_serve.engine.step import Step


def score_beams(
    model: Model[Any, Any, Any], vocab_size: int, step: Step, logits: Any, sampling: SamplingBatch
) -> Iterator[tuple[int, Sequence, BeamSearch, NextTokens]]:
    """Yields each beam with its row among the step's picks, its search, and its next tokens."""
    beams, row = [], 0
    for sequence in step.picking:
        if sequence.search and not sequence.search.leader.done:
            beams.append((row, sequence, sequence.search))
        row += 1 + len(sequence.draft)
    if not beams:
        return
    kernels, width = model.kernels, model.config.vocab_size
    rows = np.array([row for row, _, _ in beams], np.int32)
    logits = kernels.take(logits, rows)
    num_top = min(max(search.num_top for _, _, search in beams), vocab_size)
    best = kernels.top_tokens(logits, sampling.take(rows), num_top, vocab_size, width)
    likeliest = np.empty((len(rows), 0, 2), np.float32)
    if num_reported := min(max(search.leader.logprobs or 0 for _, _, search in beams), vocab_size):
        _, ids, logprobs = kernels.logprobs(logits, np.zeros_like(rows), num_reported, width)
        likeliest = np.stack([ids, logprobs], axis=2, dtype=np.float32)
    for i, (row, beam, search) in enumerate(beams):
        # Each takes no more than its own search asks for, whatever the others in the step want.
        tokens = zip(*(part[i, : search.num_top].tolist() for part in best), strict=True)
        reported = likeliest[i, : search.leader.logprobs or 0].ravel().tolist()
        yield row, beam, search, NextTokens(list(tokens), reported)

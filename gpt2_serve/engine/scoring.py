"""Records the log-probabilities that sequences ask for, of their prompts and of the tokens they pick."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpt2_serve.engine.batch import Floats, Ints
from gpt2_serve.engine.model import Model
from gpt2_serve.engine.sequence import ENTROPY, LOGPROB, RANK, TOP, VARIANCE, WORD_START, Sequence
from gpt2_serve.errors import device_failed

logger = logging.getLogger(__name__)

SCORE_SLICE = 96  # rows whose logits exist at once on a CPU: 19 MB, where a whole context's take 206 MB
NOT_FINITE = "the model's logits are not finite; if its activations overflow float16, use precision float32"

LogitsOf = Callable[[Ints], Any]
LogprobsOf = Callable[[Ints, Ints], Floats]


class Span(NamedTuple):
    """Consecutive tokens of a sequence to score, which consecutive rows predict."""

    sequence: Sequence
    position: int  # of the first token
    row: int  # that predicts it
    tokens: list[int]


def prompt_span(sequence: Sequence, count: int, first_row: int) -> Span:
    """Finds the prompt tokens that are scored when a step computes `count` more of the sequence."""
    first = sequence.num_computed + 1  # the row at position p predicts the token at p + 1
    start, end = max(first, sequence.first_scored), first + count
    tokens = sequence.tokens[start : min(end, sequence.num_prompt)]
    if start <= sequence.num_prompt < end:
        tokens += sequence.following
    return Span(sequence, start, first_row + start - first, tokens)


def rows_of(spans: list[Span]) -> Ints:
    lengths = np.array([len(span.tokens) for span in spans], np.int32)
    shifts = np.array([span.row for span in spans], np.int32) - (lengths.cumsum(dtype=np.int32) - lengths)
    rows: Ints = np.arange(lengths.sum(), dtype=np.int32) + shifts.repeat(lengths)
    return rows


class Scorer:
    def __init__(self, model: Model[Any, Any, Any], vocab_size: int) -> None:
        self._model = model
        self._vocab_size = vocab_size
        self.slice_rows = SCORE_SLICE
        self.word_starts = np.ones(model.config.vocab_size, np.float32)  # 1 for tokens that begin a word

    def score(self, spans: list[Span], logits_of: LogitsOf, logprobs_of: LogprobsOf | None = None) -> None:
        """Scores tokens, given the logits of any rows. If that fails, each sequence is tried alone."""
        try:
            self._score(spans, logits_of, logprobs_of)
            return
        except Exception as error:
            if device_failed(error):
                raise
            if len(spans) == 1:
                logger.exception("A sequence failed")
                spans[0].sequence.fail(error)
                return
        for span in spans:  # out here, the traceback no longer holds the failed slice's memory
            self.score([span], logits_of, logprobs_of)

    def _score(self, spans: list[Span], logits_of: LogitsOf, logprobs_of: LogprobsOf | None) -> None:
        rows, ids = rows_of(spans), []
        for span in spans:
            ids += span.tokens
        tokens = np.array(ids, np.int32).clip(min=0)  # a pick that failed is -1
        num_top = min(max(span.sequence.logprobs or 0 for span in spans), self._vocab_size)
        detailed = any(span.sequence.detailed for span in spans)
        found = np.zeros((len(rows), TOP + 2 * num_top), np.float32)
        if logprobs_of and not num_top and not detailed:
            found[:, LOGPROB] = logprobs_of(rows, tokens)
        else:
            for start in range(0, len(rows), self.slice_rows):
                part = slice(start, start + self.slice_rows)
                self._fill(found[part], logits_of(rows[part]), tokens[part], num_top, detailed)

        all_finite, start = np.isfinite(found[:, LOGPROB]).all(), 0
        for sequence, position, _, scored in spans:
            own = found[start : start + len(scored)]
            sequence.scores.write(position, own)
            if not all_finite and not np.isfinite(own[:, LOGPROB]).all():
                sequence.error = NOT_FINITE
            start += len(scored)

    def _fill(self, out: Floats, logits: Any, tokens: Ints, num_top: int, detailed: bool) -> None:
        kernels, width = self._model.kernels, self._model.config.vocab_size
        out[:, LOGPROB], out[:, TOP::2], out[:, TOP + 1 :: 2] = kernels.logprobs(
            logits, tokens, num_top, width
        )
        if detailed:
            details = kernels.details(logits, tokens, self.word_starts, width)
            out[:, RANK], out[:, ENTROPY], out[:, WORD_START], out[:, VARIANCE] = details

"""Records the log-probabilities that sequences ask for, of their prompts and of the tokens they pick."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpt2_serve.engine.batch import Floats, Ints, SamplingBatch, inverse_of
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
    rivals: bool = False  # that one row predicts them all, and their positions are only places in the table


def prompt_spans(sequence: Sequence, count: int, first_row: int) -> list[Span]:
    """Finds the prompt tokens that are scored when a step computes `count` more of the sequence."""
    first, length = sequence.num_computed + 1, sequence.num_prompt  # the row at p predicts the token at p + 1
    start, end = max(first, sequence.first_scored), first + count
    own = Span(sequence, start, first_row + start - first, sequence.tokens[start : min(end, length)])
    following = sequence.following if start <= length < end else []
    if len(following) > 1:
        rivals = Span(sequence, length, first_row + length - first, following, rivals=True)
        return [own, rivals] if own.tokens else [rivals]
    own.tokens.extend(following)
    return [own] if own.tokens else []


def rows_of(spans: list[Span]) -> Ints:
    """Returns the row that predicts each token."""
    lengths = np.array([len(span.tokens) for span in spans], np.int32)
    within = np.arange(lengths.sum(), dtype=np.int32) - (lengths.cumsum(dtype=np.int32) - lengths).repeat(
        lengths
    )
    within[np.array([span.rivals for span in spans], bool).repeat(lengths)] = 0
    rows: Ints = np.array([span.row for span in spans], np.int32).repeat(lengths) + within
    return rows


class Scorer:
    def __init__(self, model: Model[Any, Any, Any], vocab_size: int) -> None:
        self._model = model
        self._vocab_size = vocab_size
        self.slice_rows = SCORE_SLICE
        self.word_starts = np.ones(model.config.vocab_size, np.float32)  # 1 for tokens that begin a word

    def score_prompts(
        self, spans: list[Span], logits_of: dict[int | None, LogitsOf], logprobs_of: LogprobsOf | None
    ) -> None:
        """Scores each span at its own temperature, and from its own layer. None is the last."""
        groups: dict[tuple[bool, int | None, float], list[Span]] = {}
        for span in spans:
            key = span.rivals, span.sequence.score_layer, span.sequence.score_temperature
            groups.setdefault(key, []).append(span)
        for key in sorted(groups, key=lambda key: key[0]):  # a table is written in order, and rivals are last
            rivals, layer, temperature = key
            is_plain = not rivals and layer is None and temperature == 1
            tempered = self._tempered(logits_of[layer], temperature)
            self.score(groups[key], tempered, logprobs_of if is_plain else None)

    def score_picks(self, spans: list[Span], logits: Any, sampling: SamplingBatch, picks: Ints) -> None:
        """Scores the tokens that were picked from these logits, where their sequences ask for that."""
        kernels = self._model.kernels

        def processed(rows: Ints) -> Any:
            return kernels.processed(
                kernels.take(logits, rows), sampling.take(rows), picks[rows], self._vocab_size
            )

        spans = [span for span in spans if span.sequence.logprobs is not None]
        if raw := [span for span in spans if not span.sequence.sampling.reports_processed]:
            self.score(raw, lambda rows: kernels.take(logits, rows))
        if others := [span for span in spans if span.sequence.sampling.reports_processed]:
            sampling = sampling._replace(params=sampling.params.copy())
            for span in others:  # top_k 1 is picked greedily, but is a filter all the same
                if temperature := span.sequence.sampling.temperature:
                    own = slice(span.row, span.row + len(span.tokens))
                    sampling.column("inverse_temperature")[own] = inverse_of(temperature)
            self.score(others, processed)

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

    def _tempered(self, logits_of: LogitsOf, temperature: float) -> LogitsOf:
        def tempered(rows: Ints) -> Any:
            sampling = SamplingBatch.at_temperature(temperature, len(rows))
            return self._model.kernels.processed(
                logits_of(rows), sampling, rows, self._model.config.vocab_size
            )

        return logits_of if temperature == 1 else tempered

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
        elif spans[0].rivals:
            self._fill_rivals(found, logits_of, rows, tokens, num_top, detailed)
        else:
            for start in range(0, len(rows), self.slice_rows):
                part = slice(start, start + self.slice_rows)
                self._fill(found[part], logits_of(rows[part]), tokens[part], num_top, detailed)

        all_finite, start = np.isfinite(found[:, LOGPROB]).all(), 0
        for sequence, position, _, scored, _ in spans:
            own = found[start : start + len(scored)]
            sequence.scores.write(position, own)
            if not all_finite and not np.isfinite(own[:, LOGPROB]).all():
                sequence.error = NOT_FINITE
            start += len(scored)

    def _fill_rivals(
        self, out: Floats, logits_of: LogitsOf, rows: Ints, tokens: Ints, num_top: int, detailed: bool
    ) -> None:
        """Computes each distinct row's logits once, however many tokens it predicts."""
        kernels, width = self._model.kernels, self._model.config.vocab_size
        distinct, firsts, owners = np.unique(rows, return_index=True, return_inverse=True)
        columns = np.arange(len(rows)) - firsts[owners]
        for start in range(0, len(distinct), self.slice_rows):
            logits = logits_of(some := distinct[start : start + self.slice_rows])
            (own,) = ((start <= owners) & (owners < start + len(some))).nonzero()
            places = (owners[own] - start).astype(np.int32), columns[own]
            table = np.zeros((len(some), places[1].max() + 1), np.int32)
            table[places] = tokens[own]
            chosen, top_ids, top = kernels.logprobs(logits, table, num_top, width)
            out[own, LOGPROB] = chosen[places]
            out[own, TOP::2], out[own, TOP + 1 :: 2] = top_ids[places[0]], top[places[0]]
            for first in range(0, len(own) if detailed else 0, self.slice_rows):
                part = slice(first, first + self.slice_rows)
                copies = kernels.take(logits, places[0][part])
                details = kernels.details(copies, tokens[own[part]], self.word_starts, width)
                out[own[part], RANK:TOP] = np.stack(details, axis=1)

    def _fill(self, out: Floats, logits: Any, tokens: Ints, num_top: int, detailed: bool) -> None:
        kernels, width = self._model.kernels, self._model.config.vocab_size
        out[:, LOGPROB], out[:, TOP::2], out[:, TOP + 1 :: 2] = kernels.logprobs(
            logits, tokens, num_top, width
        )
        if detailed:
            details = kernels.details(logits, tokens, self.word_starts, width)
            out[:, RANK], out[:, ENTROPY], out[:, WORD_START], out[:, VARIANCE] = details

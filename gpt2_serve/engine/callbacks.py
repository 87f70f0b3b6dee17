"""Lends logits to a Python caller's own code, and picks from what comes back.

A sequence with a callback leaves the batch after each step, while another thread runs it. No step waits for
that. As in transformers, it comes after the penalties and bans, and before the temperature and filters.
"""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar, cast

import numpy as np

from gpt2_serve.engine.batch import BANNED, Floats, Ints, SamplingBatch, TopTokens
from gpt2_serve.engine.beam_search import BeamSearch, NextTokens, next_tokens
from gpt2_serve.engine.model import Model
from gpt2_serve.engine.scoring import Scorer, Span
from gpt2_serve.engine.sequence import Sequence
from gpt2_serve.engine.step import Step
from gpt2_serve.errors import DeadEnd, GenerationFailed, InvalidRequest
from gpt2_serve.messages import LogitsCallback

OPTION = "logits_processor"

Item = TypeVar("Item")


@dataclass
class Held:
    """One sequence's next pick, while its callback runs."""

    sequence: Sequence
    raw: Floats  # the model's logits, or for a beam its log-probabilities
    scores: Floats  # those that go to the callback, and then those that came back
    params: Floats  # its row of a SamplingBatch
    error: Exception | None = None


class Callbacks:
    def __init__(
        self,
        model: Model[Any, Any, Any],
        vocab_size: int,
        scorer: Scorer,
        submit: Callable[[Callable[[], None]], None],
    ) -> None:
        """`submit` runs a function on another thread."""
        self._model, self._kernels, self._vocab_size = model, model.kernels, vocab_size
        self._scorer, self._submit = scorer, submit
        self.returned: deque[list[Held]] = deque()

    def start(self, step: Step, logits: Any, sampling: SamplingBatch, picks: Ints) -> None:
        """Starts the callbacks of a step's sequences. One whose pick has failed is left to fail."""
        kernels, width = self._kernels, self._model.config.vocab_size
        held: list[Held] = []
        found = [
            (row, s) for row, s in step.first_picks() if s.callback and picks[row] >= 0 and not s.leader.done
        ]
        for some in self._in_slices(found):
            rows = np.array([row for row, _ in some], np.int32)
            own, options = kernels.take(logits, rows), sampling.take(rows)
            raw = kernels.read(own)[:, :width]
            if beams := [i for i, (_, sequence) in enumerate(some) if sequence.search]:
                likeliest = raw.argmax(axis=1).astype(np.int32)
                log_sums = raw.max(axis=1) - kernels.logprobs(own, likeliest, 0, width).chosen
                raw[beams] -= log_sums[beams, None]
                own = kernels.from_host(raw)
            greedy = options._replace(params=options.params.copy())
            greedy.column("inverse_temperature")[:] = 0
            scores = kernels.read(kernels.processed(own, greedy, rows, self._vocab_size))[:, :width]
            scores[scores <= BANNED] = -np.inf
            held += map(Held, [sequence for _, sequence in some], raw, scores, options.params)
        by_call: dict[object, list[Held]] = {}
        for each in held:
            each.sequence.in_callback = True
            by_call.setdefault(_callback(each).call, []).append(each)
        for of_a_call in by_call.values():
            self._submit(partial(self._run, of_a_call))

    def take(self) -> list[Held]:
        """Returns what has come back for sequences that are still running."""
        found = [held for _ in range(len(self.returned)) for held in self.returned.popleft()]
        for held in found:
            held.sequence.in_callback = False
        return [held for held in found if not held.sequence.leader.done]

    def picks(self, returned: list[Held]) -> list[tuple[Sequence, int]]:
        """Picks and scores a token for each sequence that is no beam."""
        found: list[tuple[Sequence, int]] = []
        plain = [held for held in returned if not held.sequence.search and not held.sequence.done]
        for some in self._in_slices(plain):
            sequences = [held.sequence for held in some]
            options = SamplingBatch.unedited(np.stack([held.params for held in some]))
            logits = self._kernels.from_host(np.stack([held.scores for held in some]))
            picks = self._kernels.sample(logits, options, self._vocab_size)
            if any(sequence.logprobs is not None for sequence in sequences):
                reported = [
                    held.scores if held.sequence.sampling.reports_processed else held.raw for held in some
                ]
                spans = [Span(s, len(s.tokens), row, [int(picks[row])]) for row, s in enumerate(sequences)]
                self._scorer.score_picks(spans, self._kernels.from_host(np.stack(reported)), options, picks)
            found += zip(sequences, picks.tolist(), strict=True)
        return found

    def next_tokens(self, returned: list[Held]) -> Iterator[tuple[Sequence, NextTokens]]:
        """Finds the best next tokens of each beam."""
        for held in returned:
            if isinstance(search := held.sequence.search, BeamSearch) and not search.leader.done:
                scores, count = held.scores[: self._vocab_size], min(search.num_top, self._vocab_size)
                (ids,) = ((scores >= np.partition(scores, -count)[-count]) & (scores > BANNED)).nonzero()
                ids = ids[np.argsort(-scores[ids], kind="stable")[:count]].astype(np.int32)
                best = TopTokens(ids[None], scores[None, ids], held.raw[None, ids])
                logits = self._kernels.from_host(held.raw[None])
                yield held.sequence, next(next_tokens(self._model, [search], self._vocab_size, logits, best))

    def _in_slices(self, items: list[Item]) -> Iterator[list[Item]]:
        size = self._scorer.slice_rows
        return (items[start : start + size] for start in range(0, len(items), size))

    def _run(self, of_a_call: list[Held]) -> None:
        for held in of_a_call:
            sequence = held.sequence
            try:
                if not sequence.leader.done:
                    banned = np.isneginf(held.scores) if sequence.mask_work else None
                    scores = _callback(held)(sequence.tokens, sequence.num_prompt, held.scores)
                    held.scores = scores.clip(BANNED, -BANNED)
                    if banned is not None:  # a callback may lift other bans, but never a constraint's
                        held.scores[banned] = BANNED
                    self._check(held)
            except Exception as error:
                held.error = error
            except BaseException as error:  # which would end the event loop that every call shares
                held.error = GenerationFailed(f"A logits processor raised {error!r}.", OPTION)
        self.returned.append(of_a_call)

    def _check(self, held: Held) -> None:
        peak, after = (
            held.scores[: self._vocab_size].max(),
            f"After {held.sequence.num_generated} generated tokens",
        )
        if np.isnan(peak):
            raise InvalidRequest(f"{after}, {OPTION} gave scores that are not numbers.", OPTION)
        if peak <= BANNED and not held.sequence.search:
            others = f" and {work.option}" if (work := held.sequence.mask_work) else ""
            raise DeadEnd(f"{after}, every token is banned, by {OPTION}{others}.", OPTION)


def _callback(held: Held) -> LogitsCallback:
    return cast(LogitsCallback, held.sequence.callback)

"""The two drafters: prompt lookup, and the model's own low-bit copy."""

import logging
import math
import sys
import time
from bisect import bisect
from collections.abc import Callable, Iterator
from itertools import count, repeat
from typing import Any
from weakref import WeakKeyDictionary

from gpt2_serve.engine.batch import Floats, Ints
from gpt2_serve.engine.kernels.interface import LowBitCopy
from gpt2_serve.engine.sequence import Sequence
from gpt2_serve.engine.speculation import Drafter

logger = logging.getLogger(__name__)

# How often the token after a match comes again, by the match's length, as GPT-2 continues WikiText.
GREEDY_PRIOR = (0.3, 0.6, 0.8, 0.85, 0.85, 0.9, 0.9, 0.95)
SAMPLED_PRIOR = (0.1, 0.3, 0.55, 0.6, 0.65, 0.65, 0.75, 0.85)
LONGEST_MATCH = len(GREEDY_PRIOR)

# How often the model agrees with its copy: for a pick whose margin is below each of these, and above them.
MARGINS = (0.08, 0.16, 0.32, 0.64)
MARGIN_PRIOR = (0.55, 0.7, 0.85, 0.95, 0.99)
USUAL_CHANCE = 0.9
DRAFT_OVERHEAD = 0.1  # the share of a step that does not shrink with the weights
# The copy is made once it has been missed for so many steps, and enough are to come, to hide its making.
LEAST_MISSED_STEPS, LEAST_USEFUL_STEPS = 50, 200


class Average:
    """A moving average. Its prior counts as `weight` values, and it remembers about `memory` of them."""

    def __init__(self, prior: float, weight: float, memory: float) -> None:
        self.value, self._weight, self._decay = prior, weight, 1 - 1 / memory

    def add(self, value: float) -> None:
        self._weight = self._decay * self._weight + 1
        self.value += (value - self.value) / self._weight


class _Match:
    """Where one sequence's last tokens came before. It learns how often that helps, with drafts or not."""

    def __init__(self, sequence: Sequence) -> None:
        self._text = ""  # a character for each token, since Python searches strings quickly
        prior = GREEDY_PRIOR if sequence.sampling.greedy else SAMPLED_PRIOR
        self._chances = [Average(chance, 4, 10) for chance in prior]
        self.length = self.source = 0  # what followed the match starts at `source`

    def chance(self, depth: int) -> Average:
        return self._chances[min(self.length + depth, LONGEST_MATCH) - 1]

    def read(self, tokens: list[int]) -> None:
        if not (new := tokens[len(self._text) :]):
            return
        for depth, token in enumerate(new if self.length else ()):
            self.chance(depth).add(right := token == tokens[self.source + depth])
            if not right:
                break
        self._text = text = self._text + "".join([chr(token % sys.maxunicode) for token in new])
        self.length = 0
        while self.length < LONGEST_MATCH and (found := text.rfind(text[-self.length - 1 :], 0, -1)) >= 0:
            self.length += 1
            self.source = found + self.length


class PromptLookup(Drafter):
    """Guesses that a sequence goes on as it did after the latest of its longest matches."""

    def __init__(self) -> None:
        self._matches: WeakKeyDictionary[Sequence, _Match] = WeakKeyDictionary()

    def cost(self, sequences: list[Sequence]) -> float:
        return 0.0

    def forecast(self, sequence: Sequence) -> Iterator[float]:
        match = self._matches.get(sequence) or self._matches.setdefault(sequence, _Match(sequence))
        match.read(sequence.tokens)
        return (match.chance(depth).value for depth in (count() if match.length else ()))

    def extend(self, sequences: list[Sequence]) -> list[float]:
        chances = []
        for sequence in sequences:
            match, tokens, depth = self._matches[sequence], sequence.tokens, len(sequence.draft)
            sequence.draft.append(tokens[match.source + depth % (len(tokens) - match.source)])
            chances.append(match.chance(depth).value)
        return chances


class _Agreement:
    """How often the model has agreed with its copy's guesses for one sequence."""

    def __init__(self) -> None:
        self.usual = Average(USUAL_CHANCE, 40, 100)
        self.by_margin = [Average(chance, 20, 50) for chance in MARGIN_PRIOR]
        self.unchecked: list[tuple[int, int, Average]] = []  # each guess's position, token and kind

    def check(self, tokens: list[int]) -> None:
        for position, token, kind in self.unchecked:
            if position >= len(tokens):
                break
            right = tokens[position] == token
            self.usual.add(right)
            kind.add(right)
            if not right:
                break
        self.unchecked = []


class SelfDraft(Drafter):
    """Runs a low-bit copy of the model with each position's own noise, so that both mostly pick alike.

    The copy is made only once a step could have used it, and not so as to delay a short first result.
    """

    def __init__(
        self,
        copy: LowBitCopy[Any],
        guess: Callable[[list[Sequence]], tuple[Ints, Floats] | None],
        step_seconds: list[float],
    ) -> None:
        self.copy, self._guess, self._step_seconds = copy, guess, step_seconds
        self._allowed = True
        self._missed_steps = 0
        self._agreements: WeakKeyDictionary[Sequence, _Agreement] = WeakKeyDictionary()
        self._prior_cost = copy.share + DRAFT_OVERHEAD
        self._costs = [Average(self._prior_cost, 2, 10) for _ in step_seconds]  # by the number of sequences
        self._step: list[Sequence] = []  # that is being drafted for
        self._timed: tuple[float, int] | None = None  # its first guesses' seconds, and then its rows

    @property
    def is_missed(self) -> bool:
        """Whether a step would have used the copy, had it been made."""
        return bool(self._missed_steps) and self._allowed and not self.copy.is_made

    def allow(self, allowed: bool) -> None:
        """Says whether there is memory for the copy. Any thread may call it."""
        self._allowed = allowed
        if not allowed and self.copy.is_made:
            self.copy.release()

    def make(self) -> None:
        self._missed_steps = 0
        try:
            self.copy.make()
        except (OSError, MemoryError) as error:
            logger.warning(f"There is no memory for the model's draft: {error}")
            self._allowed = False
        self.allow(self._allowed)

    def cost(self, sequences: list[Sequence]) -> float:
        self._step = sequences
        # A sequence that takes no drafts would get one token from each of these longer steps.
        if not self._allowed or any(
            not s.may_draft and s.priority is sequences[0].priority for s in sequences
        ):
            return math.inf
        cost = self._costs[len(sequences)]
        cost.value += (self._prior_cost - cost.value) / 200  # so that one which is too high is tried again
        return cost.value

    def forecast(self, sequence: Sequence) -> Iterator[float]:
        agreement = self._agreements.get(sequence) or self._agreements.setdefault(sequence, _Agreement())
        agreement.check(sequence.tokens)
        return repeat(agreement.usual.value)

    def extend(self, sequences: list[Sequence]) -> list[float]:
        if not self.copy.is_made:
            self._missed_steps += 1
            useful = self._missed_steps + max(s.max_length - len(s.tokens) for s in sequences)
            if self._missed_steps >= LEAST_MISSED_STEPS and useful >= LEAST_USEFUL_STEPS:
                self.make()
            return [0.0] * len(sequences)
        began = time.perf_counter()
        if not (picks := self._guess(sequences)):
            return [0.0] * len(sequences)
        self._timed = self._timed or (time.perf_counter() - began, 0)
        chances = []
        for sequence, token, margin in zip(sequences, picks[0].tolist(), picks[1].tolist(), strict=True):
            agreement = self._agreements[sequence]
            kind = agreement.by_margin[bisect(MARGINS, margin)]
            if token >= 0:
                agreement.unchecked.append((len(sequence.tokens) + len(sequence.draft), token, kind))
                sequence.draft.append(token)
            chances.append(kind.value if token >= 0 and token not in sequence.stop_ids else 0.0)
        self._timed = self._timed[0], sum(1 + len(sequence.draft) for sequence in self._step)
        return chances

    def learn_cost(self, seconds: float) -> None:
        """Compares the guesses' time with that of the step that checked them, which ran on the same machine."""
        (timed, self._timed), count, self._step = (self._timed, None), len(self._step), []
        if timed:
            cost, plain_s = (
                self._costs[count],
                seconds * self._step_seconds[count] / self._step_seconds[timed[1]],
            )
            cost.add(min(max(timed[0] / plain_s, cost.value / 1.5), cost.value * 1.5))  # a core may be taken

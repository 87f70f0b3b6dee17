"""Drafts with a low-bit copy of the model. It samples with the model's own noise, so both mostly pick alike.

The copy writes its keys and values to the model's cache, at positions that the coming step computes again.
"""

import logging
import math
import time
from bisect import bisect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import repeat
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from gpt2_serve.engine.batch import Batch, Floats, Ints, SamplingBatch
from gpt2_serve.engine.kernels.interface import LowBitCopy
from gpt2_serve.engine.sampler import Sampler
from gpt2_serve.engine.sequence import Sequence
from gpt2_serve.engine.speculation import Average, Drafter
from gpt2_serve.engine.step import RowTable, adapters_of
from gpt2_serve.machine.shortage import cause_of

logger = logging.getLogger(__name__)

# How often the model agrees with its copy: for a pick whose margin is below each of these, and above them.
MARGINS = (0.08, 0.16, 0.32, 0.64)
MARGIN_PRIOR = (0.6, 0.65, 0.8, 0.88, 0.99)
USUAL_CHANCE = 0.9
# Shares of a step that the copy takes beyond its weights': for one sequence, and for each further one.
DRAFT_OVERHEAD, ROW_OVERHEAD = 0.05, 0.025
# The copy is made once it has been missed for so many steps, and enough are to come, to hide its making.
LEAST_MISSED_STEPS, LEAST_USEFUL_STEPS = 50, 200


class DraftRunner:
    """Runs steps of the copy. While the sequences stay the same, it only rewrites the last step's inputs."""

    _sampling: SamplingBatch

    def __init__(
        self, copy: LowBitCopy[Any], logits: Callable[[Batch], Any], tables: RowTable, sampler: Sampler
    ) -> None:
        self.copy, self._logits, self._tables, self._sampler = copy, logits, tables, sampler
        self._sequences: list[Sequence] = []
        self._inputs = np.empty((2, 0), np.int32)  # the tokens and the positions

    def run(self, sequences: list[Sequence]) -> tuple[Ints, Floats]:
        """Returns the token after each sequence's draft, and its margin."""
        tokens = [(sequence.draft or sequence.tokens)[-1] for sequence in sequences]
        positions = [sequence.num_computed + len(sequence.draft) for sequence in sequences]
        picked = [position + 1 for position in positions]
        if sequences == self._sequences and self._sampler.move(self._sampling, sequences, picked):
            self._inputs[:] = tokens, positions
        else:
            self._sequences, starts = [], np.arange(len(sequences) + 1, dtype=np.int32)
            self._inputs = inputs = np.array([tokens, positions], np.int32)
            tables = self._tables.gather(sequences)
            batch = Batch(inputs[0], inputs[1], starts, tables, adapters_of(sequences))
            self._sampling = self._sampler.pack(sequences, picked)
            logits = partial(self._logits, batch)
            self._replay = self.copy.record(logits, self._sampling, self._sampler.vocab_size)
            self._sequences = sequences
        return self._replay()

    def forget(self, _: Sequence) -> None:
        self._sequences = []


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
    """The copy is made only once a step could have used it, so that it delays no short first result."""

    def __init__(
        self, runner: DraftRunner, step_seconds: list[float], must_yield: Callable[[], bool]
    ) -> None:
        """`must_yield` says whether other work is waiting, which the copy should not hold up."""
        self.copy, self._runner = runner.copy, runner
        self._step_seconds, self._must_yield = step_seconds, must_yield
        self._allowed = True
        self._missed_steps = 0
        self._due_after = 1  # missed steps, for an idle engine to make the copy
        self._agreements: WeakKeyDictionary[Sequence, _Agreement] = WeakKeyDictionary()
        self._priors = [
            self.copy.share + DRAFT_OVERHEAD + ROW_OVERHEAD * n for n in range(-1, len(step_seconds))
        ]
        self._costs = [Average(prior, 2, 10) for prior in self._priors]  # by the number of sequences
        self._guess_s = 0.0  # what the coming step's first guesses took

    @property
    def is_wanted(self) -> bool:
        """Whether any step has used the copy, or would have."""
        return self._missed_steps > 0 or self.copy.is_made

    @property
    def is_due(self) -> bool:
        """Whether the copy is wanted and allowed, but not yet made."""
        return self._missed_steps >= self._due_after and self._allowed and not self.copy.is_made

    @property
    def held_bytes(self) -> int:
        return self.copy.nbytes if self.copy.is_made else 0

    def allow(self, allowed: bool) -> None:
        """Says whether there is memory for the copy. Any thread may call it."""
        self._allowed = allowed
        if not allowed and self.copy.is_made:
            self.copy.release()

    def make(self) -> None:
        if self._allowed:
            self._missed_steps = 0
            with self._giving_up_on_errors():
                self.copy.make()
            if not self._allowed:  # another thread said so meanwhile
                self.copy.release()

    def forget_weights(self) -> None:
        """Releases the copy of weights that are being replaced.

        The new ones may not last either, so they get a copy only after enough steps to pay for it.
        """
        self._missed_steps, self._due_after = 0, LEAST_USEFUL_STEPS
        self.copy.release()

    def cost(self, sequences: list[Sequence]) -> float:
        # A sequence that takes no drafts would get one token from each of these longer steps.
        holds_up = any(not s.may_draft and s.priority is sequences[0].priority for s in sequences)
        if holds_up or (self._missed_steps and not self._allowed):
            return math.inf
        cost, prior = self._costs[len(sequences)], self._priors[len(sequences)]
        cost.value += (prior - cost.value) / 200  # so that one which is too high is tried again
        return cost.value

    def forecast(self, sequence: Sequence) -> Iterator[float]:
        agreement = self._agreements.get(sequence) or self._agreements.setdefault(sequence, _Agreement())
        agreement.check(sequence.tokens)
        return repeat(agreement.usual.value)

    def extend(self, sequences: list[Sequence]) -> list[float | None]:
        if self._must_yield():
            return [None] * len(sequences)
        if self.copy.is_made:
            with self._giving_up_on_errors():
                began = time.perf_counter()
                tokens, margins = self._runner.run(sequences)
                self._guess_s = self._guess_s or time.perf_counter() - began
                return list(map(self._add, sequences, tokens.tolist(), margins.tolist()))
        else:
            self._missed_steps += 1
            useful = self._missed_steps + max(s.max_length - len(s.tokens) for s in sequences)
            if self._missed_steps >= LEAST_MISSED_STEPS and useful >= LEAST_USEFUL_STEPS:
                self.make()
        return [None] * len(sequences)

    def learn_cost(self, sequences: int, drafted: int, seconds: float) -> None:
        """Compares the guesses' time with their step's. Load and the context's length slow both alike."""
        if self._guess_s:
            plain_s = seconds * self._step_seconds[sequences] / self._step_seconds[sequences + drafted]
            cost, share, self._guess_s = self._costs[sequences], self._guess_s / plain_s, 0.0
            cost.add(min(max(share, cost.value / 2), cost.value * 2))  # either may have lost its core

    def _add(self, sequence: Sequence, token: int, margin: float) -> float | None:
        """Adds a guess to a draft, and returns its chance."""
        if token < 0:
            return None
        agreement = self._agreements[sequence]
        kind = agreement.by_margin[bisect(MARGINS, margin)]
        agreement.unchecked.append((len(sequence.tokens) + len(sequence.draft), token, kind))
        sequence.draft.append(token)
        return 0.0 if token in sequence.stop_ids else kind.value

    @contextmanager
    def _giving_up_on_errors(self) -> Iterator[None]:
        """No request needs the copy, so none fails for it, as when there is no memory."""
        try:
            yield
        except Exception as error:
            logger.warning(f"The model's draft is given up: {cause_of(error)}")
            self.allow(False)

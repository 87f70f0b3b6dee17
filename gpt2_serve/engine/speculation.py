"""Speculative decoding: drafters guess each sequence's next tokens, and a cost model says how many.

The engine computes a draft's rows in the same step as the sequence's last token, and keeps those that equal
the token it picks. A token's logits and its noise are the same in any step, so drafts change only the speed.
"""

from collections.abc import Iterator
from itertools import accumulate, islice, takewhile
from operator import mul
from typing import NamedTuple, Protocol

import numpy as np

from gpt2_serve.engine.sequence import Sequence

MAX_DRAFT_STEP_ROWS = 16  # in a step with drafts. Past this, a drafted row costs as much as any other
ROW_MARGIN = 0.1  # the extra tokens that a row must gain, since its cost is measured on a short context


class Average:
    """A moving average. Its prior counts as `weight` values, and it remembers about `memory` of them."""

    def __init__(self, prior: float, weight: float, memory: float) -> None:
        self.value, self._weight, self._decay = prior, weight, 1 - 1 / memory

    def add(self, value: float) -> None:
        self._weight = self._decay * self._weight + 1
        self.value += (value - self.value) / self._weight


class Drafter(Protocol):
    """Guesses tokens. A guess's *chance* is that of its being right, if those before it are."""

    def cost(self, sequences: list[Sequence]) -> float:
        """Returns what one guess for each of a step's sequences takes, as a share of that step's time.

        It is infinite if the drafter cannot serve this step.
        """

    def forecast(self, sequence: Sequence) -> Iterator[float]:
        """Yields the likely chance of each guess that would follow the sequence's tokens."""

    def extend(self, sequences: list[Sequence]) -> list[float]:
        """Adds a guess to each sequence's draft, and returns their chances. With none to add, one is 0."""


class Guess(NamedTuple):
    chance: float  # that it and all before it are right
    depth: int
    sequence: Sequence
    drafter: Drafter


class Speculator:
    """Chooses the drafts of each decode step, for the most tokens a second that it can expect."""

    def __init__(
        self, step_seconds: dict[int, float], drafters: list[Drafter], overlap_saves_s: float = 0.0
    ) -> None:
        """Takes a decode step's time for a few numbers of rows. It never drafts past the largest.

        A step with drafts overlaps no other, so it must also make up for the time that overlap saves.
        """
        rows, seconds = zip(*sorted(step_seconds.items()), strict=True)
        self.seconds = np.interp(range(rows[-1] + 1), rows, np.maximum.accumulate(seconds)).tolist()
        self.drafters, self._overlap_saves_s = drafters, overlap_saves_s

    def propose(self, sequences: list[Sequence]) -> None:
        """Gives a decode step its drafts. There may be none.

        A drafter may learn more of a guess's chance as it makes it. So a draft ends not at its planned
        length, but where its chance would fall below the least that was planned.
        """
        plan, room = self._plan(sequences, 0), len(self.seconds) - 1 - len(sequences)
        for drafter in self.drafters if plan else ():
            planned = [guess for guess in plan if guess.drafter is drafter]
            spare = room - len(plan) + len(planned)
            chances = {guess.sequence: 1.0 for guess in planned}
            forecasts = {s: islice(drafter.forecast(s), 1, _most_drafts(s)) for s in chances}
            while going_on := list(chances)[:spare]:
                spare -= len(going_on)
                found = zip(going_on, drafter.extend(going_on), strict=True)
                chances = {s: chances[s] * chance for s, chance in found}
                chances = {
                    s: c for s, c in chances.items() if c * next(forecasts[s], 0) >= planned[-1].chance
                }
            room = len(plan) - len(planned) + spare
            plan = [guess for guess in plan if guess.drafter is not drafter]

    def expects_drafts(self, sequences: list[Sequence]) -> bool:
        """Returns whether drafts are likely to repay a wait for these sequences' tokens in flight."""
        return bool(self._plan(sequences, 1))

    def _plan(self, sequences: list[Sequence], skipped: int) -> list[Guess]:
        """Returns the guesses that are worth making, the likeliest first."""
        count, room = len(sequences), len(self.seconds) - 1 - len(sequences)
        if room <= 0:
            return []
        costs = {drafter: drafter.cost(sequences) * self.seconds[count] for drafter in self.drafters}
        # Less urgent work may not slow the step.
        drafting = [
            s for s in sequences if s.may_draft and s.priority is sequences[0].priority and not s.done
        ]
        chosen: dict[Sequence, tuple[float, list[Guess]]] = {}
        best: tuple[float, list[Guess]] = 0.0, []
        for drafter in self.drafters:  # the cheapest come first. The next may take over some sequences
            for sequence in drafting if costs[drafter] < np.inf else ():
                chances = takewhile(
                    lambda chance: chance > ROW_MARGIN, accumulate(drafter.forecast(sequence), mul)
                )
                ahead = islice(chances, skipped, max(min(room + skipped, _most_drafts(sequence)), 0))
                guesses = [Guess(chance, depth, sequence, drafter) for depth, chance in enumerate(ahead)]
                rate, _ = self._fastest(guesses, count, costs, alike=count)
                if sequence not in chosen or rate > chosen[sequence][0]:
                    chosen[sequence] = rate, guesses
            everyones = [guess for _, guesses in chosen.values() for guess in guesses]
            everyones.sort(key=lambda guess: -guess.chance)  # stable, so each sequence's stay in order
            best = max(best, self._fastest(everyones, count, costs), key=lambda plan: plan[0])
        return best[1]

    def _fastest(
        self, guesses: list[Guess], count: int, costs: dict[Drafter, float], alike: int = 1
    ) -> tuple[float, list[Guess]]:
        """Returns the best tokens a second that the first few guesses give, and those guesses.

        With `alike`, each guess stands for that many, as if all the step's sequences were like its own.
        """
        expected, drafting_s, rounds = float(count), 0.0, set()
        rates = [expected / (self.seconds[count] - self._overlap_saves_s)]
        for rows, guess in zip(range(count + alike, len(self.seconds), alike), guesses, strict=False):
            expected += alike * (guess.chance - ROW_MARGIN)
            if (guess.drafter, guess.depth) not in rounds:  # all guesses at one depth are made together
                rounds.add((guess.drafter, guess.depth))
                drafting_s += costs[guess.drafter]
            rates.append(expected / (self.seconds[rows] + drafting_s))
        return max(rates), guesses[: rates.index(max(rates))]


def _most_drafts(sequence: Sequence) -> int:
    return sequence.max_length - len(sequence.tokens) - 1


def verify_drafts(sequences: list[Sequence], picked: list[int]) -> list[list[int]]:
    """Returns the tokens that each sequence gains: its picks, up to the first that is not its draft's."""
    picks, row = [], 0
    for sequence in sequences:
        draft, count = sequence.draft, 0
        while count < len(draft) and picked[row + count] == draft[count] not in sequence.stop_ids:
            count += 1
        # A draft's token may overflow, and spoil the rows before it. So a failure is tried again with none.
        spoiled = bool(draft) and picked[row + count] < 0
        if spoiled:
            sequence.may_draft = False
        picks.append(picked[row : row + (count if spoiled else count + 1)])
        row += 1 + len(draft)
    return picks

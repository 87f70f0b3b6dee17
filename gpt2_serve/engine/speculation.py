"""Speculative decoding: drafters guess each sequence's next tokens, and a cost model says how many.

The engine computes a draft's rows in the same step as the sequence's last token, and keeps those that equal
the token it picks. A token's logits and its noise are the same in any step, so drafts change only the speed.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, repeat
from typing import NamedTuple, Protocol

import numpy as np

from gpt2_serve.engine.sequence import Sequence

MAX_DRAFT_STEP_ROWS = 16  # in a step with drafts. Past this, a drafted row costs as much as any other
ROW_MARGIN = 0.1  # the extra tokens that a row must gain, since its cost is measured on a short context
# What a drafter must promise several sequences, whose drafts differ in length while the slowest sets the
# pace. Free guesses at greedy text need promise nothing, since its repetitions last.
LEAST_GAIN = 1.1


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
        """Yields the likely chance of each guess that would follow the sequence's tokens and its draft."""

    def extend(self, sequences: list[Sequence]) -> list[float | None]:
        """Adds a guess to each sequence's draft, and returns their chances: None where it has none to add."""


# The chance that it and all before it are right, its place in the draft, whose it is, and who makes it.
Guess = tuple[float, int, Sequence, Drafter]


class Plan(NamedTuple):
    rate: float  # the tokens a second that it should give
    guesses: list[Guess]  # the likeliest first


@dataclass
class _Drafts:
    """Lengthens one step's drafts. A price is the tokens that as much time would give otherwise."""

    room: int  # in rows
    row_price: float

    def extend(
        self, chances: dict[Sequence, float], drafter: Drafter, price: float, free: Drafter | None
    ) -> dict[Sequence, float]:
        """Guesses for sequences, given their drafts' chances. Returns those that are left to `free`."""
        forecasts = {s: islice(drafter.forecast(s), 1, _most_drafts(s)) for s in chances}
        left: dict[Sequence, float] = {}
        while going_on := list(chances)[: self.room]:
            earlier, chances, gain = chances, {}, 0.0
            for sequence, found in zip(going_on, drafter.extend(going_on), strict=True):
                self.room -= found is not None
                chance = earlier[sequence] * (1.0 if found is None else found)
                following = 0.0 if found is None else next(forecasts[sequence], 0.0)
                if free:
                    own = self._worth(chance, repeat(following), sequence, price / len(going_on))
                    if self._worth(chance, free.forecast(sequence), sequence, 0.0) > own:
                        left[sequence] = chance
                        continue
                if following and chance * following >= self.row_price:
                    chances[sequence] = chance
                    gain += chance * following - self.row_price
            if gain < price:
                break
        return left

    def _worth(self, chance: float, forecast: Iterator[float], sequence: Sequence, price: float) -> float:
        """Returns what further guesses should gain, beyond their price."""
        worth = 0.0
        for factor in islice(forecast, min(self.room, _most_drafts(sequence))):
            chance *= factor
            if chance <= self.row_price + price:
                break
            worth += chance - self.row_price - price
        return worth


class Speculator:
    """Chooses the drafts of each decode step, for the most tokens a second that it can expect."""

    def __init__(
        self, step_seconds: dict[int, float], drafters: list[Drafter], overlap_saves_s: float = 0.0
    ) -> None:
        """Takes a decode step's time for a few numbers of rows. It never drafts past the largest.

        The drafters come cheapest first, and the first one's guesses are free.

        A step with drafts overlaps no other, so it must also make up for the time that overlap saves.
        """
        rows, seconds = zip(*sorted(step_seconds.items()), strict=True)
        self.seconds = np.interp(range(rows[-1] + 1), rows, np.maximum.accumulate(seconds)).tolist()
        self.drafters, self._overlap_saves_s = drafters, overlap_saves_s
        self._resting = 0  # steps until it plans again, since planning in vain for many sequences slows them

    def propose(self, sequences: list[Sequence]) -> None:
        """Gives a decode step its drafts. There may be none.

        A drafter may learn more of a guess's chance as it makes it. So a draft does not end at its planned
        length, but where one more guess would not pay. A cheaper drafter may also take it over.
        """
        (rate, guesses), costs = self._plan(sequences, 0)
        if not guesses:
            return
        rows, most_rows = len(sequences) + len(guesses), len(self.seconds) - 1
        row_s = self.seconds[rows + 1] - self.seconds[rows] if rows < most_rows else math.inf
        prices = {drafter: rate * cost for drafter, cost in costs.items()}
        # The least chance that is worth a row. It lets through all that was planned.
        planned = min(chance - prices[drafter] / len(sequences) for chance, _, _, drafter in guesses)
        drafts = _Drafts(most_rows - len(sequences), min(ROW_MARGIN + rate * row_s, max(planned, ROW_MARGIN)))
        chances: dict[Sequence, float] = {}
        for drafter in reversed(costs):
            chances |= {sequence: 1.0 for _, _, sequence, maker in guesses if maker is drafter}
            heir = None if drafter is self.drafters[0] else self.drafters[0]
            chances = drafts.extend(chances, drafter, prices[drafter], heir)

    def expects_drafts(self, sequences: list[Sequence]) -> bool:
        """Returns whether drafts are likely to repay a wait for these sequences' tokens in flight."""
        return bool(self._plan(sequences, 1)[0].guesses)

    def _plan(self, sequences: list[Sequence], skipped: int) -> tuple[Plan, dict[Drafter, float]]:
        """Returns the fastest plan, and the seconds that each drafter takes for one guess."""
        count, best = len(sequences), Plan(0.0, [])
        costs: dict[Drafter, float] = {}
        self._resting -= 1
        if not 0 < count < len(self.seconds) - 1 or (count > 1 and self._resting >= 0):
            return best, costs
        best = self._fastest([], count, costs)
        # Less urgent work may not slow the step.
        drafting = [
            s for s in sequences if s.may_draft and s.priority is sequences[0].priority and not s.done
        ]
        greedy = any(sequence.sampling.greedy for sequence in drafting)
        chosen: dict[Sequence, Plan] = {}
        for drafter in self.drafters:  # each may take over some sequences from those before it
            costs[drafter] = drafter.cost(sequences) * self.seconds[count]
            for sequence in drafting if costs[drafter] < math.inf else ():
                guesses = _likely_guesses(sequence, drafter, skipped, len(self.seconds) - 1 - count)
                plan = self._fastest(guesses, count, costs, alike=count)
                if sequence not in chosen or plan.rate > chosen[sequence].rate:
                    chosen[sequence] = plan if count == 1 else Plan(plan.rate, guesses)
            if count == 1:
                best = chosen.get(sequences[0], best)
            else:
                guesses = [guess for plan in chosen.values() for guess in plan.guesses]
                guesses.sort(key=lambda guess: -guess[0])  # stable, so each sequence's stay in order
                plan = self._fastest(guesses, count, costs)
                if plan.rate > best.rate * (1 if greedy and not costs[drafter] else LEAST_GAIN):
                    best = plan
        self._resting = 0 if best.guesses or greedy else count // 2
        return best, costs

    def _fastest(self, guesses: list[Guess], count: int, costs: dict[Drafter, float], alike: int = 1) -> Plan:
        """Returns as many of the first guesses as give the best rate to a step of `count` sequences.

        With `alike`, each guess stands for that many, as if all the sequences were like its own.
        """
        seconds, expected, drafting_s, depths = self.seconds, float(count), 0.0, dict.fromkeys(costs, -1)
        best, length = expected / (seconds[count] - self._overlap_saves_s), 0
        for i, (chance, depth, _, drafter) in enumerate(guesses[: (len(seconds) - 1 - count) // alike], 1):
            expected += alike * (chance - ROW_MARGIN)
            if depth > depths[drafter]:  # all guesses at one depth are made together
                depths[drafter], drafting_s = depth, drafting_s + costs[drafter]
            if (rate := expected / (seconds[count + i * alike] + drafting_s)) > best:
                best, length = rate, i
        return Plan(best, guesses[:length])


def _likely_guesses(sequence: Sequence, drafter: Drafter, skipped: int, room: int) -> list[Guess]:
    guesses, chance = [], 1.0
    for depth, factor in zip(
        range(min(room + skipped, _most_drafts(sequence))), drafter.forecast(sequence), strict=False
    ):
        chance *= factor
        if chance <= ROW_MARGIN:
            break
        guesses.append((chance, depth, sequence, drafter))
    return guesses[skipped:]


def _most_drafts(sequence: Sequence) -> int:
    return max(sequence.max_length - len(sequence.tokens) - len(sequence.draft) - 1, 0)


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

"""Speculative decoding by prompt lookup: drafts a sequence's next tokens from its own earlier text.

The engine computes a draft's rows in the same step as the sequence's last token, and keeps those that equal
the token it picks. A token's logits and its noise are the same in any step, so drafts change only the speed.
"""

import sys
from collections.abc import Iterator
from itertools import islice
from weakref import WeakKeyDictionary

import numpy as np

from gpt2_serve.engine.sequence import Sequence

MAX_DRAFT_STEP_ROWS = 16  # in a step with drafts. Past this, a drafted row costs as much as any other
# How often the token after a match comes again, by the match's length, as GPT-2 continues WikiText.
GREEDY_PRIOR = (0.3, 0.6, 0.8, 0.85, 0.85, 0.9, 0.9, 0.95)
SAMPLED_PRIOR = (0.1, 0.3, 0.55, 0.6, 0.65, 0.65, 0.75, 0.85)
LONGEST_MATCH = len(GREEDY_PRIOR)
PRIOR_WEIGHT = 4  # guesses
DECAY = 0.9  # the weight of a guess, relative to the next one with the same length of match
ROW_MARGIN = 0.1  # the extra tokens that a row must gain, since its cost is measured on a short context


class _Lookup:
    """Guesses one sequence's next tokens, and learns how often it is right. It learns without drafts too."""

    def __init__(self, sequence: Sequence) -> None:
        self._text = ""  # a character for each token, since Python searches strings quickly
        self._chance = list(GREEDY_PRIOR if sequence.sampling.greedy else SAMPLED_PRIOR)
        self._weight = [float(PRIOR_WEIGHT)] * LONGEST_MATCH
        self._match = self._source = 0  # the length of the last match, and where what followed it starts

    def guesses(self, tokens: list[int], most: int) -> Iterator[tuple[float, int]]:
        """Yields the next tokens, each with the chance that it and all before it are right."""
        self._read(tokens)
        chance, period = 1.0, len(tokens) - self._source
        for i in range(most if self._match else 0):
            chance *= self._chance[min(self._match + i, LONGEST_MATCH) - 1]
            if chance <= ROW_MARGIN:
                return
            yield chance, tokens[self._source + i % period]

    def _read(self, tokens: list[int]) -> None:
        new = tokens[len(self._text) :]
        for i, token in enumerate(new if self._match else ()):
            kind, right = min(self._match + i, LONGEST_MATCH) - 1, token == tokens[self._source + i]
            self._weight[kind] = DECAY * self._weight[kind] + 1
            self._chance[kind] += (right - self._chance[kind]) / self._weight[kind]
            if not right:
                break
        self._text = text = self._text + "".join([chr(token % sys.maxunicode) for token in new])
        self._match = 0
        while self._match < LONGEST_MATCH and (found := text.rfind(text[-self._match - 1 :], 0, -1)) >= 0:
            self._match += 1
            self._source = found + self._match


class Speculator:
    """Chooses the drafts of each decode step."""

    def __init__(self, step_seconds: dict[int, float], overlap_saves_s: float = 0.0) -> None:
        """Takes a decode step's time for a few numbers of rows. It never drafts past the largest.

        A step with drafts overlaps no other, so it must also make up for the time that overlap saves.
        """
        rows, seconds = zip(*sorted(step_seconds.items()), strict=True)
        self._seconds = np.interp(range(rows[-1] + 1), rows, np.maximum.accumulate(seconds)).tolist()
        self._overlap_saves_s = overlap_saves_s
        self._lookups: WeakKeyDictionary[Sequence, _Lookup] = WeakKeyDictionary()

    def propose(self, sequences: list[Sequence]) -> None:
        """Gives a decode step the drafts that maximize its expected tokens a second. There may be none."""
        for _, token, sequence in self._best_guesses(sequences, 0):
            sequence.draft.append(token)

    def expects_drafts(self, sequences: list[Sequence]) -> bool:
        """Returns whether drafts are likely to repay a wait for these sequences' tokens in flight."""
        return bool(self._best_guesses(sequences, 1))

    def _best_guesses(self, sequences: list[Sequence], skipped: int) -> list[tuple[float, int, Sequence]]:
        room = len(self._seconds) - 1 - len(sequences)
        guesses = []
        for sequence in sequences if room > 0 else ():
            # Less urgent work may not slow the step.
            if sequence.may_draft and sequence.priority is sequences[0].priority and not sequence.done:
                if sequence not in self._lookups:
                    self._lookups[sequence] = _Lookup(sequence)
                most = min(room + skipped, sequence.max_length - len(sequence.tokens) - 1)
                ahead = self._lookups[sequence].guesses(sequence.tokens, most)
                guesses += [(*guess, sequence) for guess in islice(ahead, skipped, None)]
        if not guesses:
            return []
        guesses.sort(key=lambda guess: -guess[0])  # stable, so each sequence's stay in order
        expected = float(len(sequences))
        rates = [expected / (self._seconds[len(sequences)] - self._overlap_saves_s)]
        for rows, (chance, _, _) in enumerate(guesses[:room], len(sequences) + 1):
            expected += chance - ROW_MARGIN
            rates.append(expected / self._seconds[rows])
        return guesses[: rates.index(max(rates))]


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

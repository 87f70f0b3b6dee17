"""Drafts a sequence's next tokens from its own earlier text."""

import sys
from collections.abc import Iterator
from itertools import count
from weakref import WeakKeyDictionary

from gpt2_serve.engine.sequence import Sequence
from gpt2_serve.engine.speculation import Average, Drafter

# How often the token after a match comes again, by the match's length, as GPT-2 continues WikiText.
GREEDY_PRIOR = (0.3, 0.6, 0.8, 0.85, 0.85, 0.9, 0.9, 0.95)
SAMPLED_PRIOR = (0.1, 0.3, 0.55, 0.6, 0.65, 0.65, 0.75, 0.85)
LONGEST_MATCH = len(GREEDY_PRIOR)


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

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


class _Text:
    """One sequence's text. It learns how often what followed a match comes again, with drafts or not."""

    def __init__(self, sequence: Sequence) -> None:
        self._text = ""  # a character for each token, since Python searches strings quickly
        prior = GREEDY_PRIOR if sequence.sampling.greedy else SAMPLED_PRIOR
        self._chances = [Average(chance, 4, 10) for chance in prior]
        self._match = 0, 0  # of its last tokens
        self.ahead = 0, 0  # the match that its draft is following

    def chance(self, length: int) -> Average:
        return self._chances[min(length, LONGEST_MATCH) - 1]

    def match(self, tokens: list[int], draft: list[int]) -> tuple[int, int]:
        """Returns the length of the end's latest longest match, and where what followed it starts."""
        if new := tokens[len(self._text) :]:
            length, source = self._match
            for i, token in enumerate(new if length else ()):
                self.chance(length + i).add(right := token == tokens[source + i])
                if not right:
                    break
            self._text += _characters(new)
            self._match = _match_of(self._text)
        return _match_of(self._text + _characters(draft)) if draft else self._match


def _characters(tokens: list[int]) -> str:
    return "".join([chr(token % sys.maxunicode) for token in tokens])


def _match_of(text: str) -> tuple[int, int]:
    length = source = 0
    while length < LONGEST_MATCH and (found := text.rfind(text[-length - 1 :], 0, -1)) >= 0:
        length += 1
        source = found + length
    return length, source


class PromptLookup(Drafter):
    """Guesses that a sequence goes on as it did after the latest of its longest matches."""

    def __init__(self) -> None:
        self._texts: WeakKeyDictionary[Sequence, _Text] = WeakKeyDictionary()

    def cost(self, sequences: list[Sequence]) -> float:
        return 0.0

    def forecast(self, sequence: Sequence) -> Iterator[float]:
        text = self._texts.get(sequence) or self._texts.setdefault(sequence, _Text(sequence))
        length, _ = text.ahead = text.match(sequence.tokens, sequence.draft)
        return (text.chance(each).value for each in (count(length) if length else ()))

    def extend(self, sequences: list[Sequence]) -> list[float | None]:
        chances: list[float | None] = []
        for sequence in sequences:
            text, tokens = self._texts[sequence], sequence.tokens
            length, source = text.ahead
            sequence.draft.append(
                tokens[source] if source < len(tokens) else sequence.draft[source - len(tokens)]
            )
            text.ahead = length + 1, source + 1
            chances.append(text.chance(length).value)
        return chances

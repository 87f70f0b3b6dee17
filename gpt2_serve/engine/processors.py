"""Logits processors that ban tokens. Each is a function of a sequence's tokens alone.

So a resumed stream, a step that is run again and a drafted token need nothing more of them.
"""

from collections.abc import Collection, Iterable
from typing import Protocol, Self

import numpy as np

from gpt2_serve.engine.batch import Ints, mask_words
from gpt2_serve.sampling_params import SamplingParams


class LogitsProcessor(Protocol):
    option: str  # the field that asked for it, for errors
    reads_tokens: bool  # or else it is the same at every step, and need not wait for the last

    def apply(self, tokens: list[int], mask: Ints) -> None:
        """Clears the bits of the tokens that may not follow `tokens`. If it raises, its request fails."""

    def fork(self) -> Self:
        """Returns one for another continuation of the tokens that it has seen."""


def mask_of(tokens: Iterable[int], vocab_size: int) -> Ints:
    """Returns a bitmask in which these tokens are set."""
    flags = np.zeros(32 * mask_words(vocab_size), np.bool_)
    flags[np.fromiter(tokens, np.intp)] = True
    return np.packbits(flags, bitorder="little").view(np.int32)


def ban(mask: Ints, tokens: Collection[int]) -> None:
    if tokens:
        ids = np.fromiter(tokens, np.int32, len(tokens))
        np.bitwise_and.at(mask, ids >> 5, ~(1 << (ids & 31)))


class _Stateless:
    reads_tokens = True

    def fork(self) -> Self:
        return self


class FixedMask(_Stateless):
    reads_tokens = False

    def __init__(self, option: str, allowed: Ints) -> None:
        self.option, self._allowed = option, allowed

    def apply(self, tokens: list[int], mask: Ints) -> None:
        mask &= self._allowed


class NoRepeatNgram(_Stateless):
    option = "no_repeat_ngram_size"

    def __init__(self, size: int) -> None:
        self._context = size - 1  # the tokens of an n-gram before its last

    def apply(self, tokens: list[int], mask: Ints) -> None:
        context = self._context
        if not context:
            ban(mask, tokens)
            return
        ending, banned, end = tokens[-context:], [], context - 1
        # `index` finds each place where the ending may have occurred. The last is the ending itself.
        while end < len(tokens) and (end := tokens.index(ending[-1], end) + 1) < len(tokens):
            if tokens[end - context : end] == ending:
                banned.append(tokens[end])
        ban(mask, banned)


class BadPhrases(_Stateless):
    """Bans the last token of a phrase of several, after the rest of it."""

    option = "bad_words_ids"

    def __init__(self, phrases: Iterable[tuple[int, ...]]) -> None:
        self._endings: dict[tuple[int, ...], list[int]] = {}
        for *start, last in phrases:
            self._endings.setdefault(tuple(start), []).append(last)
        self._lengths = set(map(len, self._endings))

    def apply(self, tokens: list[int], mask: Ints) -> None:
        for length in self._lengths:
            ban(mask, self._endings.get(tuple(tokens[-length:]), ()))


def processors_for(
    params: SamplingParams, end_ids: Collection[int], vocab_size: int
) -> tuple[LogitsProcessor, ...]:
    """Returns the processors of a request's options. All of its sequences can share them."""
    processors: list[LogitsProcessor] = []
    if params.allowed_token_ids:
        processors.append(FixedMask("allowed_token_ids", mask_of(params.allowed_token_ids, vocab_size)))
    if params.suppress_tokens:
        processors.append(FixedMask("suppress_tokens", ~mask_of(params.suppress_tokens, vocab_size)))
    if params.bad_words_ids:
        # As in transformers, an end-of-text token is never a bad word by itself.
        if words := [ids[0] for ids in params.bad_words_ids if len(ids) == 1 and ids[0] not in end_ids]:
            processors.append(FixedMask("bad_words_ids", ~mask_of(words, vocab_size)))
        if phrases := [ids for ids in params.bad_words_ids if len(ids) > 1]:
            processors.append(BadPhrases(phrases))
    if params.no_repeat_ngram_size:
        processors.append(NoRepeatNgram(params.no_repeat_ngram_size))
    return tuple(processors)

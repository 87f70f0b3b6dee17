"""Logits processors that ban tokens. Each is a function of a sequence's tokens alone.

So they need no special handling when a stream resumes, a step is run again, or a token is drafted.
"""

from array import array
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Protocol, Self

import numpy as np

from gpt2_serve.engine.batch import Ints, mask_words
from gpt2_serve.errors import LimitExceeded
from gpt2_serve.sampling_params import SamplingParams

# The processor time that all of a request's masks may take. An ambiguous grammar takes longer for each token
# than for the last, and llguidance neither limits nor counts that work. A usual mask takes 0.1 ms.
SPARE_SECONDS, SECONDS_PER_MASK = 1.0, 0.01


class LogitsProcessor(Protocol):
    option: str  # the field that asked for it, for errors
    reads_tokens: bool  # if not, its mask is fixed, and need not wait for a token in flight

    def apply(self, tokens: list[int], mask: Ints) -> None:
        """Clears the bits of the tokens that may not follow `tokens`. If it raises, its request fails."""

    def fork(self) -> Self:
        """Returns a processor for another continuation of the tokens that this one has seen."""


@dataclass(eq=False)
class MaskWork:
    """Accounts for the masks of one request whose processor may be slow. They are made on other threads."""

    option: str  # the field that asked for that processor
    is_pending: bool = False  # masks are being made, and the request joins no step until they are ready
    num_masks: int = 0
    seconds: float = 0.0
    last_seconds: float = 0.0  # for one step

    def check(self) -> None:
        if self.seconds > SPARE_SECONDS + SECONDS_PER_MASK * self.num_masks:
            raise LimitExceeded(
                f"{self.option} takes too long to follow, as a very ambiguous grammar does. A request may "
                f"take {SPARE_SECONDS:g} s of processor time, and {1000 * SECONDS_PER_MASK:g} ms a token.",
                self.option,
            )


def mask_of(tokens: Iterable[int], vocab_size: int) -> Ints:
    """Returns a bitmask in which these tokens are set."""
    flags = np.zeros(32 * mask_words(vocab_size), np.bool_)
    flags[tokens if isinstance(tokens, array) else np.fromiter(tokens, np.intp)] = True
    return np.packbits(flags, bitorder="little").view(np.int32)


def ban(mask: Ints, tokens: Collection[int]) -> None:
    if tokens:
        mask &= ~mask_of(tokens, 32 * len(mask))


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
        data = array("i", tokens).tobytes()  # so that a long ending is compared without a copy
        ending, banned, end = data[-4 * context :], [], context - 1
        # `index` finds each place where the ending may have occurred. The last is the ending itself.
        while end < len(tokens) and (end := tokens.index(tokens[-1], end) + 1) < len(tokens):
            if data.endswith(ending, 0, 4 * end):
                banned.append(tokens[end])
        ban(mask, banned)


class BadPhrases(_Stateless):
    """Bans the last token of a phrase of several, after the rest of it."""

    option = "bad_words_ids"

    def __init__(self, phrases: Iterable[tuple[int, ...]]) -> None:
        # A trie of the phrases without their last tokens, read backwards. Its root is node 0.
        self._children: dict[int, int] = {}  # by `node << 32 | token`
        self._banned: dict[int, array[int]] = defaultdict(partial(array, "i"))  # at each node
        for phrase in phrases:
            node = 0
            for token in phrase[-2::-1]:
                node = self._children.setdefault(node << 32 | token, len(self._children) + 1)
            self._banned[node].append(phrase[-1])

    def apply(self, tokens: list[int], mask: Ints) -> None:
        node, banned = 0, array("i")
        for token in reversed(tokens):
            if not (node := self._children.get(node << 32 | token, 0)):
                break
            if node in self._banned:
                banned += self._banned[node]
        ban(mask, banned)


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

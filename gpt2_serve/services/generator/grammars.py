"""Holds a text to a grammar with llguidance: compiles it off the engine's thread, and makes each mask."""

import asyncio
import copy
import queue
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple, Self

import numpy as np
from cachetools import LRUCache
from llguidance import LLExecutor, LLMatcher, LLTokenizer

from gpt2_serve.engine.batch import Ints
from gpt2_serve.engine.processors import ban, mask_of
from gpt2_serve.errors import DeadEnd, InvalidRequest, LimitExceeded
from gpt2_serve.messages import ModelInfo
from gpt2_serve.sampling_params import Constraint
from gpt2_serve.services.generator.grammar_trial import Trials, cause_of, compile_matcher, tokenizer_of
from gpt2_serve.services.generator.outputs import GrammarFor
from gpt2_serve.services.single_flight import SingleFlight
from gpt2_serve.text.token_bytes import TokenBytes
from gpt2_serve.text.vocabulary import Vocabulary

# Consuming a token can take as long as its mask did. It is quick if the mask was, and the token is short.
QUICK_MASK_S, SHORT_TOKEN_BYTES = 0.002, 12
FEW_WORDS = 16  # a mask with more words in use has too many tokens for one text to be forced

COMPILERS = 4  # at once, so that a slow grammar does not hold up the others
KEPT_GRAMMARS = 64


class Spelling(NamedTuple):
    """The bytes of a vocabulary."""

    of_token: list[bytes]
    token_of_byte: dict[int, int]
    byte_bits: int  # those tokens, as a bitmask

    @classmethod
    def of(cls, tokens: list[bytes]) -> Self:
        singles = {data[0]: token for token, data in enumerate(tokens) if len(data) == 1}
        return cls(tokens, singles, sum(1 << token for token in singles.values()))


class GrammarProcessor:
    """Allows the tokens that continue a match, and a stop token only after a whole one."""

    reads_tokens = True

    def __init__(
        self, start: LLMatcher, option: str, spelling: Spelling, num_prompt: int, stop_ids: frozenset[int]
    ) -> None:
        self.option, self._spelling = option, spelling
        self._start, self._may_be_slow = start, False
        self._matcher, self._is_shared = start, True  # it is copied when it is first used
        self._num_prompt = self._num_read = num_prompt
        self._stop_ids, self._stops = stop_ids, mask_of(stop_ids, len(spelling.of_token))

    def apply(self, tokens: list[int], mask: Ints) -> None:
        if self._is_shared:
            self._matcher, self._is_shared = self._matcher.deep_copy(), False
        matcher, new, self._num_read = self._matcher, tokens[self._num_read :], len(tokens)
        if len(new) == 1:
            self._consume(matcher, new[0])
        else:  # it resumes a text, which was within its budget
            for token in new:
                matcher.consume_token(token)
        began = time.thread_time()
        bits = matcher.compute_bitmask()
        self._may_be_slow = time.thread_time() - began > QUICK_MASK_S
        if matcher.is_error():  # only a dead end may end a beam alone
            is_limit = not matcher.get_error().startswith("NoExtension")
            raise self._refusal(LimitExceeded if is_limit else DeadEnd, cause_of(matcher))
        allowed = np.frombuffer(bits, np.int32, len(mask))
        if matcher.is_accepting():
            mask &= allowed | self._stops
            return
        mask &= allowed
        could_go_on = mask.any()
        ban(mask, self._stop_ids)
        words_in_use = np.count_nonzero(mask)
        if could_go_on and not words_in_use:
            raise self._refusal(
                DeadEnd, "it needs a token of stop_token_ids or eos_token_id before the match ends"
            )
        if 0 < words_in_use <= FEW_WORDS:
            self._keep_longest_if_forced(mask, bits)

    def fork(self) -> Self:
        self._is_shared = True
        return copy.copy(self)

    def _consume(self, matcher: LLMatcher, token: int) -> None:
        """llguidance holds the GIL while one matcher reads a token, but not while two do."""
        if self._may_be_slow or len(self._spelling.of_token[token]) > SHORT_TOKEN_BYTES:
            LLExecutor(1).consume_token_par([(matcher, token), (self._start.deep_copy(), 0)])
        else:
            matcher.consume_token(token)

    def _keep_longest_if_forced(self, mask: Ints, bits: bytes) -> None:
        """Where the grammar forces a text, allows only its longest token, as the model saw it in training."""
        of_token, token_of_byte, byte_bits = self._spelling
        allowed = [32 * int(i) + bit for i in mask.nonzero()[0] for bit in _set_bits(int(mask[i]))]
        # Of two with the same bytes, the earlier is SentencePiece's byte fallback, which texts lack.
        longest = max(allowed, key=lambda token: (len(of_token[token]), token))
        text = of_token[longest]
        if (
            len(allowed) == 1
            or len(token_of_byte) < 256
            or not all(text.startswith(of_token[t]) for t in allowed)
        ):
            return
        # Another text may branch off part-way, at a place where no token would show it.
        probe = self._matcher.deep_copy()
        for position, byte in enumerate(text):
            if position:
                self._consume(probe, token_of_byte[text[position - 1]])
                bits = probe.compute_bitmask()
            if probe.is_accepting() or int.from_bytes(bits, "little") & byte_bits != 1 << token_of_byte[byte]:
                return
        ban(mask, [token for token in allowed if token != longest])

    def _refusal(self, kind: type[InvalidRequest], cause: str) -> InvalidRequest:
        generated = self._num_read - self._num_prompt
        return kind(f"After {generated} generated tokens, {self.option} cannot go on: {cause}.", self.option)


def _set_bits(word: int) -> list[int]:
    return [bit for bit in range(32) if word >> bit & 1]


class Grammars:
    """Compiles grammars, and keeps the latest. It belongs to one event loop, and is set up on first use."""

    def __init__(self, vocabulary: Vocabulary, info: ModelInfo, timeout_s: float) -> None:
        self._vocabulary, self._info, self._timeout_s = vocabulary, info, timeout_s
        self._compiled: LRUCache[tuple[str, Constraint], LLMatcher] = LRUCache(KEPT_GRAMMARS)
        self._flights: SingleFlight[LLMatcher] = SingleFlight()
        self._threads = ThreadPoolExecutor(COMPILERS, "grammars")
        self._idle: queue.LifoQueue[Trials] = queue.LifoQueue()  # so a child starts only when it is needed
        self._setting_up = threading.Lock()
        self._tokenizer: LLTokenizer | None = None
        self._spelling = Spelling([], {}, 0)
        self._end_children = weakref.finalize(self, _end_children, self._idle)

    async def compile(self, constraint: Constraint, owner: str) -> GrammarFor:
        """Returns what makes each sequence's logits processor. Raises if the grammar is bad."""
        key = owner, constraint
        if (matcher := self._compiled.get(key)) is None:
            matcher = self._compiled[key] = await self._flights.run(key, lambda: self._in_thread(constraint))
        return partial(GrammarProcessor, matcher, constraint.param, self._spelling)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        self._end_children()

    async def _in_thread(self, constraint: Constraint) -> LLMatcher:
        return await asyncio.wrap_future(self._threads.submit(self._compile, constraint))

    def _compile(self, constraint: Constraint) -> LLMatcher:
        tokenizer, trials = self._set_up(), self._idle.get()
        try:
            return compile_matcher(tokenizer, trials.run(constraint.kind, constraint.source))
        except ValueError as error:
            raise InvalidRequest(f"{constraint.param} cannot be used: {error}.", constraint.param) from None
        finally:
            self._idle.put(trials)

    def _set_up(self) -> LLTokenizer:
        with self._setting_up:
            if not self._tokenizer:
                size, tokens = self._info.vocab_size, TokenBytes(self._vocabulary.tokenizer)
                data = [tokens[token] for token in range(size)]
                # No text can hold a special token, or an id that the tokenizer lacks.
                special = [i for i in range(size) if i in self._info.special_ids or not data[i]]
                data = [each or b"<|unused %d|>" % i for i, each in enumerate(data)]
                for _ in range(COMPILERS):
                    self._idle.put(Trials(data, special, self._timeout_s))
                self._spelling = Spelling.of(data)
                self._tokenizer = tokenizer_of(data, special)
            return self._tokenizer


def _end_children(idle: queue.LifoQueue[Trials]) -> None:
    while not idle.empty():
        idle.get().close()

"""Constrained output: compiles grammars with llguidance, off the engine's thread, into logits processors."""

import asyncio
import copy
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Self

import numpy as np
from cachetools import LRUCache
from llguidance import LLMatcher, LLTokenizer

from gpt2_serve.engine.batch import Ints
from gpt2_serve.engine.processors import ban, mask_of
from gpt2_serve.errors import DeadEnd, InvalidRequest
from gpt2_serve.flows.single_flight import SingleFlight
from gpt2_serve.messages import ModelInfo
from gpt2_serve.sampling_params import Constraint
from gpt2_serve.services.generator.grammar_trial import Trials, cause_of, compile_matcher, tokenizer_of
from gpt2_serve.text.token_bytes import TokenBytes
from gpt2_serve.text.vocabulary import Vocabulary

COMPILERS = 4  # at once, so that a slow grammar does not hold up the others
KEPT_GRAMMARS = 64


class GrammarProcessor:
    """Allows the tokens that continue a match, and a stop token only after a whole one."""

    reads_tokens = True

    def __init__(
        self, start: LLMatcher, option: str, size: int, num_prompt: int, stop_ids: frozenset[int]
    ) -> None:
        self.option = option
        self._matcher, self._is_shared = start, True  # it is copied when it is first used
        self._num_prompt = self._num_read = num_prompt
        self._stop_ids, self._stops = stop_ids, mask_of(stop_ids, size)

    def apply(self, tokens: list[int], mask: Ints) -> None:
        if self._is_shared:
            self._matcher, self._is_shared = self._matcher.deep_copy(), False
        matcher = self._matcher
        if new := tokens[self._num_read :]:
            matcher.consume_tokens(new)
            self._num_read = len(tokens)
        allowed = np.frombuffer(matcher.compute_bitmask(), np.int32, len(mask))
        if matcher.is_error():
            raise DeadEnd(
                f"After {len(tokens) - self._num_prompt} generated tokens, {self.option} cannot go on: "
                f"{cause_of(matcher)}.",
                self.option,
            )
        if matcher.is_accepting():
            mask &= allowed | self._stops
        else:
            mask &= allowed
            ban(mask, self._stop_ids)

    def fork(self) -> Self:
        self._is_shared = True
        return copy.copy(self)


class Grammars:
    """Belongs to one event loop. Nothing is set up until the first grammar comes."""

    def __init__(self, vocabulary: Vocabulary, tokens: TokenBytes, info: ModelInfo, timeout_s: float) -> None:
        self._vocabulary, self._tokens, self._info, self._timeout_s = vocabulary, tokens, info, timeout_s
        self._compiled: LRUCache[tuple[str, Constraint], LLMatcher] = LRUCache(KEPT_GRAMMARS)
        self._flights: SingleFlight[LLMatcher] = SingleFlight()
        self._threads = ThreadPoolExecutor(COMPILERS, "grammars")
        self._idle: queue.LifoQueue[Trials] = queue.LifoQueue()  # so a child starts only when it is needed
        self._setting_up = threading.Lock()
        self._tokenizer: LLTokenizer | None = None

    async def compile(self, constraint: Constraint, owner: str) -> LLMatcher:
        """Returns a matcher at the grammar's start, which must not be changed. Callers share none."""
        key = owner, constraint
        if (matcher := self._compiled.get(key)) is None:
            matcher = self._compiled[key] = await self._flights.run(key, lambda: self._in_thread(constraint))
        return matcher

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        while not self._idle.empty():
            self._idle.get().close()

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
                size = self._info.vocab_size
                data = [self._tokens[token] for token in range(size)]
                # No text can hold a special token, or an id that the tokenizer lacks.
                special = [i for i in range(size) if i in self._info.special_ids or not data[i]]
                data = [each or b"<|unused %d|>" % i for i, each in enumerate(data)]
                for _ in range(COMPILERS):
                    self._idle.put(Trials(data, special, self._timeout_s))
                self._tokenizer = tokenizer_of(data, special, self._encode)
            return self._tokenizer

    def _encode(self, text: str) -> list[int] | None:
        """Splits forced text as the model learnt to, unless the tokenizer would change it."""
        ids: list[int] = self._vocabulary.tokenizer.encode(text, add_special_tokens=False).ids
        usable = self._info.special_ids.isdisjoint(ids) and max(ids, default=0) < self._info.vocab_size
        return ids if usable and self._tokens.join(ids) == text.encode() else None

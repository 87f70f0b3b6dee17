"""Compiles grammars with llguidance, off the engine's thread, and keeps the latest."""

import asyncio
import queue
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from cachetools import LRUCache
from llguidance import LLMatcher, LLTokenizer

from gpt2_serve.errors import InvalidRequest
from gpt2_serve.messages import ModelInfo
from gpt2_serve.sampling_params import Constraint
from gpt2_serve.services.generator.grammar_processor import GrammarProcessor, Spelling
from gpt2_serve.services.generator.grammar_trial import Trials, compile_matcher, tokenizer_of
from gpt2_serve.services.generator.request import GrammarFor
from gpt2_serve.services.single_flight import SingleFlight
from gpt2_serve.text.token_bytes import TokenBytes
from gpt2_serve.text.vocabulary import Vocabulary

COMPILERS = 4  # at once, so that a slow grammar does not hold up the others
KEPT_GRAMMARS = 64


class Grammars:
    """Belongs to one event loop. Nothing is set up until the first grammar comes."""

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

"""The scoring flow: tokenize, validate, look up, and compute what is missing in overlapping windows."""

import asyncio
import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from gpt2_serve.core import surprisal
from gpt2_serve.core.per_text import CacheStatus, each_cached, in_parts
from gpt2_serve.core.requests import ScoreBody
from gpt2_serve.errors import InvalidRequest, check_ids, check_limit, quote
from gpt2_serve.messages import Caller, ModelInfo, ScoreQuery, Scores, Tokens, Truncation, Window
from gpt2_serve.results import TextScore
from gpt2_serve.services.interface import CacheService, GeneratorService, TokenizerService
from gpt2_serve.services.token_counts import LONG_TEXT, AtLeast, fewest_of_all
from gpt2_serve.settings import Settings

MANY_TOKENS = 5_000  # describing more would hold up every stream on the event loop

Result = TypeVar("Result")


@dataclass(frozen=True, repr=False)
class Document:
    """Tokens of any number, cut into the windows that score each of them once."""

    ids: NDArray[np.int32]
    first_scored: int  # the start token and the context come before it

    def __repr__(self) -> str:
        """Its cache key."""
        return f"{self.first_scored} {hashlib.sha256(self.ids.tobytes()).hexdigest()}"

    def windows(self, size: int, stride: int, look_past_end: bool) -> Iterator[Window]:
        scored = self.first_scored
        for start in _starts(len(self.ids), size, stride):
            end = min(start + size, len(self.ids))
            if end > scored:
                yield Window(self.ids[start:end], scored - start, look_past_end and end == len(self.ids))
                scored = end


def tokens_in_windows(length: int, size: int, stride: int) -> int:
    starts = _starts(length, size, stride)
    return (len(starts) - 1) * size + length - starts[-1]


def _starts(length: int, size: int, stride: int) -> range:
    return range(0, max(length - size, 0) + stride, stride)


@dataclass(frozen=True)
class ScoredTexts:
    """A request's scores, as arrays. Its results are made from them on demand, since they can be huge."""

    body: ScoreBody
    cache: CacheStatus
    fingerprint: str
    prompt_tokens: int
    texts: tuple[str, ...]
    tokens: list[Tokens]
    scores: list[Scores]  # of a text's last tokens: with nothing before it, its first has no score
    cuts: list[int | None]  # where each text's first dropped token starts, if it has one and is detailed
    names: dict[int, str]  # of the tokens in any `top_ids`
    word_spans: list[surprisal.Spans]  # of the words that were sent, if their scores were asked for

    def described(self) -> Iterator[tuple[TextScore, dict[str, Iterator[Any]]]]:
        """Yields each text's totals, and iterators of the `tokens` and `words` that were asked for."""
        body, names = self.body, None if self.body.top is None else self.names
        every = zip(self.texts, self.tokens, self.scores, self.cuts, strict=True)
        for i, (text, tokens, scores, cut) in enumerate(every):
            details: dict[str, Iterator[Any]] = {}
            if body.level != "none":
                details["tokens"] = surprisal.score_tokens(text, tokens, scores, names)
            if body.level == "words":
                spans = self.word_spans[i] if body.words else surprisal.word_spans(text, cut)
                details["words"] = surprisal.score_words(
                    text, spans, tokens, scores, body.bow_correction, cut
                )
            yield surprisal.score_text(scores), details

    async def results(self) -> list[TextScore]:
        def whole() -> list[TextScore]:
            return [
                replace(totals, tokens=list(details["tokens"]), words=list(details.get("words", ())))
                if details
                else totals
                for totals, details in self.described()
            ]

        alternatives = self.prompt_tokens * ((self.body.top or 0) + 1)
        return await _in_thread_if_many(max(alternatives, sum(map(len, self.word_spans))), whole)


class ScoreFlow:
    def __init__(
        self,
        settings: Settings,
        tokenizer: TokenizerService,
        generator: GeneratorService,
        cache: CacheService | None,
    ) -> None:
        self._settings = settings
        self._tokenizer = tokenizer
        self._generator = generator
        self._cache = cache

    async def run(self, body: ScoreBody, caller: Caller) -> ScoredTexts:
        num_words = self._count_words(body)
        body.check()
        joiner, word_lists = body.joiner, body.words or []
        texts = body.input or await _in_thread_if_many(num_words, lambda: tuple(map(joiner.join, word_lists)))
        info = await self._generator.info()
        stride, num_top = self._check(body, len(texts), info), body.top or 0
        await self._check_long_texts(body, texts, info.context, stride)
        read, contexts = await self._tokenize(body, list(texts))
        most, look_past_end = body.truncate, body.bow_correction
        tokens = [Tokens(text.ids[:most], text.spans[:most]) for text in read]
        # The correction of a cut text's last word needs the token that follows, so that is scored too.
        computed = read if look_past_end else tokens
        documents = self._documents(body, info, stride, computed, contexts)
        self._check_details(body, sum(len(text.ids) for text in tokens))

        async def score(windows: tuple[Window, ...], accepted: bool) -> tuple[str, tuple[Scores, ...]]:
            options = body.detailed, caller.background, caller.owner, accepted
            scored = await self._generator.score(
                ScoreQuery(windows, *options, info.tokenizer_digest, num_top)
            )
            return scored.fingerprint, scored.windows

        async def compute(missing: list[Document]) -> list[Scores]:
            windows = [list(document.windows(info.context, stride, look_past_end)) for document in missing]
            flat = [window for parts in windows for window in parts]
            found = iter(await in_parts(flat, lambda window: len(window.ids), score, info.fingerprint))
            return [_join([next(found) for _ in parts]) for parts in windows]

        options = stride, body.detailed, look_past_end, num_top
        identity = "score", self._settings.names[0], info.fingerprint, *options
        status, scores = await each_cached(self._cache, caller, identity, documents, compute)
        surplus = [len(text.ids) - len(kept.ids) for text, kept in zip(computed, tokens, strict=True)]
        scores = [each.without_last() if more else each for each, more in zip(scores, surplus, strict=True)]
        prompt_tokens = sum(len(document.ids) for document in documents) - sum(surplus)
        cuts = [int(text.spans[most, 0]) if most and len(text.spans) > most else None for text in read]
        names = await self._names(scores) if num_top else {}
        located = word_lists if body.level == "words" else []
        spans = await _in_thread_if_many(num_words, lambda: list(map(joiner.spans, located)))
        return ScoredTexts(
            body, status, info.fingerprint, prompt_tokens, texts, tokens, scores, cuts, names, spans
        )

    def _count_words(self, body: ScoreBody) -> int:
        """Returns the number of words that were sent, or refuses them before they are joined."""
        settings, word_lists = self._settings, body.words or []
        check_limit("The number of texts", len(word_lists), settings.max_texts, "words")
        words = sum(map(len, word_lists))
        check_limit("The number of words", words, settings.max_computed_tokens, "words")
        separators = words * len(body.joiner.separator.encode())
        check_limit(
            "The number of bytes in all the separators", separators, settings.max_body_bytes, "separator"
        )
        return words

    async def _tokenize(self, body: ScoreBody, texts: list[str]) -> tuple[list[Tokens], list[Tokens]]:
        """Returns the texts' tokens and the contexts'. A text that is cut keeps one more than is scored."""
        contexts, tokenize = list(body.context or ()), self._tokenizer.tokenize
        continuing = {i for i in range(len(texts)) if contexts and contexts[i % len(contexts)]}
        if body.truncate is None:
            both = await tokenize(texts + contexts, False, body.detailed, continuing)
            return both[: len(texts)], both[len(texts) :]
        starts = await tokenize(texts, False, body.detailed, continuing, Truncation(body.truncate + 1))
        return starts, await tokenize(contexts, False, False) if contexts else []

    async def _names(self, scores: list[Scores]) -> dict[int, str]:
        every = np.concatenate([each.top_ids.ravel() for each in scores])
        ids = np.bincount(every).nonzero()[0].tolist()
        return dict(zip(ids, await self._tokenizer.token_names(ids), strict=True))

    def _check(self, body: ScoreBody, num_texts: int, info: ModelInfo) -> int:
        """Returns the stride."""
        check_limit("The number of texts", num_texts, self._settings.max_texts, body.param)
        if body.context and len(body.context) not in (1, num_texts):
            raise InvalidRequest(
                f"context must be one text, or one for each: there are {len(body.context)} "
                f"for {num_texts} texts.",
                "context",
            )
        if body.bos and info.bos_id is None:
            raise InvalidRequest(
                "This model has no start token, so bos must be false (--no-bos on the command line).", "bos"
            )
        stride = info.context // 2 if body.stride is None else body.stride
        if not 1 <= stride < info.context:
            raise InvalidRequest(
                f"stride must be from 1 to {info.context - 1}, but is {quote(stride)}.", "stride"
            )
        return stride

    async def _check_long_texts(
        self, body: ScoreBody, texts: tuple[str, ...], context: int, stride: int
    ) -> None:
        """Refuses texts that are far over a limit, before they are encoded."""
        settings, contexts = self._settings, body.context

        async def fewest(texts: tuple[str, ...], is_detailed: bool, cut: int | None) -> tuple[int, int]:
            """Returns numbers of tokens: in the texts, and in their windows."""
            limit = settings.max_computed_tokens
            if min(map(len, texts)) > LONG_TEXT:  # so fewer will do, as their windows overlap
                limit = limit * stride // context + context * len(texts)
            if is_detailed:
                limit = min(limit, settings.max_detailed_tokens)
            if cut is not None and len(texts) * cut <= limit:
                return 0, 0
            long, rest = await fewest_of_all(self._tokenizer, texts, limit)
            *each, others = (min(count, cut or count) for count in (*long, rest))
            return sum(each) + others, sum(tokens_in_windows(n, context, stride) for n in each) + others

        count, computed = await fewest(texts, body.detailed, body.truncate)
        if contexts:
            computed += (await fewest(contexts, False, None))[1] * (len(texts) // len(contexts))
        self._check_computed(body, AtLeast(computed))
        self._check_details(body, AtLeast(count))

    def _check_computed(self, body: ScoreBody, count: int) -> None:
        what = "The number of tokens to compute, in every window and context,"
        check_limit(what, count, self._settings.max_computed_tokens, body.param)

    def _check_details(self, body: ScoreBody, count: int) -> None:
        """Limits what is said of `count` tokens."""
        if body.detailed:
            check_limit("The number of tokens to detail", count, self._settings.max_detailed_tokens, "detail")
        if body.top:
            what = f"The number of log-probabilities, {count} tokens x (top + 1),"
            check_limit(what, count * (body.top + 1), self._settings.max_logprob_entries, "top")

    def _documents(
        self,
        body: ScoreBody,
        info: ModelInfo,
        stride: int,
        tokens: list[Tokens],
        contexts: list[Tokens],
    ) -> list[Document]:
        start = np.array([info.bos_id] if body.bos else [], np.int32)
        before = [np.concatenate([start, context.ids]) for context in contexts] or [start]
        pairs = [(before[i % len(before)], text.ids) for i, text in enumerate(tokens)]
        computed = sum(tokens_in_windows(len(a) + len(b), info.context, stride) for a, b in pairs)
        self._check_computed(body, computed)
        for param, texts in ((body.param, tokens), ("context", contexts)):
            check_ids([int(text.ids.max(initial=0)) for text in texts], info.vocab_size, param)
        return [Document(np.concatenate(pair), max(len(pair[0]), 1)) for pair in pairs]


def _join(windows: list[Scores]) -> Scores:
    if not windows:
        return Scores(np.empty(0, np.float32))
    return Scores(*map(np.concatenate, zip(*windows, strict=True)))


async def _in_thread_if_many(count: int, work: Callable[[], Result]) -> Result:
    """Does work on many tokens or words in a thread."""
    return work() if count < MANY_TOKENS else await asyncio.to_thread(work)

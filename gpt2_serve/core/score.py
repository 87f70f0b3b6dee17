"""The scoring flow: tokenize, validate, look up, and compute what is missing in overlapping windows."""

import asyncio
import hashlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from typing import Any, NamedTuple, TypeVar

import numpy as np
from more_itertools import map_reduce
from numpy.typing import NDArray

from gpt2_serve.core import surprisal
from gpt2_serve.core.per_text import CacheStatus, each_cached, given_ids, in_parts, layer_number
from gpt2_serve.core.requests import ScoreBody
from gpt2_serve.errors import InvalidRequest, check_ids, check_setting, quote
from gpt2_serve.messages import (
    NO_SPANS,
    Caller,
    ModelInfo,
    ScoreQuery,
    Scores,
    TextOrIds,
    Tokens,
    Truncation,
    Window,
)
from gpt2_serve.results import TextScore
from gpt2_serve.services.interface import CacheService, GeneratorService, TokenizerService
from gpt2_serve.services.token_counts import LONG_TEXT, AtLeast, fewest_of_all
from gpt2_serve.settings import Settings

MANY_TOKENS = 5_000  # describing more would hold up every stream on the event loop

Result = TypeVar("Result")
Ids = NDArray[np.int32]


class Context:
    """What is conditioned on and not scored: any start token, and a context's tokens."""

    def __init__(self, ids: Ids) -> None:
        self.ids, self.digest = ids, hashlib.sha256(ids.tobytes()).hexdigest()


class Document(NamedTuple):
    """A text of any length, after its context."""

    context: Context
    ids: Ids

    def __repr__(self) -> str:
        """Its cache key."""
        return f"{self.context.digest} {self.ids.tobytes().hex()}"

    def windows(self, size: int, stride: int, look_past_end: bool) -> Iterator[Window]:
        """Cuts it into the windows that score each token once."""
        ids, scored = np.concatenate([self.context.ids, self.ids]), max(len(self.context.ids), 1)
        for start in _starts(len(ids), size, stride):
            end = min(start + size, len(ids))
            if end > scored:
                yield Window(ids[start:end], scored - start, look_past_end and end == len(ids))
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
    texts: list[str]  # of token ids, their names joined, if details were asked for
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
        given = body.input or await _in_thread_if_many(num_words, lambda: tuple(map(joiner.join, word_lists)))
        info = await self._generator.info()
        stride, num_top = self._check(body, len(given), info), body.top or 0
        layer = layer_number(-1 if body.layer is None else body.layer, info, self._settings.names[0])
        lens = None if layer == info.num_layers else layer
        await self._check_long_texts(body, given, info.context, stride)
        texts, read, contexts = await self._tokenize(body, given, info)
        most, look_past_end = body.truncate, body.bow_correction
        tokens = [Tokens(text.ids[:most], text.spans[:most]) for text in read] if most else read
        # The correction of a cut text's last word needs the token that follows, so that is scored too.
        computed = read if look_past_end else tokens
        documents = self._documents(body, info, stride, computed, contexts)
        self._check_details(body, sum(len(text.ids) for text in tokens))

        async def score(windows: tuple[Window, ...], accepted: bool) -> tuple[str, tuple[Scores, ...]]:
            options = body.detailed, caller.background, caller.owner, accepted
            scored = await self._generator.score(
                ScoreQuery(windows, *options, info.version, num_top, body.temperature, lens)
            )
            return scored.fingerprint, scored.windows

        async def compute(missing: list[Document]) -> list[Scores]:
            groups = [[document] for document in missing] if look_past_end else _rivals(missing)
            windows = [list(group[0].windows(info.context, stride, look_past_end)) for group in groups]
            for group, parts in zip(groups, windows, strict=True):
                if len(group) > 1 and parts:
                    parts[-1] = parts[-1]._replace(rivals=tuple(int(each.ids[-1]) for each in group[1:]))
            flat = [window for parts in windows for window in parts]
            found = iter(await in_parts(flat, lambda window: len(window.ids), score, info.fingerprint))
            results: dict[int, Scores] = {}
            for group, parts in zip(groups, windows, strict=True):
                results |= zip(
                    map(id, group), _apart(_join([next(found) for _ in parts]), len(group)), strict=True
                )
            return [results[id(document)] for document in missing]

        options = stride, body.detailed, look_past_end, num_top, body.temperature, lens
        identity = "score", self._settings.names[0], info.fingerprint, *options
        status, scores = await each_cached(self._cache, caller, identity, documents, compute)
        surplus = [len(text.ids) - len(kept.ids) for text, kept in zip(computed, tokens, strict=True)]
        scores = [each.without_last() if more else each for each, more in zip(scores, surplus, strict=True)]
        prompt_tokens = sum(len(context.ids) + len(ids) for context, ids in documents) - sum(surplus)
        cuts = [int(text.spans[most, 0]) if most and len(text.spans) > most else None for text in read]
        names = await self._names([each.top_ids.ravel() for each in scores]) if num_top else {}
        located = word_lists if body.level == "words" else []
        spans = await _in_thread_if_many(num_words, lambda: list(map(joiner.spans, located)))
        return ScoredTexts(
            body, status, info.fingerprint, prompt_tokens, texts, tokens, scores, cuts, names, spans
        )

    def _count_words(self, body: ScoreBody) -> int:
        """Returns the number of words that were sent, or refuses them before they are joined."""
        settings, word_lists = self._settings, body.words or []
        check_setting("The number of texts", len(word_lists), settings, "max_texts", "words")
        words = sum(map(len, word_lists))
        check_setting("The number of words", words, settings, "max_computed_tokens", "words")
        separators = words * len(body.joiner.separator.encode())
        check_setting(
            "The number of bytes in all the separators", separators, settings, "max_body_bytes", "separator"
        )
        return words

    async def _tokenize(
        self, body: ScoreBody, given: Sequence[TextOrIds], info: ModelInfo
    ) -> tuple[list[str], list[Tokens], list[Ids]]:
        """Returns the texts, their tokens and the contexts' ids. A text that is cut keeps one token more."""
        contexts, tokenize = body.context or (), self._tokenizer.tokenize
        places = [i for i, text in enumerate(given) if isinstance(text, str)]
        texts = [text for text in given if isinstance(text, str)]
        before = list({text: None for text in contexts if isinstance(text, str)})
        continuing = {n for n, i in enumerate(places) if contexts and contexts[i % len(contexts)]}
        most = None if body.truncate is None else body.truncate + 1
        if most:
            found = await tokenize(texts, False, body.detailed, continuing, Truncation(most))
            found += await tokenize(before, False, False) if before else []
        else:
            found = (
                await tokenize(texts + before, False, body.detailed, continuing) if texts or before else []
            )
        known = dict(zip(before, found[len(texts) :], strict=True))
        context_ids = [
            known[c].ids if isinstance(c, str) else given_ids(c, info, "context") for c in contexts
        ]
        if len(texts) == len(given):
            return texts, found[: len(texts)], context_ids

        ids = [given_ids(each[:most], info, body.param) for each in given if not isinstance(each, str)]
        names = await self._names(ids) if body.detailed else None
        of_texts, of_ids = zip(texts, found, strict=False), (_spelt(each, names) for each in ids)
        pairs = [next(of_texts if isinstance(each, str) else of_ids) for each in given]
        return [text for text, _ in pairs], [tokens for _, tokens in pairs], context_ids

    async def _names(self, tokens: list[Ids]) -> dict[int, str]:
        ids = np.bincount(np.concatenate(tokens)).nonzero()[0].tolist()
        return dict(zip(ids, await self._tokenizer.token_names(ids), strict=True))

    def _check(self, body: ScoreBody, num_texts: int, info: ModelInfo) -> int:
        """Returns the stride."""
        check_setting("The number of texts", num_texts, self._settings, "max_texts", body.param)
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
        self, body: ScoreBody, texts: Sequence[TextOrIds], context: int, stride: int
    ) -> None:
        """Refuses texts that are far over a limit, before they are encoded."""
        settings, contexts = self._settings, body.context

        async def fewest(texts: Sequence[TextOrIds], is_detailed: bool, cut: int | None) -> tuple[int, int]:
            """Returns numbers of tokens: in the texts, and in their windows."""
            limit = settings.max_computed_tokens
            if min(map(len, texts)) > LONG_TEXT:  # so fewer will do, as their windows overlap
                limit = limit * stride // context + context * len(texts)
            if is_detailed:
                limit = min(limit, settings.max_detailed_tokens)
            if cut is not None and len(texts) * cut <= limit:
                return 0, 0
            long, rest = await fewest_of_all(self._tokenizer, [t for t in texts if isinstance(t, str)], limit)
            lengths = [len(ids) for ids in texts if not isinstance(ids, str)]
            *each, others = (min(count, cut or count) for count in (*long, *lengths, rest))
            return sum(each) + others, sum(tokens_in_windows(n, context, stride) for n in each) + others

        count, computed = await fewest(texts, body.detailed, body.truncate)
        if contexts:
            computed += (await fewest(contexts, False, None))[1] * (len(texts) // len(contexts))
        self._check_computed(body, AtLeast(computed))
        self._check_details(body, AtLeast(count))

    def _check_computed(self, body: ScoreBody, count: int) -> None:
        what = "The number of tokens to compute, in every window and context,"
        check_setting(what, count, self._settings, "max_computed_tokens", body.param)

    def _check_details(self, body: ScoreBody, count: int) -> None:
        """Limits what is said of `count` tokens."""
        if body.detailed:
            check_setting(
                "The number of tokens to detail", count, self._settings, "max_detailed_tokens", "detail"
            )
        if body.top:
            what = f"The number of log-probabilities, {count} tokens x (top + 1),"
            check_setting(what, count * (body.top + 1), self._settings, "max_logprob_entries", "top")

    def _documents(
        self,
        body: ScoreBody,
        info: ModelInfo,
        stride: int,
        tokens: list[Tokens],
        contexts: list[Ids],
    ) -> list[Document]:
        start = np.array([info.bos_id] if body.bos else [], np.int32)
        lengths = [len(start) + len(ids) for ids in contexts] or [len(start)]
        sizes = Counter(length + len(text.ids) for length, text in zip(cycle(lengths), tokens))
        self._check_computed(
            body, sum(n * tokens_in_windows(size, info.context, stride) for size, n in sizes.items())
        )
        for param, texts in ((body.param, [text.ids for text in tokens]), ("context", contexts)):
            check_ids([int(np.concatenate([start, *texts]).max(initial=0))], info.vocab_size, param)
        before = [Context(np.concatenate([start, ids])) for ids in contexts] or [Context(start)]
        return [Document(context, text.ids) for context, text in zip(cycle(before), tokens)]


def _spelt(ids: Ids, names: Mapping[int, str] | None) -> tuple[str, Tokens]:
    """Gives token ids a text, which is their names joined, so that their details can point into it."""
    if names is None:
        return "", Tokens(ids, NO_SPANS)
    parts = [names[token] for token in ids.tolist()]
    edges = np.cumsum([0, *map(len, parts)], dtype=np.int32)
    return "".join(parts), Tokens(ids, np.stack([edges[:-1], edges[1:]], axis=1))


def _rivals(documents: list[Document]) -> list[list[Document]]:
    """Groups the documents that differ only in their last token. One pass scores a whole group."""
    groups = map_reduce(documents, lambda each: (each.context.digest, len(each.ids), each.ids.tobytes()[:-4]))
    return list(groups.values())


def _join(windows: list[Scores]) -> Scores:
    if len(windows) < 2:
        return windows[0] if windows else Scores(np.empty(0, np.float32))
    return Scores(*map(np.concatenate, zip(*windows, strict=True)))


def _apart(scores: Scores, count: int) -> list[Scores]:
    """Gives each of so many rivals the scores that they share, and then that of its own last token."""
    if count == 1 or not len(scores.logprobs):
        return [scores] * count
    shared = len(scores.logprobs) - count
    places = np.tile(np.arange(shared + 1), (count, 1))
    places[:, -1] += np.arange(count)
    return list(map(Scores, *(part[places] for part in scores if len(part))))


async def _in_thread_if_many(count: int, work: Callable[[], Result]) -> Result:
    """Does work on many tokens or words in a thread."""
    return work() if count < MANY_TOKENS else await asyncio.to_thread(work)

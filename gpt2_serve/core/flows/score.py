"""The scoring flow: tokenize, validate, look up, and read what is missing in windows."""

from dataclasses import dataclass

import numpy as np

from gpt2_serve.core.caller import Caller
from gpt2_serve.core.flows.each_cached import CacheStatus, each_cached
from gpt2_serve.core.flows.parts import in_parts
from gpt2_serve.core.flows.windows import Document, tokens_in_windows
from gpt2_serve.errors import InvalidRequest, check_ids, check_limit, quote
from gpt2_serve.messages import ModelInfo, Scores, Scoring, Tokens, Truncation, Window
from gpt2_serve.services.interface import CacheService, GeneratorService, TokenizerService
from gpt2_serve.services.token_counts import LONG_TEXT, AtLeast, fewest_of_all
from gpt2_serve.settings import Settings


@dataclass(frozen=True)
class ScoreRequest:
    texts: tuple[str, ...]
    contexts: tuple[str, ...] = ()  # none, one for all, or one each
    bos: bool = True
    stride: int | None = None
    detailed: bool = False
    look_past_end: bool = False
    param: str = "input"  # the field that held the texts
    num_top: int = 0
    truncate: int | None = None  # how many of each text's first tokens to score


@dataclass(frozen=True)
class ScoredTexts:
    cache: CacheStatus
    fingerprint: str
    prompt_tokens: int
    tokens: list[Tokens]
    scores: list[Scores]  # of a text's last tokens: with nothing before it, its first has no score
    cuts: list[int | None]  # where each text's first dropped token starts, if it has one and is detailed
    names: dict[int, str]  # of the tokens in any `top_ids`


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

    async def run(self, request: ScoreRequest, caller: Caller) -> ScoredTexts:
        info = await self._generator.info()
        stride = self._check(request, info)
        await self._check_long_texts(request, info.context, stride)
        read, contexts = await self._tokenize(request)
        most, look_past_end = request.truncate, request.look_past_end
        tokens = [Tokens(text.ids[:most], text.spans[:most]) for text in read]
        # The correction of a cut text's last word needs the token that follows, so that is scored too.
        computed = read if look_past_end else tokens
        documents = self._documents(request, info, stride, computed, contexts)
        self._check_details(request, sum(len(text.ids) for text in tokens))

        async def score(windows: tuple[Window, ...], accepted: bool) -> tuple[str, tuple[Scores, ...]]:
            options = request.detailed, caller.background, caller.owner, accepted
            scored = await self._generator.score(
                Scoring(windows, *options, info.tokenizer_digest, request.num_top)
            )
            return scored.fingerprint, scored.windows

        async def compute(missing: list[Document]) -> list[Scores]:
            windows = [list(document.windows(info.context, stride, look_past_end)) for document in missing]
            flat = [window for parts in windows for window in parts]
            found = iter(await in_parts(flat, lambda window: len(window.ids), score, info.fingerprint))
            return [_join([next(found) for _ in parts]) for parts in windows]

        options = stride, request.detailed, look_past_end, request.num_top
        identity = "score", self._settings.names[0], info.fingerprint, *options
        status, scores = await each_cached(self._cache, caller, identity, documents, compute)
        surplus = [len(text.ids) - len(kept.ids) for text, kept in zip(computed, tokens, strict=True)]
        scores = [each.without_last() if more else each for each, more in zip(scores, surplus, strict=True)]
        prompt_tokens = sum(len(document.ids) for document in documents) - sum(surplus)
        cuts = [int(text.spans[most, 0]) if most and len(text.spans) > most else None for text in read]
        names = await self._names(scores) if request.num_top else {}
        return ScoredTexts(status, info.fingerprint, prompt_tokens, tokens, scores, cuts, names)

    async def _tokenize(self, request: ScoreRequest) -> tuple[list[Tokens], list[Tokens]]:
        """Returns the texts' tokens and the contexts'. A text that is cut keeps one more than is scored."""
        texts, contexts, tokenize = list(request.texts), list(request.contexts), self._tokenizer.tokenize
        continuing = {i for i in range(len(texts)) if contexts and contexts[i % len(contexts)]}
        if request.truncate is None:
            both = await tokenize(texts + contexts, False, request.detailed, continuing)
            return both[: len(texts)], both[len(texts) :]
        starts = await tokenize(texts, False, request.detailed, continuing, Truncation(request.truncate + 1))
        return starts, await tokenize(contexts, False, False) if contexts else []

    async def _names(self, scores: list[Scores]) -> dict[int, str]:
        every = np.concatenate([each.top_ids.ravel() for each in scores])
        ids = np.bincount(every).nonzero()[0].tolist()
        return dict(zip(ids, await self._tokenizer.token_names(ids), strict=True))

    def _check(self, request: ScoreRequest, info: ModelInfo) -> int:
        """Returns the stride."""
        check_limit("The number of texts", len(request.texts), self._settings.max_texts, request.param)
        if len(request.contexts) not in (0, 1, len(request.texts)):
            raise InvalidRequest(
                f"context must be one text, or one for each: there are {len(request.contexts)} "
                f"for {len(request.texts)} texts.",
                "context",
            )
        if request.bos and info.bos_id is None:
            raise InvalidRequest(
                "This model has no start token, so bos must be false (--no-bos on the command line).", "bos"
            )
        stride = info.context // 2 if request.stride is None else request.stride
        if not 1 <= stride < info.context:
            raise InvalidRequest(
                f"stride must be from 1 to {info.context - 1}, but is {quote(stride)}.", "stride"
            )
        return stride

    async def _check_long_texts(self, request: ScoreRequest, context: int, stride: int) -> None:
        """Refuses texts that are far over a limit, before they are encoded."""
        settings, texts, contexts = self._settings, request.texts, request.contexts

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

        count, computed = await fewest(texts, request.detailed, request.truncate)
        if contexts:
            computed += (await fewest(contexts, False, None))[1] * (len(texts) // len(contexts))
        self._check_computed(request, AtLeast(computed))
        self._check_details(request, AtLeast(count))

    def _check_computed(self, request: ScoreRequest, count: int) -> None:
        what = "The number of tokens to compute, in every window and context,"
        check_limit(what, count, self._settings.max_computed_tokens, request.param)

    def _check_details(self, request: ScoreRequest, count: int) -> None:
        """Limits what is said of `count` tokens."""
        if request.detailed:
            check_limit("The number of tokens to detail", count, self._settings.max_detailed_tokens, "detail")
        if request.num_top:
            what = f"The number of log-probabilities, {count} tokens x (top + 1),"
            check_limit(what, count * (request.num_top + 1), self._settings.max_logprob_entries, "top")

    def _documents(
        self,
        request: ScoreRequest,
        info: ModelInfo,
        stride: int,
        tokens: list[Tokens],
        contexts: list[Tokens],
    ) -> list[Document]:
        start = np.array([info.bos_id] if request.bos else [], np.int32)
        before = [np.concatenate([start, context.ids]) for context in contexts] or [start]
        pairs = [(before[i % len(before)], text.ids) for i, text in enumerate(tokens)]
        computed = sum(tokens_in_windows(len(a) + len(b), info.context, stride) for a, b in pairs)
        self._check_computed(request, computed)
        for param, texts in ((request.param, tokens), ("context", contexts)):
            check_ids([int(text.ids.max(initial=0)) for text in texts], info.vocab_size, param)
        return [Document(np.concatenate(pair), max(len(pair[0]), 1)) for pair in pairs]


def _join(windows: list[Scores]) -> Scores:
    if not windows:
        return Scores(np.empty(0, np.float32))
    return Scores(*map(np.concatenate, zip(*windows, strict=True)))

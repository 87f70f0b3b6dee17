"""POST /score."""

import asyncio
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Annotated, Any, Literal, TypeVar

from fastapi import APIRouter, Request, Response
from pydantic import Field, PlainValidator
from typing_extensions import TypedDict

from gpt2_serve.api.body import Body, Texts, documented, read_body
from gpt2_serve.api.http import caller_of
from gpt2_serve.api.long_json import long_json_reply, with_lists
from gpt2_serve.api.openai.reply import ERRORS
from gpt2_serve.core.caller import Caller
from gpt2_serve.core.flows import surprisal
from gpt2_serve.core.flows.each_cached import CacheStatus
from gpt2_serve.core.flows.flows import Flows
from gpt2_serve.core.flows.registry import Registry
from gpt2_serve.core.flows.score import ScoredTexts, ScoreRequest
from gpt2_serve.core.joining import Joiner
from gpt2_serve.core.json_slices import Path
from gpt2_serve.errors import InvalidRequest, check_limit, refuse

MANY_TOKENS = 5_000  # describing more would hold up every stream on the event loop
MAX_TOP = 100

Result = TypeVar("Result")


def _word_lists(value: Any) -> list[list[str]]:
    kinds = set(map(type, value)) if isinstance(value, list) else set()
    if kinds == {str}:
        return [value]
    if kinds == {list} and all(set(map(type, words)) <= {str} for words in value):
        return list(value)
    raise ValueError("should be a non-empty list of words, or of lists of words")


WordLists = Annotated[
    list[list[str]], PlainValidator(_word_lists, json_schema_input_type=list[str] | list[list[str]])
]


class ScoreBody(Body):
    model: str | None = Field(None, description="A served name, or its last part.")
    input: Texts | None = Field(None, description="A text or texts, of any length.")
    words: WordLists | None = Field(
        None, description="Instead of input: words, which are joined with the separator."
    )
    separator: str | None = Field(None, description="What goes between words. A space by default.")
    attach_punctuation: bool = Field(
        False, description="Put no separator before closing punctuation, or after opening punctuation."
    )
    context: Texts | None = Field(
        None, description="Conditioned on, and not scored: one for all, or one each."
    )
    bos: bool = Field(True, description="Put the start token first.")
    stride: int | None = Field(None, description="How far apart a long text's windows start.")
    detail: Literal["none", "tokens", "words"] | None = Field(
        None,
        description="Also score each token, or each token and word. `words` by default if they are sent.",
    )
    bow_correction: bool = Field(
        False, description="Count the start of the next word as the end of this one."
    )
    top: int | None = Field(
        None, ge=0, le=MAX_TOP, description="Give each token this many of the likeliest at its position."
    )
    truncate: int | None = Field(
        None, ge=1, le=2**31 - 1, description="Score only each text's first so many tokens."
    )

    @classmethod
    def sift(cls, path: Path, members: Any) -> Any:
        """Words have a limit of their own."""
        if path not in (("words",), ("words", None)) or type(members) is not list:
            return members
        if set(map(type, members)) == {str}:
            return []
        are_lists = path == ("words",) and set(map(type, members)) == {list}
        return [[]] * len(members) if are_lists and set(map(type, chain(*members))) <= {str} else members

    @property
    def level(self) -> str:
        return self.detail or ("words" if self.words else "none" if self.top is None else "tokens")

    @property
    def joiner(self) -> Joiner:
        return Joiner(" " if self.separator is None else self.separator, self.attach_punctuation)

    def decode(self) -> ScoreRequest:
        if (self.input is None) == (self.words is None):
            raise InvalidRequest("Send either input or words.", "input")
        refuse(list(self._conflicts()))
        return ScoreRequest(
            self.input or tuple(map(self.joiner.join, self.words or ())),
            self.context or (),
            self.bos,
            self.stride,
            detailed=self.level != "none",
            look_past_end=self.bow_correction,
            param="words" if self.words else "input",
            num_top=self.top or 0,
            truncate=self.truncate,
        )

    def _conflicts(self) -> Iterator[InvalidRequest]:
        if self.bow_correction and self.level != "words":
            yield InvalidRequest(
                'bow_correction changes only words: set detail to "words".', "bow_correction"
            )
        if self.bow_correction and self.joiner.separator != " ":
            yield InvalidRequest(
                "bow_correction moves the probability of the space between words, so separator must be a "
                "space. Leave one of them out.",
                "bow_correction",
            )
        if self.top is not None and self.level == "none":
            yield InvalidRequest('top describes tokens: leave detail out, or set it to "tokens".', "top")
        for name, given in (
            ("separator", self.separator is not None),
            ("attach_punctuation", self.attach_punctuation),
        ):
            if given and not self.words:
                yield InvalidRequest(f"{name} says how words are joined: send words in place of input.", name)


class ScoreUsage(TypedDict):
    prompt_tokens: int
    total_tokens: int


class ScoreReply(TypedDict):
    results: list[surprisal.TextScore]
    usage: ScoreUsage
    system_fingerprint: str


async def answer_score(body: ScoreBody, flows: Flows, caller: Caller) -> tuple[CacheStatus, dict[str, Any]]:
    scored, reply = await _lazy_answer(body, flows, caller)
    size = max(scored.prompt_tokens * ((body.top or 0) + 1), sum(map(len, body.words or ())))
    return scored.cache, with_lists(reply) if size < MANY_TOKENS else await asyncio.to_thread(
        with_lists, reply
    )


async def _lazy_answer(body: ScoreBody, flows: Flows, caller: Caller) -> tuple[ScoredTexts, dict[str, Any]]:
    """The reply is a ScoreReply, with iterators for its lists."""
    settings, word_lists = flows.settings, body.words or []
    check_limit("The number of texts", len(word_lists), settings.max_texts, "words")
    words = sum(map(len, word_lists))
    check_limit("The number of words", words, settings.max_computed_tokens, "words")
    separators = words * len(body.joiner.separator.encode())
    check_limit("The number of bytes in all the separators", separators, settings.max_body_bytes, "separator")

    async def by_words(work: Callable[[], Result]) -> Result:
        return work() if words < MANY_TOKENS else await asyncio.to_thread(work)

    request = await by_words(body.decode)
    scored = await flows.score.run(request, caller)
    spans = await by_words(lambda: list(map(body.joiner.spans, word_lists))) if body.level == "words" else []
    usage: ScoreUsage = {"prompt_tokens": scored.prompt_tokens, "total_tokens": scored.prompt_tokens}
    results = _results(body, request, scored, spans)
    return scored, {"results": results, "usage": usage, "system_fingerprint": scored.fingerprint}


def _results(
    body: ScoreBody, request: ScoreRequest, scored: ScoredTexts, given_spans: list[surprisal.Spans]
) -> Iterator[dict[str, Any]]:
    names = None if body.top is None else scored.names
    texts = zip(request.texts, scored.tokens, scored.scores, scored.cuts, strict=True)
    for i, (text, tokens, scores, cut) in enumerate(texts):
        result: dict[str, Any] = dict(surprisal.score_text(scores))
        if body.level != "none":
            result["tokens"] = surprisal.score_tokens(text, tokens, scores, names)
        if body.level == "words":
            spans = given_spans[i] if body.words else surprisal.word_spans(text, cut)
            result["words"] = surprisal.score_words(text, spans, tokens, scores, body.bow_correction, cut)
        yield result


EXAMPLES: dict[str, dict[str, Any]] = {
    "Perplexity": {"input": ["The cat sat on the mat.", "The mat sat on the cat."]},
    "Choose an ending": {"context": "The capital of France is", "input": [" Paris", " Rome"]},
    "Surprisal of each word": {"words": [["The", "old", "man", "the", "boat."]], "bow_correction": True},
    "Punctuation as words": {"words": ["She", "fed", "the", "cat", "."], "attach_punctuation": True},
    "Alternatives": {"input": "The capital of France is Paris.", "top": 5, "truncate": 6},
}


def score_routes(models: Registry) -> APIRouter:
    router = APIRouter(tags=["Scoring"], responses=ERRORS)

    @router.post(
        "/score", openapi_extra=documented(ScoreBody, EXAMPLES), responses={200: {"model": ScoreReply}}
    )
    async def score(request: Request) -> Response:
        """How likely the model finds each text, in nats: as a whole, by token, or by word."""
        body = await read_body(request, ScoreBody, models.settings)
        scored, reply = await _lazy_answer(body, models.resolve(body.model), caller_of(request))
        return await long_json_reply(reply, scored.cache)

    return router

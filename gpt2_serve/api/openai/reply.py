"""Encodes completions and errors in OpenAI's shapes."""

import time
import uuid
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict  # pydantic cannot read the standard one before Python 3.12

from gpt2_serve.api.openai.generation import StreamOptions
from gpt2_serve.api.sse import event
from gpt2_serve.core.flows.complete import Completion
from gpt2_serve.errors import ServeError
from gpt2_serve.messages import Chunk, FinishReason, TokenLogprob, Update


class Logprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class RankedToken(TypedDict):
    logprob: float
    rank: int
    decoded_token: str


PromptLogprobs = list[dict[str, RankedToken] | None]  # at each position, by token id


class Choice(TypedDict):
    index: int
    text: str
    logprobs: Logprobs | None
    finish_reason: FinishReason | None
    token_ids: NotRequired[list[int]]
    prompt_token_ids: NotRequired[list[int]]
    prompt_logprobs: NotRequired[PromptLogprobs]


class PromptDetails(TypedDict):
    cached_tokens: int


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails


class CompletionReply(TypedDict):
    id: str
    object: Literal["text_completion"]
    created: int
    model: str
    system_fingerprint: str
    choices: list[Choice]
    usage: NotRequired[Usage | None]


class ErrorDetail(TypedDict):
    message: str
    type: str
    param: str | None
    code: str


class ErrorReply(TypedDict):
    error: ErrorDetail


ERRORS: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": ErrorReply, "description": "The request is refused, or the server is busy (429)."},
    "5XX": {"model": ErrorReply, "description": "A part of the server failed, or is not available."},
}


def encode_error(error: ServeError) -> ErrorReply:
    kind = "rate_limit_error" if error.status == 429 else "invalid_request_error"
    kind = "server_error" if error.status >= 500 else kind
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}


def _top(entry: TokenLogprob) -> dict[str, float] | None:
    if entry.logprob is None:
        return None
    return {name: logprob for _, name, logprob in entry.top} | {entry.token: entry.logprob}


def _ranked(entry: TokenLogprob) -> dict[str, RankedToken] | None:
    if entry.logprob is None:
        return None
    tokens = [(entry.rank, (entry.id, entry.token, entry.logprob)), *enumerate(entry.top, 1)]
    return {
        str(i): {"logprob": logprob, "rank": rank, "decoded_token": name}
        for rank, (i, name, logprob) in tokens
    }


def encode_prompt_logprobs(chunk: Chunk) -> PromptLogprobs:
    return list(map(_ranked, chunk.prompt_logprobs))


def encode_choice(chunk: Chunk, completion: Completion, is_first: bool = True) -> Choice:
    """In a stream, only a choice's first chunk has its prompt's ids."""
    request = completion.request
    logprobs: Logprobs | None = None
    if request.params.logprobs is not None:
        logprobs = {
            "tokens": [entry.token for entry in chunk.logprobs],
            "token_logprobs": [entry.logprob for entry in chunk.logprobs],
            "top_logprobs": [_top(entry) for entry in chunk.logprobs],
            "text_offset": [entry.offset for entry in chunk.logprobs],
        }
    choice: Choice = {
        "index": chunk.index,
        "text": chunk.text,
        "logprobs": logprobs,
        "finish_reason": chunk.finish_reason,
    }
    if request.return_token_ids:
        choice["token_ids"] = list(chunk.ids)
        if is_first:
            choice["prompt_token_ids"] = list(completion.prompts[chunk.index // request.params.n].ids)
    if request.params.prompt_logprobs is not None:
        choice["prompt_logprobs"] = encode_prompt_logprobs(chunk)
    return choice


class ReplyWriter:
    """Encodes one completion, whose first update has arrived."""

    def __init__(self, completion: Completion, first: Update, model: str) -> None:
        self.cache = completion.cache
        self.num_logprobs = sum(chunk.num_logprobs for chunk in first.chunks)
        self._completion = completion
        self._first = first
        self._begun: set[int] = set()  # the choices that have had a chunk
        self._generated = 0
        self._cached = first.cached_tokens
        self._head: dict[str, Any] = {
            "id": f"cmpl-{uuid.uuid4().hex}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": model,
            "system_fingerprint": first.fingerprint,
        }

    def whole(self) -> dict[str, Any]:
        reply = self.lazy()
        return reply | {"choices": list(reply["choices"])}

    def lazy(self) -> dict[str, Any]:
        """As `whole`, with an iterator that makes the choices."""
        self._generated = sum(chunk.num_tokens for chunk in self._first.chunks)
        choices = (self._choice(chunk, True) for chunk in self._first.chunks)
        return self._head | {"choices": choices, "usage": self._usage()}

    async def events(self, options: StreamOptions) -> AsyncGenerator[bytes, None]:
        async with aclosing(self._completion.updates) as updates:
            update: Update | None = self._first
            while update:
                self._cached = max(self._cached, update.cached_tokens)
                yield b"".join(self._event(chunk, options) for chunk in update.chunks)
                update = await anext(updates, None)
        usage = event(self._head | {"choices": [], "usage": self._usage()}) if options.include_usage else b""
        yield usage + b"data: [DONE]\n\n"

    def _event(self, chunk: Chunk, options: StreamOptions) -> bytes:
        reply = self._head | {"choices": [self._counted(chunk)]}
        if options.continuous_usage_stats:
            reply["usage"] = self._usage()
        elif options.include_usage:
            reply["usage"] = None
        return event(reply)

    def _counted(self, chunk: Chunk) -> Mapping[str, Any]:
        choice = self._choice(chunk, chunk.index not in self._begun)
        self._generated += chunk.num_tokens
        self._begun.add(chunk.index)
        return choice

    def _choice(self, chunk: Chunk, is_first: bool) -> Mapping[str, Any]:
        return encode_choice(chunk, self._completion, is_first)

    def _usage(self) -> Usage:
        prompt = self._completion.prompt_tokens
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self._generated,
            "total_tokens": prompt + self._generated,
            "prompt_tokens_details": {"cached_tokens": self._cached},
        }

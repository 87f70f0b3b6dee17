"""Encodes completions and errors in OpenAI's shapes."""

import time
import uuid
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict  # pydantic cannot read the standard one before Python 3.12

from gpt2_serve.api.sse import event
from gpt2_serve.core.complete import Completion
from gpt2_serve.core.requests import StreamOptions
from gpt2_serve.errors import ServeError
from gpt2_serve.messages import Chunk, Update
from gpt2_serve.results import Choice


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


def _encode_choice(choice: Choice) -> dict[str, Any]:
    """Leaves out the fields that no option asked for."""
    fields = {
        "index": choice.index,
        "text": choice.text,
        "logprobs": choice.logprobs,
        "finish_reason": choice.finish_reason,
    }
    for name in ("token_ids", "prompt_token_ids", "prompt_logprobs"):
        if (value := getattr(choice, name)) is not None:
            fields[name] = value
    return fields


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
        return _encode_choice(self._completion.choice(chunk, is_first))

    def _usage(self) -> Usage:
        prompt = self._completion.prompt_tokens
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self._generated,
            "total_tokens": prompt + self._generated,
            "prompt_tokens_details": {"cached_tokens": self._cached},
        }

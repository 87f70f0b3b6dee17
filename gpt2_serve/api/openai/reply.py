"""Encodes completions and chat replies in OpenAI's shapes, whole or as events."""

import time
import uuid
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict  # pydantic cannot read the standard one before Python 3.12

from gpt2_serve.api.sse import event
from gpt2_serve.core.complete import Completion, prompt_logprobs
from gpt2_serve.core.requests import StreamOptions
from gpt2_serve.messages import Chunk, TokenLogprob, Update
from gpt2_serve.results import Choice, FinishReason, PromptLogprobs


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


class TopLogprob(TypedDict):
    token: str
    logprob: float | None
    bytes: list[int]


class ContentLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(TypedDict):
    content: list[ContentLogprob]
    refusal: None


class AssistantMessage(TypedDict):
    role: Literal["assistant"]
    content: str
    refusal: None


class MessageChoice(TypedDict):
    index: int
    message: AssistantMessage
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason
    token_ids: NotRequired[list[int]]


class ChatReply(TypedDict):
    id: str
    object: Literal["chat.completion"]
    created: int
    model: str
    system_fingerprint: str
    dropped_messages: int
    choices: list[MessageChoice]
    usage: Usage
    prompt_token_ids: NotRequired[list[int]]
    prompt_logprobs: NotRequired[PromptLogprobs]


class ChatWriter(ReplyWriter):
    def __init__(self, completion: Completion, first: Update, model: str) -> None:
        super().__init__(completion, first, model)
        self._request = request = completion.request
        self._head |= {
            "id": f"chat{self._head['id']}",
            "object": "chat.completion.chunk" if request.stream else "chat.completion",
            "dropped_messages": completion.dropped_messages,
        }

    def lazy(self) -> dict[str, Any]:
        reply = super().lazy()
        if self._request.return_token_ids:
            reply["prompt_token_ids"] = list(self._completion.prompts[0].ids)
        if self._request.params.prompt_logprobs is not None:
            reply["prompt_logprobs"] = prompt_logprobs(self._first.chunks[0])
        return reply

    def _choice(self, chunk: Chunk, is_first: bool) -> dict[str, Any]:
        choice: dict[str, Any] = {"index": chunk.index}
        if not self._request.stream:
            choice["message"] = {"role": "assistant", "content": chunk.text, "refusal": None}
        else:
            choice["delta"] = ({"role": "assistant"} if is_first else {}) | {"content": chunk.text}
        logprobs = None
        if self._request.params.logprobs is not None:
            logprobs = {"content": list(map(_content_logprob, chunk.logprobs)), "refusal": None}
        choice |= {"logprobs": logprobs, "finish_reason": chunk.finish_reason}
        return choice | {"token_ids": list(chunk.ids)} if self._request.return_token_ids else choice


def _content_logprob(entry: TokenLogprob) -> ContentLogprob:
    top = [_logprob(name, logprob) for _, name, logprob in entry.top]
    return {**_logprob(entry.token, entry.logprob), "top_logprobs": top}


def _logprob(name: str, logprob: float | None) -> TopLogprob:
    spelt = name.startswith("bytes:\\x")  # it is part of a character
    data = bytes.fromhex(name.removeprefix("bytes:").replace("\\x", "")) if spelt else name.encode()
    return {"token": name, "logprob": logprob, "bytes": list(data)}

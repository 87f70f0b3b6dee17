"""The routes for completions and chat."""

from typing import Any

from fastapi import APIRouter, Request, Response

from gpt2_serve.api.access import caller_of
from gpt2_serve.api.body import documented, read_body
from gpt2_serve.api.errors import ERRORS, encode_error
from gpt2_serve.api.openai.reply import ChatReply, ChatWriter, CompletionReply, ReplyWriter
from gpt2_serve.api.replies import json_reply, long_json_reply
from gpt2_serve.api.sse import EventStream
from gpt2_serve.core.registry import Flows, Registry
from gpt2_serve.core.requests import ChatBody, CompletionBody, StreamOptions
from gpt2_serve.messages import Caller

MANY_LOGPROBS = 10_000  # encoding more at once would hold up every stream


EXAMPLES: dict[str, dict[str, Any]] = {
    "Continue a text": {"prompt": "Once upon a time,", "max_tokens": 32},
    "Repeatable sampling": {
        "prompt": "The recipe calls for",
        "temperature": 0.8,
        "top_p": 0.95,
        "seed": 7,
        "n": 2,
    },
    "Stream one line": {"prompt": "Q: What is a star?\nA:", "max_tokens": 64, "stop": "\n", "stream": True},
    "Beam search": {"prompt": "The city of", "max_length": 30, "num_beams": 5, "no_repeat_ngram_size": 2},
    "Score a text": {"prompt": "The cat sat on the mat.", "max_tokens": 0, "echo": True, "logprobs": 1},
}
CHAT_EXAMPLES: dict[str, dict[str, Any]] = {
    "A question": {"messages": [{"role": "user", "content": "What is a star?"}], "max_tokens": 32},
    "One of two answers": {
        "messages": [{"role": "user", "content": "Is the sun a star?"}],
        "structured_outputs": {"choice": ["Yes", "No"]},
    },
}


async def start_completion(body: CompletionBody | ChatBody, flows: Flows, caller: Caller) -> ReplyWriter:
    """Returns once the first update has arrived, so that a refusal comes before any status is sent."""
    completion = await flows.start(body, caller)
    first = await anext(completion.updates)
    if not body.stream:
        await completion.updates.aclose()
    writer = ChatWriter if isinstance(body, ChatBody) else ReplyWriter
    return writer(completion, first, flows.name)


async def _answer(request: Request, body: CompletionBody | ChatBody, models: Registry) -> Response:
    writer = await models.run(body.model, lambda flows: start_completion(body, flows, caller_of(request)))
    if body.stream:
        events = writer.events(body.stream_options or StreamOptions())
        return EventStream(events, {"X-Cache": writer.cache}, encode_error)
    if writer.num_logprobs < MANY_LOGPROBS:
        return json_reply(writer.whole(), writer.cache)
    return await long_json_reply(writer.lazy(), writer.cache)


def openai_routes(models: Registry) -> APIRouter:
    router = APIRouter(prefix="/v1", tags=["OpenAI"], responses=ERRORS)
    settings = models.settings

    @router.post(
        "/completions",
        openapi_extra=documented(CompletionBody, EXAMPLES),
        responses={200: {"model": CompletionReply, "content": {"text/event-stream": {}}}},
    )
    async def create_completion(request: Request) -> Response:
        """Continues one or more prompts. The `X-Cache` header says whether the cache answered."""
        return await _answer(request, await read_body(request, CompletionBody, settings), models)

    @router.post(
        "/chat/completions",
        openapi_extra=documented(ChatBody, CHAT_EXAMPLES),
        responses={200: {"model": ChatReply, "content": {"text/event-stream": {}}}},
    )
    async def create_chat_completion(request: Request) -> Response:
        """Gives the assistant's next message. The oldest turns are dropped if the rest would not fit."""
        return await _answer(request, await read_body(request, ChatBody, settings), models)

    return router

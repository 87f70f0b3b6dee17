"""The routes for completions and models."""

import asyncio
import time
from typing import Any

from fastapi import APIRouter, Request, Response

from gpt2_serve.api.body import documented, read_body
from gpt2_serve.api.http import caller_of, json_reply
from gpt2_serve.api.long_json import long_json_reply
from gpt2_serve.api.openai.reply import ERRORS, CompletionReply, ReplyWriter, encode_error
from gpt2_serve.api.openai.request import EXAMPLES, CompletionBody, StreamOptions
from gpt2_serve.api.sse import EventStream
from gpt2_serve.flows.caller import Caller
from gpt2_serve.flows.checks import served_name
from gpt2_serve.flows.flows import Flows

MANY_LOGPROBS = 10_000  # encoding more at once would hold up every stream


async def start_completion(body: CompletionBody, flows: Flows, caller: Caller) -> ReplyWriter:
    """Returns once the first update has arrived, so that a refusal comes before any status is sent."""
    if body.model is not None:
        served_name(body.model, flows.settings.names)
    completion = await flows.complete.start(body.decode(), caller)
    first = await anext(completion.updates)
    if not body.stream:
        await completion.updates.aclose()
    return ReplyWriter(
        completion, first, flows.settings.names[0], body.sampling_params().logprobs is not None
    )


def openai_routes(flows: Flows) -> APIRouter:
    router = APIRouter(prefix="/v1", tags=["OpenAI"], responses=ERRORS)
    settings, created = flows.settings, int(time.time())
    names = (*settings.names, settings.embedding_name)

    async def card(name: str) -> dict[str, Any]:
        head = {"id": name, "object": "model", "created": created, "owned_by": "gpt2-serve"}
        if name not in settings.names:  # the embedder is not woken to be described
            return head | {"root": settings.embedding_model, "max_model_len": None}
        return head | {"root": settings.model, "max_model_len": (await flows.generator.info()).context}

    @router.post(
        "/completions",
        openapi_extra=documented(CompletionBody, EXAMPLES),
        responses={200: {"model": CompletionReply, "content": {"text/event-stream": {}}}},
    )
    async def create_completion(request: Request) -> Response:
        """Continues one or more prompts. The `X-Cache` header says whether the cache answered."""
        body = await read_body(request, CompletionBody, settings)
        writer = await start_completion(body, flows, caller_of(request))
        if body.stream:
            return EventStream(
                writer.events(body.stream_options or StreamOptions()),
                {"X-Cache": writer.cache},
                encode_error,
            )
        if writer.num_logprobs < MANY_LOGPROBS:
            return json_reply(writer.whole(), writer.cache)
        whole = await asyncio.to_thread(writer.whole)
        return await long_json_reply(whole.pop("choices"), writer.cache, within=(whole, "choices"))

    @router.get("/models")
    async def list_models() -> dict[str, Any]:
        """Lists the names that the generator is served under, and then the embedding model."""
        return {"object": "list", "data": [await card(name) for name in names]}

    @router.get("/models/{model:path}")
    async def retrieve_model(model: str) -> dict[str, Any]:
        """Describes a model, by a served name or its last part."""
        return await card(served_name(model, names))

    return router

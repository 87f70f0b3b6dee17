"""The routes of Text Generation Inference."""

import re
from typing import Any

from fastapi import APIRouter, Request, Response

from gpt2_serve import __version__
from gpt2_serve.api.body import documented, read_body
from gpt2_serve.api.errors import TgiError, encode_tgi_error
from gpt2_serve.api.http import caller_of
from gpt2_serve.api.huggingface.tgi_reply import TgiEncoder
from gpt2_serve.api.huggingface.tgi_request import EXAMPLES, NAMES, GenerateBody
from gpt2_serve.api.long_json import long_json_reply
from gpt2_serve.api.sse import EventStream
from gpt2_serve.core.registry import Registry
from gpt2_serve.errors import InvalidRequest

_FLOW_NAMES = re.compile("|".join(NAMES))


def tgi_routes(models: Registry) -> APIRouter:
    failed = {"model": TgiError, "description": "The request is refused, or failed."}
    router = APIRouter(tags=["Text Generation Inference"], responses={"4XX": failed, "5XX": failed})
    settings, body_docs = models.settings, documented(GenerateBody, EXAMPLES)
    streams: dict[int | str, dict[str, Any]] = {200: {"content": {"text/event-stream": {}}}}

    async def answer(request: Request, stream: bool | None) -> Response:
        """`stream` is None at /, where the body chooses, and a whole reply comes in a list."""
        body = await read_body(request, GenerateBody, settings)
        flows = models.resolve(body.asked_model)
        decoded = body.decode(bool(body.stream if stream is None else stream))
        try:
            completion = await flows.complete.start(decoded, caller_of(request))
        except InvalidRequest as error:
            raise type(error)(_FLOW_NAMES.sub(lambda name: NAMES[name[0]], error.message)) from None
        info, full_text = await flows.generator.info(), body.parameters.return_full_text
        prefix = body.inputs if (stream is None if full_text is None else full_text) else ""
        encoder = TgiEncoder(completion, await anext(completion.updates), info, body.parameters, prefix)
        if decoded.stream:
            return EventStream(encoder.events(), {"X-Cache": completion.cache}, encode_tgi_error)
        await completion.updates.aclose()
        return await long_json_reply(
            iter([encoder.lazy()]) if stream is None else encoder.lazy(), completion.cache
        )

    @router.post("/", openapi_extra=body_docs, responses=streams)
    async def generate_as_the_hub_does(request: Request) -> Response:
        """What `huggingface_hub.InferenceClient` calls."""
        return await answer(request, None)

    @router.post("/generate", openapi_extra=body_docs)
    async def generate(request: Request) -> Response:
        """Continues a text. It is greedy unless a sampling option is set."""
        return await answer(request, False)

    @router.post("/generate_stream", openapi_extra=body_docs, responses=streams)
    async def generate_stream(request: Request) -> Response:
        """The same, with an event for each token."""
        return await answer(request, True)

    @router.get("/info")
    async def info(model: str | None = None) -> dict[str, Any]:
        """A model, and the limits on a request."""
        flows = models.resolve(model)
        about = await flows.generator.info()
        return {
            "model_id": flows.name,
            "model_sha": flows.settings.revision,
            "model_dtype": about.precision,
            "model_device_type": about.device.partition(":")[0],
            "model_pipeline_tag": "text-generation",
            "max_concurrent_requests": settings.max_in_flight,
            "max_best_of": settings.max_choices,
            "max_stop_sequences": settings.max_stop_strings,
            "max_input_tokens": about.context - 1,
            "max_total_tokens": about.context,
            "max_client_batch_size": settings.max_choices,
            "validation_workers": 1,
            "router": "gpt2-serve",
            "version": __version__,
        }

    return router

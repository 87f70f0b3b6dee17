"""POST /v1/embeddings."""

import asyncio
import base64
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import APIRouter, Request, Response
from pydantic import Field, PlainValidator
from typing_extensions import TypedDict  # pydantic cannot read the standard one before Python 3.12

from gpt2_serve.api.access import caller_of
from gpt2_serve.api.body import documented, read_body
from gpt2_serve.api.errors import ERRORS
from gpt2_serve.api.replies import long_json_reply, with_fingerprint
from gpt2_serve.core.embed import EmbedRequest
from gpt2_serve.core.fields import Body, as_texts
from gpt2_serve.core.per_text import CacheStatus
from gpt2_serve.core.registry import Registry
from gpt2_serve.errors import ModelNotFound, quote, served_name
from gpt2_serve.messages import Caller

VECTORS_A_TURN = 32  # encoded before other requests get the event loop


def _input(value: Any) -> tuple[str, ...]:
    kinds = set(map(type, value)) if isinstance(value, list) else set()
    if kinds == {int} or (kinds == {list} and value[0] and type(value[0][0]) is int):
        raise ValueError(
            "should be text, since token ids from another tokenizer would be misread "
            "(in LangChain, set check_embedding_ctx_length=False)"
        )
    return as_texts(value)


class EmbeddingsBody(Body):
    input: Annotated[tuple[str, ...], PlainValidator(_input, json_schema_input_type=str | list[str])] = Field(
        description="A text, or texts. Token ids are refused."
    )
    model: str | None = Field(None, description="The embedding model's name, or its last part.")
    encoding_format: Literal["float", "base64"] = Field(
        "float", description="`base64` holds little-endian float32 values."
    )
    dimensions: int | None = Field(None, description="Only the model's own number.")
    truncate: bool = Field(False, description="Cut a text that is too long, and do not refuse it.")
    user: str | None = Field(None, description="An end user's id. It does not change the reply.")


class EmbeddingEntry(TypedDict):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class EmbeddingsUsage(TypedDict):
    prompt_tokens: int
    total_tokens: int


class EmbeddingsReply(TypedDict):
    object: Literal["list"]
    model: str
    usage: EmbeddingsUsage
    data: list[EmbeddingEntry]


EXAMPLES: dict[str, dict[str, Any]] = {
    "Two texts": {"input": ["A cat sat on the mat.", "A kitten lay on the rug."]},
    "Packed": {"input": "A cat sat on the mat.", "encoding_format": "base64"},
}


def _check_model(asked: str, models: Registry) -> None:
    name = models.settings.embedding_name
    try:
        served_name(asked, [name])
    except ModelNotFound as unknown:
        try:
            models.catalog.served_name(asked)
        except ModelNotFound:
            raise unknown from None
        raise ModelNotFound(
            f"The model {quote(asked)} is a GPT-2, whose hidden states are at POST /embed. "
            f"Here, use {name}, or name none.",
            "model",
        ) from None


async def answer_embeddings(
    body: EmbeddingsBody, models: Registry, caller: Caller
) -> tuple[CacheStatus, dict[str, Any], str]:
    """Returns the reply, between its status in the cache and the model's fingerprint."""
    name = models.settings.embedding_name
    if body.model is not None:
        _check_model(body.model, models)
    cache, embeddings, fingerprint = await models.embed.run(
        EmbedRequest(body.input, "input", truncate=body.truncate, dimensions=body.dimensions), caller
    )
    data: list[EmbeddingEntry] = []
    for index, (vector, _, _) in enumerate(embeddings):
        packed = body.encoding_format == "base64"
        values = base64.b64encode(vector).decode() if packed else np.frombuffer(vector, "<f4").tolist()
        data.append({"object": "embedding", "index": index, "embedding": values})
        if len(data) % VECTORS_A_TURN == 0:
            await asyncio.sleep(0)
    tokens = sum(embedding.num_tokens for embedding in embeddings)
    usage: EmbeddingsUsage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return cache, dict(EmbeddingsReply(object="list", model=name, usage=usage, data=data)), fingerprint


def embeddings_routes(models: Registry) -> APIRouter:
    router = APIRouter(prefix="/v1", tags=["OpenAI"], responses=ERRORS)

    @router.post(
        "/embeddings",
        openapi_extra=documented(EmbeddingsBody, EXAMPLES),
        responses={200: {"model": EmbeddingsReply}},
    )
    async def create_embeddings(request: Request) -> Response:
        """Gives one vector for each text. The first call loads the embedding model."""
        body = await read_body(request, EmbeddingsBody, models.settings)
        cache, reply, fingerprint = await answer_embeddings(body, models, caller_of(request))
        sent = await long_json_reply(reply | {"data": iter(reply["data"])}, cache)
        return with_fingerprint(sent, fingerprint)

    return router

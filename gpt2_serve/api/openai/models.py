"""GET /v1/models."""

import time
from typing import Literal

from fastapi import APIRouter, Request
from pydantic import Field
from typing_extensions import TypedDict

from gpt2_serve.api.errors import ERRORS
from gpt2_serve.api.queue.parameters import TextFields, documented_query, read_query
from gpt2_serve.core.registry import Registry
from gpt2_serve.errors import served_name
from gpt2_serve.messages import ModelState, ModelStatus


class ModelCard(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    root: str
    type: Literal["generation", "embedding"]
    alias_of: str | None
    status: ModelState
    max_model_len: int | None
    precision: str | None
    system_fingerprint: str | None
    error: str | None


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelCard]


class ModelQuery(TextFields):
    load: bool = Field(
        False, description="Load the model if need be, so that the reply has its `system_fingerprint`."
    )


UNKNOWN = ModelStatus("unknown")


def model_routes(models: Registry) -> APIRouter:
    router = APIRouter(prefix="/v1/models", tags=["OpenAI"], responses=ERRORS)
    settings, created, default = models.settings, int(time.time()), models.default

    def card(name: str, root: str, status: ModelStatus, generates: bool = True) -> ModelCard:
        return {
            "id": name,
            "object": "model",
            "created": created,
            "owned_by": "gpt2-serve",
            "root": root,
            "type": "generation" if generates else "embedding",
            "alias_of": default.name if generates and name in settings.names[1:] else None,
            "status": status.state,
            "max_model_len": status.context,
            "precision": status.precision,
            "system_fingerprint": status.fingerprint,
            "error": status.error,
        }

    async def generators() -> list[ModelCard]:
        info = await default.generator.info()
        statuses = await default.generator.statuses()
        first = statuses.get(default.name, UNKNOWN)
        first = ModelStatus.of(first.state, info, first.error)
        return [card(name, settings.model, first) for name in settings.names] + [
            card(name, entry.model, statuses.get(name, UNKNOWN)) for name, entry in settings.models.items()
        ]

    embedder = card(settings.embedding_name, settings.embedding_model, UNKNOWN, generates=False)

    @router.get("")
    async def list_models() -> ModelList:
        """Lists the default model's names, the other GPT-2s, and the embedding model."""
        return {"object": "list", "data": [*await generators(), embedder]}

    async def loaded(name: str) -> ModelCard:
        if name in models.names:
            flows = models.resolve(name)
            return card(name, flows.settings.model, ModelStatus.of("loaded", await flows.load()))
        info = await models.embedder.load()
        status = ModelStatus("loaded", info.max_tokens, "float32", info.fingerprint)
        return card(name, settings.embedding_model, status, generates=False)

    @router.get("/{model:path}", openapi_extra=documented_query(ModelQuery))
    async def retrieve_model(model: str, request: Request) -> ModelCard:
        """Describes a model, by a served name or its last part."""
        name = served_name(model, (*models.names, settings.embedding_name))
        if read_query(request, ModelQuery).load:
            return await loaded(name)
        return (await generators())[models.names.index(name)] if name in models.names else embedder

    return router

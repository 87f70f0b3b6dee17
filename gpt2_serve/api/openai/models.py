"""GET /v1/models."""

import time
from typing import Literal

from fastapi import APIRouter, Request, Response
from pydantic import Field
from typing_extensions import TypedDict

from gpt2_serve.api.errors import ERRORS
from gpt2_serve.api.queue.parameters import TextFields, documented_query, read_query
from gpt2_serve.api.replies import json_reply
from gpt2_serve.core.registry import Flows, Registry
from gpt2_serve.errors import ModelNotFound, quote, served_name
from gpt2_serve.messages import ModelState, ModelStatus


class ModelCard(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    root: str
    type: Literal["generation", "embedding"]
    alias_of: str | None
    parent: str | None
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
    settings, catalog, created = models.settings, models.catalog, int(time.time())
    default = models.generator(models.default_name)

    def card(name: str, root: str, status: ModelStatus, parent: str | None = None) -> ModelCard:
        return {
            "id": name,
            "object": "model",
            "created": created,
            "owned_by": "gpt2-serve",
            "root": root,
            "type": "generation",
            "alias_of": models.default_name if name in settings.names[1:] else None,
            "parent": parent,
            "status": status.state,
            "max_model_len": status.context,
            "precision": status.precision,
            "system_fingerprint": status.fingerprint,
            "error": status.error,
        }

    def cards(statuses: dict[str, ModelStatus]) -> list[ModelCard]:
        """Describes those that are still served. A parent is the name that serves the base, or its source."""
        listed = {name: each for name in catalog.names if (each := catalog.get(name))}
        roots = dict.fromkeys(settings.names, settings.model) | {n: e.entry.model for n, e in listed.items()}
        names = {root: name for name, root in reversed(roots.items())}

        def parent(name: str, status: ModelStatus) -> str | None:
            base = status.base if status.fingerprint or name not in listed else listed[name].base
            return base and names.get(base, base)

        return [card(n, roots[n], status, parent(n, status)) for n, status in statuses.items() if n in roots]

    async def generators() -> list[ModelCard]:
        await catalog.relist()
        info, statuses = await default.info(), await default.statuses()
        first = statuses.get(models.default_name, UNKNOWN)
        statuses |= dict.fromkeys(settings.names, ModelStatus.of(first.state, info, first.error))
        return cards({name: statuses.get(name, UNKNOWN) for name in catalog.names})

    def embedder(status: ModelStatus = UNKNOWN) -> ModelCard:
        return card(settings.embedding_name, settings.embedding_model, status) | {
            "type": "embedding",
            "alias_of": None,
        }

    @router.get("", responses={200: {"model": ModelList}})
    async def list_models() -> Response:
        """Lists the default model's names, the other GPT-2s, and the embedding model."""
        return json_reply({"object": "list", "data": [*await generators(), embedder()]})

    @router.get("/{model:path}", openapi_extra=documented_query(ModelQuery))
    async def retrieve_model(model: str, request: Request) -> ModelCard:
        """Describes a model, by a served name or its last part."""
        await catalog.look(model)
        load = read_query(request, ModelQuery).load
        try:
            name = served_name(model, (*(names := catalog.names), settings.embedding_name))
        except ModelNotFound:
            name = catalog.served_name(model)  # which says more about a folder that is passed over
        if name not in names:
            info = await models.embedder.load() if load else None
            return (
                embedder(ModelStatus("loaded", info.max_tokens, "float32", info.fingerprint))
                if info
                else embedder()
            )
        if load:
            found = cards({name: ModelStatus.of("loaded", await models.run(name, Flows.load))})
        else:
            found = [each for each in await generators() if each["id"] == name]
        if not found:
            raise ModelNotFound(f"The model {quote(name)} has just been removed.", "model")
        return found[0]

    return router

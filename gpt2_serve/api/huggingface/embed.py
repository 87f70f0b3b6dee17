"""POST /embed: vectors from the embedding model, or a GPT-2's hidden states."""

from typing import Any

import numpy as np
from fastapi import APIRouter, Request, Response

from gpt2_serve.api.access import caller_of
from gpt2_serve.api.body import documented, read_body
from gpt2_serve.api.errors import ERRORS
from gpt2_serve.api.replies import long_json_reply, with_fingerprint
from gpt2_serve.core.registry import Registry, embed_texts
from gpt2_serve.core.requests import EmbedBody

EXAMPLES: dict[str, dict[str, Any]] = {
    "Two texts": {"inputs": ["A cat sat on the mat.", "A kitten lay on the rug."]},
    "The first token's state": {"inputs": "A cat sat on the mat.", "pooling": "cls", "normalize": False},
    "GPT-2's hidden states, for each token": {"inputs": "A cat sat.", "layer": -2, "pooling": "none"},
}


def embed_routes(models: Registry) -> APIRouter:
    router = APIRouter(tags=["Embeddings"], responses=ERRORS)
    reply = list[list[float]] | list[list[list[float]]] | list[list[list[list[float]]]]

    @router.post("/embed", openapi_extra=documented(EmbedBody, EXAMPLES), responses={200: {"model": reply}})
    async def embed(request: Request) -> Response:
        """Gives one vector for each text, in order, or one for each token. A model's first call loads it."""
        body = await read_body(request, EmbedBody, models.settings)
        caller = caller_of(request)
        await models.catalog.look(body.model)
        cache, arrays, fingerprint = await (
            models.run(name, lambda flows: embed_texts(body, flows.hidden_states, caller))
            if (name := body.gpt2_name(models.catalog))
            else embed_texts(body, models.embed, caller)
        )
        return with_fingerprint(await long_json_reply(map(_lazily, arrays), cache), fingerprint)

    return router


def _lazily(array: np.ndarray) -> Any:
    """As `tolist`, a vector at a time."""
    return array.tolist() if array.ndim == 1 else map(_lazily, array)

"""POST /embed: vectors from the embedding model, or a GPT-2's hidden states."""

from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from fastapi import APIRouter, Request, Response
from numpy.typing import NDArray
from pydantic import Field

from gpt2_serve.api.body import Body, Texts, documented, read_body
from gpt2_serve.api.http import caller_of, with_fingerprint
from gpt2_serve.api.long_json import MatricesReply, long_json_reply
from gpt2_serve.api.openai.reply import ERRORS
from gpt2_serve.core.caller import Caller
from gpt2_serve.core.flows.embed import Embedded, EmbedFlow, EmbedRequest
from gpt2_serve.core.flows.hidden_states import HiddenStatesFlow, StatesRequest
from gpt2_serve.core.flows.registry import Registry
from gpt2_serve.errors import InvalidRequest, ModelNotFound, quote, served_name
from gpt2_serve.settings import Settings


class EmbedBody(Body):
    model: str | None = Field(
        None, description="The embedding model, or a GPT-2 for its hidden states. A name's last part will do."
    )
    inputs: Texts = Field(description="A text, or texts.")
    layer: int | None = Field(
        None, description="Of a GPT-2, numbered as transformers' `hidden_states`. The last by default."
    )
    pooling: Literal["pooler", "cls", "mean", "last", "none"] | None = Field(
        None,
        description="For the embedding model, `pooler`, `cls` or `mean`: by default, what the "
        "sentence-transformers files say, or else `pooler`. "
        "For a GPT-2, `mean` (the default), `last` or `none`.",
    )
    normalize: bool | None = Field(
        None, description="Scale to length 1. By default, what the same files say, or else false."
    )
    truncate: bool = Field(False, description="Cut a text that is too long, and do not refuse it.")
    truncation_direction: Literal["left", "right", "Left", "Right"] | None = Field(
        None, description="The side that `truncate` cuts off."
    )

    def gpt2_name(self, settings: Settings) -> str | None:
        """Returns the name of the GPT-2 that is to answer, or None for the embedding model."""
        if self.model is None:
            return None if self.layer is None else settings.names[0]
        embedder, gpt2s = settings.embedding_name, (*settings.names, *settings.models)
        # A name that could be either's is the embedding model's, unless that could not answer.
        if self.layer is None and self.pooling not in ("last", "none"):
            with suppress(ModelNotFound):
                served_name(self.model, [embedder])
                return None
        with suppress(ModelNotFound):
            return served_name(self.model, gpt2s)
        served_name(self.model, (embedder, *gpt2s))  # which refuses any name but the embedding model's
        return None

    def decode(self, settings: Settings) -> EmbedRequest:
        """Returns the request for the embedding model."""
        if self.model is not None:
            served_name(self.model, [settings.embedding_name])
        fix = f"needs a served GPT-2, and not the embedding model: set model to {quote(settings.names[0])}."
        if self.layer is not None:
            raise InvalidRequest(f"layer {fix}", "layer")
        if self.pooling in ("last", "none"):
            raise InvalidRequest(f'pooling "{self.pooling}" {fix}', "pooling")
        return EmbedRequest(
            self.inputs, "inputs", self.pooling, self.normalize, self.truncate, keep_end=self._keep_end
        )

    def decode_for_gpt2(self) -> StatesRequest:
        if self.pooling in ("pooler", "cls"):
            raise InvalidRequest(
                f'pooling "{self.pooling}" is for the embedding model. '
                'A GPT-2 takes "mean", "last" or "none".',
                "pooling",
            )
        return StatesRequest(
            self.inputs,
            -1 if self.layer is None else self.layer,
            self.pooling or "mean",
            bool(self.normalize),
            self.truncate,
            bool(self._keep_end),
        )

    @property
    def _keep_end(self) -> bool | None:
        return None if self.truncation_direction is None else self.truncation_direction.lower() == "left"


async def answer_embed(
    body: EmbedBody, flow: EmbedFlow | HiddenStatesFlow, caller: Caller, first_index: int = 0
) -> Embedded[NDArray[np.float32]]:
    """Returns an array for each text: a vector, or with pooling "none", a row for each token.

    `flow` is that of the model which `body.gpt2_name` chooses. Errors count the texts from `first_index`.
    """
    if isinstance(flow, HiddenStatesFlow):
        return await flow.run(replace(body.decode_for_gpt2(), first_index=first_index), caller)
    request = replace(body.decode(flow.settings), first_index=first_index)
    cache, embeddings, fingerprint = await flow.run(request, caller)
    return Embedded(cache, [np.frombuffer(embedding.vector, "<f4") for embedding in embeddings], fingerprint)


EXAMPLES: dict[str, dict[str, Any]] = {
    "Two texts": {"inputs": ["A cat sat on the mat.", "A kitten lay on the rug."]},
    "The first token's state": {"inputs": "A cat sat on the mat.", "pooling": "cls", "normalize": False},
    "GPT-2's hidden states, for each token": {"inputs": "A cat sat.", "layer": -2, "pooling": "none"},
}


def embed_routes(models: Registry) -> APIRouter:
    router = APIRouter(tags=["Embeddings"], responses=ERRORS)
    reply = list[list[float]] | list[list[list[float]]]

    @router.post("/embed", openapi_extra=documented(EmbedBody, EXAMPLES), responses={200: {"model": reply}})
    async def embed(request: Request) -> Response:
        """Gives one vector for each text, in order, or one for each token. A model's first call loads it."""
        body = await read_body(request, EmbedBody, models.settings)
        name = body.gpt2_name(models.settings)
        flow = models.embed if name is None else models.resolve(name).hidden_states
        cache, arrays, fingerprint = await answer_embed(body, flow, caller_of(request))
        if body.pooling == "none":
            return with_fingerprint(MatricesReply(arrays, cache), fingerprint)
        vectors = (vector.tolist() for vector in arrays)
        return with_fingerprint(await long_json_reply(vectors, cache), fingerprint)

    return router

"""Runs queued requests as their routes would. The Jobs deployment has a runner for each class here."""

import asyncio
from contextlib import suppress
from dataclasses import replace
from typing import Any

import pydantic_core
from pydantic import model_validator

from gpt2_serve.api.body import check_fields, in_thread_if_large
from gpt2_serve.api.errors import encode_error
from gpt2_serve.api.openai.completions import start_completion
from gpt2_serve.api.openai.embeddings import EmbeddingsBody, answer_embeddings
from gpt2_serve.api.queue.model_keys import KIND, ModelFinder, digests_in
from gpt2_serve.api.replies import with_lists
from gpt2_serve.api.score import score_reply
from gpt2_serve.core.fields import validate_fields
from gpt2_serve.core.registry import Registry
from gpt2_serve.core.requests import ChatBody, CompletionBody, ScoreBody
from gpt2_serve.core.validation import EVERY_OPTION, CompletionRequest
from gpt2_serve.errors import InvalidRequest, ModelUnavailable, ServeError, Unavailable
from gpt2_serve.jobs.lines import parse_stored, reply_line
from gpt2_serve.jobs.records import Finished, NotServed, Work
from gpt2_serve.messages import Caller
from gpt2_serve.settings import Settings

EMBEDDING_REQUESTS = 64

QueuedBody = CompletionBody | ChatBody | EmbeddingsBody | ScoreBody
SHAPES: dict[str, type[QueuedBody]] = {
    "/v1/embeddings": EmbeddingsBody,
    "/v1/chat/completions": ChatBody,
    "/score": ScoreBody,
}


class QueuedCompletion(CompletionBody):
    @model_validator(mode="before")
    @classmethod
    def _one_length(cls, fields: Any) -> Any:
        """Version 1 of the database holds requests with both names, of which max_new_tokens counts."""
        if isinstance(fields, dict) and fields.get("max_new_tokens") is not None:
            return fields | {"max_tokens": fields["max_new_tokens"]}
        return fields


class StoredCompletion(QueuedCompletion):
    """What /add_prompt has stored. The checkpoint's defaults were settled when it was accepted."""

    skip_special_tokens: bool = True

    def decode(self) -> CompletionRequest:
        return replace(super().decode(), given=EVERY_OPTION)


class GeneratorExecutor:
    kind = KIND

    def __init__(self, models: Registry) -> None:
        self._settings = models.settings
        self._default = models.generator(models.default_name)
        self._finder = ModelFinder(models)

    async def batch_size(self, key: str) -> int:
        """A full batch, and as many again waiting to join it. That also makes the generator scale up."""
        for name, digest in digests_in(key).items():
            if not await self._finder.find(name, digest):
                raise self._finder.absence(name)
        settings = self._settings
        rows = (await self._default.info()).max_rows
        return settings.job_batch_size or rows + min(rows, settings.max_waiting_rows)

    async def answer(self, request: Work) -> Finished:
        body, caller = await _read(request, self._settings)
        assert not isinstance(body, EmbeddingsBody)
        flows, digest = await self._finder.for_request(request.model, body.model, not request.prompt_id)
        changed = Unavailable("The generator has changed.")  # as it may have, since the request was claimed
        if not flows:
            raise changed
        if (await flows.generator.info(background=True)).model_digest != digest:
            self._finder.forget(flows.name)
            raise changed
        if isinstance(body, ScoreBody):
            reply = await asyncio.to_thread(with_lists, score_reply(await flows.score.run(body, caller)))
        elif body.stream:
            raise InvalidRequest("stream is not supported in a batch.", "stream")
        else:
            reply = (await start_completion(body, flows, caller)).whole()
        return _finished(request, 200, reply)

    def failure(self, request: Work, error: ServeError) -> Finished:
        return _finished(request, error.status, encode_error(error))


class EmbedderExecutor:
    kind = "embedder:"

    def __init__(self, models: Registry) -> None:
        self._models = models
        self._by_source = self.kind + models.settings.embedding_model  # the key of work that 0.2.0 stored
        self._loaded_for: set[str] = set()

    async def key(self) -> str:
        """Returns the key for new work: the digest of the model's files."""
        return self.kind + (await self._models.embedder.load()).model_digest

    async def batch_size(self, key: str) -> int:
        # Work for a model that cannot be loaded is run, and so fails with the cause.
        with suppress(ModelUnavailable):
            # The last description may be of older files. But work that waits must not keep an embedder awake.
            if key not in self._loaded_for:
                await self._models.embedder.load()
                self._loaded_for.add(key)
            if not await self._serves(key):
                raise NotServed("The embedding model has changed")
        return self._models.settings.job_batch_size or EMBEDDING_REQUESTS

    async def answer(self, request: Work) -> Finished:
        body, caller = await _read(request, self._models.settings)
        assert isinstance(body, EmbeddingsBody)
        _, reply, fingerprint = await answer_embeddings(body, self._models, caller)
        if fingerprint != (await self._models.embedder.info()).fingerprint or not await self._serves(
            request.model
        ):
            raise Unavailable("The embedding model has changed.")
        return _finished(request, 200, reply)

    def failure(self, request: Work, error: ServeError) -> Finished:
        return _finished(request, error.status, encode_error(error))

    async def _serves(self, key: str) -> bool:
        return key == self._by_source or key == self.kind + (await self._models.embedder.info()).model_digest


async def _read(request: Work, settings: Settings) -> tuple[QueuedBody, Caller]:
    body = await in_thread_if_large(len(request.body), lambda: _body(request, settings))
    return body, Caller(
        request.owner, request.read_cache, request.write_cache, background=True, entropy=request.entropy
    )


def _body(request: Work, settings: Settings) -> QueuedBody:
    if request.prompt_id:  # it was checked when it was accepted
        return validate_fields(pydantic_core.from_json(request.body), StoredCompletion)
    line = parse_stored(request.body)
    return check_fields(line["body"], SHAPES.get(line["url"], QueuedCompletion), settings)


def _finished(request: Work, status: int, reply: object) -> Finished:
    result = pydantic_core.to_json(reply) if request.prompt_id else reply_line(request.body, status, reply)
    return Finished(status == 200, result)

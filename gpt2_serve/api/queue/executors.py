"""Runs queued requests as their routes would. The Jobs deployment has a runner for each model here."""

import asyncio
from dataclasses import replace
from typing import Any

import pydantic_core

from gpt2_serve.api.body import LARGE_BODY, validate_fields
from gpt2_serve.api.openai.chat_request import ChatBody
from gpt2_serve.api.openai.embeddings import EmbeddingsBody, answer_embeddings
from gpt2_serve.api.openai.reply import encode_error
from gpt2_serve.api.openai.request import CompletionBody
from gpt2_serve.api.openai.routes import start_completion
from gpt2_serve.api.queue.batch_file import Endpoint
from gpt2_serve.api.score import ScoreBody, answer_score
from gpt2_serve.errors import InvalidRequest, ServeError, Unavailable
from gpt2_serve.flows.caller import Caller
from gpt2_serve.flows.flows import Flows
from gpt2_serve.flows.validation import EVERY_OPTION, CompletionRequest
from gpt2_serve.jobs.lines import reply_line
from gpt2_serve.jobs.records import Finished, Work
from gpt2_serve.messages import ModelInfo

CPU_ROWS, GPU_ROWS = 64, 256  # that a generator runs at once
EMBEDDING_REQUESTS = 64


class StoredCompletion(CompletionBody):
    """What /add_prompt has stored. The checkpoint's defaults were settled when it was accepted."""

    skip_special_tokens: bool = True

    def decode(self) -> CompletionRequest:
        return replace(super().decode(), given=EVERY_OPTION)


class GeneratorModel:
    kind = "generator:"

    def __init__(self, flows: Flows) -> None:
        self._flows = flows

    @classmethod
    def name_of(cls, info: ModelInfo) -> str:
        """Not the fingerprint, since the next release, or another device, may finish the work."""
        return cls.kind + info.model_digest

    async def name(self) -> str:
        return self.name_of(await self._flows.generator.info())

    async def batch_size(self) -> int:
        """A full batch, and as many again waiting to join it. That also makes the generator scale up."""
        settings = self._flows.settings
        on_cpu = (await self._flows.generator.info()).device == "cpu"
        rows = settings.max_running_rows or (CPU_ROWS if on_cpu else GPU_ROWS)
        return settings.job_batch_size or rows + min(rows, settings.max_waiting_rows)

    async def answer(self, request: Work) -> Finished:
        reply = await _reply(request, self._flows)
        # The generator may have been replaced since the request was claimed.
        info = await self._flows.generator.info()
        if (self.name_of(info), info.fingerprint) != (request.model, reply["system_fingerprint"]):
            raise Unavailable("The generator has changed.")
        return _finished(request, 200, reply)

    def failure(self, request: Work, error: ServeError) -> Finished:
        return _finished(request, error.status, encode_error(error))


class EmbedderModel:
    kind = "embedder:"

    def __init__(self, flows: Flows) -> None:
        self._flows = flows

    async def name(self) -> str:
        return self.kind + self._flows.settings.embedding_model

    async def batch_size(self) -> int:
        return self._flows.settings.job_batch_size or EMBEDDING_REQUESTS

    async def answer(self, request: Work) -> Finished:
        return _finished(request, 200, await _reply(request, self._flows))

    def failure(self, request: Work, error: ServeError) -> Finished:
        return _finished(request, error.status, encode_error(error))


def model_for(endpoint: Endpoint, flows: Flows) -> GeneratorModel | EmbedderModel:
    return EmbedderModel(flows) if endpoint == "/v1/embeddings" else GeneratorModel(flows)


async def _reply(request: Work, flows: Flows) -> dict[str, Any]:
    body = _body(request) if len(request.body) < LARGE_BODY else await asyncio.to_thread(_body, request)
    caller = Caller(
        request.owner, request.read_cache, request.write_cache, background=True, entropy=request.entropy
    )
    if isinstance(body, EmbeddingsBody):
        return (await answer_embeddings(body, flows, caller))[1]
    if isinstance(body, ScoreBody):
        return (await answer_score(body, flows, caller))[1]
    if body.stream:
        raise InvalidRequest("stream is not supported in a batch.", "stream")
    return (await start_completion(body, flows, caller)).whole()


def _body(request: Work) -> CompletionBody | ChatBody | EmbeddingsBody | ScoreBody:
    stored = pydantic_core.from_json(request.body)  # it was checked as JSON when it was accepted
    if request.prompt_id:
        return validate_fields(stored, StoredCompletion)
    if stored["url"] == "/v1/embeddings":
        return validate_fields(stored["body"], EmbeddingsBody)
    if stored["url"] == "/v1/chat/completions":
        return validate_fields(stored["body"], ChatBody)
    if stored["url"] == "/score":
        return validate_fields(stored["body"], ScoreBody)
    return validate_fields(stored["body"], CompletionBody)


def _finished(request: Work, status: int, reply: object) -> Finished:
    result = pydantic_core.to_json(reply) if request.prompt_id else reply_line(request.body, status, reply)
    return Finished(status == 200, result)

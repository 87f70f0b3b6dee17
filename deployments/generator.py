"""The Generator deployment: the generator service, with `@serve.batch` grouping admissions.

The engine does the model's batching, step by step. `@serve.batch` only lets requests that arrive together
start in the same step.
"""

import logging
import os
from collections.abc import AsyncIterator
from contextlib import aclosing
from functools import partial
from typing import TYPE_CHECKING, Any

import ray
from more_itertools import constrained_batches
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from ray import serve

from gpt2_serve.cluster.autoscaling import BATCHES
from gpt2_serve.cluster.calls import forwarding, returning_errors
from gpt2_serve.cluster.metrics import GeneratorMetrics
from gpt2_serve.cluster.replica_models import GivenModels, ReplicaModels
from gpt2_serve.errors import ServeError, StartupError
from gpt2_serve.machine import heap
from gpt2_serve.messages import (
    Chunk,
    Generation,
    ModelStatus,
    Update,
)
from gpt2_serve.models.model_files import waiting_for_hub
from gpt2_serve.services.interface import GeneratorService
from gpt2_serve.settings import Settings

if TYPE_CHECKING:
    from gpt2_serve.services.generator.stream import Stream

logger = logging.getLogger("ray.serve")

MESSAGE_LOGPROBS = 2048  # pickling holds the event loop, so more go in several messages


class Batching(BaseModel):
    """The generator's `user_config`, beside any `models`."""

    model_config = ConfigDict(extra="forbid")

    max_batch_size: int = Field(default=32, ge=1)  # requests handed over together
    batch_wait_timeout_s: float = Field(default=0.002, ge=0, le=60)  # how long the first waits for others


def _num_logprobs(chunk: Chunk) -> int:
    return chunk.num_logprobs


@forwarding(GeneratorService)
class Generator:
    async def __init__(self, settings: Settings, given: GivenModels) -> None:  # type: ignore[misc]
        # The builder and the ingress import this module too, and must stay free of the engine.
        from gpt2_serve.services.generator import generator
        from gpt2_serve.services.generator.model_pool import ModelPool

        reserved = ray.get_runtime_context().get_assigned_resources()
        # Ray gives a replica one thread unless told otherwise. Beside a GPU, the engine counts the cores.
        if not settings.threads and not reserved.get("GPU") and reserved.get("CPU", 0) >= 1:
            settings = settings.model_copy(update={"threads": int(reserved["CPU"])})
        if reserved.get("GPU"):  # which ray_actor_options may have changed
            settings = settings.model_copy(update={"gpus_per_replica": min(reserved["GPU"], 1)})
        self._pool = pool = waiting_for_hub(lambda: ModelPool(settings))
        self._metrics = GeneratorMetrics(pool)
        self._models = ReplicaModels(settings, given)
        self._models.catalog.follow(pool.set_model, pool.remove_model)
        self._service = partial(
            generator.Generator, pool, batcher=self._run_batch, on_finished=self._metrics.finished
        )
        self._threads = settings.threads
        self._batching = Batching()
        info = pool.default.info
        logger.info(
            f"Serving {settings.model} on {info.device}, with {info.kernels} kernels in {info.precision}"
        )
        if reserved.get("GPU") and info.device == "cpu":
            logger.warning("Ray found a GPU that PyTorch cannot use: check its build, and the driver")
        for warning in info.warnings:
            logger.warning(warning)
        heap.freeze()

    async def reconfigure(self, user_config: dict[str, Any]) -> None:
        try:
            self._batching = batching = Batching.model_validate(
                {k: v for k, v in user_config.items() if k != "models"}
            )
        except ValidationError as error:
            first = error.errors()[0]
            raise StartupError(
                f"invalid user_config {'.'.join(map(str, first['loc']))}: {first['msg']}"
            ) from None
        self._run_batch.set_max_batch_size(batching.max_batch_size)  # type: ignore[attr-defined]
        self._run_batch.set_batch_wait_timeout_s(batching.batch_wait_timeout_s)  # type: ignore[attr-defined]
        self._models.reconfigure({"models": user_config.get("models")})

    async def service(self, model: str | None) -> GeneratorService:
        await self._models.catalog.look(model)
        return self._service(model)

    @serve.batch(**Batching().model_dump())
    async def _run_batch(self, streams: list["Stream"]) -> list["Stream"]:
        self._pool.thread.admit(streams)
        return streams

    async def stream(
        self, model: str | None, generation: Generation, incremental: bool = True
    ) -> AsyncIterator[Update | ServeError]:
        try:
            service = await self.service(model)
            async with aclosing(service.generate(generation, incremental)) as updates:
                async for update in updates:
                    for chunks in constrained_batches(
                        update.chunks, MESSAGE_LOGPROBS, get_len=_num_logprobs, strict=False
                    ):
                        yield Update(update.fingerprint, chunks, update.cached_tokens)
        except ServeError as error:
            yield error  # as `returning_errors` does

    async def complete(self, model: str | None, generation: Generation) -> Update | ServeError:
        (reply,) = [reply async for reply in self.stream(model, generation, incremental=False)]
        return reply

    @returning_errors
    async def ping(self) -> None:
        await self._service(None).ping()

    async def current_statuses(self) -> dict[str, ModelStatus]:
        """Looks first at the files of each model that has a version, so that no old fingerprint is shown."""
        await self._models.catalog.relist(self._pool.versions())
        return self._pool.statuses()

    async def stats(self) -> dict[str, Any]:
        return {
            **self._pool.stats(),
            "replica": serve.get_replica_context().replica_tag,
            "pid": os.getpid(),
            "threads": self._threads,
            "batching": self._batching.model_dump(),
        }

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return {BATCHES: self._pool.thread.batches()}

    async def check_health(self) -> None:
        try:
            self._pool.thread.check()
        except RuntimeError as failure:
            logger.error(str(failure))  # Serve names the cause only in the controller's log
            raise
        self._metrics.report()

"""Calls the generator, and knows whether it has a replica."""

import asyncio
import contextlib
import contextvars
import logging
import time
from collections.abc import AsyncGenerator, Coroutine
from typing import Any, TypeVar, cast

from gpt2_serve.cluster.calls import Handle, Method, calling
from gpt2_serve.cluster.ray_compat import application_details, uses_grpc
from gpt2_serve.errors import ServeError, Unavailable
from gpt2_serve.flows.single_flight import SingleFlight
from gpt2_serve.messages import Generation, ModelInfo, Scored, Scoring, Update
from gpt2_serve.settings import Settings

logger = logging.getLogger("ray.serve")

STATUS_DEADLINE_S = 5.0
STATUS_LIFETIME_S = 1.0
INFO_LIFETIME_S = 10.0

Reply = TypeVar("Reply", Update, Scored)


class GeneratorClient:
    def __init__(self, handle: Handle, settings: Settings) -> None:
        self._handle = handle
        self._settings = settings
        self._describe = Method(handle, "info", settings.work_timeout_s, settings.max_retries)
        self._complete = Method(handle, "complete", settings.work_timeout_s)
        self._score = Method(handle, "score", settings.work_timeout_s)
        self._ping = Method(handle, "ping", settings.call_timeout_s)
        self._stream = handle.options(method_name="stream", stream=True)
        self._info: ModelInfo | None = None
        self._info_until = 0.0
        self._refreshing: asyncio.Task[None] | None = None
        self._status_calls: SingleFlight[bool] = SingleFlight()
        self._ready_until = 0.0

    async def info(self) -> ModelInfo:
        """Describes the model. Only the first call waits: later it is refreshed in the background."""
        if self._info is None:
            self._info = await self._while_a_replica_runs(self._describe())
            self._info_until = time.monotonic() + INFO_LIFETIME_S
        elif time.monotonic() > self._info_until and (not self._refreshing or self._refreshing.done()):
            self._refreshing = asyncio.create_task(self._refresh(), context=contextvars.Context())
        return self._info

    async def is_ready(self) -> bool:
        return bool(await self._has_replica())

    async def generate(self, generation: Generation, incremental: bool) -> AsyncGenerator[Update, None]:
        if incremental:
            async with contextlib.aclosing(self._updates(generation, incremental)) as updates:
                async for update in updates:
                    yield update
        elif not generation.params.reports_logprobs and not uses_grpc(self._stream):
            yield self._checked(await self._while_a_replica_runs(self._complete(generation)))
        else:
            # Log-probabilities come in several messages, since one of that size would hold up both event
            # loops. And a stream of one message over gRPC costs half as much as an actor call.
            parts = [part async for part in self._updates(generation, incremental)]
            chunks = tuple(chunk for part in parts for chunk in part.chunks)
            yield Update(parts[0].fingerprint, chunks, parts[0].cached_tokens)

    async def score(self, scoring: Scoring) -> Scored:
        return self._checked(cast(Scored, await self._while_a_replica_runs(self._score(scoring))))

    async def ping(self) -> None:
        await self._ping()

    async def _updates(self, generation: Generation, incremental: bool) -> AsyncGenerator[Update, None]:
        async def next_reply() -> Any:
            async with calling(self._handle, self._settings.work_timeout_s):
                return await anext(replies, None)

        replies: Any = self._stream.remote(generation, incremental)
        try:
            reply = await self._while_a_replica_runs(next_reply())
            while reply is not None:
                yield self._checked(reply)
                reply = await next_reply()
        except BaseException:
            replies.cancel()
            raise

    async def _while_a_replica_runs(self, call: Coroutine[Any, Any, Any]) -> Any:
        """Work may take long, but the wait for a replica to exist may not."""
        task, patience = asyncio.create_task(call), self._settings.call_timeout_s
        try:
            while not (await asyncio.wait([task], timeout=patience))[0]:
                if await self._has_replica() is False:
                    raise Unavailable(f"No generator is running, after a wait of {patience:g} seconds.")
            return task.result()
        finally:
            task.cancel()

    async def _refresh(self) -> None:
        with contextlib.suppress(ServeError):
            if await self._has_replica():
                self._info = await self._describe()
        self._info_until = time.monotonic() + INFO_LIFETIME_S

    def _checked(self, reply: Reply | ServeError) -> Reply:
        if isinstance(reply, ServeError):
            raise reply
        if self._info and reply.fingerprint != self._info.fingerprint:
            self._info = None  # the generator has been replaced by one with another model
        self._info_until = time.monotonic() + INFO_LIFETIME_S
        return reply

    async def _has_replica(self) -> bool | None:
        """Asks Serve's controller, since a call would wake the generator. None if that does not answer."""
        if time.monotonic() < self._ready_until:
            return True
        try:
            async with asyncio.timeout(STATUS_DEADLINE_S):
                ready = await self._status_calls.run(None, lambda: asyncio.to_thread(self._ask_controller))
        except Exception as error:
            logger.warning(f"Serve's controller did not answer: {type(error).__name__}")
            return None
        self._ready_until = time.monotonic() + STATUS_LIFETIME_S * ready
        return ready

    def _ask_controller(self) -> bool:
        deployments = application_details()[self._handle.app_name]["deployments"]
        replicas = deployments[self._handle.deployment_name]["replicas"]
        return any(replica["state"] == "RUNNING" for replica in replicas)

"""Calls the generator for one model, and keeps track of the replicas that all models' clients share."""

import asyncio
import contextlib
import contextvars
import logging
import time
from collections.abc import AsyncGenerator, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar, cast

from gpt2_serve.cluster.calls import Handle, Method, calling
from gpt2_serve.cluster.ray_compat import applications, uses_grpc
from gpt2_serve.cluster.resume import Resumer
from gpt2_serve.errors import ModelChanged, Overloaded, ServeError, Unavailable
from gpt2_serve.messages import (
    Generation,
    ModelInfo,
    ModelStatus,
    ScoreQuery,
    States,
    StatesQuery,
    Update,
    WindowScores,
)
from gpt2_serve.models.catalog import Catalog, Listed
from gpt2_serve.sampling_params import Constraint
from gpt2_serve.services.single_flight import SingleFlight

INFO_LIFETIME_S = 10.0

Reply = TypeVar("Reply", Update, WindowScores, States)


logger = logging.getLogger("ray.serve")

CONTROLLER_DEADLINE_S = 0.5
PING_DEADLINE_S = 3.0
STATUS_LIFETIME_S = 1.0
MODELS_DEADLINE_S = 2.0
# A new controller has yet to hear from a recovering replica, and an updating one is taking a `user_config`.
SERVING = ("RUNNING", "RECOVERING", "UPDATING")


class GeneratorReplicas:
    """Has the calls that all models share, and knows how many replicas there are."""

    def __init__(self, handle: Handle, catalog: Catalog, on_resume: Callable[[], None]) -> None:
        self.handle, self._catalog = handle, catalog
        self.settings = settings = catalog.settings

        def method(name: str, retries: int = 0) -> Method:
            return Method(handle, name, settings.work_timeout_s, retries)

        self.info, self.describe = (method(name, settings.max_retries) for name in ("info", "describe"))
        self.complete, self.score, self.hidden_states = map(method, ("complete", "score", "hidden_states"))
        self.stream = handle.options(method_name="stream", stream=True)
        self._statuses = Method(handle, "current_statuses", MODELS_DEADLINE_S)
        self.ping = Method(handle, "ping", settings.call_timeout_s)
        self.resumer = Resumer(settings, self.ping, on_resume)
        self._pings: SingleFlight[None] = SingleFlight()
        self._thread = ThreadPoolExecutor(1, "ask-controller")  # the loop's own threads parse large bodies
        self._status_call: asyncio.Future[int | None] | None = None
        self._status_deadline = 0.0
        self._last_answer: int | None = None
        self._count, self._count_until = 0, 0.0

    async def statuses(self) -> dict[str, ModelStatus]:
        """Asks one replica. With none, no model is loaded; and if it does not answer, nothing is known."""
        try:
            async with asyncio.timeout(MODELS_DEADLINE_S):
                if not await self.count():
                    return dict.fromkeys(self._catalog.names, ModelStatus("not_loaded"))
                return cast(dict[str, ModelStatus], await self._statuses())
        except (ServeError, TimeoutError):
            return {}

    async def fail_if_no_replica(self, call: Coroutine[Any, Any, Any]) -> Any:
        """Work may take long, but the wait for a replica to exist may not."""
        task, patience = asyncio.create_task(call), self.settings.call_timeout_s
        try:
            while not (await asyncio.wait([task], timeout=patience))[0]:
                self._last_answer = None
                if not await self.count(patience) and not task.done():
                    raise Unavailable(f"No generator is running, after a wait of {patience:g} seconds.")
            return task.result()
        finally:
            self._last_answer = None  # the call may have woken it
            task.cancel()

    async def count(self, ping_s: float = PING_DEADLINE_S) -> int:
        """Asks Serve's controller, since a call would wake the generator. If that is silent, it calls."""
        if time.monotonic() < self._count_until:
            return self._count
        count = await self._controllers_answer()
        if count is None:
            asleep = self._last_answer == 0 and not self.settings.min_replicas
            count = max(self._count, 1) if not asleep and await self._answers_ping(ping_s) else 0
        self._count, self._count_until = count, time.monotonic() + (STATUS_LIFETIME_S if count else 0)
        return count

    async def _controllers_answer(self) -> int | None:
        """The call cannot be cancelled. So one is open at a time, and nobody waits for a late one."""
        if self._status_call is None or self._status_call.done():
            self._status_call = asyncio.get_running_loop().run_in_executor(self._thread, self._ask_controller)
            self._status_deadline = time.monotonic() + CONTROLLER_DEADLINE_S
        call = self._status_call
        await asyncio.wait([call], timeout=max(self._status_deadline - time.monotonic(), 0))
        return call.result() if call.done() else None

    def _ask_controller(self) -> int | None:
        try:
            deployments = applications()[self.handle.app_name].deployments
            states = deployments[self.handle.deployment_name].replica_states
        except Exception as error:
            logger.warning(f"Serve's controller did not answer: {type(error).__name__}: {error}")
            return None
        self._last_answer = sum(count for state, count in states.items() if state in SERVING)
        return self._last_answer

    async def _answers_ping(self, seconds: float) -> bool:
        try:
            async with asyncio.timeout(seconds):
                await self._pings.run(None, self.ping)
        except Overloaded:
            return True
        except (ServeError, TimeoutError):
            return False
        return True


class GeneratorClient:
    def __init__(self, replicas: GeneratorReplicas, model: str | None, listed: Listed | None = None) -> None:
        """`model` is None for the default one, whose name a new configuration may be changing."""
        self._replicas, self._model, self._resumer = replicas, model, replicas.resumer
        self._listed = listed
        self._info: ModelInfo | None = None
        self._asked_at = self._info_until = 0.0
        self.tokenizer_digest = ""  # of the last description
        self._refreshing: asyncio.Task[None] | None = None

    async def info(self, background: bool = False) -> ModelInfo:
        """Describes the model. Only the first call waits: later it is refreshed in the background."""
        if self._info is None or self._is_in_doubt():
            asked_at = time.monotonic()
            self._info = await self._replicas.fail_if_no_replica(self._replicas.info(self._model, background))
            self._asked_at, self._info_until = asked_at, time.monotonic() + INFO_LIFETIME_S
        elif time.monotonic() > self._info_until and (not self._refreshing or self._refreshing.done()):
            self._refreshing = asyncio.create_task(self._refresh(), context=contextvars.Context())
        self.tokenizer_digest = self._info.tokenizer_digest
        return self._info

    async def describe(self, constraint: Constraint | None = None, owner: str = "") -> ModelInfo:
        if self._info and not constraint and not self._is_in_doubt():
            return await self.info()
        call = self._replicas.describe(self._model, constraint, owner)
        info: ModelInfo = await self._replicas.fail_if_no_replica(call)
        if self._info and self._info.version != info.version:
            self._info = None
        self.tokenizer_digest = info.tokenizer_digest
        return info

    async def statuses(self) -> dict[str, ModelStatus]:
        return await self._replicas.statuses()

    async def num_replicas(self) -> int:
        return await self._replicas.count()

    def generate(self, generation: Generation, incremental: bool) -> AsyncGenerator[Update, None]:
        return self._resumer.generate(partial(self._generate_once, incremental=incremental), generation)

    async def score(self, scoring: ScoreQuery) -> WindowScores:
        return cast(
            WindowScores, await self._resumer.repeat(partial(self._reply, self._replicas.score), scoring)
        )

    async def hidden_states(self, query: StatesQuery) -> States:
        return cast(
            States, await self._resumer.repeat(partial(self._reply, self._replicas.hidden_states), query)
        )

    def _is_in_doubt(self) -> bool:
        return bool(self._listed and self._listed.outdates(self._asked_at))

    async def _generate_once(self, generation: Generation, incremental: bool) -> AsyncGenerator[Update, None]:
        if incremental:
            async with contextlib.aclosing(self._updates(generation, incremental)) as updates:
                async for update in updates:
                    yield update
        elif not generation.params.reports_logprobs and not uses_grpc(self._replicas.stream):
            yield await self._reply(self._replicas.complete, generation)
        else:
            # Log-probabilities come in several messages, since one of that size would hold up both event
            # loops. And a stream of one message over gRPC costs half as much as an actor call.
            parts = [part async for part in self._updates(generation, incremental)]
            chunks = tuple(chunk for part in parts for chunk in part.chunks)
            yield Update(parts[0].fingerprint, chunks, parts[0].cached_tokens)

    async def _updates(self, generation: Generation, incremental: bool) -> AsyncGenerator[Update, None]:
        async def next_reply() -> Any:
            async with calling(self._replicas.handle, self._replicas.settings.work_timeout_s):
                return await anext(replies, None)

        replies: Any = self._replicas.stream.remote(self._model, generation, incremental)
        try:
            reply = await self._replicas.fail_if_no_replica(next_reply())
            while reply is not None:
                yield self._checked(reply)
                reply = await next_reply()
        except BaseException:
            replies.cancel()
            raise

    async def _refresh(self) -> None:
        with contextlib.suppress(ServeError):
            if await self._replicas.count():
                self._info = await self._replicas.info(self._model, True)
        self._info_until = time.monotonic() + INFO_LIFETIME_S

    async def _reply(self, method: Method, work: object) -> Any:
        try:
            return self._checked(await self._replicas.fail_if_no_replica(method(self._model, work)))
        except ModelChanged:
            self._info = None
            raise

    def _checked(self, reply: Reply | ServeError) -> Reply:
        if isinstance(reply, ModelChanged):
            self._info = None
        if isinstance(reply, ServeError):
            raise reply
        if self._info and reply.fingerprint != self._info.fingerprint:
            self._info = None  # the generator has been replaced by one with another model
        self._info_until = time.monotonic() + INFO_LIFETIME_S
        return reply

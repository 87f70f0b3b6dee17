"""Knows how many replicas the generator has, and how its models stand. The models' clients share it."""

import asyncio
import logging
import time
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

from gpt2_serve.cluster.calls import Handle, Method
from gpt2_serve.cluster.ray_compat import application_details
from gpt2_serve.errors import Overloaded, ServeError, Unavailable
from gpt2_serve.messages import ModelStatus
from gpt2_serve.services.single_flight import SingleFlight
from gpt2_serve.settings import Settings

logger = logging.getLogger("ray.serve")

CONTROLLER_DEADLINE_S = 0.5
PING_DEADLINE_S = 3.0
STATUS_LIFETIME_S = 1.0
MODELS_DEADLINE_S = 2.0
SERVING = ("RUNNING", "RECOVERING")  # a new controller has yet to hear from a recovering replica


class GeneratorReplicas:
    def __init__(self, handle: Handle, settings: Settings) -> None:
        self.handle = handle
        self.settings = settings
        self._statuses = Method(handle, "statuses", MODELS_DEADLINE_S)
        self._ping = Method(handle, "ping", settings.call_timeout_s)
        self._pings: SingleFlight[None] = SingleFlight()
        self._thread = ThreadPoolExecutor(1, "ask-controller")  # the loop's own threads parse large bodies
        self._question: asyncio.Future[int | None] | None = None
        self._answer_due = 0.0
        self._last_answer: int | None = None
        self._count, self._count_until = 0, 0.0

    async def statuses(self) -> dict[str, ModelStatus]:
        """Asks one replica. With none, no model is loaded; and if it does not answer, nothing is known."""
        try:
            async with asyncio.timeout(MODELS_DEADLINE_S):
                if not await self.count():
                    return dict.fromkeys(self.settings.model_names, ModelStatus("not_loaded"))
                return cast(dict[str, ModelStatus], await self._statuses())
        except (ServeError, TimeoutError):
            return {}

    async def while_one_runs(self, call: Coroutine[Any, Any, Any]) -> Any:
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
        """The question cannot be cancelled. So one is open at a time, and nobody waits for a late one."""
        if self._question is None or self._question.done():
            self._question = asyncio.get_running_loop().run_in_executor(self._thread, self._ask_controller)
            self._answer_due = time.monotonic() + CONTROLLER_DEADLINE_S
        question = self._question
        await asyncio.wait([question], timeout=max(self._answer_due - time.monotonic(), 0))
        return question.result() if question.done() else None

    def _ask_controller(self) -> int | None:
        try:
            deployments = application_details()[self.handle.app_name]["deployments"]
            replicas = deployments[self.handle.deployment_name]["replicas"]
        except Exception as error:
            logger.warning(f"Serve's controller did not answer: {type(error).__name__}: {error}")
            return None
        self._last_answer = sum(replica["state"] in SERVING for replica in replicas)
        return self._last_answer

    async def _answers_ping(self, seconds: float) -> bool:
        try:
            async with asyncio.timeout(seconds):
                await self._pings.run(None, self._ping)
        except Overloaded:
            return True
        except (ServeError, TimeoutError):
            return False
        return True

"""Drains the queue for one kind of model: claims requests, runs them, and records how each ended."""

import asyncio
import logging
import uuid
from collections.abc import Callable
from typing import Protocol

from gpt2_serve.errors import (
    InternalError,
    InvalidRequest,
    ModelUnavailable,
    Overloaded,
    ReplicaLost,
    ServeError,
    TimedOut,
    Unavailable,
)
from gpt2_serve.jobs.loops import log_unexpected, repeat
from gpt2_serve.jobs.records import Finished, NotServed, Outcome, Released, Work
from gpt2_serve.jobs.store import results, work
from gpt2_serve.jobs.store.database import Database

logger = logging.getLogger(__name__)

POLL_S = 1.0  # for work that another replica accepted, and for retries
RENEW_S = 2.0  # at most. It is also how soon work that was cancelled is stopped
BUSY_S = 1.0
FIRST_RETRY_S = 1.0
SIZING_S = 0.05  # past this, claims go on without that model
HELD_BYTES = 64 << 20


class Executor(Protocol):
    """What a runner's requests run on."""

    kind: str  # how the keys start that its work is stored under

    async def batch_size(self, key: str) -> int:
        """Returns how many of a key's requests to run at once, or raises NotServed."""

    async def answer(self, request: Work) -> Finished: ...

    def failure(self, request: Work, error: ServeError) -> Finished: ...


class Runner:
    def __init__(
        self,
        database: Database,
        model: Executor,
        on_settled: Callable[[list[Work]], None],
        unserved: dict[str, str],
    ) -> None:
        """It keeps in `unserved` why it cannot run a key's work."""
        self._database = database
        self._model = model
        self._settings = database.settings
        self._on_settled = on_settled
        self._id = uuid.uuid4().hex
        self._held: dict[int, Work] = {}  # each is running, or has an outcome that is not yet recorded
        self._running: dict[int, asyncio.Task[None]] = {}
        self._outcomes: dict[int, Outcome] = {}
        self._renew_s = min(RENEW_S, self._settings.job_lease_s / 4)
        self._renew_at = 0.0
        self._ended = asyncio.Event()
        self._keys: list[str] = []  # that have unfinished work
        self._keys_until = 0.0
        self._blocked: str | None = None  # the key whose next request waits for those that are held
        self._sizing: dict[str, asyncio.Task[int]] = {}
        self._unserved = unserved
        self.wake = asyncio.Event()

    @property
    def busy(self) -> bool:
        return bool(self._held)

    async def run(self) -> None:
        """Two loops, since a claim may wait for the model, and leases must be renewed meanwhile."""
        try:
            await asyncio.gather(
                repeat(self._claim, self.wake, POLL_S), repeat(self._settle, self._ended, self._renew_s)
            )
        finally:
            for sizing in self._sizing.values():
                sizing.cancel()
            for request_id, task in self._running.items():
                task.cancel()
                self._outcomes[request_id] = Released()
            self._running = {}

    async def hand_back(self) -> None:
        """After `run` is cancelled, so that another replica need not wait for the leases to lapse."""
        await self._settle()

    async def _claim(self) -> None:
        now = asyncio.get_running_loop().time()
        if not self._held or now > self._keys_until:
            waiting = await asyncio.to_thread(self._database.read, work.waiting_models)
            self._keys = [key for key in waiting if key.startswith(self._model.kind)]
            self._keys_until = now + POLL_S
        sizes = await self._batch_sizes()
        if len(sizes) > 1:  # together they must leave the generator room for live requests
            share = max(self._settings.max_waiting_rows // len(sizes), 1)
            sizes = {key: min(size, share) for key, size in sizes.items()}
        blocked, self._blocked = self._blocked, None
        for key in sorted(sizes, key=lambda key: key != blocked):
            held, attempts = self._held.values(), self._settings.job_attempts
            if any(work.is_last_attempt(request.failures, attempts) for request in held):
                return
            if (count := sizes[key] - sum(request.model == key for request in held)) <= 0:
                continue
            room = HELD_BYTES - sum(len(request.body) for request in held)
            claimed = await asyncio.to_thread(
                self._database.write, work.claim, self._id, key, list(self._held), count, room
            )
            if claimed is None:  # other keys would keep it waiting for as long as they had work
                self._blocked = key
                return
            for request in claimed:
                self._held[request.id] = request
                self._running[request.id] = asyncio.create_task(self._run_one(request))

    async def _batch_sizes(self) -> dict[str, int]:
        """Returns the sizes that are known by now. A model that must first load holds up no other."""
        if new := {
            key: asyncio.create_task(self._batch_size(key)) for key in self._keys if key not in self._sizing
        }:
            self._sizing |= new
            for slow in (await asyncio.wait(new.values(), timeout=SIZING_S))[1]:
                slow.add_done_callback(self._wake_if_served)
        return {
            key: self._sizing.pop(key).result() for key, task in list(self._sizing.items()) if task.done()
        }

    def _wake_if_served(self, sizing: asyncio.Task[int]) -> None:
        if not sizing.cancelled() and sizing.result():
            self.wake.set()

    async def _batch_size(self, key: str) -> int:
        try:
            size = await self._model.batch_size(key)
        except NotServed as cause:
            if key not in self._unserved:
                logger.warning(f"Queued requests are waiting for a server with another model: {key}")
            self._unserved[key] = str(cause)
            return 0
        except Exception as error:
            log_unexpected(error)
            return 0
        self._unserved.pop(key, None)
        return size

    async def _settle(self) -> None:
        now = asyncio.get_running_loop().time()
        outcomes = dict(self._outcomes)
        to_renew = list(self._running) if now >= self._renew_at else []
        if not outcomes and not to_renew:
            return
        lost = await asyncio.to_thread(self._database.write, results.settle, self._id, outcomes, to_renew)
        if to_renew:
            self._renew_at = now + self._renew_s / 2
        settled = []
        for request_id in (*outcomes, *lost):
            settled.append(self._held.pop(request_id))
            self._outcomes.pop(request_id, None)
            if task := self._running.pop(request_id, None):
                task.cancel()
        if settled:
            self.wake.set()
            self._on_settled(settled)

    async def _run_one(self, request: Work) -> None:
        try:
            outcome = await self._attempt(request)
        except (Exception, asyncio.CancelledError) as error:
            if request.id not in self._running:  # it was cancelled here, and not by the callee
                raise
            log_unexpected(error)
            outcome = self._after_failure(request, InternalError())
        if self._running.pop(request.id, None):
            self._outcomes[request.id] = outcome
            self._ended.set()

    async def _attempt(self, request: Work) -> Outcome:
        if request.failures >= self._settings.job_attempts:
            return self._give_up(request, ReplicaLost("The replica that was running it died."))
        try:
            return await self._model.answer(request)
        except InvalidRequest as error:
            return self._model.failure(request, error)
        except (ReplicaLost, TimedOut, ModelUnavailable) as error:
            return self._after_failure(request, error)
        except (Overloaded, Unavailable):
            await asyncio.sleep(BUSY_S)  # in its slot, or the next request would only meet the same
            return Released()
        except ServeError as error:
            return self._after_failure(request, error)

    def _after_failure(self, request: Work, error: ServeError) -> Outcome:
        if request.failures + 1 >= self._settings.job_attempts:
            return self._give_up(request, error)
        return Released(failed=True, delay_s=FIRST_RETRY_S * 2 ** min(request.failures, 6))

    def _give_up(self, request: Work, cause: ServeError) -> Finished:
        attempts = self._settings.job_attempts
        logger.warning(f"A queued request failed {attempts} times, the last with {cause.code}")
        error = ServeError(f"The request failed {attempts} times. The last time: {cause.message}")
        error.status, error.code = cause.status, cause.code
        return self._model.failure(request, error)

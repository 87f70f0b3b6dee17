"""Decides which models are in memory, within a budget. It belongs to one event loop.

A model loads at its first request, on another thread. If it does not fit, the least recently used idle models
leave. The request must not wait for ever behind models that are always busy: after a while, the one that has
been loaded the longest is drained. That one goes on with the requests that it has. Its new ones wait for a
later turn, but for small ones beside a much larger one.

If that takes long, and its weights can be swapped out, it is paused: it keeps its requests and their KV
cache, and waits for room like any other.
"""

import asyncio
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple, Protocol

from gpt2_serve.errors import ModelUnavailable, Overloaded, StartupError, TimedOut
from gpt2_serve.machine.shortage import cause_of
from gpt2_serve.messages import ModelState

logger = logging.getLogger("ray.serve")

PATIENCE_S = 1.0  # a request waits this long for a model to fall idle, before one is drained
QUEUED_PATIENCE_S = 30.0
TURN_PER_LOAD = 2  # a model is not drained within this many times as long as it took to load
# A model that is draining takes a request with up to this many tokens, if it has one so many times as large.
PASSING_TOKENS, PASSING_RATIO = 2048, 4
DRAIN_S = 0.5  # after this, a model is paused if it can be
MOST_PAUSED = 2  # beside the one that is to come back, since each keeps a KV cache
RETRY_AFTER_S = 5.0  # until then, a model that could not load fails its requests at once


class Opening(NamedTuple):
    size: int  # in bytes
    load: Callable[[], None]


class Use(NamedTuple):
    """A request, as far as it bears on its model's turn."""

    background: bool = False
    tokens: int = 0

    @property
    def patience_s(self) -> float:
        return QUEUED_PATIENCE_S if self.background else PATIENCE_S


class Wait(NamedTuple):
    use: Use
    patience_ends: float


class Loadable(Protocol):
    @property
    def can_pause(self) -> bool: ...

    def open(self) -> Opening:
        """Does all that needs no room, such as downloading. It may block, and so may the load."""

    def unload(self) -> None:
        """Frees the memory. It may block."""

    def pause(self) -> bool:
        """Frees the weights' memory, and holds the requests until the next load. False if it could not."""

    def set_draining(self, draining: bool) -> None: ...


class State(Enum):
    CLOSED = auto()
    OPENING = auto()
    OPEN = auto()  # it waits for room
    LOADING = auto()
    LOADED = auto()
    UNLOADING = auto()


@dataclass(eq=False)
class Tenant:
    name: str
    model: Loadable
    state: State = State.CLOSED
    opening: Opening | None = None
    size: int = 0
    users: list[Use] = field(default_factory=list)
    # Each waiting request. Its result is why the model failed, or None.
    waiters: dict[asyncio.Future[str | None], Wait] = field(default_factory=dict)
    draining_since: float | None = None
    paused_at: float | None = None
    used_at: float = 0
    turn_ends_at: float = 0
    failure: str | None = None  # of its last load
    failed_at: float = 0
    events: Counter[str] = field(default_factory=Counter)  # each "load", "eviction" and "failure"

    @property
    def held_bytes(self) -> int:
        return self.size if self.state in (State.LOADING, State.LOADED, State.UNLOADING) else 0

    @property
    def draining(self) -> bool:
        return self.draining_since is not None

    @property
    def is_wanted(self) -> bool:
        return bool(self.waiters or self.users)

    @property
    def patience_ends(self) -> float:
        paused = [self.paused_at + use.patience_s for use in self.users] if self.paused_at else []
        return min([wait.patience_ends for wait in self.waiters.values()] + paused)

    def takes(self, use: Use) -> bool:
        """Returns whether a new request may start. Each that passes is smaller, so a drain still ends."""
        if self.state is not State.LOADED or not self.draining:
            return self.state is State.LOADED
        largest = max((user.tokens for user in self.users), default=0)
        return not use.background and 0 < use.tokens <= min(largest // PASSING_RATIO, PASSING_TOKENS)

    @property
    def status(self) -> ModelState:
        if self.state is State.LOADED:
            return "loaded"
        if self.is_wanted or self.state in (State.OPENING, State.LOADING):
            return "loading"
        return "failed" if self.failure else "not_loaded"


class Residency:
    def __init__(self, tenants: list[Tenant], budget: int, max_waiting: int, timeout_s: float) -> None:
        self.tenants = {tenant.name: tenant for tenant in tenants}
        self._budget, self._max_waiting, self._timeout_s = budget, max_waiting, timeout_s
        self._waiting: Counter[object] = Counter()  # live and queued requests apart: in all, and by model
        self._timer: asyncio.TimerHandle | None = None

    async def acquire(self, name: str, background: bool = False, tokens: int = 0) -> None:
        """Returns once the model is loaded, for a request of so many tokens. `release` takes the same."""
        tenant, now, use = self.tenants[name], time.monotonic(), Use(background, tokens)
        if tenant.takes(use):
            tenant.users.append(use)
            return
        if tenant.failure and now < tenant.failed_at + RETRY_AFTER_S:
            raise ModelUnavailable(tenant.failure, "model")
        kind, own = background, (background, name)
        # Past the limit, a model may still have its share of it, so that another's crowd does it no harm.
        if min(self._waiting[kind], self._waiting[own] * len(self.tenants)) >= self._max_waiting:
            raise Overloaded(
                f"The server is busy: {self._waiting[kind]} requests are waiting for their models to load. "
                "Try again shortly."
            )
        waiter: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()
        tenant.waiters[waiter] = Wait(use, now + use.patience_s)
        self._waiting.update((kind, own))
        try:
            self._plan()
            async with asyncio.timeout(self._timeout_s):
                failure = await waiter
        except (asyncio.CancelledError, TimeoutError) as error:
            tenant.waiters.pop(waiter, None)
            if waiter.done() and not waiter.cancelled() and not waiter.result():  # it was let in just then
                tenant.users.remove(use)
            self._plan()
            if isinstance(error, TimeoutError):
                raise TimedOut(
                    f"The model {name} was not loaded within {self._timeout_s:g} seconds: "
                    "its files are slow to come, or the other models are in use."
                ) from None
            raise
        finally:
            self._waiting.subtract((kind, own))
        if failure:
            raise ModelUnavailable(failure, "model")

    def release(self, name: str, background: bool = False, tokens: int = 0) -> None:
        tenant = self.tenants[name]
        tenant.users.remove(Use(background, tokens))
        tenant.used_at = time.monotonic()
        if not tenant.users and (self._waiting[False] or self._waiting[True] or self._paused()):
            self._plan()

    def _plan(self) -> None:
        """Starts whatever can start now. It runs after every change."""
        if self._timer:
            self._timer.cancel()
        tenants = self.tenants.values()
        for tenant in tenants:
            if tenant.state is State.OPEN and not tenant.is_wanted:
                tenant.state, tenant.opening = State.CLOSED, None
            if tenant.state is State.CLOSED and (tenant.waiters or (tenant.users and tenant.paused_at)):
                self._start(tenant, State.OPENING, self._open)
            elif tenant.state is State.CLOSED and tenant.paused_at:  # its requests have left
                self._start(tenant, State.UNLOADING, self._unload)

        drained: list[Tenant] = []
        for tenant in sorted((t for t in tenants if t.state is State.OPEN), key=lambda t: t.patience_ends):
            lacking = tenant.size + sum(other.held_bytes for other in tenants) - self._budget
            if lacking > 0:
                drained = self._make_room(lacking, tenant)
                break  # smaller ones do not pass it, or it might never fit
            self._start(tenant, State.LOADING, self._load)

        for tenant in tenants:
            if tenant.draining != (tenant in drained):
                tenant.draining_since = None if tenant.draining else time.monotonic()
                tenant.model.set_draining(tenant.draining)
            if tenant.state is State.LOADED and not tenant.draining:
                self._let_in(tenant)

    def _make_room(self, lacking: int, coming: Tenant) -> list[Tenant]:
        """Evicts idle models, if that frees enough. Or else it returns those that should be drained."""
        lacking -= sum(t.size for t in self.tenants.values() if t.state is State.UNLOADING)
        loaded = [tenant for tenant in self.tenants.values() if tenant.state is State.LOADED]
        idle = sorted((t for t in loaded if not t.users), key=lambda t: (not t.draining, t.used_at))
        if sum(tenant.size for tenant in idle) >= lacking:
            for tenant in _enough(idle, lacking):
                self._evict(tenant)
            return []
        chosen = _enough(sorted(loaded, key=lambda tenant: tenant.turn_ends_at), lacking)
        now, later = time.monotonic(), asyncio.get_running_loop().call_later
        if (wait_s := max([coming.patience_ends, *(tenant.turn_ends_at for tenant in chosen)]) - now) > 0:
            self._timer = later(wait_s, self._plan)
            return []
        busy = [tenant for tenant in chosen if tenant.users]
        paused = [tenant for tenant in self._paused() if tenant is not coming]
        if busy and len(busy + paused) <= MOST_PAUSED and all(tenant.model.can_pause for tenant in busy):
            if (wait_s := max(tenant.draining_since or now for tenant in busy) + DRAIN_S - now) > 0:
                self._timer = later(wait_s, self._plan)
            else:
                for tenant in chosen:
                    self._evict(tenant)
        return chosen

    def _evict(self, tenant: Tenant) -> None:
        tenant.events["eviction"] += 1
        tenant.paused_at = time.monotonic() if tenant.users else None
        self._start(tenant, State.UNLOADING, self._pause if tenant.users else self._unload)

    def _paused(self) -> list[Tenant]:
        return [tenant for tenant in self.tenants.values() if tenant.paused_at]

    def _let_in(self, tenant: Tenant, failure: str | None = None) -> None:
        waiters, tenant.waiters = tenant.waiters, {}
        for waiter, wait in waiters.items():
            if not waiter.cancelled():
                tenant.users += [] if failure else [wait.use]
                waiter.set_result(failure)

    def _start(self, tenant: Tenant, during: State, work: Callable[[Tenant], State]) -> None:
        """Does slow work on a thread that nothing waits for, since a download may never end."""

        def run() -> None:
            after, failure = State.CLOSED, None
            try:
                after = work(tenant)
            except Exception as error:
                expected = isinstance(error, StartupError)
                failure = f"The model {tenant.name} could not be loaded: {cause_of(error)}"
                if logger.hasHandlers():  # with no log, the caller would be told twice
                    logger.error(failure, exc_info=not expected)
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self._finish, tenant, after, failure)

        tenant.state, loop = during, asyncio.get_running_loop()
        threading.Thread(target=run, name="models", daemon=True).start()

    def _finish(self, tenant: Tenant, state: State, failure: str | None) -> None:
        has_loaded = tenant.state is State.LOADING
        tenant.state, tenant.failure = state, failure
        if failure or state is State.LOADED:
            tenant.paused_at = None
        if failure:
            tenant.opening, tenant.failed_at = None, time.monotonic()
            tenant.events["failure"] += 1
            self._let_in(tenant, failure)
        elif state is State.LOADED:
            tenant.events["load"] += has_loaded
            self._let_in(tenant)  # before another model can take its place
        self._plan()

    def _open(self, tenant: Tenant) -> State:
        tenant.opening = tenant.model.open()
        tenant.size = min(tenant.opening.size, self._budget)  # one that is larger has the memory to itself
        return State.OPEN

    def _load(self, tenant: Tenant) -> State:
        opening, tenant.opening, began = tenant.opening, None, time.monotonic()
        assert opening
        opening.load()
        tenant.used_at = now = time.monotonic()
        tenant.turn_ends_at = now + max(PATIENCE_S, TURN_PER_LOAD * (now - began))
        return State.LOADED

    def _unload(self, tenant: Tenant) -> State:
        tenant.paused_at = None
        tenant.model.unload()
        return State.CLOSED

    def _pause(self, tenant: Tenant) -> State:
        return State.CLOSED if tenant.model.pause() else State.LOADED


def _enough(tenants: list[Tenant], lacking: int) -> list[Tenant]:
    """Returns the first of the tenants, as many as hold that many bytes."""
    chosen = []
    for tenant in tenants:
        if lacking > 0:
            chosen.append(tenant)
            lacking -= tenant.size
    return chosen

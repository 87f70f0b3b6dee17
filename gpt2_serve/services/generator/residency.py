"""Decides which models are in memory, within a budget. It belongs to one event loop.

A model loads at its first request, on another thread. If it does not fit, the least recently used idle models
leave. The request must not wait for ever behind models that are always busy: after a while, the one that has
been loaded the longest is drained. That one goes on with the requests that it has. Its new ones wait for a
later turn, but for small ones beside a much larger one.

If that takes long, and its weights can be swapped out, it is paused: it keeps its requests and their KV
cache, and waits for room like any other.

The models' drafts have only what the weights leave of the budget, and are freed before any model is.
"""

import asyncio
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple, Protocol

from gpt2_serve.errors import ModelUnavailable, Overloaded, StartupError, TimedOut
from gpt2_serve.machine.shortage import cause_of
from gpt2_serve.messages import ModelState

logger = logging.getLogger("ray.serve")

IDLE_WAIT_S = 1.0  # a request waits this long for a model to fall idle, before one is drained
QUEUED_IDLE_WAIT_S = 30.0
TURN_PER_LOAD = 2  # a model is not drained within this many times as long as it took to load
# A model that is draining takes a request with up to this many tokens, if it has one so many times as large.
PASSING_TOKENS, PASSING_RATIO = 2048, 4
EVICTION_DRAIN_S = 0.5  # after this, a model is paused if it can be
MOST_PAUSED = 2  # beside the one that is to come back, since each keeps a KV cache
RETRY_AFTER_S = 5.0  # until then, a model that could not load fails its requests at once


class PendingLoad(NamedTuple):
    """A model that is ready to load, once there is room."""

    size: int  # in bytes
    load: Callable[[], None]


class Use(NamedTuple):
    """A request, as far as it bears on its model's turn."""

    background: bool = False
    tokens: int = 0

    @property
    def idle_wait_s(self) -> float:
        return QUEUED_IDLE_WAIT_S if self.background else IDLE_WAIT_S


class Wait(NamedTuple):
    use: Use
    idle_wait_ends: float


class Loader(Protocol):
    """Moves models in and out of memory, by name."""

    def prepare(self, name: str) -> PendingLoad:
        """Does all that needs no room, such as downloading. It may block, and so may the load."""

    def unload(self, name: str) -> None:
        """Frees the memory. It may block."""

    def can_pause(self, name: str) -> bool: ...

    def pause(self, name: str) -> bool:
        """Frees the weights' memory, and holds the requests until the next load. False if it could not."""

    def set_draining(self, name: str, draining: bool) -> None: ...

    def fit_drafts(self, idle_s: dict[str, float], held_bytes: int) -> None:
        """Gives what the weights leave to the drafts of these loaded models, and frees all others."""


class State(Enum):
    CLOSED = auto()
    OPENING = auto()
    OPEN = auto()  # it waits for room
    LOADING = auto()
    LOADED = auto()
    UNLOADING = auto()


@dataclass(eq=False)
class Slot:
    """One model's state in the budget, with the requests that use it or wait for it."""

    name: str
    state: State = State.CLOSED
    pending: PendingLoad | None = None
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
    def idle_wait_ends(self) -> float:
        paused = [self.paused_at + use.idle_wait_s for use in self.users] if self.paused_at else []
        return min([wait.idle_wait_ends for wait in self.waiters.values()] + paused)

    def takes(self, use: Use) -> bool:
        """Returns whether a new request may start. During a drain only smaller ones do, so it still ends."""
        if self.state is not State.LOADED:
            return False
        if not self.draining:
            return True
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
    def __init__(
        self, loader: Loader, names: Iterable[str], budget: int, max_waiting: int, timeout_s: float
    ) -> None:
        self._loader = loader
        self.slots = {name: Slot(name) for name in names}
        self._budget, self._max_waiting, self._timeout_s = budget, max_waiting, timeout_s
        self._waiting: Counter[object] = Counter()  # live and queued requests apart: in all, and by model
        self._timer: asyncio.TimerHandle | None = None

    def note_loaded(self, name: str, size: int) -> None:
        """Counts a model that was loaded before any request."""
        slot = self.slots[name]
        slot.state, slot.size = State.LOADED, min(size, self._budget)
        slot.events["load"] += 1
        self._fit_drafts()

    async def acquire(self, name: str, background: bool = False, tokens: int = 0) -> None:
        """Returns once the model is loaded, for a request of so many tokens. `release` takes the same."""
        slot, now, use = self.slots[name], time.monotonic(), Use(background, tokens)
        if slot.takes(use):
            slot.users.append(use)
            return
        if slot.failure and now < slot.failed_at + RETRY_AFTER_S:
            raise ModelUnavailable(slot.failure, "model")
        kind, own = background, (background, name)
        # Past the limit, a model may still have its share of it, so a busy one cannot lock out the rest.
        if min(self._waiting[kind], self._waiting[own] * len(self.slots)) >= self._max_waiting:
            raise Overloaded(
                f"The server is busy: {self._waiting[kind]} requests are waiting for their models to load. "
                "Try again shortly."
            )
        waiter: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()
        slot.waiters[waiter] = Wait(use, now + use.idle_wait_s)
        self._waiting.update((kind, own))
        try:
            self._plan()
            async with asyncio.timeout(self._timeout_s):
                failure = await waiter
        except (asyncio.CancelledError, TimeoutError) as error:
            slot.waiters.pop(waiter, None)
            if waiter.done() and not waiter.cancelled() and not waiter.result():  # it was let in just then
                slot.users.remove(use)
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
        slot = self.slots[name]
        slot.users.remove(Use(background, tokens))
        slot.used_at = time.monotonic()
        if not slot.users and len(self.slots) > 1:
            self._fit_drafts()
        if not slot.users and (self._waiting[False] or self._waiting[True] or self._paused()):
            self._plan()

    def _plan(self) -> None:
        """Starts whatever can start now. It runs after every change."""
        if self._timer:
            self._timer.cancel()
        slots = self.slots.values()
        for slot in slots:
            if slot.state is State.OPEN and not slot.is_wanted:
                slot.state, slot.pending = State.CLOSED, None
            if slot.state is State.CLOSED and (slot.waiters or (slot.users and slot.paused_at)):
                self._start(slot, State.OPENING, self._open)
            elif slot.state is State.CLOSED and slot.paused_at:  # its requests have left
                self._start(slot, State.UNLOADING, self._unload)

        drained: list[Slot] = []
        for slot in sorted((s for s in slots if s.state is State.OPEN), key=lambda s: s.idle_wait_ends):
            lacking = slot.size + sum(other.held_bytes for other in slots) - self._budget
            if lacking > 0:
                drained = self._make_room(lacking, slot)
                break  # smaller ones do not pass it, or it might never fit
            self._start(slot, State.LOADING, self._load)

        for slot in slots:
            if slot.draining != (slot in drained):
                slot.draining_since = None if slot.draining else time.monotonic()
                self._loader.set_draining(slot.name, slot.draining)
            if slot.state is State.LOADED and not slot.draining:
                self._let_in(slot)

    def _make_room(self, lacking: int, coming: Slot) -> list[Slot]:
        """Evicts idle models, if that frees enough. Or else it returns those that should be drained."""
        lacking -= sum(s.size for s in self.slots.values() if s.state is State.UNLOADING)
        loaded = [slot for slot in self.slots.values() if slot.state is State.LOADED]
        idle = sorted((s for s in loaded if not s.users), key=lambda s: (not s.draining, s.used_at))
        if sum(slot.size for slot in idle) >= lacking:
            for slot in _enough(idle, lacking):
                self._evict(slot)
            return []
        chosen = _enough(sorted(loaded, key=lambda slot: slot.turn_ends_at), lacking)
        now, later = time.monotonic(), asyncio.get_running_loop().call_later
        if (wait_s := max([coming.idle_wait_ends, *(slot.turn_ends_at for slot in chosen)]) - now) > 0:
            self._timer = later(wait_s, self._plan)
            return []
        busy = [slot for slot in chosen if slot.users]
        paused = [slot for slot in self._paused() if slot is not coming]
        if (
            busy
            and len(busy + paused) <= MOST_PAUSED
            and all(self._loader.can_pause(slot.name) for slot in busy)
        ):
            if (wait_s := max(slot.draining_since or now for slot in busy) + EVICTION_DRAIN_S - now) > 0:
                self._timer = later(wait_s, self._plan)
            else:
                for slot in chosen:
                    self._evict(slot)
        return chosen

    def _evict(self, slot: Slot) -> None:
        slot.events["eviction"] += 1
        slot.paused_at = time.monotonic() if slot.users else None
        self._start(slot, State.UNLOADING, self._pause if slot.users else self._unload)

    def _fit_drafts(self) -> None:
        now, slots = time.monotonic(), self.slots.values()
        idle_s = {s.name: 0 if s.users else now - s.used_at for s in slots if s.state is State.LOADED}
        self._loader.fit_drafts(idle_s, sum(slot.held_bytes for slot in slots))

    def _paused(self) -> list[Slot]:
        return [slot for slot in self.slots.values() if slot.paused_at]

    def _let_in(self, slot: Slot, failure: str | None = None) -> None:
        waiters, slot.waiters = slot.waiters, {}
        for waiter, wait in waiters.items():
            if not waiter.cancelled():
                if not failure:
                    slot.users.append(wait.use)
                waiter.set_result(failure)

    def _start(self, slot: Slot, during: State, work: Callable[[Slot], State]) -> None:
        """Does slow work on a thread that nothing waits for, since a download may never end."""

        def run() -> None:
            after, failure = State.CLOSED, None
            try:
                after = work(slot)
            except Exception as error:
                expected = isinstance(error, StartupError)
                failure = f"The model {slot.name} could not be loaded: {cause_of(error)}"
                if logger.hasHandlers():  # with no log, the caller would be told twice
                    logger.error(failure, exc_info=not expected)
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self._finish, slot, after, failure)

        slot.state, loop = during, asyncio.get_running_loop()
        self._fit_drafts()
        threading.Thread(target=run, name="models", daemon=True).start()

    def _finish(self, slot: Slot, state: State, failure: str | None) -> None:
        has_loaded = slot.state is State.LOADING
        slot.state, slot.failure = state, failure
        self._fit_drafts()
        if failure or state is State.LOADED:
            slot.paused_at = None
        if failure:
            slot.pending, slot.failed_at = None, time.monotonic()
            slot.events["failure"] += 1
            self._let_in(slot, failure)
        elif state is State.LOADED:
            if has_loaded:  # and has not just failed to pause
                slot.events["load"] += 1
            self._let_in(slot)  # before another model can take its place
        self._plan()

    def _open(self, slot: Slot) -> State:
        slot.pending = self._loader.prepare(slot.name)
        slot.size = min(slot.pending.size, self._budget)  # one that is larger has the memory to itself
        return State.OPEN

    def _load(self, slot: Slot) -> State:
        pending, slot.pending, began = slot.pending, None, time.monotonic()
        assert pending
        pending.load()
        slot.used_at = now = time.monotonic()
        slot.turn_ends_at = now + max(IDLE_WAIT_S, TURN_PER_LOAD * (now - began))
        return State.LOADED

    def _unload(self, slot: Slot) -> State:
        slot.paused_at = None
        self._loader.unload(slot.name)
        return State.CLOSED

    def _pause(self, slot: Slot) -> State:
        return State.CLOSED if self._loader.pause(slot.name) else State.LOADED


def _enough(slots: list[Slot], lacking: int) -> list[Slot]:
    """Returns the first of the models, as many as hold that many bytes."""
    chosen = []
    for slot in slots:
        if lacking > 0:
            chosen.append(slot)
            lacking -= slot.size
    return chosen

"""Decides which models are in memory, within a budget. It belongs to one event loop.

A model loads at its first request, on another thread. If it does not fit, the least recently used idle models
leave. The request must not wait for ever behind models that are always busy: after a while, the one that has
been loaded the longest is drained. That one goes on with the requests that it has. Its new ones wait for a
later turn, but for small ones beside a much larger one.

If that takes long, and its weights can be swapped out, it is paused: it keeps its requests and their KV
cache, and waits for room like any other.

A model here is a whole one, with the adapters that requests are using. Idle adapters and the models' drafts
have only what those leave of the budget, and are freed before any model is.
"""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from typing import NamedTuple, Protocol

from gpt2_serve.services.generator.background import in_background

IDLE_WAIT_S = 1.0  # a request waits this long for a model to fall idle, before one is drained
QUEUED_IDLE_WAIT_S = 30.0
TURN_PER_LOAD = 2  # a model is not drained within this many times as long as it took to load
# A model that is draining takes a request with up to this many tokens, if it has one so many times as large.
PASSING_TOKENS, PASSING_RATIO = 2048, 4
EVICTION_DRAIN_S = 0.5  # after this, a model is paused if it can be
MOST_PAUSED = 2  # beside the one that is to come back, since each keeps a KV cache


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


class Resident(Protocol):
    """A model that moves in and out of memory. The four methods that move it may block."""

    def load(self) -> None: ...

    def unload(self) -> None: ...

    def close(self) -> None:
        """Frees all that it has, for good."""

    def can_pause(self) -> bool: ...

    def pause(self) -> bool:
        """Frees the weights' memory, and holds the requests until the next load. False if it could not."""

    def set_draining(self, draining: bool) -> None: ...

    def count(self, event: str) -> None:
        """Hears of each "load" and "eviction"."""


class State(Enum):
    CLOSED = auto()
    LOADING = auto()
    LOADED = auto()
    UNLOADING = auto()


@dataclass(eq=False)
class Slot:
    """One model's state in the budget, with the requests that use it or wait for it."""

    model: Resident
    size: int  # of its weights, in bytes
    adapter_bytes: int = 0  # of those in use
    state: State = State.CLOSED
    users: list[Use] = field(default_factory=list)
    # Each waiting request. Its result is why the model failed, or None.
    waiters: dict[asyncio.Future[BaseException | None], Wait] = field(default_factory=dict)
    draining_since: float | None = None
    paused_at: float | None = None
    used_at: float = 0
    turn_ends_at: float = 0
    is_removed: bool = False

    @property
    def held_bytes(self) -> int:
        return 0 if self.state is State.CLOSED else self.size + self.adapter_bytes

    @property
    def draining(self) -> bool:
        return self.draining_since is not None

    @property
    def is_wanted(self) -> bool:
        return bool(self.waiters or self.users)

    @property
    def is_coming(self) -> bool:
        """Whether it must be loaded. A request may still have one whose load has since failed."""
        return bool(self.waiters or (self.users and self.paused_at))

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


class Residency:
    def __init__(self, budget: int, on_change: Callable[[], None]) -> None:
        """`on_change` hears when models come, go or fall idle, before any memory is taken for that."""
        self.budget, self.on_change = budget, on_change
        self.evictions = 0
        self._slots: list[Slot] = []  # those that are in memory, paused or wanted. No other costs any time
        self._timer: asyncio.TimerHandle | None = None

    @property
    def held_bytes(self) -> int:
        """Leaves out those that are on their way out of memory."""
        return sum(slot.held_bytes for slot in self._slots if slot.state is not State.UNLOADING)

    @property
    def loaded(self) -> list[Slot]:
        return [slot for slot in self._slots if slot.state is State.LOADED]

    def note_loaded(self, slot: Slot) -> None:
        """Counts a model that was loaded before any request."""
        slot.state = State.LOADED
        slot.model.count("load")
        self._slots.append(slot)
        self.on_change()

    async def acquire(self, slot: Slot, use: Use) -> None:
        """Returns once the model is loaded, or raises what its load did. `release` takes the same."""
        if slot.takes(use):
            slot.users.append(use)
            return
        waiter: asyncio.Future[BaseException | None] = asyncio.get_running_loop().create_future()
        slot.waiters[waiter] = Wait(use, time.monotonic() + use.idle_wait_s)
        try:
            self._plan(slot)
            failure = await waiter
        except asyncio.CancelledError:
            slot.waiters.pop(waiter, None)
            if waiter.done() and not waiter.cancelled() and not waiter.result():  # it was let in just then
                slot.users.remove(use)
            self._plan()
            raise
        if failure:
            raise failure

    def release(self, slot: Slot, use: Use) -> None:
        slot.users.remove(use)
        slot.used_at = time.monotonic()
        if not slot.users and (len(self._slots) > 1 or slot.paused_at or slot.waiters or slot.is_removed):
            self.on_change()
            self._plan()

    def keep(self, slot: Slot, seconds: float) -> None:
        """Keeps a model that the caller has acquired for a while longer."""
        slot.users.append(Use())
        asyncio.get_running_loop().call_later(seconds, self.release, slot, Use())

    def remove(self, slot: Slot) -> None:
        """Closes a model once no request has it."""
        slot.is_removed = True
        self._plan(slot)

    def make_way(self, size: int) -> bool:
        """Returns whether so many more bytes fit. It evicts idle models for them, if that frees enough."""
        return self._evict_idle(self.held_bytes + size - self.budget)

    def _plan(self, changed: Slot | None = None) -> None:
        """Starts whatever can start now. It runs after every change."""
        if self._timer:
            self._timer.cancel()
        if changed and changed not in self._slots:
            self._slots.append(changed)
        for slot in self._slots:
            if slot.is_removed and not slot.is_wanted and slot.state in (State.CLOSED, State.LOADED):
                slot.is_removed, slot.paused_at = False, None
                self._start(slot, State.UNLOADING, slot.model.close)
            elif slot.state is State.CLOSED and slot.paused_at and not slot.is_wanted:  # its requests left
                slot.paused_at = None
                self._start(slot, State.UNLOADING, slot.model.unload)

        drained: list[Slot] = []
        coming = [s for s in self._slots if s.state is State.CLOSED and s.is_coming]
        for slot in sorted(coming, key=lambda s: s.idle_wait_ends):
            size = min(slot.size + slot.adapter_bytes, self.budget)  # a larger one has the memory to itself
            if size + sum(other.held_bytes for other in self._slots) > self.budget:
                drained = self._make_room(size + self.held_bytes - self.budget, slot)
                break  # smaller ones do not pass it, or it might never fit
            self._start(slot, State.LOADING, slot.model.load)

        for slot in self._slots:
            if slot.draining != (slot in drained):
                slot.draining_since = None if slot.draining else time.monotonic()
                slot.model.set_draining(slot.draining)
            if slot.state is State.LOADED and not slot.draining:
                self._let_in(slot)
        self._slots = [
            s
            for s in self._slots
            if s.state is not State.CLOSED or s.is_wanted or s.paused_at or s.is_removed
        ]

    def _evict_idle(self, lacking: int) -> bool:
        idle = sorted((s for s in self.loaded if not s.users), key=lambda s: (not s.draining, s.used_at))
        if sum(slot.held_bytes for slot in idle) < lacking:
            return False
        for slot in _enough(idle, lacking):
            self._evict(slot)
        return True

    def _make_room(self, lacking: int, coming: Slot) -> list[Slot]:
        """Evicts idle models, if that frees enough. Or else it returns those that should be drained."""
        if self._evict_idle(lacking):
            return []
        chosen = _enough(sorted(self.loaded, key=lambda slot: slot.turn_ends_at), lacking)
        now, later = time.monotonic(), asyncio.get_running_loop().call_later
        if (wait_s := max([coming.idle_wait_ends, *(slot.turn_ends_at for slot in chosen)]) - now) > 0:
            self._timer = later(wait_s, self._plan)
            return []
        busy = [slot for slot in chosen if slot.users]
        paused = [slot for slot in self._slots if slot.paused_at and slot is not coming]
        if busy and len(busy + paused) <= MOST_PAUSED and all(slot.model.can_pause() for slot in busy):
            if (wait_s := max(slot.draining_since or now for slot in busy) + EVICTION_DRAIN_S - now) > 0:
                self._timer = later(wait_s, self._plan)
            else:
                for slot in chosen:
                    self._evict(slot)
        return chosen

    def _evict(self, slot: Slot) -> None:
        slot.model.count("eviction")
        self.evictions += 1
        slot.paused_at = time.monotonic() if slot.users else None
        self._start(slot, State.UNLOADING, slot.model.pause if slot.users else slot.model.unload)

    def _let_in(self, slot: Slot, failure: BaseException | None = None) -> None:
        waiters, slot.waiters = slot.waiters, {}
        for waiter, wait in waiters.items():
            if not waiter.cancelled():
                if not failure:
                    slot.users.append(wait.use)
                waiter.set_result(failure)

    def _start(self, slot: Slot, during: State, work: Callable[[], bool | None]) -> None:
        slot.state = during
        self.on_change()
        in_background(work).add_done_callback(partial(self._finish, slot, time.monotonic()))

    def _finish(self, slot: Slot, began: float, work: asyncio.Future[bool | None]) -> None:
        now, was_loading = time.monotonic(), slot.state is State.LOADING
        failure = work.exception()
        is_loaded = not failure and (was_loading or work.result() is False)  # as when it could not pause
        slot.state = State.LOADED if is_loaded else State.CLOSED
        if is_loaded and was_loading:
            slot.model.count("load")
            slot.used_at, slot.turn_ends_at = now, now + max(IDLE_WAIT_S, TURN_PER_LOAD * (now - began))
        self.on_change()
        if is_loaded or failure:
            slot.paused_at = None
            self._let_in(slot, failure)  # before another model can take its place
        self._plan()


def _enough(slots: list[Slot], lacking: int) -> list[Slot]:
    """Returns the first of the models, as many as hold that many bytes."""
    chosen = []
    for slot in slots:
        if lacking > 0:
            chosen.append(slot)
            lacking -= slot.held_bytes
    return chosen

"""Owns the one thread that steps every model's engine, and lets requests join and leave between steps."""

import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable
from functools import partial
from typing import TYPE_CHECKING

from gpt2_serve.engine.engine import Engine
from gpt2_serve.engine.sequence import Priority
from gpt2_serve.errors import LimitExceeded, Overloaded, ReplicaBroken, ReplicaLost
from gpt2_serve.machine import heap
from gpt2_serve.services.generator.stream import Delivery, FlushClock, Stream

QUEUED_COST = 16  # what a second of queued work counts as, beside more urgent work
LARGE_COST = 8  # what a second of large requests counts as, beside a newcomer

if TYPE_CHECKING:  # it needs pydantic, and `scripts/check-gpu` runs this without
    from gpt2_serve.settings import Settings

logger = logging.getLogger(__name__)

RELEASE_MEMORY_AFTER_S = 10
MAKE_DRAFT_AFTER_S = 0.05  # of idleness, in which the last result is delivered


class Turns:
    """Decides which of several models' engines takes the next step.

    Each has an equal share of the time, so a model with long steps does not crowd out one with short ones. An
    engine with only queued work has a small share while another has more urgent work. An engine with only
    large requests gives way to another's newcomer, as it would to its own.
    """

    def __init__(self) -> None:
        self.busy: tuple[Engine, ...] = ()  # any thread may read it
        self._spent: dict[Engine, float] = {}  # seconds, since all were last idle
        self._cost = 1

    def join(self, engine: Engine) -> None:
        """Gives turns to an engine that has new work. It earns no credit for its idle time."""
        if engine not in self.busy:
            least = min((self._spent[other] for other in self.busy), default=0.0)
            self._spent[engine] = max(self._spent.get(engine, 0.0), least)
            self.busy += (engine,)

    def next(self) -> Engine:
        """Returns the engine that has had the least time, and tells it whether to keep its step short."""
        engine, yields, self._cost = self.busy[0], False, 1
        if len(self.busy) > 1:
            engine = min(self.busy, key=self._spent.__getitem__)
            yields = any(e.scheduler.urgency < engine.scheduler.urgency and not e.is_held for e in self.busy)
            if yields and engine.scheduler.urgency is Priority.QUEUED:
                self._cost = QUEUED_COST
            elif engine.scheduler.is_all_large() and any(e.scheduler.has_newcomer() for e in self.busy):
                yields, self._cost = True, LARGE_COST
        engine.scheduler.yields = yields
        engine.may_wait = all(other.is_held for other in self.busy if other is not engine)
        return engine

    def charge(self, engine: Engine, seconds: float) -> None:
        """Records the step that `next` gave out. An engine that is now idle leaves."""
        if engine.is_held:  # so that another goes next
            self._spent[engine] = max(self._spent[other] for other in self.busy)
        self._spent[engine] += seconds * self._cost
        if engine.idle:
            self.leave(engine)

    def leave(self, engine: Engine) -> None:
        self.busy = tuple(other for other in self.busy if other is not engine)
        if not self.busy:
            self._spent.clear()

    def forget(self, engine: Engine) -> None:
        self._spent.pop(engine, None)


class EngineThread:
    """The public methods belong to one event loop. All that an engine holds is changed on this thread."""

    def __init__(self, settings: "Settings", clock: FlushClock | None) -> None:
        """With no clock, streams get every step's text."""
        self._settings = settings
        self._open: set[Stream] = set()
        self._may_wait: set[Stream] = set()  # the open streams that may still have waiting sequences
        # For each kind of stream, an upper bound on its waiting rows and tokens.
        self._most_waiting: dict[Hashable, tuple[int, int]] = {}
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._step_began: float | None = None
        self.step_rows: deque[int] = deque(maxlen=10_000)  # the sizes of steps, for metrics to take
        self.failure: str | None = None
        self._delivery = Delivery(clock)
        self._turns = Turns()
        self._paused: set[Engine] = set()
        self._idle_since: dict[Engine, float] = {}  # for engines that have yet to release memory
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def admit(self, streams: list[Stream]) -> None:
        """Hands requests to the engine together, so that they share a step. Those with no room fail."""
        admitted = []
        for stream in streams:
            self._open.add(stream)  # before `failure` is read, so that a dying thread cannot miss it
            if self.failure:
                stream.fail(ReplicaBroken(self.failure))
            elif refusal := self._reserve_room(stream):
                self._open.remove(stream)
                stream.fail(refusal)
            else:
                admitted.append(stream)
        self._inbox.put(partial(self._add, admitted))
        for stream in admitted:
            for engine in self._turns.busy:
                engine.interrupt_for(stream.priority)

    def waiting(self, kind: Hashable = None) -> tuple[int, int]:
        """The rows that have not started, and the tokens that they may come to hold."""
        rows = tokens = 0
        for stream in [stream for stream in self._may_wait if kind in (None, stream.kind)]:
            more_rows, more_tokens = stream.waiting()
            rows, tokens = rows + more_rows, tokens + more_tokens
            if not more_rows:
                self._may_wait.remove(stream)
        return rows, tokens

    def batches(self) -> float:
        """The work that is running or waiting, in full batches."""
        return sum(stream.batch_share() for stream in self._open)

    def close(self, stream: Stream) -> None:
        """Frees, at the next step, whatever the request still holds."""
        self._open.discard(stream)
        self._may_wait.discard(stream)
        if not stream.finished:
            self._inbox.put(partial(self._delivery.cancel, stream))

    def check(self) -> None:
        """Raises if the engine has stopped or is stuck.

        Its requests then fail so that they resume on another replica. A request that caused it is refused.
        """
        began, limit = self._step_began, self._settings.stuck_after_s
        if not self.failure and began and time.monotonic() - began > limit:
            for stream in [s for s in self._open if any(each.sequence.holds_engine for each in s.outputs)]:
                self._open.remove(stream)
                stream.fail(LimitExceeded(f"This request held up the model for over {limit:g} seconds."))
            self.fail(f"The engine is stuck: a step has taken over {limit:g} seconds.")
        if self.failure:
            raise RuntimeError(self.failure)

    def release(self, engine: Engine) -> None:
        """Returns once the thread has let go of an engine with no open stream. Any thread may call it."""

        def let_go() -> None:
            self._resume(engine)
            while engine in self._turns.busy:  # it takes a step to notice that a sequence was cancelled
                self._step(engine)
            self._turns.forget(engine)
            self._idle_since.pop(engine, None)

        self._between_steps(let_go)

    def pause(self, engine: Engine) -> None:
        """Returns once an engine takes no more steps. Its requests wait. Any thread may call it."""

        def hold() -> None:
            self._paused.add(engine)
            self._turns.leave(engine)

        self._between_steps(hold)

    def resume(self, engine: Engine) -> None:
        """Lets a paused or released engine take steps again. Any thread may call it."""
        self._inbox.put(partial(self._resume, engine))

    def wake(self) -> None:
        """Has an idle thread look again for drafts to make. Any thread may call it."""
        self._inbox.put(lambda: None)

    def abandon(self, engine: Engine, reason: str) -> None:
        """Ends the requests of a paused engine that cannot go on. Any thread may call it."""
        for stream in [stream for stream in list(self._open) if stream.engine is engine]:
            stream.fail(ReplicaLost(reason))
        self._inbox.put(partial(self._paused.discard, engine))

    def fail(self, reason: str) -> None:
        """Ends every request, and fails the health check. Any thread may call it."""
        self.failure = reason
        for stream in list(self._open):
            stream.fail(ReplicaLost(reason))

    def stop(self) -> None:
        """Returns once the current step has ended."""
        self._inbox.put(None)
        self._thread.join()

    def _between_steps(self, task: Callable[[], None]) -> None:
        done = threading.Event()
        self._inbox.put(task)
        self._inbox.put(done.set)
        while self._thread.is_alive() and not done.wait(0.1):
            pass

    def _resume(self, engine: Engine) -> None:
        self._paused.discard(engine)
        if not engine.idle:
            self._turns.join(engine)
        else:
            self._idle_since.setdefault(engine, time.monotonic())

    def _reserve_room(self, stream: Stream) -> Overloaded | None:
        """Counts a request as waiting, or returns its refusal. Only near a limit are the others recounted."""
        max_rows, max_tokens = self._settings.max_waiting_rows, self._settings.max_waiting_tokens
        more_rows, more_tokens = stream.waiting()
        rows, tokens = self._most_waiting.get(stream.kind, (0, 0))
        if rows + more_rows > max_rows or tokens + more_tokens > max_tokens:
            rows, tokens = self._most_waiting[stream.kind] = self.waiting(stream.kind)
            full = rows and (rows + more_rows > max_rows or tokens + more_tokens > max_tokens)
            # A request is not refused when all the waiting work belongs to other models.
            rivals = (other for other in self._may_wait if other.kind == stream.kind)
            if full and not stream.accepted and any(other.engine is stream.engine for other in rivals):
                return Overloaded(
                    f"The server is busy: {rows} rows with {tokens} tokens are waiting, and the limits "
                    f"are {max_rows} and {max_tokens}. Try again shortly."
                )
        self._most_waiting[stream.kind] = rows + more_rows, tokens + more_tokens
        self._may_wait.add(stream)
        return None

    def _run(self) -> None:
        try:
            while True:
                for engine in self._turns.busy:
                    engine.forget_interruptions()  # before the inbox is read, so that none is lost
                while not self._turns.busy or not self._inbox.empty():
                    if not self._turns.busy:
                        self._delivery.send_all()
                    task = self._next_task()
                    if task is None:
                        return
                    task()
                self._step(self._turns.next())
                if self._idle_since:
                    self._release_memory(time.monotonic() - RELEASE_MEMORY_AFTER_S)
        except Exception as error:
            logger.exception("The engine stopped")
            self.fail(f"The engine stopped: {type(error).__name__}: {error}")

    def _step(self, engine: Engine) -> None:
        self._step_began = began = time.monotonic()
        stepped = engine.step()
        self._delivery.after_step(stepped)
        self._step_began, now = None, time.monotonic()
        self._turns.charge(engine, now - began)
        if engine not in self._turns.busy:
            self._idle_since[engine] = now
        if stepped:
            self.step_rows.append(len(stepped))

    def _release_memory(self, idle_since: float) -> None:
        """Shrinks the KV cache of each engine that has been idle from that time on."""
        for engine in [engine for engine, since in self._idle_since.items() if since <= idle_since]:
            del self._idle_since[engine]
            engine.release_memory()

    def _next_task(self) -> Callable[[], None] | None:
        """Waits for a task. Meanwhile it makes the drafts that have been missed, and then frees memory."""
        for engine in self._idle_since:
            if engine.self_draft and engine.self_draft.is_due:
                try:
                    return self._inbox.get(timeout=MAKE_DRAFT_AFTER_S)
                except queue.Empty:
                    engine.make_draft()
        try:
            return self._inbox.get(timeout=RELEASE_MEMORY_AFTER_S)
        except queue.Empty:
            self._release_memory(time.monotonic())
            heap.collect_if_frozen()
            heap.trim()
            return self._inbox.get()

    def _add(self, streams: list[Stream]) -> None:
        for stream in streams:
            stream.engine.add([output.sequence for output in stream.outputs])
            self._idle_since.pop(stream.engine, None)
            if stream.engine not in self._paused:
                self._turns.join(stream.engine)
        self._delivery.add(streams)

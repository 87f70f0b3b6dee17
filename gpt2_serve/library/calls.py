"""Follows an `LLM`'s calls: a swap of weights waits for them, and an async one can be cancelled."""

import asyncio
import sys
import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar

from tqdm import tqdm

from gpt2_serve.core.inputs import Inputs
from gpt2_serve.corpus.runner import run_batches
from gpt2_serve.errors import InvalidRequest

Item = TypeVar("Item")
Result = TypeVar("Result")

BAR_DELAY_S = 2.0  # quicker work shows no bar
STALL_S = 0.05  # how often a call that waits for a swap checks whether it is holding up the others
ASYNC_CALLS = 1024  # that run at once, each on a thread. Others wait for their turn

# The calls that the current code runs within.
_INSIDE: ContextVar[tuple["Calls", ...]] = ContextVar("inside", default=())
_CANCELLED: ContextVar[Future[None] | None] = ContextVar("cancelled", default=None)


class Calls:
    def __init__(self) -> None:
        self._changed, self._one_swap = threading.Condition(), threading.Lock()
        self._running = self._working = 0  # calls, and their batches
        self._is_shut = False
        self._threads = ThreadPoolExecutor(ASYNC_CALLS, "calls")

    @contextmanager
    def running(self) -> Iterator[None]:
        """Counts a call as in progress. It waits for a swap, unless it is made within another call."""
        with self._changed:
            while self._is_shut and self not in _INSIDE.get():
                # If the calls in progress have no work under way, they may be waiting for this one's result.
                if not self._changed.wait(STALL_S) and self._running and not self._working:
                    break
            self._running += 1
        token = _INSIDE.set((*_INSIDE.get(), self))
        try:
            yield
        finally:
            _INSIDE.reset(token)
            self._end()

    def prolong(self, work: Future[Any]) -> None:
        """Keeps the call that is running in progress until this work ends."""
        with self._changed:
            self._running += 1
        followed(work).add_done_callback(self._end)

    @contextmanager
    def swapping(self) -> Iterator[Callable[[], None]]:
        """Gives a function that returns once no call is in progress. New ones wait until the block ends."""
        if self in _INSIDE.get():
            raise InvalidRequest("load_weights waits for the calls in progress, so none of them can make it.")

        def drain() -> None:
            with self._changed:
                self._is_shut = True
                self._changed.wait_for(lambda: not self._running)

        with self._one_swap:
            try:
                yield drain
            finally:
                with self._changed:
                    self._is_shut = False
                    self._changed.notify_all()

    async def in_thread(self, call: Callable[[], Result]) -> Result:
        """Runs a blocking call. It needs nothing of the caller's loop, which may thus wait for a swap."""
        cancelled: Future[None] = Future()
        context = copy_context()
        context.run(_CANCELLED.set, cancelled)
        try:
            return await asyncio.wrap_future(self._threads.submit(context.run, call))
        except asyncio.CancelledError:
            cancelled.set_result(None)
            raise

    def close(self) -> None:
        self._threads.shutdown(wait=False)

    def count(self, work: Future[Any]) -> None:
        def change(by: int) -> None:
            with self._changed:
                self._working += by
                self._changed.notify_all()

        change(1)
        work.add_done_callback(lambda _: change(-1))

    def _end(self, _: object = None) -> None:
        with self._changed:
            self._running -= 1
            self._changed.notify_all()


def followed(work: Future[Result]) -> Future[Result]:
    """Counts some work toward the call that this thread runs. If that is async, it cancels the work too."""
    _INSIDE.get()[-1].count(work)
    if cancelled := _CANCELLED.get():
        alive = weakref.ref(work)  # a long call must not keep every batch's result
        cancelled.add_done_callback(lambda _: (found := alive()) and found.cancel())
    return work


class _Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # tqdm's monitor is a thread that would outlive the LLM


_Bar.set_lock(threading.RLock())  # tqdm's own lock would fix multiprocessing's start method


def in_batches(
    submit: Callable[[int, Sequence[Item]], Future[Result]],
    batches: Iterable[Sequence[Item]],
    in_flight: int,
    inputs: Inputs[Any],
    unit: str,
    progress: bool,
) -> Generator[Result, None, None]:
    """As `run_batches`, with a progress bar that counts the inputs."""
    hidden: Any = {} if progress and sys.stderr else {"disable": True}  # otherwise TQDM_DISABLE decides
    with _Bar(total=inputs.expected, unit=unit, delay=BAR_DELAY_S, miniters=0, smoothing=0, **hidden) as bar:
        yield from run_batches(lambda *batch: followed(submit(*batch)), batches, in_flight, bar.update)

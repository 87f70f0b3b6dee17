"""Runs any number of inputs through a flow, a few batches at a time, with a progress bar."""

import sys
import threading
from collections import deque
from collections.abc import Callable, Coroutine, Generator, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, NamedTuple, TypeVar

from tqdm import tqdm

from gpt2_serve.core.in_process.runtime import Runtime, result_of

Item = TypeVar("Item")
Result = TypeVar("Result")

BAR_DELAY_S = 2.0  # quicker work shows no bar
BAR_REFRESH_S = 0.5


class Progress(NamedTuple):
    total: int | None
    unit: str
    shown: bool


class _Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # tqdm's monitor is a thread that would outlive the LLM


_Bar.set_lock(threading.RLock())  # tqdm's own lock would fix multiprocessing's start method


def run_batches(
    runtime: Runtime,
    work: Callable[[int, tuple[Item, ...]], Coroutine[Any, Any, Result]],
    batches: Iterable[tuple[Item, ...]],
    in_flight: int,
    progress: Progress,
) -> Generator[Result, None, None]:
    """Yields each batch's result, in order. `work` takes the index of a batch's first input, and the batch.

    Inputs are read on the caller's thread, only as there is room for them. A batch that has ended makes room
    at once, so a slow one never leaves the engine idle. An error or Ctrl-C cancels all that are running.
    """
    unsent, first = iter(batches), 0
    running: dict[Future[Result], int] = {}  # with its number of inputs
    in_order: deque[Future[Result]] = deque()
    hidden: Any = {} if progress.shown and sys.stderr else {"disable": True}  # otherwise TQDM_DISABLE decides
    bar = _Bar(total=progress.total, unit=progress.unit, delay=BAR_DELAY_S, miniters=0, smoothing=0, **hidden)
    try:
        while True:
            while len(running) < in_flight and (batch := next(unsent, None)):
                running[future := runtime.submit(work, first, batch)] = len(batch)
                in_order.append(future)
                first += len(batch)
            if not running:
                return
            done = wait(running, BAR_REFRESH_S, FIRST_COMPLETED).done
            for future in [future for future in running if future in done or future.cancelled()]:
                result_of(future)  # raises the earliest failure
                bar.update(running.pop(future))
            bar.update(0)
            while in_order and in_order[0] not in running:
                yield in_order.popleft().result()
    finally:
        for future in running:
            future.cancel()
        bar.close()

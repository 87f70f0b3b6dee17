"""Runs any number of inputs, a few batches at a time, and gives their results in the input's order.

`LLM`, the command line and `gpt2_serve.data` all run their rows here. The work itself goes on elsewhere, in
an engine or a server: `submit` starts a batch, and returns its future.

Inputs are read on the caller's thread, only as there is room for them. A batch that ends makes room at once,
so a slow one never leaves the engine idle. An error, Ctrl-C or closing the iterator cancels the rest.
"""

import contextlib
import math
import queue
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from gpt2_serve.errors import GenerationFailed, InternalError, InvalidRequest, ServeError

Item = TypeVar("Item")
Result = TypeVar("Result")

REFUSALS = (InvalidRequest, GenerationFailed, InternalError)  # of one request. Another may well be answered
PROGRESS_INTERVAL_S = 0.5


def run_batches(
    submit: Callable[[int, Sequence[Item]], Future[Result]],
    batches: Iterable[Sequence[Item]],
    in_flight: int,
    progress: Callable[[int], object] = lambda _: None,
) -> Generator[Result, None, None]:
    """Yields each batch's result. `submit` takes the index of a batch's first input, and the batch.

    `progress` is told how many more inputs are done, and is called at least twice a second.
    """
    runner = _Runner(submit, lambda: in_flight, math.inf, None, progress)
    with contextlib.closing(runner.run(batches)) as finished:
        for (whole,) in finished:
            yield whole.result


def run_rows(
    submit: Callable[[Sequence[Item]], Future[Any]],
    batches: Iterable[Sequence[Item]],
    read: Callable[[Sequence[Item], Any], Iterable[Result]],
    refused: Callable[[Item, ServeError], Iterable[Result]],
    in_flight: Callable[[], int],
    backlog: float = math.inf,
) -> Generator[list[Result], None, None]:
    """Yields each batch's results, in such a way that a bad row fails alone.

    A request is refused whole, so a refused one is halved until the row at fault is alone. `refused` then
    gives that row's results, or raises to end the run. `read` gives those of a request that was answered.

    No more than `backlog` times `in_flight` batches are begun and not yet yielded, which bounds the memory.
    """
    runner = _Runner(lambda _, rows: submit(rows), in_flight, backlog, refused, lambda _: None)
    with contextlib.closing(runner.run(batches)) as finished:
        for requests in finished:
            yield [
                result
                for request in requests
                for result in (request.result if request.was_refused else read(request.items, request.result))
            ]


@dataclass
class _Request(Generic[Item]):
    """A batch, or a part of one that was refused."""

    first: int
    items: Sequence[Item]
    result: Any = None
    was_refused: bool = False


@dataclass
class _Batch(Generic[Item]):
    unfinished: int = 1  # of its requests
    finished: list[_Request[Item]] = field(default_factory=list)


class _Runner(Generic[Item]):
    def __init__(
        self,
        submit: Callable[[int, Sequence[Item]], Future[Any]],
        in_flight: Callable[[], int],
        backlog: float,
        refused: Callable[[Item, ServeError], Any] | None,
        progress: Callable[[int], object],
    ) -> None:
        self._submit, self._in_flight, self._backlog = submit, in_flight, backlog
        self._refused, self._progress = refused, progress
        self._begun: deque[_Batch[Item]] = deque()  # in order, until they are yielded
        self._unsent: deque[tuple[_Batch[Item], _Request[Item]]] = deque()
        self._running: dict[Future[Any], tuple[_Batch[Item], _Request[Item]]] = {}
        self._ended: queue.SimpleQueue[Future[Any]] = queue.SimpleQueue()
        self._num_read = 0

    def run(self, batches: Iterable[Sequence[Item]]) -> Generator[list[_Request[Item]], None, None]:
        """Yields the finished requests of each batch."""
        unread = iter(batches)
        try:
            self._fill(unread)
            while self._begun:
                try:
                    self._collect()
                    self._fill(unread)  # before the caller takes its time over the results
                except Exception:
                    yield from self._finished()  # so that the caller can keep them
                    raise
                yield from self._finished()
                self._fill(unread)
        finally:
            for future in self._running:
                future.cancel()

    def _fill(self, unread: Iterator[Sequence[Item]]) -> None:
        """Starts requests while there is room. The halves of a refused one go before any new batch."""
        while len(self._running) < (in_flight := self._in_flight()):
            if not self._unsent:
                if len(self._begun) >= self._backlog * in_flight or not (items := next(unread, None)):
                    return
                self._begun.append(_Batch())
                self._unsent.append((self._begun[-1], _Request(self._num_read, items)))
                self._num_read += len(items)
            batch, request = self._unsent.popleft()
            try:
                future = self._submit(request.first, request.items)
            except REFUSALS as refusal:
                self._halve(batch, request, refusal)
            else:
                self._running[future] = batch, request
                future.add_done_callback(self._ended.put)

    def _collect(self) -> None:
        """Waits a while for requests to end. Of several failures, it raises the earliest input's."""
        ended = []
        with contextlib.suppress(queue.Empty):
            ended.append(self._ended.get(block=bool(self._running), timeout=PROGRESS_INTERVAL_S))
            while True:
                ended.append(self._ended.get_nowait())
        for future in sorted(ended, key=lambda future: self._running[future][1].first):
            batch, request = self._running.pop(future)
            try:
                request.result = future.result()
            except REFUSALS as refusal:
                self._halve(batch, request, refusal)
            else:
                self._finish(batch, request)
        self._progress(0)

    def _halve(self, batch: _Batch[Item], request: _Request[Item], refusal: ServeError) -> None:
        if self._refused is None:
            raise refusal
        first, items = request.first, request.items
        if len(items) == 1:
            request.result, request.was_refused = self._refused(items[0], refusal), True
            self._finish(batch, request)
            return
        half = len(items) // 2
        batch.unfinished += 1
        self._unsent.appendleft((batch, _Request(first + half, items[half:])))
        self._unsent.appendleft((batch, _Request(first, items[:half])))

    def _finish(self, batch: _Batch[Item], request: _Request[Item]) -> None:
        batch.unfinished -= 1
        batch.finished.append(request)
        self._progress(len(request.items))

    def _finished(self) -> Iterator[list[_Request[Item]]]:
        while self._begun and not self._begun[0].unfinished:
            yield sorted(self._begun.popleft().finished, key=lambda request: request.first)

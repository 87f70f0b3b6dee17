"""The inside of an Embedder or a Pipeline: loads its model on demand, and shares it among requests.

A request is tokenized and checked whole, sorted by length, and then sent to the model in short turns, so
a large one cannot hold up a small one. Turns that wait together are one batch, and its rows of equal
length are one pass: no row is padded. This module imports no tensor library.
"""

import asyncio
import bisect
import itertools
import logging
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from gpt2_serve import heap
from gpt2_serve.errors import ModelUnavailable, Overloaded, ServeError, StartupError
from gpt2_serve.flows.checks import check_limit
from gpt2_serve.settings import Settings

logger = logging.getLogger("ray.serve")

TOKENIZER_TURN = 20_000  # characters: some twenty milliseconds of work
BACKLOG = 4  # requests of the largest size that one replica holds


@dataclass(frozen=True)
class Row:
    place: int  # in its request
    num_tokens: int
    content: Any  # what the model needs of it


Batcher = Callable[[list[Row]], Awaitable[list[Any]]]


class HostedModel(Protocol):
    turn_tokens: int  # of one request in a batch, and of one pass
    batches: bool  # whether rows may share a pass

    def run(self, rows: list[Row]) -> list[Any]:
        """The rows have one length."""

    def failure(self, row: Row, error: Exception) -> ServeError:
        """What to tell the caller whose row cannot be run."""


Model = TypeVar("Model", bound=HostedModel)
Item = TypeVar("Item")


class ModelRunner(Generic[Model]):
    def __init__(self, name: str, load: Callable[[], Model], settings: Settings) -> None:
        """`name` says which model this is, at the start of an error."""
        self._name = name
        self._load = load
        self._settings = settings
        self._loading: Future[Model] | None = None
        self._model_thread = ThreadPoolExecutor(1, "model")
        self._tokenizer_thread = ThreadPoolExecutor(1, "tokenizer")
        self._slow_lane = ThreadPoolExecutor(1, "long-texts")
        self._held_texts = self._held_characters = 0
        self.num_rows = self.num_passes = 0

    async def model(self) -> Model:
        """Callers share one attempt to load it. After a failure, the next call tries again."""
        if self._loading is None or (self._loading.done() and self._loading.exception()):
            self._loading = self._model_thread.submit(self._load_or_explain)
        if self._loading.done():
            return self._loading.result()
        return await asyncio.shield(asyncio.wrap_future(self._loading))

    def _load_or_explain(self) -> Model:
        try:
            return self._load()
        except Exception as error:  # transformers raises every kind
            expected = isinstance(error, StartupError)
            logger.error(f"{self._name} could not be loaded: {error}", exc_info=not expected)
            first_line = str(error).strip().partition("\n")[0]
            cause = first_line if expected else f"{type(error).__name__}: {first_line}"
            raise ModelUnavailable(f"{self._name} could not be loaded: {cause}") from None
        finally:
            heap.trim()

    async def prepare(self, sizes: dict[int, int], make_row: Callable[[int], Row], param: str) -> list[Row]:
        """Makes a row of each input, off the event loop. `sizes` has their characters, by place."""
        rows: list[Row] = []
        for places in _runs(list(sizes), sizes.__getitem__, TOKENIZER_TURN):
            # Megabytes take seconds, and a hundred times their size in memory.
            slow = sizes[places[0]] > TOKENIZER_TURN
            lane = self._slow_lane if slow else self._tokenizer_thread
            try:
                rows += await asyncio.wrap_future(lane.submit(list, map(make_row, places)))
            finally:
                if slow:
                    lane.submit(heap.trim)
        tokens = sum(row.num_tokens for row in rows)
        check_limit("The number of tokens to compute", tokens, self._settings.max_computed_tokens, param)
        return rows

    @contextmanager
    def holding(self, sizes: dict[int, int]) -> Iterator[None]:
        """Counts a request as waiting work, or refuses it. An idle replica takes any."""
        texts, characters = len(sizes), sum(sizes.values())
        if self._held_texts and (
            self._held_texts + texts > BACKLOG * self._settings.max_texts
            or self._held_characters + characters > BACKLOG * self._settings.max_body_bytes
        ):
            raise Overloaded(
                f"The server is busy: {self._held_texts} texts are waiting for this model. Try again shortly."
            )
        self._held_texts += texts
        self._held_characters += characters
        try:
            yield
        finally:
            self._held_texts -= texts
            self._held_characters -= characters

    async def in_turns(self, rows: list[Row], batcher: Batcher | None) -> list[Any]:
        """Gives the rows' results in their order. `batcher` takes a turn to `run_batch`."""
        results: dict[int, Any] = {}
        by_length = sorted(rows, key=_length)
        for turn in _runs(by_length, _length, (await self.model()).turn_tokens):
            found = await batcher(turn) if batcher else (await self.run_batch([turn]))[0]
            for row, result in zip(turn, found, strict=True):
                if isinstance(result, ServeError):
                    raise result
                results[row.place] = result
        return [results[row.place] for row in rows]

    async def run_batch(self, turns: list[list[Row]]) -> list[list[Any]]:
        """A row that fails has an error for its result: raising one would fail every caller."""
        model = await self.model()
        rows = [row for turn in turns for row in turn]
        results = iter(await asyncio.wrap_future(self._model_thread.submit(self._run_rows, model, rows)))
        return [[next(results) for _ in turn] for turn in turns]

    def close(self) -> None:
        """Ends the threads, and lets go of the model."""
        for executor in (self._model_thread, self._tokenizer_thread, self._slow_lane):
            executor.shutdown(cancel_futures=True)
        self._loading = None

    def _run_rows(self, model: Model, rows: list[Row]) -> list[Any]:
        by_length: dict[int, list[int]] = {}
        for index, row in enumerate(rows):
            by_length.setdefault(row.num_tokens, []).append(index)
        results: dict[int, Any] = {}
        for length, indices in by_length.items():
            size = max(model.turn_tokens // length, 1) if model.batches else 1
            for start in range(0, len(indices), size):
                part = indices[start : start + size]
                results |= zip(part, self._run_pass(model, [rows[i] for i in part]), strict=True)
        self.num_rows += len(rows)
        return [results[index] for index in range(len(rows))]

    def _run_pass(self, model: Model, rows: list[Row]) -> list[Any]:
        self.num_passes += 1
        try:
            return model.run(rows)
        except Exception as error:
            if len(rows) > 1:
                return [result for row in rows for result in self._run_pass(model, [row])]
            logger.warning(
                f"{self._name} failed on an input: {type(error).__name__}"
            )  # its text may quote it
            return [model.failure(rows[0], error)]


def _length(row: Row) -> int:
    return row.num_tokens


def _runs(items: Sequence[Item], size_of: Callable[[Item], int], limit: int) -> Iterator[list[Item]]:
    """Cuts `items` into runs of at most `limit` in all. A larger item is a run of its own."""
    totals, start = list(itertools.accumulate(map(size_of, items), initial=0)), 0
    while start < len(items):
        end = max(bisect.bisect_right(totals, totals[start] + limit) - 1, start + 1)
        yield list(items[start:end])
        start = end

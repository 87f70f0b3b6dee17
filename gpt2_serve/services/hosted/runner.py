"""Loads an Embedder's or a Pipeline's model on demand, and batches many requests' inputs for it.

A request is tokenized and checked whole, sorted by length, and then sent to the model in small chunks, so a
large request cannot hold up a small one. Chunks that wait together are one batch, and its inputs of equal
length share a forward pass. On a GPU so do those of similar length. This module imports no tensor library.
"""

import asyncio
import gc
import logging
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from more_itertools import constrained_batches

from gpt2_serve.errors import (
    ModelUnavailable,
    Overloaded,
    ReplicaBroken,
    ReplicaLost,
    ServeError,
    StartupError,
    check_setting,
    device_failed,
)
from gpt2_serve.machine import heap
from gpt2_serve.machine.shortage import cause_of
from gpt2_serve.settings import Settings

logger = logging.getLogger("ray.serve")

CHUNK_CHARACTERS = 20_000  # that are tokenized at a time: some twenty milliseconds of work
BACKLOG = 4  # requests of the largest size that one replica holds


@dataclass(frozen=True)
class TokenizedInput:
    index: int  # in its request
    num_tokens: int
    content: Any  # what the model needs of it


Batcher = Callable[[list[TokenizedInput]], Awaitable[list[Any]]]


class HostedModel(Protocol):
    chunk_tokens: int  # the most in one chunk, and in one forward pass
    can_batch: bool  # whether inputs may share a pass
    max_padding: int  # the most tokens of padding in a pass. With 0, its inputs have one length

    def run(self, inputs: list[TokenizedInput]) -> list[Any]:
        """Runs inputs in one forward pass."""

    def failure(self, item: TokenizedInput, error: Exception) -> ServeError:
        """Returns the error for the caller whose input cannot be run."""

    def close(self) -> None:
        """Ends the model's threads."""


Hosted = TypeVar("Hosted", bound=HostedModel)
T = TypeVar("T")


class ModelRunner(Generic[Hosted]):
    def __init__(self, name: str, load: Callable[[], Hosted], settings: Settings) -> None:
        """Loads nothing yet. `name` says which model this is, at the start of an error."""
        self._name = name
        self._load = load
        self._settings = settings
        self._loading: Future[str | None] | None = None
        self._model: Hosted | None = None
        self._model_thread = ThreadPoolExecutor(1, "model")
        self._tokenizer_thread = ThreadPoolExecutor(1, "tokenizer")
        self._long_text_thread = ThreadPoolExecutor(1, "long-texts")
        self._held_texts = self._held_characters = 0
        self.num_rows = self.num_passes = 0  # inputs, and the forward passes that they took
        self._failure: str | None = None  # why this process can no longer use its GPU

    def check(self) -> None:
        """Raises after a CUDA error, from which only a new process recovers."""
        if self._failure:
            raise RuntimeError(self._failure)

    async def model(self) -> Hosted:
        """Returns the model. Callers share one attempt to load it. After a failure, the next retries."""
        if self._failure:
            raise ReplicaBroken(self._failure)
        while self._model is None:
            if self._loading is None or self._loading.done():
                self._loading = self._model_thread.submit(self._load_or_explain)
            # Each caller gets an error of its own. One that the future kept would keep its catchers alive.
            if failure := await asyncio.shield(asyncio.wrap_future(self._loading)):
                raise ModelUnavailable(f"{self._name} could not be loaded: {failure}")
        return self._model

    def _load_or_explain(self) -> str | None:
        """Loads the model, or returns why it cannot."""
        try:
            self._model = self._model or self._load()
            heap.trim()
            return None
        except Exception as error:  # transformers raises every kind
            expected = isinstance(error, StartupError)
            if logger.hasHandlers():  # with no log, the caller would be told twice
                logger.error(f"{self._name} could not be loaded: {error}", exc_info=not expected)
            self._note_device_failure(error)
            cause = cause_of(error)
        _release_memory()  # outside the handler, whose traceback keeps a half-loaded model alive
        return cause

    async def each(self, sizes: dict[int, int], work: Callable[[int], T]) -> list[T]:
        """Does some work for each of a request's inputs, off the event loop. `sizes` has their characters."""
        results: list[T] = []
        for indices in constrained_batches(sizes, CHUNK_CHARACTERS, get_len=sizes.__getitem__, strict=False):
            # Megabytes take seconds, and a hundred times their size in memory.
            slow = sum(sizes[index] for index in indices) > CHUNK_CHARACTERS
            thread = self._long_text_thread if slow else self._tokenizer_thread
            try:
                results += await asyncio.wrap_future(thread.submit(list, map(work, indices)))
            finally:
                if slow:
                    thread.submit(heap.trim)
        return results

    async def tokenize(
        self, sizes: dict[int, int], tokenize_one: Callable[[int], TokenizedInput], param: str
    ) -> list[TokenizedInput]:
        """Tokenizes a request's inputs, and checks their total."""
        inputs = await self.each(sizes, tokenize_one)
        tokens = sum(map(_num_tokens, inputs))
        check_setting("The number of tokens to compute", tokens, self._settings, "max_computed_tokens", param)
        return inputs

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

    async def run_in_chunks(self, inputs: list[TokenizedInput], batcher: Batcher | None) -> list[Any]:
        """Returns the inputs' results in their order. `batcher` takes a chunk to `run_batch`."""
        results: dict[int, Any] = {}
        by_length, limit = sorted(inputs, key=_num_tokens), (await self.model()).chunk_tokens
        for chunk in map(list, constrained_batches(by_length, limit, get_len=_num_tokens, strict=False)):
            found = await batcher(chunk) if batcher else (await self.run_batch([chunk]))[0]
            for item, result in zip(chunk, found, strict=True):
                if isinstance(result, ServeError):
                    raise result
                results[item.index] = result
        return [results[item.index] for item in inputs]

    async def run_batch(self, chunks: list[list[TokenizedInput]]) -> list[list[Any]]:
        """Runs several requests' chunks. A failed input's result is its error: raising it would fail all."""
        model = await self.model()
        inputs = [item for chunk in chunks for item in chunk]
        results = iter(await asyncio.wrap_future(self._model_thread.submit(self._run_passes, model, inputs)))
        return [[next(results) for _ in chunk] for chunk in chunks]

    def close(self) -> None:
        """Ends the threads and frees the model, after any batch that has begun.

        A load that has begun cannot be stopped, and is not waited for. Its model is freed when it ends.
        """
        loading = self._loading is not None and not self._loading.done()
        for executor in (self._model_thread, self._tokenizer_thread, self._long_text_thread):
            executor.shutdown(wait=not loading, cancel_futures=True)
        if self._loading:
            self._loading.add_done_callback(lambda _: self._free_model())
            self._loading = None

    def _free_model(self) -> None:
        if self._model is not None:
            self._model.close()
            self._model = None
            _release_memory()

    def _run_passes(self, model: Hosted, inputs: list[TokenizedInput]) -> list[Any]:
        results: dict[int, Any] = {}
        for part in _passes(model, [item.num_tokens for item in inputs]):
            results |= zip(part, self._run_pass(model, [inputs[i] for i in part]), strict=True)
        self.num_rows += len(inputs)
        return [results[index] for index in range(len(inputs))]

    def _run_pass(self, model: Hosted, inputs: list[TokenizedInput]) -> list[Any]:
        """Runs one forward pass. If it fails, runs each input alone to find the one at fault."""
        if self._failure:
            return [ReplicaLost(self._failure) for _ in inputs]
        self.num_passes += 1
        try:
            return model.run(inputs)
        except Exception as error:
            self._note_device_failure(error)
            if len(inputs) == 1 and not self._failure:
                # Only the error's type is logged, since its text may quote the input.
                logger.warning(f"{self._name} failed on an input: {type(error).__name__}")
                return [model.failure(inputs[0], error)]
        # Outside the handler, whose traceback holds the memory that the pass may have run out of.
        return [result for item in inputs for result in self._run_pass(model, [item])]

    def _note_device_failure(self, error: Exception) -> None:
        if isinstance(error, RuntimeError) and device_failed(error):  # another kind may quote the input
            self._failure = f"{self._name} can no longer use its GPU: {_first_line(error)}"
            if logger.hasHandlers():
                logger.error(self._failure)


def _passes(model: HostedModel, lengths: list[int]) -> Iterator[list[int]]:
    """Yields the indices of each forward pass's inputs, shortest first."""
    part: list[int] = []
    tokens = 0
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        padded = (len(part) + 1) * lengths[index]
        padding = padded - tokens - lengths[index]
        if part and not (model.can_batch and padded <= model.chunk_tokens and padding <= model.max_padding):
            yield part
            part, tokens = [], 0
        part.append(index)
        tokens += lengths[index]
    if part:
        yield part


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def _num_tokens(item: TokenizedInput) -> int:
    return item.num_tokens


def _release_memory() -> None:
    gc.collect()  # the libraries' models are in reference cycles
    heap.trim()

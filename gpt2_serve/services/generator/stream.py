"""Carries one request's chunks from the engine's thread to the event loop, in few messages."""

import asyncio
import contextlib
import threading
import time
from collections.abc import AsyncIterator, Iterable
from typing import Protocol

from gpt2_serve.engine.sequence import Sequence
from gpt2_serve.errors import ServeError
from gpt2_serve.messages import Chunk, join_chunks

# A message between replicas costs as much as a tenth of a token, so later tokens travel together.
HOLD_S = 0.15


class Output(Protocol):
    """Turns one sequence's progress into chunks: a choice of a completion, or a scoring window."""

    sequence: Sequence

    def advance(self) -> list[Chunk]: ...


class Stream:
    """Made and read on the event loop. `push` and `fail` belong to the engine's thread."""

    def __init__(self, outputs: Iterable[Output], incremental: bool, accepted: bool = False) -> None:
        self.outputs = list(outputs)
        self.priority = self.outputs[0].sequence.priority
        self.accepted = accepted  # it continues work that has begun, so it is not refused for lack of room
        self.opened = time.monotonic()
        self.first_chunk_at: float | None = None
        self._incremental = incremental
        self._loop = asyncio.get_running_loop()
        self._arrived = asyncio.Event()
        self._ended = asyncio.Event()
        self._lock = threading.Lock()
        self._chunks: list[Chunk] = []
        self._unfinished = len(self.outputs)
        self._error: ServeError | None = None

    @property
    def cached_tokens(self) -> int:
        """A prompt's later choices reuse what its first computed, which is no earlier request's work."""
        return sum(output.sequence.num_reused for output in self.outputs if not output.sequence.choice)

    def push(self, chunk: Chunk) -> None:
        self.first_chunk_at = self.first_chunk_at or time.monotonic()
        with self._lock:
            self._chunks.append(chunk)
            self._unfinished -= chunk.finish_reason is not None
            if not self._unfinished:
                self._loop.call_soon_threadsafe(self._end)
            elif self._incremental and len(self._chunks) == 1:
                self._loop.call_soon_threadsafe(self._arrived.set)

    def fail(self, error: ServeError) -> None:
        self._error = error
        self._loop.call_soon_threadsafe(self._end)

    async def read(self, hold_s: float = HOLD_S) -> AsyncIterator[list[Chunk]]:
        """Gives the first text at once, then what has gathered each `hold_s`; or, if not incremental, all."""
        began = False
        while True:
            await self._arrived.wait()
            self._arrived.clear()
            if self._error:
                raise self._error
            with self._lock:
                chunks, self._chunks = self._chunks, []
                finished = not self._unfinished
            if chunks:
                yield join_chunks(chunks)
            if finished:
                return
            began = began or any(chunk.text for chunk in chunks)
            if began and hold_s:
                # All streams send on one tick, so their messages take a core from the engine only once.
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(hold_s - self._loop.time() % hold_s):
                        await self._ended.wait()

    def _end(self) -> None:
        self._arrived.set()
        self._ended.set()

"""Carries a request's chunks from the engine's thread to its caller on the event loop.

`Delivery` makes the chunks after each step, `FlushClock` says when to send them, and the request's `Stream`
holds them until they are read.
"""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Protocol

from gpt2_serve.engine.admission import is_small
from gpt2_serve.engine.engine import Engine
from gpt2_serve.engine.sequence import Sequence
from gpt2_serve.errors import GenerationFailed
from gpt2_serve.messages import Chunk, join_chunks

SECONDS_PER_MESSAGE = 0.002  # so all streams together get up to 500 messages a second
LONGEST_HOLD_S = 0.15
STEPS_ON_SHARED_CORES = 16  # between flushes, where messages and the model compete for the same cores
# Waking the event loop makes the two threads trade the GIL many times. So under load, first and last messages
# are briefly batched too.
WAKE_SECONDS_PER_SEQUENCE, LONGEST_WAKE_S = 25e-6, 0.006

logger = logging.getLogger(__name__)


class SequenceOutput(Protocol):
    """Turns one sequence's progress into chunks: a completion's choice, a scoring window or a pooled text."""

    sequence: Sequence
    reads_every_step: bool  # if not, `advance` need only be called before `take`

    def advance(self) -> bool:
        """Catches up with the sequence. Returns whether there is a chunk to take."""

    def take(self) -> Chunk: ...


class Stream:
    """Made and read on the event loop. Its outputs belong to the engine's thread, which sends it chunks."""

    def __init__(
        self, engine: Engine, outputs: Iterable[SequenceOutput], incremental: bool, accepted: bool = False
    ) -> None:
        self.engine = engine
        self.outputs = list(outputs)
        self.priority = self.outputs[0].sequence.priority
        # The limits on waiting work apply to each kind apart, so that no kind crowds out another.
        self.kind = self.priority, is_small([output.sequence for output in self.outputs])
        self.incremental = incremental
        self.accepted = accepted  # it continues work that has begun, so it is not refused for lack of room
        self.opened = time.monotonic()
        self.first_chunk_at: float | None = None
        self.finished = False  # every output has ended, and none with an error
        self.loop = asyncio.get_running_loop()
        self._arrived: asyncio.Future[None] = self.loop.create_future()
        self._chunks: list[Chunk] = []
        self._error: Exception | None = None

    @property
    def cached_tokens(self) -> int:
        """The prompt tokens from the prefix cache. Only first choices count: the others reuse their work."""
        return sum([output.sequence.num_reused for output in self.outputs if not output.sequence.choice])

    def waiting(self) -> tuple[int, int]:
        """Returns the rows that have not started, and the tokens that they may come to hold."""
        rows = tokens = 0
        for output in self.outputs:
            s = output.sequence
            if not s.blocks and not s.done and s.is_scheduled:
                rows, tokens = rows + s.num_rows, tokens + s.num_rows * s.max_length
        return rows, tokens

    def batch_share(self) -> float:
        """Returns the fraction of a step that its unfinished rows, or their uncomputed prompts, would fill.

        That is one step at most, since a call cannot be shared among generators.
        """
        rows = tokens = 0
        for output in self.outputs:
            s = output.sequence
            if not s.done and s.is_scheduled:
                rows, tokens = rows + s.num_rows, tokens + max(s.num_prompt - s.num_computed, 0)
        scheduler = self.engine.scheduler
        return min(max(rows / scheduler.max_rows, tokens / scheduler.max_step_tokens), 1)

    def receive(self, chunks: list[Chunk], finished: bool) -> None:
        self._chunks += chunks
        self.finished = finished
        self._wake()

    def fail(self, error: Exception) -> None:
        """Any thread may call it."""
        self._error = error
        with suppress(RuntimeError):  # the loop has closed, so nobody is reading
            self.loop.call_soon_threadsafe(self._wake)

    async def read(self) -> AsyncIterator[list[Chunk]]:
        """Yields whatever has arrived, as one chunk for each output."""
        finished = False
        while not finished:
            await self._arrived
            self._arrived = self.loop.create_future()
            if self._error:
                raise self._error
            chunks, self._chunks, finished = self._chunks, [], self.finished
            yield join_chunks(chunks) if len(chunks) > 1 else chunks

    def _wake(self) -> None:
        if not self._arrived.done():
            self._arrived.set_result(None)


class FlushClock:
    """Decides how often streams are sent their text: as often as the load allows.

    A message costs the generator, the ingress and the proxy most of a millisecond between them, however
    little it holds. All streams are flushed together, so that their messages disturb the engine only once.
    """

    def __init__(self, shares_cores: bool) -> None:
        self._least_steps = STEPS_ON_SHARED_CORES if shares_cores else 1
        self._woke_at = -math.inf
        self.restart(0.0)

    def restart(self, now: float) -> None:
        """Starts the hold again, as when the first stream begins."""
        self._flushed_at = self._stepped_at = now
        self._steps = 0

    def is_due(self, now: float, num_streams: int) -> bool:
        """Call it after each step. A flush falls after the step that ends nearest to its time."""
        slack, self._stepped_at = (now - self._stepped_at) / 2, now
        self._steps += 1
        hold_s = LONGEST_HOLD_S
        if self._steps >= self._least_steps:
            hold_s = min(num_streams * SECONDS_PER_MESSAGE, LONGEST_HOLD_S)
        if now + slack < self._flushed_at + hold_s:
            return False
        self._flushed_at, self._steps = max(self._flushed_at + hold_s, now - slack), 0
        return True

    def may_wake(self, now: float, num_sequences: int) -> bool:
        """Returns whether to hand over the messages that are ready. It is true if no sequence is left."""
        if now < self._woke_at + min(num_sequences * WAKE_SECONDS_PER_SEQUENCE, LONGEST_WAKE_S):
            return False
        self._woke_at = now
        return True


@dataclass(eq=False, slots=True)
class _Outbox:
    """The chunks that one request has yet to be sent."""

    stream: Stream
    unfinished: int
    unsent: list[Chunk] = field(default_factory=list)
    began: bool = False  # it has been sent some text


class Delivery:
    """Turns the engine's steps into messages for the event loop. It runs on the engine's thread.

    Most sequences cost nothing at most steps, because text is made only for a message: a request's first,
    each flush of a stream, and the last.
    """

    def __init__(self, clock: FlushClock | None) -> None:
        """With no clock, streams are flushed after every step."""
        self._clock = clock
        self._owners: dict[Sequence, tuple[_Outbox, SequenceOutput]] = {}
        self._watched: set[Sequence] = set()  # read after each step, even if they have not ended
        self._streaming: dict[Sequence, None] = {}  # read at each flush
        self._held: dict[_Outbox, None] = {}  # requests with chunks for the next flush
        self._ready: dict[_Outbox, None] = {}  # requests with chunks to send now

    def add(self, streams: list[Stream]) -> None:
        """Follows requests that the engine has been given. Some may have ended already."""
        for stream in streams:
            outbox = _Outbox(stream, len(stream.outputs))
            for output in stream.outputs:
                self._owners[output.sequence] = outbox, output
                self._watched.add(output.sequence)
            self._each(self._look_at, [output.sequence for output in stream.outputs if output.sequence.done])
        self._send()

    def cancel(self, stream: Stream) -> None:
        for output in stream.outputs:
            if owner := self._owners.get(output.sequence):
                output.sequence.error = output.sequence.error or "cancelled"
                self._forget(output.sequence)
                self._held.pop(owner[0], None)
                self._ready.pop(owner[0], None)

    def after_step(self, stepped: list[Sequence]) -> None:
        watched, was_quiet = self._watched, not self._streaming
        self._each(self._look_at, [s for s in stepped if s.finish_reason or s.error or s in watched])
        if not self._clock or not self._streaming:
            self._flush()
        elif was_quiet:
            self._clock.restart(time.monotonic())
        elif self._clock.is_due(time.monotonic(), len(self._streaming)):
            self._flush()
        self._send()

    def send_all(self) -> None:
        """Holds nothing back, since no step is to follow. A paused model's requests are still open."""
        self._flush()
        self._send(at_once=True)

    def _each(self, read: Callable[[_Outbox, SequenceOutput], None], sequences: list[Sequence]) -> None:
        """Reads each sequence's output. A fault in one fails its request alone."""
        for sequence in sequences:
            if owner := self._owners.get(sequence):  # if not, it ended while this step was in flight
                sequence.holds_engine = True
                try:
                    read(*owner)
                except Exception as error:
                    logger.exception("A sequence's output failed")
                    sequence.fail(error)
                    self._fail(owner[0].stream, sequence)
                sequence.holds_engine = False

    def _fail(self, stream: Stream, sequence: Sequence) -> None:
        stream.fail(sequence.refusal or GenerationFailed(f"Generation failed: {sequence.error}."))
        self.cancel(stream)

    def _look_at(self, outbox: _Outbox, output: SequenceOutput) -> None:
        stream, sequence = outbox.stream, output.sequence
        if sequence.error:
            self._fail(stream, sequence)
            return
        if not output.advance():
            return
        stream.first_chunk_at = stream.first_chunk_at or time.monotonic()
        if sequence.finish_reason:
            self._take(outbox, output)
            self._forget(sequence)
            return
        if stream.incremental:
            self._streaming[sequence] = None
            if not outbox.began:
                self._take(outbox, output)
        if not output.reads_every_step and (outbox.began or not stream.incremental):
            self._watched.discard(sequence)

    def _take(self, outbox: _Outbox, output: SequenceOutput) -> None:
        chunk = output.take()
        outbox.unsent.append(chunk)
        outbox.unfinished -= chunk.finish_reason is not None
        if not outbox.unfinished or (outbox.stream.incremental and not outbox.began):
            self._ready[outbox] = None
            outbox.began = bool(chunk.text)
        elif outbox.stream.incremental:
            self._held[outbox] = None

    def _take_if_new(self, outbox: _Outbox, output: SequenceOutput) -> None:
        if output.advance():
            self._take(outbox, output)

    def _flush(self) -> None:
        self._each(self._take_if_new, list(self._streaming))
        self._ready |= self._held
        self._held.clear()

    def _send(self, at_once: bool = False) -> None:
        """Wakes each event loop once, for all of its streams."""
        clock = None if at_once else self._clock
        if not self._ready or (clock and not clock.may_wake(time.monotonic(), len(self._owners))):
            return
        messages: dict[asyncio.AbstractEventLoop, list[tuple[Stream, list[Chunk], bool]]] = {}
        for outbox in self._ready:
            stream, chunks, outbox.unsent = outbox.stream, outbox.unsent, []
            messages.setdefault(stream.loop, []).append((stream, chunks, not outbox.unfinished))
            self._held.pop(outbox, None)
        self._ready.clear()
        for loop, batch in messages.items():
            try:
                loop.call_soon_threadsafe(_receive, batch)
            except RuntimeError:  # the loop has closed, so nobody is reading
                for stream, _, _ in batch:
                    self.cancel(stream)

    def _forget(self, sequence: Sequence) -> None:
        del self._owners[sequence]
        self._watched.discard(sequence)
        self._streaming.pop(sequence, None)


def _receive(messages: list[tuple[Stream, list[Chunk], bool]]) -> None:
    for stream, chunks, finished in messages:
        stream.receive(chunks, finished)

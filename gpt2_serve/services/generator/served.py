"""A name that a pool serves: what it should mean, the version that it has, and its figures.

A name has one version at a time. A new one takes the place of one that has worked only once it has been read
whole and loaded. The old one is freed when its last request ends. It belongs to one event loop.
"""

import asyncio
import contextvars
import logging
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakValueDictionary

from gpt2_serve.engine.engine import Counters
from gpt2_serve.errors import ModelChanged, ModelUnavailable, StartupError
from gpt2_serve.machine.shortage import cause_of
from gpt2_serve.messages import ModelState, ModelStatus
from gpt2_serve.services.generator.background import in_background
from gpt2_serve.services.generator.bases import Bases
from gpt2_serve.services.generator.residency import State
from gpt2_serve.services.generator.sources import Sources
from gpt2_serve.services.generator.stream import Stream
from gpt2_serve.services.generator.version import Version

if TYPE_CHECKING:  # it needs pydantic, and `scripts/check-gpu` runs this without
    from gpt2_serve.settings import Settings

logger = logging.getLogger("ray.serve")

UNASKED_READINGS = 4  # of new versions at once. The others are read at their next request
RETRY_AFTER_S = 5.0  # until then, a model that could not load fails its requests at once
LONGEST_RETRY_S = 600  # for a new version that keeps failing, while the old one serves


class ModelFigures(NamedTuple):
    """What the metrics say of one name."""

    held_bytes: int
    waiting: int  # requests, for it to load
    events: Counter[str]  # each "load", "eviction" and "failure"
    counters: Counters  # of its tokens, over all of its versions


class Reader:
    """Makes the versions of all of a pool's names."""

    def __init__(self, sources: Sources, bases: Bases) -> None:
        self._sources, self.bases = sources, bases
        self.readings: set[asyncio.Task[str | None]] = set()
        # Those that no name has any more, by their names and their `ModelInfo.version`.
        self.replaced: WeakValueDictionary[tuple[str, str], Version] = WeakValueDictionary()

    def read(self, name: str, settings: "Settings", stamp: str) -> Version:
        """As `Bases.version_of`. It blocks."""
        version = self.bases.version_of(name, settings, self._sources.open(name, settings))
        version.can_be_replaced = bool(stamp)
        return version


class Served:
    def __init__(self, name: str, settings: "Settings", stamp: str, reader: Reader) -> None:
        self.name, self._settings, self.stamp, self._reader = name, settings, stamp, reader
        self.version: Version | None = None
        self.waiting: Counter[bool] = Counter()  # live and queued requests apart
        self._changes = 0  # of its settings or its stamp
        self._changes_read = 0  # of those, how many a reading has taken in, well or badly
        self._reading: asyncio.Task[str | None] | None = None
        self._is_removed = False
        self._events: Counter[str] = Counter()
        self._counters = Counters()  # of its requests that have ended
        self._streams: set[Stream] = set()  # of the others
        self.failure: str | None = None  # of its last load
        self._rejection: str | None = None  # why its newest files do not serve
        self._failed_at = self._retry_at = self._retry_s = 0.0

    @property
    def current(self) -> Version | None:
        """Its version, unless a newer one may be waiting to be read."""
        return self.version if self._changes_read == self._changes else None

    def change(self, settings: "Settings", stamp: str) -> None:
        """Notes that it means other files, if it does. One that is loaded reads them at once."""
        if (settings, stamp) != (self._settings, self.stamp):
            is_loaded = self._state() == "loaded"
            self._settings, self.stamp, self._changes = settings, stamp, self._changes + 1
            self._forget_faults()
            if is_loaded and len(self._reader.readings) < UNASKED_READINGS:
                self._read()

    def take(self, version: Version) -> None:
        """Serves a version that has been checked, in place of whatever its settings say."""
        self._changes_read = self._changes = self._changes + 1
        self._install(version)

    def remove(self) -> None:
        self._is_removed = True
        self._retire()

    async def latest(self) -> Version:
        """Returns its version, once every change that came before this call has been read."""
        changes = self._changes
        if self.version and not self.version.is_given and self.version.base.is_lost():
            self._retire()
        while self._changes_read < changes or not self.version:
            if self._is_removed:
                raise ModelChanged(f"The model {self.name} was removed during the request.")
            self.raise_if_just_failed()
            await asyncio.wait([reading := self._read()])
            if failure := reading.result():
                raise ModelUnavailable(failure, "model")
        return self.version

    def raise_if_just_failed(self) -> None:
        if self.failure and time.monotonic() < self._failed_at + RETRY_AFTER_S:
            raise ModelUnavailable(self.failure, "model")

    def retry_if_due(self) -> None:
        """Reads a bad new version again now and then, since the cause may lie outside its files."""
        if self._rejection and time.monotonic() > self._retry_at:
            self._read()

    @contextmanager
    def blaming(self, version: Version) -> Iterator[None]:
        """Names the model whose load fails. A version that has never worked is read again at the next try."""
        try:
            yield
        except Exception as error:
            self.raise_if_just_failed()  # for another request that waited with this one
            if version is not self.current:
                raise ModelChanged(f"The model {self.name} changed as it loaded. Send it again.") from None
            if not (version.is_given or version.info):
                self._retire()
            raise ModelUnavailable(self._fail(error), "model") from None

    def follow(self, stream: Stream) -> None:
        """Counts a request's tokens, from before it is admitted until `unfollow`."""
        self._streams.add(stream)
        if stream.accepted:  # it may come with tokens that another replica generated
            self._counters.generated -= sum(output.sequence.num_generated for output in stream.outputs)

    def unfollow(self, stream: Stream) -> None:
        self._streams.remove(stream)
        _count(stream, self._counters)

    def status(self) -> ModelStatus:
        version, state = self.current, self._state()
        return ModelStatus.of(state, version.info if version else None, self.failure or self._rejection)

    def figures(self) -> ModelFigures:
        counters, held = replace(self._counters), 0
        for stream in self._streams:
            _count(stream, counters)
        if version := self.version:
            base = version.base
            held += version.adapter.nbytes if version.adapter else 0
            held += base.held_bytes if version is next(iter(base.whole or base.adapted)) else 0
        return ModelFigures(held, self.waiting.total(), self._events, counters)

    def _state(self) -> ModelState:
        version = self.current
        is_whole = version and version.is_described and (version.adapter or not version.saved)
        if version and is_whole and version.base.slot.state is State.LOADED:
            return "loaded"
        if self._reading or self.waiting.total() or self._streams:
            return "loading"
        return "failed" if self.failure else "not_loaded"

    def _read(self) -> asyncio.Task[str | None]:
        """Starts to read its files, unless that has begun. Ray cancels what has a request's context."""
        if not self._reading:
            self._reading = asyncio.create_task(
                self._read_version(self._changes), context=contextvars.Context()
            )
            self._reader.readings.add(self._reading)
            self._reading.add_done_callback(self._reader.readings.discard)
        return self._reading

    async def _read_version(self, changes: int) -> str | None:
        """Returns the cause, if it leaves the name with no version."""

        def is_wanted() -> bool:
            return not self._is_removed and self._changes_read <= changes

        try:
            if is_wanted():
                version = await in_background(
                    partial(self._reader.read, self.name, self._settings, self.stamp)
                )
                try:
                    if is_wanted() and self._has_worked():
                        await self._reader.bases.check(version)
                    if is_wanted():
                        self._install(version)
                finally:
                    self._reader.bases.let_go(version)
        except Exception as error:
            if is_wanted() and self._changes == changes:
                if not self._has_worked():
                    self._retire()
                    return self._fail(error)
                self._reject(error)
        finally:
            self._changes_read, self._reading = max(self._changes_read, changes), None
        return None

    def _has_worked(self) -> bool:
        return bool(self.version and self.version.info)

    def _install(self, version: Version) -> None:
        version.holders += 1
        self._retire()
        self._forget_faults()
        self._events.update(version.events)
        self.version, version.events = version, self._events

    def _retire(self) -> None:
        version, self.version = self.version, None
        if version:
            if version.described and version.holders > 1:
                self._reader.replaced[self.name, version.described.version] = version
            self._reader.bases.let_go(version)

    def _fail(self, error: Exception) -> str:
        self.failure, self._failed_at = self._report("could not be loaded", error), time.monotonic()
        return self.failure

    def _reject(self, error: Exception) -> None:
        self._rejection = self._report("keeps its last version, as the new one could not be loaded", error)
        self._retry_s = min(2 * self._retry_s or RETRY_AFTER_S, LONGEST_RETRY_S)
        self._retry_at = time.monotonic() + self._retry_s

    def _report(self, what: str, error: Exception) -> str:
        """Counts and logs a failure, and returns its message."""
        self._events["failure"] += 1
        failure = f"The model {self.name} {what}: {cause_of(error)}"
        if logger.hasHandlers():  # with no log, the caller would be told twice
            logger.error(failure, exc_info=None if isinstance(error, StartupError) else error)
        return failure

    def _forget_faults(self) -> None:
        self.failure, self._rejection, self._retry_s = None, None, 0


def _count(stream: Stream, counters: Counters) -> None:
    for output in stream.outputs:
        sequence = output.sequence
        if sequence.is_scheduled and (sequence.num_computed or sequence.finish_reason):
            counters.prompt_tokens += sequence.num_prompt
        counters.generated += sequence.num_generated
        counters.drafted += sequence.num_drafted
        counters.accepted += sequence.num_accepted

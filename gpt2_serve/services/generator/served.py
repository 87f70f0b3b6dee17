"""A name that a pool serves: what it should mean, the version that it has, and its figures."""

import asyncio
import math
import time
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

from gpt2_serve.engine.engine import Counters
from gpt2_serve.messages import ModelState, ModelStatus
from gpt2_serve.services.generator.residency import State
from gpt2_serve.services.generator.stream import Stream
from gpt2_serve.services.generator.version import Version

if TYPE_CHECKING:  # it needs pydantic, and `scripts/check-gpu` runs this without
    from gpt2_serve.settings import Settings

RETRY_AFTER_S = 5.0  # until then, a model that could not load fails its requests at once
LONGEST_RETRY_S = 600  # for a new version that keeps failing, while the old one serves


class ModelFigures(NamedTuple):
    """What the metrics say of one name."""

    held_bytes: int
    waiting: int  # requests, for it to load
    events: Counter[str]  # each "load", "eviction" and "failure"
    counters: Counters  # of its tokens, over all of its versions


@dataclass(eq=False)
class Served:
    name: str
    settings: "Settings"
    stamp: str = ""
    version: Version | None = None
    changes: int = 0  # of its settings or its stamp
    changes_read: int = 0  # of those, how many a reading has taken in, well or badly
    reading: asyncio.Task[str | None] | None = None
    failure: str | None = None  # of its last load
    failed_at: float = 0
    rejection: str | None = None  # why its newest files do not serve
    retry_s: float = 0
    retry_at: float = math.inf
    waiting: Counter[bool] = field(default_factory=Counter)  # live and queued requests apart
    events: Counter[str] = field(default_factory=Counter)
    _counters: Counters = field(default_factory=Counters)  # of its requests that have ended
    _streams: set[Stream] = field(default_factory=set)  # of the others

    @property
    def current(self) -> Version | None:
        """Its version, unless a newer one may be waiting to be read."""
        return self.version if self.changes_read == self.changes else None

    @property
    def has_just_failed(self) -> bool:
        return bool(self.failure) and time.monotonic() < self.failed_at + RETRY_AFTER_S

    def fail(self, failure: str) -> None:
        self.failure, self.failed_at = failure, time.monotonic()
        self.events["failure"] += 1

    def reject(self, rejection: str) -> None:
        """Notes that a new version is bad. The cause may lie outside its files, so it is tried ever later."""
        self.rejection, self.retry_s = rejection, min(2 * self.retry_s or RETRY_AFTER_S, LONGEST_RETRY_S)
        self.retry_at = time.monotonic() + self.retry_s
        self.events["failure"] += 1

    def forget_faults(self) -> None:
        self.failure, self.rejection, self.retry_s, self.retry_at = None, None, 0, math.inf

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
        return ModelStatus.of(state, version.info if version else None, self.failure or self.rejection)

    def figures(self) -> ModelFigures:
        counters, held = replace(self._counters), 0
        for stream in self._streams:
            _count(stream, counters)
        if version := self.version:
            base = version.base
            held += version.adapter.nbytes if version.adapter else 0
            held += base.held_bytes if version is next(iter(base.whole or base.adapted)) else 0
        return ModelFigures(held, self.waiting.total(), self.events, counters)

    def _state(self) -> ModelState:
        version = self.current
        is_whole = version and version.is_described and (version.adapter or not version.saved)
        if version and is_whole and version.base.slot.state is State.LOADED:
            return "loaded"
        if self.reading or self.waiting.total() or self._streams:
            return "loading"
        return "failed" if self.failure else "not_loaded"


def _count(stream: Stream, counters: Counters) -> None:
    for output in stream.outputs:
        sequence = output.sequence
        if sequence.is_scheduled and (sequence.num_computed or sequence.finish_reason):
            counters.prompt_tokens += sequence.num_prompt
        counters.generated += sequence.num_generated
        counters.drafted += sequence.num_drafted
        counters.accepted += sequence.num_accepted

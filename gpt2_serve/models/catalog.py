"""Lists the models that are served beside the default one, and follows those in `model_dir`.

Each process has a catalog of its own. It polls, since a network volume reports no events. A poll reads the
names in the folder, and looks into only a few. The others are looked into when a request names them, so a
thousand idle models cost little.

A new name is listed at once. A change or a removal counts only when the files have been quiet for a while,
since a copy passes through states that would load, such as a new config beside the old weights.
"""

import asyncio
import contextvars
import logging
import math
import os
import re
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field

from gpt2_serve.errors import InvalidRequest, ModelNotFound, StartupError, quote, served_name
from gpt2_serve.models.model_dir import QUIET_S, WRITING_S, Seen, look_at
from gpt2_serve.settings import MAX_MODELS, ModelEntry, Settings, name_fault

logger = logging.getLogger("ray.serve")

POLL_S = 0.5
FRESH_S = 0.25  # a request takes a look that is this recent for its own
# Another process may learn of a change later than this one. Until it surely has, its answers soon expire.
LAG_S = 3.0
LOOKS_A_POLL = 16  # at models that nothing has asked for
LOOK_DEADLINE_S = 1.0  # a request goes on with what is known, if the volume is slower

# Hidden names, and those that a Trainer, mktemp, Python's tempfile and downloads give to what is unfinished.
_TEMPORARY = re.compile(r"(?s)\..*|tmp(-checkpoint-\d+|\.\w{10}|\w{8})|.*(~|\.(tmp|part|partial|incomplete))")
_ONLY_CHECKPOINTS = "it holds only training checkpoints: link one of them into model_dir"


@dataclass(frozen=True)
class Listed:
    """One version of a served model."""

    entry: ModelEntry
    stamp: str = ""  # tells versions with equal entries apart. Those of the setting `models` have none
    base: str | None = field(default=None, compare=False)  # that an adapter in model_dir names
    changed_at: float = field(default=-math.inf, compare=False)  # if it was not there at the start

    def outdates(self, asked_at: float) -> bool:
        """Says whether to ask again about this model, since the last answer may have been of the old one."""
        return asked_at < min(self.changed_at + LAG_S, time.monotonic() - FRESH_S)


class Catalog:
    """Call its coroutines, and all that changes it, on one event loop. Any thread may read it."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._configured = dict(settings.models)
        self._models = {name: Listed(entry) for name, entry in settings.models.items()}
        self._changes = 0
        self._names: tuple[int, tuple[str, ...]] = -1, ()  # as they were after so many changes
        self._followers: list[tuple[Callable[[str, Settings, str], object], Callable[[str], object]]] = []
        self._present: frozenset[str] = frozenset()  # all the names in the folder
        self._looked_at: dict[str, float] = {}
        self._watched: set[str] = set()  # the models that are served from the folder
        self._pending: dict[str, tuple[str, float]] = {}  # a stamp that is not yet quiet, and since when
        self._passed_over: dict[str, str] = {}  # with the reason
        self._round: deque[str] = deque()
        self._unreadable = False
        self._wanted: set[str] = set()  # for the next scan
        self._listing_is_due = False
        self._next_scan: asyncio.Task[None] | None = None
        self._scanning = asyncio.Lock()
        self._thread = ThreadPoolExecutor(1, "model-dir")
        self._started = False
        if settings.model_dir:
            self._take(*self._read((), True))
        self._started = True

    @property
    def names(self) -> tuple[str, ...]:
        """All that a request may ask for: the default model's names, and then the others."""
        changes = self._changes
        if self._names[0] != changes:
            others = sorted(self._models.copy(), key=lambda name: name if name in self._watched else "")
            self._names = changes, (*self.settings.names, *others)
        return self._names[1]

    @property
    def has_others(self) -> bool:
        """Whether there is any model but the default one, or a folder in which one may come."""
        return bool(self._models or self.settings.model_dir)

    def get(self, name: str) -> Listed | None:
        """Returns None for the default model too."""
        return self._models.get(name)

    def is_watched(self, name: str) -> bool:
        """Says whether a name is served because it is in the folder."""
        return name in self._watched

    def served_name(self, asked: str) -> str:
        """Returns the name that a request means, or raises ModelNotFound."""
        if not isinstance(asked, str):
            raise InvalidRequest(f"A model's name is a string, not {quote(asked)}.", "model")
        if asked in self._models or asked in self.settings.names:
            return asked
        try:
            return served_name(asked, self.names)
        except ModelNotFound:
            if reason := self._passed_over.get(asked):
                message = f"{quote(asked)} is in model_dir, but is not served, since {reason}."
                raise ModelNotFound(message, "model") from None
            raise

    def follow(
        self, set_model: Callable[[str, Settings, str], object], remove_model: Callable[[str], object]
    ) -> None:
        """Reports each change, starting from the setting `models`."""
        self._followers.append((set_model, remove_model))
        for name in self.settings.models.keys() - self._models.keys():
            remove_model(name)
        for name, listed in self._models.items():
            if listed.stamp or listed.entry != self.settings.models.get(name):
                set_model(name, self.settings.for_entry(name, listed.entry), listed.stamp)

    def add(self, name: str, entry: ModelEntry) -> None:
        """Serves a model, or a new version of one. It hides any of that name in the folder."""
        if fault := self._fault(name):
            raise StartupError(f"a model cannot be added as {quote(name)}, since {fault}")
        self._unwatch(name)
        self._set(name, Listed(entry, uuid.uuid4().hex))

    def remove(self, name: str) -> None:
        """Stops serving a name. One that is still in the folder comes back."""
        self._unwatch(name)
        del self._models[name]
        self._changes += 1
        for _, remove_model in self._followers:
            remove_model(name)

    def configure(self, models: Mapping[str, ModelEntry]) -> None:
        """Takes another value of the setting `models`."""
        for name in self._configured.keys() - models.keys():
            self.remove(name)
        for name, entry in models.items():
            if entry != self._configured.get(name):
                self._unwatch(name)
                self._set(name, Listed(entry, changed_at=time.monotonic()))
        self._configured = dict(models)

    async def watch(self) -> None:
        """Polls the folder, if there is one, until it is cancelled."""
        while self.settings.model_dir:
            await asyncio.sleep(POLL_S)
            self._round = self._round or deque(self._present)
            turn = [self._round.popleft() for _ in range(min(LOOKS_A_POLL, len(self._round)))]
            self._listing_is_due = True
            await self._scan([*self._pending, *turn])

    async def look(self, name: str | None) -> None:
        """Brings one name up to date, unless it is served and has just been looked at. It may be any text."""
        if not (self.settings.model_dir and isinstance(name, str)):
            return
        if name not in self._watched:
            with suppress(ModelNotFound):
                self.served_name(name)
                return
        self._listing_is_due |= name not in self._present
        if name not in self._watched or self._was_seen_before(name, time.monotonic() - FRESH_S):
            await self._wait_for_scan([name])

    async def settle(self, name: str | None) -> None:
        """As `look`, but waits for a change that is under way. Queued work cannot finish on files that go."""
        deadline, has_waited = time.monotonic() + WRITING_S, False
        await (self._wait_for_scan([name]) if name in self._watched else self.look(name))
        while name in self._pending and time.monotonic() < deadline:
            await asyncio.sleep(FRESH_S)
            await self._wait_for_scan([name])
            has_waited = True
        if has_waited:
            await asyncio.sleep(FRESH_S)  # until a generator's last look is too old to be used

    async def relist(self, also: Iterable[str] = ()) -> None:
        """Brings the names up to date, and the versions of those given. Of many, that takes a while."""
        self._listing_is_due = True
        since = time.monotonic() - 2 * POLL_S
        due = [name for name in (*self._present - self._watched, *also) if self._was_seen_before(name, since)]
        await self._wait_for_scan(due)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _was_seen_before(self, name: str, moment: float) -> bool:
        return self._looked_at.get(name, -math.inf) < moment

    async def _wait_for_scan(self, names: Iterable[str]) -> None:
        if self.settings.model_dir:
            await asyncio.wait([self._scan(names)], timeout=LOOK_DEADLINE_S)

    def _scan(self, names: Iterable[str]) -> asyncio.Task[None]:
        """Returns the next scan, which all share who come before it begins."""

        async def scan() -> None:
            async with self._scanning:
                wanted, self._wanted, self._next_scan = self._wanted, set(), None
                lists, self._listing_is_due = self._listing_is_due, False
                self._take(*await asyncio.wrap_future(self._thread.submit(self._read, wanted, lists)))

        self._wanted.update(name for name in names if name in self._present or name in self._pending)
        self._next_scan = self._next_scan or asyncio.create_task(scan(), context=contextvars.Context())
        return self._next_scan

    def _read(self, wanted: Iterable[str], lists: bool) -> tuple[frozenset[str], dict[str, Seen]]:
        """Looks at what is wanted, and if it `lists`, at what has come or gone. What is unreadable stays."""
        folder = str(self.settings.model_dir)
        try:
            present = frozenset(os.listdir(folder)) if lists else self._present
        except FileNotFoundError:
            present = frozenset()
        except OSError as error:
            if not self._unreadable:
                logger.warning(f"model_dir cannot be read, so its models stay as they are: {error}")
            self._unreadable = True
            return self._present, {}
        self._unreadable &= not lists
        seen = {}
        for name in sorted({*wanted, *(present ^ self._present if lists else ())}):
            with suppress(OSError):
                seen[name] = look_at(os.path.join(folder, name), present) if name in present else Seen()
        return present, seen

    def _take(self, present: frozenset[str], found: Mapping[str, Seen]) -> None:
        self._present, now = present, time.monotonic()
        for name, seen in found.items():
            self._looked_at[name] = now
            if name in self._watched:
                self._take_change(name, seen, now)
            elif seen.stamp:
                self._take_new(name, seen, now)
            else:
                self._passed_over.pop(name, None)
            if name not in present:
                del self._looked_at[name]

    def _take_new(self, name: str, seen: Seen, now: float) -> None:
        said = self._passed_over.pop(name, None)
        if not seen.has_weights:
            if seen.has_checkpoints:
                self._passed_over[name] = _ONLY_CHECKPOINTS
        elif _TEMPORARY.fullmatch(name):
            self._passed_over[name] = "its name is that of a hidden or temporary file"
        elif fault := "another model has that name" if name in self._models else self._fault(name):
            if fault != said:
                logger.warning(f"{quote(name)} in model_dir is not served, since {fault}")
            self._passed_over[name] = fault
        else:
            self._watched.add(name)
            self._set_seen(name, seen, now)

    def _take_change(self, name: str, seen: Seen, now: float) -> None:
        """A folder that has lost its weights is a change like any other: the working version goes on."""
        stamp, since = self._pending.pop(name, (None, now))
        since = since if stamp == seen.stamp else now
        if seen.stamp == self._models[name].stamp:
            return
        if max(seen.age_s, now - since) < QUIET_S:
            self._pending[name] = seen.stamp, since
        elif seen.stamp:
            self._set_seen(name, seen, now)
        else:
            self.remove(name)

    def _set_seen(self, name: str, seen: Seen, now: float) -> None:
        entry = ModelEntry.model_construct(model=os.path.join(str(self.settings.model_dir), name))
        self._set(name, Listed(entry, seen.stamp, seen.base, now if self._started else -math.inf))

    def _set(self, name: str, listed: Listed) -> None:
        self._models[name] = listed
        self._changes += 1
        for set_model, _ in self._followers:
            set_model(name, self.settings.for_entry(name, listed.entry), listed.stamp)

    def _unwatch(self, name: str) -> None:
        self._watched.discard(name)
        self._pending.pop(name, None)

    def _fault(self, name: str) -> str | None:
        """Says why a name cannot be served."""
        if name in self.settings.names:
            return "the default model has that name"
        if name not in self._models and len(self._models) >= MAX_MODELS:
            return f"the limit is {MAX_MODELS} models"
        return name_fault(name)

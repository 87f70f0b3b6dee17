"""Holds a generator's models by name, and gives each request the version that it is to run on.

A name has one version at a time. A new one takes its place only once it has been read whole and loaded, and
the old one is freed when its last request ends. `Bases` has the engines that the versions share.
"""

import asyncio
import contextvars
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Collection, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING

from gpt2_serve.engine.engine import Counters, Engine
from gpt2_serve.errors import ModelChanged, ModelUnavailable, Overloaded, StartupError, TimedOut
from gpt2_serve.machine.shortage import cause_of, naming_shortages
from gpt2_serve.messages import ModelInfo, ModelStatus
from gpt2_serve.sampling_params import Constraint
from gpt2_serve.services.generator.background import in_background
from gpt2_serve.services.generator.bases import Bases
from gpt2_serve.services.generator.load import LoadedModel, OpenedModel
from gpt2_serve.services.generator.outputs import GrammarFor
from gpt2_serve.services.generator.residency import Use
from gpt2_serve.services.generator.served import ModelFigures, Served
from gpt2_serve.services.generator.sources import Sources
from gpt2_serve.services.generator.version import Version
from gpt2_serve.services.single_flight import SingleFlight
from gpt2_serve.text.vocabulary import Vocabulary

if TYPE_CHECKING:  # they need llguidance and pydantic, and `scripts/check-gpu` runs this without
    from gpt2_serve.services.generator.grammars import Grammars
    from gpt2_serve.settings import Settings

logger = logging.getLogger("ray.serve")

FIRST_REQUEST_S = 0.25  # a model that was loaded for a request to come stays this long
KEPT_VOCABULARIES = 8  # whose grammars, and the processes that try them, are kept
UNASKED_READINGS = 4  # of new versions at once. The others are read at their next request


class ModelPool:
    """But for the constructor and `stop`, its methods belong to one event loop."""

    @naming_shortages()
    def __init__(
        self,
        settings: "Settings",
        serving: bool = True,
        sources: Sources | None = None,
        given: OpenedModel | None = None,
    ) -> None:
        """Returns when the default model is loaded and warm. The others load at their first request.

        Unless `serving`, the readers are in this process and may want the GPU too. Streams then get every
        step's text, and a KV cache takes no more than the batch can fill. A `given` model is the default.
        """
        self.settings, self.sources = settings, sources or Sources()
        self.default_name = name = settings.names[0]
        self._served = {name: Served(name, settings)}
        self._served |= {each: Served(each, settings.for_model(each)) for each in settings.models}
        self._asked: dict[str, Served] = {}  # those that have figures
        self._answering: dict[tuple[str, str], Version] = {}  # replaced, and with requests yet to end
        self._waiting: Counter[bool] = Counter()  # live and queued requests apart
        self._readings: set[asyncio.Task[str | None]] = set()
        self._describing: SingleFlight[None] = SingleFlight()
        self._grammars: dict[object, Grammars] = {}  # the latest used is last

        opened = given or self.sources.open(name, settings)
        self.bases = Bases(settings, serving)
        self.thread = self.bases.thread
        try:
            version = self.bases.load_first(name, settings, opened)
        except BaseException:
            self.stop()
            raise
        version.is_given = given is not None
        self.default_info = version.loaded().info  # the others run on the same device and kernels
        self.serve(version)
        self.let_go(version)

    @property
    def default(self) -> LoadedModel:
        """The default model, as it is at the start."""
        return self.versions()[self.default_name].loaded()

    @property
    def names(self) -> Collection[str]:
        return self._served.keys()

    def set_model(self, name: str, settings: "Settings", stamp: str = "") -> None:
        """Adds a name, or gives it a new version. Later requests wait for that, and get it if it is good."""
        served = self._served.get(name)
        if not served:
            self._served[name] = Served(name, settings, stamp)
        elif (served.settings, served.stamp) != (settings, stamp):
            is_loaded = served.status().state == "loaded"
            served.settings, served.stamp, served.changes = settings, stamp, served.changes + 1
            served.forget_faults()
            if is_loaded and len(self._readings) < UNASKED_READINGS:
                self._read(served)

    def remove_model(self, name: str) -> None:
        """Stops serving a name. Its requests that have begun go on."""
        if served := self._served.pop(name, None):
            self._asked.pop(name, None)
            self.sources.forget(name)
            self._retire(served)

    def serve(self, version: Version) -> None:
        """Makes a version its name's, in place of whatever its settings say."""
        served = self._named(version.name)
        served.changes_read = served.changes = served.changes + 1
        self._install(served, version)

    @asynccontextmanager
    async def using(
        self, name: str, background: bool = False, tokens: int = 0, version: str = "", continues: bool = False
    ) -> AsyncIterator[LoadedModel]:
        """Gives a request of so many tokens its model, which is not closed meanwhile.

        A request that was prepared for a `version` runs on no other. If that has been replaced, and is still
        here, it serves a request that `continues` its work, and the calls of `LLM` that hold it.
        """
        old, use = self._answering.get((name, version)), Use(background, tokens)
        if old and (continues or old.calls):
            found = await self._acquire(Served(name, self.settings), use, old)
        else:
            found = await self._acquire(self._named(name), use)
        try:
            if version not in ("", (model := found.loaded()).info.version):
                raise ModelChanged(f"The model {name} changed during the request. Send it again.")
            yield model
        finally:
            self.leave(found, use)

    def served(self, name: str) -> Served:
        """Returns what counts a name's tokens. Those of a name that has been removed count for nothing."""
        return self._served.get(name) or Served(name, self.settings)

    async def info(self, name: str, background: bool = False) -> ModelInfo:
        """Describes a model. Only one that has never been loaded is loaded for that."""
        version = await self.hold(name, background)
        self.let_go(version)
        assert version.info
        return version.info

    async def hold(self, name: str, background: bool = False, loaded: bool = False) -> Version:
        """Returns a name's version, which is kept until `let_go`. It has been loaded, or is if `loaded`."""
        served = self._named(name)
        version = served.current
        if loaded or not (version and version.info) or version.base.is_lost():
            version = await self._acquire(served, use := Use(background))
            version.holders += 1
            self._leave_soon(version, use)
        else:
            version.holders += 1
            self._retry_if_due(served)
        return version

    def let_go(self, version: Version) -> None:
        self.bases.let_go(version)
        if not version.holders and version.described:
            key = version.name, version.described.version
            if self._answering.get(key) is version:
                del self._answering[key]

    async def enter(self, version: Version, use: Use) -> None:
        """Returns once a version is in memory, where it stays until `leave`."""
        residency, slot = self.bases.residency, version.base.slot
        version.holders += 1
        try:
            await residency.acquire(slot, use)
            try:
                if not version.is_described:
                    await self._describing.run(version, partial(_describe_running, version))
                await self.bases.adapters.acquire(version)
            except BaseException:
                residency.release(slot, use)
                raise
        except BaseException:
            self.let_go(version)
            raise

    def leave(self, version: Version, use: Use) -> None:
        self.bases.adapters.release(version)
        self.bases.residency.release(version.base.slot, use)
        self.let_go(version)

    async def check(self, version: Version) -> None:
        """Loads a version before it serves. Raises StartupError for whatever is wrong with it."""
        try:
            await self.enter(version, Use())
        except StartupError:
            raise
        except Exception as error:
            raise StartupError(cause_of(error)) from error
        self._leave_soon(version, Use())

    async def describe(self, name: str, constraint: Constraint | None, owner: str) -> ModelInfo:
        """Describes a model, and compiles any constraint for it, without loading it."""
        served = self._named(name)
        version = served.current
        if not (version and (info := version.info)):
            async with self._waiting_for(served, background=False):
                version = await self._latest(served)
                with self._blaming(served, version):
                    info = version.info or version.described or await in_background(version.describe)
        if constraint:
            await self.compile(info, version.opened.vocabulary, constraint, owner)
        return info

    async def compile(
        self, info: ModelInfo, vocabulary: Vocabulary, constraint: Constraint, owner: str
    ) -> GrammarFor:
        """Compiles a grammar on another thread, once for all the models that have the same tokens."""
        from gpt2_serve.services.generator.grammars import Grammars

        key = info.tokenizer_digest, info.vocab_size, info.special_ids
        kept, timeout_s = self._grammars, self.settings.grammar_timeout_s
        kept[key] = grammars = kept.pop(key, None) or Grammars(vocabulary, info, timeout_s)
        if len(kept) > KEPT_VOCABULARIES:
            del kept[next(iter(kept))]
        return await grammars.compile(constraint, owner)

    def known_info(self, name: str) -> ModelInfo | None:
        """Describes a model as it last ran, if it has, and has not changed since."""
        version = served.current if (served := self._served.get(name)) else None
        return version.info if version else None

    def is_serving(self, version: Version) -> bool:
        return version.name in self._served and self._served[version.name].version is version

    def stamp(self, name: str) -> str:
        return self._named(name).stamp

    def status(self, name: str) -> ModelStatus:
        return self._named(name).status()

    def statuses(self) -> dict[str, ModelStatus]:
        return {name: served.status() for name, served in self._served.items()}

    def versions(self) -> dict[str, Version]:
        """Returns those that the names have. Any thread may call it."""
        return {name: version for name, each in self._served.copy().items() if (version := each.version)}

    def figures(self, names: Collection[str] | None = None) -> dict[str, ModelFigures]:
        """Returns those of each name that has been asked for, among these or else among all."""
        asked = self._asked
        return {name: asked[name].figures() for name in (asked if names is None else names) if name in asked}

    def counters(self, name: str) -> Counters:
        return self._named(name).figures().counters

    def engines(self) -> list[Engine]:
        return self.bases.engines()

    def stats(self) -> dict[str, int]:
        """Sums the figures of all the engines."""
        schedulers = [engine.scheduler for engine in self.bases.all_engines()]
        return asdict(self.bases.counters()) | {
            "evictions": self.bases.residency.evictions + self.bases.adapters.evictions,
            "running_rows": sum(each.num_running for each in schedulers),
            "used_blocks": sum(each.num_blocks - each.num_free_blocks for each in schedulers),
        }

    def stop(self) -> None:
        """Returns once the current step or load has ended, and the threads and the memory are free."""
        self.bases.close()
        for grammars in self._grammars.values():
            grammars.close()
        for served in self._served.values():
            if served.version:
                self.bases.adapters.forget(served.version)

    def _leave_soon(self, version: Version, use: Use) -> None:
        """As `leave`, but its base stays a moment, for the request that is to come."""
        self.bases.residency.keep(version.base.slot, FIRST_REQUEST_S)
        self.leave(version, use)

    async def _acquire(self, served: Served, use: Use, old: Version | None = None) -> Version:
        """Enters a name's version, or else an old one."""
        version = old or served.current
        is_loaded = version and version.is_described and version.base.slot.takes(use)
        if version and is_loaded and self.bases.adapters.takes(version):
            await self.enter(version, use)  # which does not wait
        else:
            async with self._waiting_for(served, use.background):
                version = old or await self._latest(served)
                with self._blaming(served, version):
                    await self.enter(version, use)
        served.failure = None
        self._retry_if_due(served)
        return version

    @asynccontextmanager
    async def _waiting_for(self, served: Served, background: bool) -> AsyncIterator[None]:
        """Bounds how many requests wait for their models, and for how long."""
        if served.has_just_failed:
            raise ModelUnavailable(str(served.failure), "model")
        waiting, timeout_s = self._waiting[background], self.settings.work_timeout_s
        # Past the limit, a model may still have its share of it, so a busy one cannot lock out the rest.
        if min(waiting, served.waiting[background] * len(self._served)) >= self.settings.max_waiting_rows:
            raise Overloaded(
                f"The server is busy: {waiting} requests are waiting for their models to load. "
                "Try again shortly."
            )
        if self._served.get(served.name) is served:
            self._asked[served.name] = served
        for counter in (self._waiting, served.waiting):
            counter[background] += 1
        try:
            async with asyncio.timeout(timeout_s):
                yield
        except TimeoutError:
            raise TimedOut(
                f"The model {served.name} was not loaded within {timeout_s:g} seconds: "
                "its files are slow to come, or the other models are in use."
            ) from None
        finally:
            for counter in (self._waiting, served.waiting):
                counter[background] -= 1

    @contextmanager
    def _blaming(self, served: Served, version: Version) -> Iterator[None]:
        """Names the model whose load fails. A version that has never worked is read again at the next try."""
        try:
            yield
        except Exception as error:
            if not served.has_just_failed:  # for another request that waited with this one
                served.fail(_report(f"The model {served.name} could not be loaded", error))
            if served.version is version and not (version.is_given or version.info):
                self._retire(served)
            raise ModelUnavailable(str(served.failure), "model") from None

    async def _latest(self, served: Served) -> Version:
        """Returns a name's version, once every change that came before this call has been read."""
        changes, version = served.changes, served.version
        if version and not version.is_given and version.base.is_lost():
            self._retire(served)
        while served.changes_read < changes or not served.version:
            if self._served.get(served.name) is not served:
                raise ModelChanged(f"The model {served.name} was removed during the request.")
            if served.has_just_failed:
                raise ModelUnavailable(str(served.failure), "model")
            reading = self._read(served)
            await asyncio.wait([reading])
            if failure := reading.result():
                raise ModelUnavailable(failure, "model")
        return served.version

    def _retry_if_due(self, served: Served) -> None:
        if served.rejection and time.monotonic() > served.retry_at:
            self._read(served)

    def _read(self, served: Served) -> asyncio.Task[str | None]:
        """Starts to read a name's files, unless that has begun. Ray cancels what has a request's context."""
        if not served.reading:
            reading = self._read_version(served, served.changes)
            served.reading = asyncio.create_task(reading, context=contextvars.Context())
            self._readings.add(served.reading)
            served.reading.add_done_callback(self._readings.discard)
        return served.reading

    async def _read_version(self, served: Served, changes: int) -> str | None:
        """Returns the cause, if it leaves the name with no version."""

        def is_wanted() -> bool:
            return self._served.get(served.name) is served and served.changes_read <= changes

        def open_version(settings: "Settings", stamp: str) -> Version:
            version = self.bases.version_of(served.name, settings, self.sources.open(served.name, settings))
            version.can_be_replaced = bool(stamp)
            return version

        try:
            if is_wanted():
                version = await in_background(partial(open_version, served.settings, served.stamp))
                try:
                    if served.version and served.version.info and is_wanted():  # which has worked
                        await self.check(version)
                    if is_wanted():
                        self._install(served, version)
                finally:
                    self.let_go(version)
        except Exception as error:
            if is_wanted() and served.changes == changes:
                if served.version and served.version.info:
                    whose = (
                        f"The model {served.name} keeps its last version, as the new one could not be loaded"
                    )
                    served.reject(_report(whose, error))
                else:
                    self._retire(served)
                    served.fail(_report(f"The model {served.name} could not be loaded", error))
                    return served.failure
        finally:
            served.changes_read, served.reading = max(served.changes_read, changes), None
        return None

    def _install(self, served: Served, version: Version) -> None:
        version.holders += 1
        self._retire(served)
        served.version, self._asked[served.name] = version, served
        served.forget_faults()
        served.events.update(version.events)
        version.events = served.events

    def _retire(self, served: Served) -> None:
        version, served.version = served.version, None
        if version:
            if version.described:
                self._answering[version.name, version.described.version] = version
            self.let_go(version)

    def _named(self, name: str) -> Served:
        if served := self._served.get(name):
            return served
        raise ModelChanged(f"This generator does not have the model {name}. Try again shortly.")


async def _describe_running(version: Version) -> None:
    info = await in_background(version.describe_running)
    logger.info(f"Loaded {version.name}, in {info.precision}")
    if logger.hasHandlers():  # or Python would print them in the user's program
        for warning in version.describe().warnings if version.saved else info.warnings:
            logger.warning(f"{version.name}: {warning}")


def _report(what: str, error: Exception) -> str:
    """Logs a failure, and returns its message."""
    failure = f"{what}: {cause_of(error)}"
    if logger.hasHandlers():  # with no log, the caller would be told twice
        logger.error(failure, exc_info=None if isinstance(error, StartupError) else error)
    return failure

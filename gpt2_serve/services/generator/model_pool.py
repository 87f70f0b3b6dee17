"""Holds a generator's models by name, and gives each request the version that it is to run on.

`Served` keeps each name up to date, and `Bases` has the engines that their versions share.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from dataclasses import asdict
from typing import TYPE_CHECKING

from gpt2_serve.engine.engine import Engine
from gpt2_serve.errors import ModelChanged, Overloaded, TimedOut
from gpt2_serve.machine.shortage import naming_shortages
from gpt2_serve.messages import ModelInfo, ModelStatus
from gpt2_serve.sampling_params import Constraint
from gpt2_serve.services.generator.background import in_background
from gpt2_serve.services.generator.bases import Bases
from gpt2_serve.services.generator.load import LoadedModel, OpenedModel
from gpt2_serve.services.generator.outputs import GrammarFor
from gpt2_serve.services.generator.residency import Use
from gpt2_serve.services.generator.served import ModelFigures, Reader, Served
from gpt2_serve.services.generator.sources import Sources
from gpt2_serve.services.generator.version import Version
from gpt2_serve.text.vocabulary import Vocabulary

if TYPE_CHECKING:  # they need llguidance and pydantic, and `scripts/check-gpu` runs this without
    from gpt2_serve.services.generator.grammars import Grammars
    from gpt2_serve.settings import Settings

KEPT_VOCABULARIES = 8  # whose grammars, and the processes that try them, are kept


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
        self._served: dict[str, Served] = {}
        self._asked: dict[str, Served] = {}  # those that have figures
        self._waiting: Counter[bool] = Counter()  # live and queued requests apart
        self._grammars: dict[object, Grammars] = {}  # the latest used is last

        opened = given or self.sources.open(name, settings)
        self.bases = Bases(settings, serving)
        self.thread, self._reader = self.bases.thread, Reader(self.sources, self.bases)
        try:
            version = self.bases.load_first(name, settings, opened)
        except BaseException:
            self.stop()
            raise
        version.is_given = given is not None
        self.default_info = version.loaded().info  # the others run on the same device and kernels
        for each in (name, *settings.models):
            self.set_model(each, settings if each == name else settings.for_model(each))
        self.serve(version)
        self.bases.let_go(version)

    @property
    def default(self) -> LoadedModel:
        """The default model, as it is at the start."""
        return self.versions()[self.default_name].loaded()

    @property
    def names(self) -> Collection[str]:
        return self._served.keys()

    def set_model(self, name: str, settings: "Settings", stamp: str = "") -> None:
        """Adds a name, or gives it a new version. Later requests wait for that, and get it if it is good."""
        if served := self._served.get(name):
            served.change(settings, stamp)
        else:
            self._served[name] = Served(name, settings, stamp, self._reader)

    def remove_model(self, name: str) -> None:
        """Stops serving a name. Its requests that have begun go on."""
        if served := self._served.pop(name, None):
            self._asked.pop(name, None)
            self.sources.forget(name)
            served.remove()

    def serve(self, version: Version) -> None:
        """Makes a version its name's, in place of whatever its settings say."""
        self._asked[version.name] = served = self._named(version.name)
        served.take(version)

    @asynccontextmanager
    async def using(
        self, name: str, background: bool = False, tokens: int = 0, version: str = "", continues: bool = False
    ) -> AsyncIterator[LoadedModel]:
        """Gives a request of so many tokens its model, which is not closed meanwhile.

        A request that was prepared for a `version` runs on no other. If that has been replaced, and is still
        here, it serves a request that `continues` its work, and the calls of `LLM` that hold it.
        """
        old, use = self._reader.replaced.get((name, version)), Use(background, tokens)
        if old and (old.calls or (continues and old.holders)):
            found = await self._acquire(self.served(name), use, old)
        else:
            found = await self._acquire(self._named(name), use)
        try:
            if version not in ("", (model := found.loaded()).info.version):
                raise ModelChanged(f"The model {name} changed during the request. Send it again.")
            yield model
        finally:
            self.bases.leave(found, use)

    def served(self, name: str) -> Served:
        """A name that has been removed gets a stand-in, for the requests that it still has."""
        return self._served.get(name) or Served(name, self.settings, "", self._reader)

    async def info(self, name: str, background: bool = False) -> ModelInfo:
        """Describes a model. Only one that has never been loaded is loaded for that."""
        version = await self.hold(name, background)
        self.bases.let_go(version)
        assert version.info
        return version.info

    async def hold(self, name: str, background: bool = False, loaded: bool = False) -> Version:
        """Returns a name's version, which is kept until `Bases.let_go`. It has been loaded, or now is."""
        served = self._named(name)
        version = served.current
        if loaded or not (version and version.info) or version.base.is_lost():
            version = await self._acquire(served, use := Use(background))
            version.holders += 1
            self.bases.leave(version, use, lingering=True)
        else:
            version.holders += 1
            served.retry_if_due()
        return version

    async def describe(self, name: str, constraint: Constraint | None, owner: str) -> ModelInfo:
        """Describes a model, and compiles any constraint for it, without loading it."""
        served = self._named(name)
        version = served.current
        if not (version and (info := version.info)):
            async with self._waiting_for(served, background=False):
                version = await served.latest()
                with served.blaming(version):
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

    def statuses(self) -> dict[str, ModelStatus]:
        return {name: served.status() for name, served in self._served.items()}

    def versions(self) -> dict[str, Version]:
        """Returns those that the names have. Any thread may call it."""
        return {name: version for name, each in self._served.copy().items() if (version := each.version)}

    def figures(self, names: Collection[str] | None = None) -> dict[str, ModelFigures]:
        """Returns those of each name that has been asked for, among these or else among all."""
        asked = self._asked
        return {name: asked[name].figures() for name in (asked if names is None else names) if name in asked}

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

    async def _acquire(self, served: Served, use: Use, old: Version | None = None) -> Version:
        """Enters a name's version, or else an old one."""
        version = old or served.current
        if version and self.bases.is_ready(version, use):
            await self.bases.enter(version, use)
        else:
            async with self._waiting_for(served, use.background):
                version = old or await served.latest()
                with served.blaming(version):
                    await self.bases.enter(version, use)
        if not old:
            served.failure = None
        served.retry_if_due()
        return version

    @asynccontextmanager
    async def _waiting_for(self, served: Served, background: bool) -> AsyncIterator[None]:
        """Bounds how many requests wait for their models, and for how long."""
        served.raise_if_just_failed()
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

    def _named(self, name: str) -> Served:
        if served := self._served.get(name):
            return served
        raise ModelChanged(f"This generator does not have the model {name}. Try again shortly.")

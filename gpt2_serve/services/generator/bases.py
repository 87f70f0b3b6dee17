"""Puts each version of a model on a base, which it shares with all that have the same weights and layout.

It also divides the device among the bases: the thread that steps them, and the budget for memory.
"""

import logging
import math
import threading
import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from functools import partial
from typing import TYPE_CHECKING

from gpt2_serve.engine.engine import Counters, Engine
from gpt2_serve.engine.load import pick_device
from gpt2_serve.engine.sizing import (
    EngineOptions,
    SharedDevice,
    default_model_memory,
    model_bytes,
    precision_on,
)
from gpt2_serve.errors import StartupError
from gpt2_serve.machine.shortage import cause_of
from gpt2_serve.messages import ModelInfo
from gpt2_serve.models.config import ModelConfig
from gpt2_serve.models.saved_model import is_local_adapter
from gpt2_serve.models.weights import Weights
from gpt2_serve.services.generator.adapter_file import AdapterFile, SavedAdapter
from gpt2_serve.services.generator.adapter_room import AdapterRoom
from gpt2_serve.services.generator.background import in_background
from gpt2_serve.services.generator.base import Base, Host, Layout
from gpt2_serve.services.generator.engine_thread import EngineThread
from gpt2_serve.services.generator.load import OpenedModel
from gpt2_serve.services.generator.residency import Residency, Use
from gpt2_serve.services.generator.stream import FlushClock
from gpt2_serve.services.generator.version import Version
from gpt2_serve.services.single_flight import SingleFlight

if TYPE_CHECKING:  # it needs pydantic, and `scripts/check-gpu` runs this without
    from gpt2_serve.settings import Settings

logger = logging.getLogger("ray.serve")

FIRST_REQUEST_S = 0.25  # a base that was loaded for a request to come stays this long
DRAFT_KEPT_S = 10  # a model that has been idle for longer loses its draft's room to one that wants it


class Bases:
    """`version_of` and `taking` may block, and any thread may call them. The rest belongs to one loop."""

    def __init__(self, settings: "Settings", serving: bool) -> None:
        """As `ModelPool`."""
        self._settings, self._serving, device = settings, serving, pick_device(settings.device)
        budget = settings.model_memory_bytes or default_model_memory(device, settings.gpus_per_replica)
        self.residency = Residency(budget, self._fit_the_rest)
        self.adapters, self._adapter_file = AdapterRoom(self.residency), AdapterFile()
        self.thread = EngineThread(settings, FlushClock(shares_cores=device == "cpu") if serving else None)
        self._host = Host(self.thread, threading.Lock(), self._on_device, self._note_closed)
        # Adapters take no KV cache of their own. A model that is alone has all of it, and its own threads.
        others = sum(not is_local_adapter(entry.model) for entry in settings.models.values())
        self._expected = 1 + max(others, bool(settings.model_dir))
        self._shared = SharedDevice(self._expected, budget)
        self._is_alone = not settings.has_other_models
        self._like: ModelInfo | None = None  # the first, on whose device and kernels the others run
        self._open: dict[Base, None] = {}
        self._shareable: dict[Hashable, tuple[Base, ...]] = {}
        self._describing: SingleFlight[None] = SingleFlight()
        self._drafting: list[Base] = []
        self._closed_counters = Counters()
        self._lock = threading.Lock()

    def load_first(self, name: str, settings: "Settings", opened: OpenedModel) -> Version:
        """Returns when the model is warm. It needs no loop, and shows what the device and the kernels are."""
        base = Base(opened.weights, Layout.of(opened, self._options(settings)), self._host)
        self._open[base] = None
        version = self._join(name, opened, base, self._saved(opened))
        base.load()
        self._like, self._is_alone = version.describe_running(), False
        if base.engine and self._like.device == "cpu":  # even one that is alone may be joined by others
            base.engine.device_lock = self._shared.lock
        base.layout = Layout.of(opened, self._options(settings))
        base.slot.size = self._size(name, opened, base.layout)
        self._list(base)
        self.residency.note_loaded(base.slot)
        if version.saved:
            self.adapters.note_loaded(version, version.load_adapter())
        return version

    def version_of(self, name: str, settings: "Settings", opened: OpenedModel) -> Version:
        """Loads nothing. The caller holds the version, until `let_go`."""
        layout, saved = Layout.of(opened, self._options(settings)), self._saved(opened)
        size, key = self._size(name, opened, layout), _key(opened.weights, layout)
        while True:
            listed = self._shareable.get(key, ())
            base = self._equal(opened.weights, listed)
            with self._lock:
                if listed != self._shareable.get(key, ()):
                    continue
                if not base:
                    base = Base(opened.weights, layout, self._host)
                    base.slot.size, self._open[base] = size, None
                    self._list(base)
                elif opened.checkpoint.files and not base.weights.is_readable():
                    base.weights = opened.weights  # from which it can be loaded again
                return self._join(name, opened, base, saved)

    @contextmanager
    def taking(self, old: Version, opened: OpenedModel) -> Iterator[Version | None]:
        """Gives a version on the base of `old`, whose weights the caller is to replace with those opened.

        It gives None if the base has other users, or if an adapter's base is here already.
        """
        base, listed = old.base, self._shareable.get(_key(opened.weights, old.base.layout), ())
        if opened.adapter and self._equal(opened.weights, listed):
            yield None
            return
        saved = self._saved(opened)
        with self._lock:
            if is_free := len(base.whole) + len(base.adapted) == 1:
                self._unlist(base)
                new = self._join(old.name, opened, base, saved)
        if not is_free:
            yield None
            return
        try:
            yield new
        finally:
            with self._lock:
                if base.whole or base.adapted:
                    self._list(base)

    def is_ready(self, version: Version, use: Use) -> bool:
        """Returns whether `enter` would return at once."""
        return version.is_described and version.base.slot.takes(use) and self.adapters.takes(version)

    async def enter(self, version: Version, use: Use) -> None:
        """Returns once a version is in memory, where it stays until `leave`."""
        version.holders += 1
        try:
            await self.residency.acquire(version.base.slot, use)
            try:
                if not version.is_described:
                    await self._describing.run(version, partial(_describe_running, version))
                await self.adapters.acquire(version)
            except BaseException:
                self.residency.release(version.base.slot, use)
                raise
        except BaseException:
            self.let_go(version)
            raise

    def leave(self, version: Version, use: Use, lingering: bool = False) -> None:
        """If `lingering`, its base stays in memory for a moment, for the request that is to come."""
        if lingering:
            self.residency.keep(version.base.slot, FIRST_REQUEST_S)
        self.adapters.release(version)
        self.residency.release(version.base.slot, use)
        self.let_go(version)

    async def check(self, version: Version) -> None:
        """Loads a version before it serves. Raises StartupError for whatever is wrong with it."""
        try:
            await self.enter(version, Use())
        except StartupError:
            raise
        except Exception as error:
            raise StartupError(cause_of(error)) from error
        self.leave(version, Use(), lingering=True)

    def let_go(self, version: Version) -> None:
        """Frees a version that has no other holder, and its base if that has no other version."""
        version.holders -= 1
        if version.holders:
            return
        base = version.base
        self.adapters.forget(version)
        with self._lock:
            del (base.adapted if version.saved else base.whole)[version]
            if base.whole or base.adapted:
                return
            self._unlist(base)
        self.residency.remove(base.slot)

    def loaded(self) -> list[Base]:
        return [slot.model for slot in self.residency.loaded if isinstance(slot.model, Base)]

    def engines(self) -> list[Engine]:
        """Returns those that are in memory."""
        return [engine for base in self.loaded() if (engine := base.engine)]

    def all_engines(self) -> list[Engine]:
        """Includes those whose weights are swapped out."""
        return [engine for base in list(self._open) if (engine := base.engine)]

    def counters(self) -> Counters:
        """Sums the totals of every engine that there has been."""
        with self._lock:
            return sum((base.counters for base in self._open), self._closed_counters)

    def close(self) -> None:
        """Returns once the current step or load has ended, and the threads and the memory are free."""
        self.thread.stop()
        while bases := list(self._open):
            for base in bases:
                base.close()
        self._shared.close()
        self._adapter_file.close()

    def _saved(self, opened: OpenedModel) -> SavedAdapter | None:
        factors = opened.adapter and opened.adapter.factors
        return self._adapter_file.save(factors) if factors else None

    @staticmethod
    def _equal(weights: Weights, listed: tuple[Base, ...]) -> Base | None:
        return next((base for base in listed if not base.is_lost() and weights.equals(base.weights)), None)

    @staticmethod
    def _join(name: str, opened: OpenedModel, base: Base, saved: SavedAdapter | None) -> Version:
        version = Version(name, opened, base, saved)
        (base.adapted if saved else base.whole)[version] = None
        return version

    def _list(self, base: Base) -> None:
        key = _key(base.weights, base.layout)
        self._shareable[key] = (*self._shareable.get(key, ()), base)

    def _unlist(self, base: Base) -> None:
        key = _key(base.weights, base.layout)
        if others := tuple(each for each in self._shareable.pop(key, ()) if each is not base):
            self._shareable[key] = others

    def _note_closed(self, base: Base) -> None:
        with self._lock:
            if self._open.pop(base, False) is None:
                self._closed_counters += base.counters

    def _options(self, settings: "Settings") -> EngineOptions:
        options = EngineOptions(**settings.model_dump(include={each.name for each in fields(EngineOptions)}))
        if (like := self._like) and options.precision == "auto":  # so that it equals the one that it means
            return replace(options, precision=precision_on(like.device, like.kernels, "auto"))
        return options

    def _on_device(self, options: EngineOptions) -> EngineOptions:
        self._shared.num_models = max(self._expected, len(self._open))
        return replace(options, fill_device=self._serving, shared=None if self._is_alone else self._shared)

    def _size(self, name: str, opened: OpenedModel, layout: Layout) -> int:
        assert self._like
        factors = opened.adapter and opened.adapter.factors
        more = sum(f.down.nbytes + f.up.nbytes for f in factors.factors.values()) if factors else 0
        limit = self._settings.model_memory_bytes
        return budgeted_bytes(name, opened.checkpoint.config, layout.options, self._like, limit, more)

    def _fit_the_rest(self) -> None:
        """Gives what the weights leave of the budget to idle adapters, and then to the drafts."""
        self.adapters.shed()
        spare = self.residency.budget - self.residency.held_bytes - self.adapters.idle_bytes
        now, loaded = time.monotonic(), self.loaded()
        bases, self._drafting = dict.fromkeys((*self._drafting, *loaded)), loaded
        drafts = {base: draft for base in bases if (engine := base.engine) and (draft := engine.self_draft)}

        def rank(base: Base) -> tuple[bool, bool, bool, float]:
            idle = math.inf if base not in loaded else 0 if base.slot.users else now - base.slot.used_at
            return not drafts[base].is_wanted, idle > DRAFT_KEPT_S, not drafts[base].held_bytes, idle

        for base in sorted(drafts, key=rank):
            size = drafts[base].copy.nbytes
            drafts[base].allow(fits := base in loaded and size <= spare)
            spare -= size * fits
            if drafts[base].is_due:
                self.thread.wake()


async def _describe_running(version: Version) -> None:
    info = await in_background(version.describe_running)
    logger.info(f"Loaded {version.name}, in {info.precision}")
    if logger.hasHandlers():  # or Python would print them in the user's program
        for warning in version.describe().warnings if version.saved else info.warnings:
            logger.warning(f"{version.name}: {warning}")


def _key(weights: Weights, layout: Layout) -> Hashable:
    """Is equal for all that may share a base. Nothing is read to work it out."""
    return weights.sample, weights.checkpoint.config, layout


def budgeted_bytes(
    name: str, config: ModelConfig, options: EngineOptions, like: ModelInfo, limit: int | None, more: int = 0
) -> int:
    """Returns what a base counts for in the budget, on the device and kernels of `like`.

    It refuses a model that is over the limit, with the `more` bytes of its adapter.
    """
    size = model_bytes(config, options, like.device, like.kernels)
    if limit and size + more > limit:
        parts = "weights and CUDA graphs" if like.cuda_graphs else "weights"
        raise StartupError(
            f"the {parts} of {name} take {size + more} bytes, but model_memory_bytes is {limit:d}. "
            "Raise it, or choose a smaller precision"
        )
    return size

"""One whole model's weights and engine, which every name and adapter that has those weights shares.

`Residency` decides when it comes or goes, and it carries that out on the threads of `Residency`.
"""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple, Protocol

from gpt2_serve.engine.engine import Counters, Engine
from gpt2_serve.engine.load import load_engine
from gpt2_serve.engine.sizing import EngineOptions, usable_vocabulary
from gpt2_serve.engine.weight_swap import stage_weights
from gpt2_serve.errors import device_failed
from gpt2_serve.machine import heap
from gpt2_serve.models.weights import Weights
from gpt2_serve.services.generator.engine_thread import EngineThread
from gpt2_serve.services.generator.load import OpenedModel
from gpt2_serve.services.generator.residency import Slot

if TYPE_CHECKING:  # it needs Numba, and `scripts/check-gpu` runs this without
    from gpt2_serve.engine.kernels.cpu.weights import WeightStore

logger = logging.getLogger("ray.serve")


class Layout(NamedTuple):
    """All that an engine is built from, beside its weights. Only models that agree on it can share one."""

    options: EngineOptions
    vocab_size: int
    word_starts: bytes  # for each token, whether it begins a word

    @classmethod
    def of(cls, opened: OpenedModel, options: EngineOptions) -> "Layout":
        config = opened.checkpoint.config
        word_starts = opened.tokenizer.tokens.word_starts(config.vocab_size)
        return cls(options, usable_vocabulary(config, opened.vocabulary.size), word_starts)


class Host(NamedTuple):
    """What all of a pool's bases have in common."""

    thread: EngineThread
    building: threading.Lock  # one is built or closed at a time, since that takes more memory than the result
    on_device: Callable[[EngineOptions], EngineOptions]  # adds what the engine shares with the others
    on_closed: Callable[["Base"], None]


class VersionOnBase(Protocol):
    """What a base needs to know of a `Version` that it runs."""

    events: Counter[str]
    is_given: bool

    @property
    def keeps_its_weights(self) -> bool: ...


class Base:
    def __init__(self, weights: Weights, layout: Layout, host: Host) -> None:
        self.weights, self.layout, self._host = weights, layout, host
        self.engine: Engine | None = None  # it stays while its weights are swapped out
        self.loads = 0  # of a new engine, which may have had to fall back to other kernels
        self.slot = Slot(self, 0)
        self.whole: dict[VersionOnBase, None] = {}  # the versions that it runs as it is
        self.adapted: dict[VersionOnBase, None] = {}
        self._holds = 0
        self._closed_counters = Counters()  # of its earlier engines
        self._changing = threading.Lock()
        self._cannot_swap = self._has_stayed = self._is_closed = False

    @property
    def counters(self) -> Counters:
        engine = self.engine
        return self._closed_counters + engine.counters if engine else self._closed_counters

    @property
    def held_bytes(self) -> int:
        """What its weights and its draft now take of the budget."""
        draft = engine.self_draft if (engine := self.engine) else None
        return min(self.slot.held_bytes, self.slot.size) + (draft.held_bytes if draft else 0)

    def is_lost(self) -> bool:
        """Says whether its weights are neither here, nor where they came from."""
        return not self.engine and not self.weights.is_readable()

    def load(self) -> None:
        with self._changing:
            if self.engine:
                self._swap_in(self.engine)
            elif not self._is_closed:
                self._build()

    def unload(self) -> None:
        with self._changing:
            if engine := self.engine:
                self._host.thread.release(engine)
                if self._swap_out() or self._stays():
                    engine.scheduler.pool.clear()
                    engine.release_memory()
                else:
                    self._close_engine()
        heap.trim()

    def close(self) -> None:
        with self._changing:
            self._is_closed = True
            if self.engine:
                self._host.thread.release(self.engine)
                self._close_engine()
        self._host.on_closed(self)

    def can_pause(self) -> bool:
        return bool(self._store) and not self._cannot_swap

    def pause(self) -> bool:
        with self._changing:
            if engine := self.engine:
                self._host.thread.pause(engine)
                if not self._swap_out():
                    self._host.thread.resume(engine)
                    return False
        return True

    def set_draining(self, draining: bool) -> None:
        if engine := self.engine:
            engine.scheduler.draining = draining

    def count(self, event: str) -> None:
        for version in self.whole.copy():
            version.events[event] += 1

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Keeps its engine from being closed, so that new weights can be staged."""
        self._holds += 1
        try:
            yield
        finally:
            self._holds -= 1

    @contextmanager
    def staging(self, weights: Weights) -> Iterator[Callable[[], None]]:
        """Stages other weights, and gives their commit. That needs it loaded, and with no request."""
        with self._changing, ThreadPoolExecutor(1, "digest") as pool:
            engine = self.engine
            assert engine, "a base that is held keeps its engine"
            pool.submit(weights.file_digests)
            staged = stage_weights(engine, weights.checkpoint)

        def commit() -> None:
            with self._changing:
                self._host.thread.release(engine)
                staged.commit()
                self.weights = weights
                self._host.thread.resume(engine)

        try:
            yield commit
        finally:
            with self._changing:
                staged.discard()

    @property
    def _store(self) -> "WeightStore | None":
        """The weights, if they can be swapped to disk, as only those of the CPU's own kernels can."""
        commands = getattr(engine.kernels, "commands", None) if (engine := self.engine) else None
        return commands.weights if commands else None

    def _build(self) -> None:
        checkpoint, (options, vocab_size, word_starts) = self.weights.checkpoint, self.layout
        self.weights.check_readable()
        with self._host.building, ThreadPoolExecutor(1, "digest") as pool:
            pool.submit(self.weights.file_digests)  # weights that are new here are hashed as they load
            try:
                engine = load_engine(checkpoint, self._host.on_device(options), vocab_size)
            except Exception as error:
                if isinstance(error.__cause__, RuntimeError) and device_failed(error.__cause__):
                    self._host.thread.fail(f"The GPU failed while {checkpoint.source} was loading.")
                raise
            finally:
                heap.trim()
        if any(word_starts):
            engine.scorer.word_starts[:] = list(word_starts)
        self.engine, self.loads, self._cannot_swap = engine, self.loads + 1, False

    def _stays(self) -> bool:
        """Says whether weights that cannot be swapped out must stay, as a load would not bring them back."""
        whole, adapted = [*self.whole], [*self.adapted]  # the loop changes them
        is_new = self._holds or any(version.is_given for version in whole)  # so its files may be saved over
        is_needed = any(version.keeps_its_weights for version in whole + adapted)
        if not is_new and (not is_needed or self.weights.is_readable()):
            return False
        if not self._has_stayed:
            source = self.weights.checkpoint.source
            logger.warning(f"{source} stays in memory beyond model_memory_bytes: it has no other copy")
        self._has_stayed = True
        return True

    def _swap_out(self) -> bool:
        """Returns False if the weights cannot be kept on disk. The next load then reads the checkpoint."""
        if not (store := self._store):
            return False
        try:
            store.swap_out()
        except OSError as error:
            logger.warning(f"{self.weights.checkpoint.source} cannot be swapped to disk: {error}")
            self._cannot_swap = True
            return False
        self._cannot_swap = False
        return True

    def _swap_in(self, engine: Engine) -> None:
        if (store := self._store) and not self._cannot_swap:
            try:
                store.swap_in()
            except OSError as error:
                self._host.thread.abandon(engine, f"The model's swap file failed: {error}")
                self._close_engine()
                raise
            self._host.thread.resume(engine)

    def _close_engine(self) -> None:
        engine, self.engine = self.engine, None
        assert engine
        self._closed_counters += engine.counters
        with self._host.building:
            engine.close()

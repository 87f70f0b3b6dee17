"""Holds all of a generator's models, the thread that steps them, and the budget that they share.

`Residency` decides when a model comes or goes. The pool carries that out, on the threads of `Residency`.
"""

import asyncio
import logging
import math
import sys
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import asdict, fields
from functools import partial
from typing import TYPE_CHECKING, Any

from gpt2_serve.engine.engine import Counters
from gpt2_serve.engine.load import pick_device
from gpt2_serve.engine.sizing import EngineOptions, SharedDevice, default_model_memory, model_bytes
from gpt2_serve.engine.weight_swap import stage_weights
from gpt2_serve.errors import ModelUnavailable, StartupError, Unavailable, device_failed
from gpt2_serve.machine import heap
from gpt2_serve.machine.shortage import naming_shortages
from gpt2_serve.messages import ModelInfo, ModelStatus
from gpt2_serve.models.config import ModelConfig
from gpt2_serve.models.stamps import Stamps
from gpt2_serve.sampling_params import Constraint
from gpt2_serve.services.generator.engine_thread import EngineThread
from gpt2_serve.services.generator.load import (
    LoadedModel,
    OpenedModel,
    describe,
    describe_running,
    load_model,
)
from gpt2_serve.services.generator.outputs import GrammarFor
from gpt2_serve.services.generator.residency import PendingLoad, Residency
from gpt2_serve.services.generator.sources import Sources
from gpt2_serve.services.generator.stream import FlushClock
from gpt2_serve.text.vocabulary import Vocabulary

if TYPE_CHECKING:  # they need llguidance and pydantic, and `scripts/check-gpu` runs this without
    from gpt2_serve.services.generator.grammars import Grammars
    from gpt2_serve.settings import Settings

logger = logging.getLogger("ray.serve")

FIRST_REQUEST_S = 0.25  # a model that was loaded to be described stays this long, for the request that asked
DRAFT_KEPT_S = 10  # a model that has been idle for longer loses its draft's room to one that wants it
LEAVING_POLL_S = 0.001  # while a swap waits for cancelled requests to leave
KEPT_VOCABULARIES = 8  # whose grammars, and the processes that try them, are kept


class ModelPool:
    @naming_shortages()
    def __init__(self, settings: "Settings", serving: bool = True, sources: Sources | None = None) -> None:
        """Returns when the default model is loaded and warm. The others load at their first request.

        Unless `serving`, the readers are in this process and may want the GPU too. Streams then get every
        step's text, and a KV cache takes no more than the batch can fill.
        """
        self.settings, self._serving = settings, serving
        self.sources = sources or Sources()
        self.default_name = name = settings.names[0]
        self._own_settings = {name: settings} | {each: settings.for_model(each) for each in settings.models}
        self._grammars: dict[object, Grammars] = {}  # the latest used is last
        self._shared, self.memory_bytes = None, settings.model_memory_bytes or sys.maxsize
        if settings.models:
            default_bytes = default_model_memory(pick_device(settings.device), settings.gpus_per_replica)
            self.memory_bytes = settings.model_memory_bytes or default_bytes
            self._shared = SharedDevice(len(settings.model_names), self.memory_bytes)
        # One model alone may outgrow the default budget, but its draft may not. Only a CPU has drafts.
        self._draft_budget = settings.model_memory_bytes or default_model_memory("cpu", 1)

        default = load_model(self._open(name), self._engine_options(name))
        self.default_info = default.info  # the others run on the same device and kernels
        self.loaded = {name: default}  # a model stays here while its weights are swapped out
        self.infos = {name: default.info}  # from each model's last load
        self._closed_counters = {each: Counters() for each in self._own_settings}  # of its earlier engines
        self.pins = {name: default.opened.pins}  # likewise
        self._staying: set[str] = set()  # the models that were evicted, and could not leave memory
        self._cannot_swap: set[str] = set()  # the models whose last swap to disk failed
        self._changing = {each: threading.Lock() for each in self._own_settings}
        # One model is built or closed at a time, since building takes more memory than the result.
        self._building = threading.Lock()
        self._stopped = False

        clock = FlushClock(shares_cores=default.info.device == "cpu") if serving else None
        self.thread = EngineThread(settings, clock)
        self.residency = Residency(
            self, self._own_settings, self.memory_bytes, settings.max_waiting_rows, settings.work_timeout_s
        )
        try:
            self.residency.note_loaded(name, self._size(name, default.engine.model.config))
        except StartupError:
            self.stop()
            raise

    @property
    def default(self) -> LoadedModel:
        """The default model, as it is at the start."""
        return self._loaded(self.default_name)

    @asynccontextmanager
    async def using(self, name: str, background: bool = False, tokens: int = 0) -> AsyncIterator[LoadedModel]:
        """Gives a request of so many tokens its model, which is not closed meanwhile."""
        await self.residency.acquire(self._known(name), background, tokens)
        try:
            yield self._loaded(name)
        finally:
            self.residency.release(name, background, tokens)

    async def info(self, name: str, background: bool = False) -> ModelInfo:
        """Describes a model. Only one that has never been loaded is loaded for that."""
        if info := self.infos.get(self._known(name)):
            return info
        await self.residency.acquire(name, background)
        asyncio.get_running_loop().call_later(FIRST_REQUEST_S, self.residency.release, name, background)
        return self._loaded(name).info

    async def describe(self, name: str, constraint: Constraint | None, owner: str) -> ModelInfo:
        """Describes a model, and compiles any constraint for it, without loading it."""
        if (known := self.infos.get(self._known(name))) and not constraint:
            return known
        try:
            info, vocabulary = await asyncio.to_thread(self._describe, name)
        except StartupError as error:
            raise ModelUnavailable(f"The model {name} could not be loaded: {error}", "model") from None
        if constraint:
            await self.compile(info, vocabulary, constraint, owner)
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

    async def loaded_model(self, name: str) -> LoadedModel:
        """Loads a model if need be. Unless `sources` holds it, it may be closed again at any time."""
        async with self.using(name) as model:
            return model

    @contextmanager
    def staging(self, name: str, opened: OpenedModel) -> Iterator[Callable[[], Coroutine[Any, Any, None]]]:
        """Stages weights for a model that `sources` holds, and gives their commit, to await on the loop."""
        changing = self._changing[name]
        with ExitStack() as stack:
            with changing, ThreadPoolExecutor(1, "digest") as pool:
                model, hashing = self._loaded(name), pool.submit(opened.digest)
                staged = stage_weights(model.engine, opened.checkpoint)
                stack.callback(_holding, changing, staged.discard)
                info = describe_running(opened, hashing.result(), model.engine)
            kept = opened.without_memory()
            stamp = Stamps.of_model(self._own_settings[name].model_copy(update=opened.pins))
            opened.checkpoint.versions.check()  # so the stamp is that of what was read

            async def commit() -> None:
                while self.residency.slots[name].is_wanted:  # noqa: ASYNC110
                    await asyncio.sleep(LEAVING_POLL_S)
                async with self.using(name):
                    with changing:  # and nothing is awaited, so no request starts meanwhile
                        self.thread.release(model.engine)
                        staged.commit()
                        model.opened, model.info = kept, info
                        self.infos[name], self.pins[name] = info, kept.pins
                        self.sources.give(name, kept, stamp)
                        self.thread.resume(model.engine)

            yield commit

    def statuses(self) -> dict[str, ModelStatus]:
        return {
            name: ModelStatus.of(slot.status, self.infos.get(name), slot.failure)
            for name, slot in self.residency.slots.items()
        }

    def held_bytes(self, name: str) -> int:
        """Returns what a model and its draft now take of the budget."""
        draft = model.engine.self_draft if (model := self.loaded.get(name)) else None
        return self.residency.slots[name].held_bytes + (draft.held_bytes if draft else 0)

    def counters(self, name: str) -> Counters:
        """Returns a model's totals, over all of its loads."""
        closed, model = self._closed_counters[name], self.loaded.get(name)
        return closed + model.engine.counters if model else closed

    def stats(self) -> dict[str, int]:
        """Sums the figures of all the models."""
        counters = sum(map(self.counters, self._own_settings), Counters())
        schedulers = [model.engine.scheduler for model in self.loaded.copy().values()]  # threads change it
        return asdict(counters) | {
            "evictions": sum(slot.events["eviction"] for slot in self.residency.slots.values()),
            "running_rows": sum(each.num_running for each in schedulers),
            "used_blocks": sum(each.num_blocks - each.num_free_blocks for each in schedulers),
        }

    def stop(self) -> None:
        """Returns once the current step or load has ended, and the threads and the memory are free."""
        self._stopped = True
        self.thread.stop()
        for grammars in self._grammars.values():
            grammars.close()
        for name, changing in self._changing.items():
            with changing:
                self._close(name)
        if self._shared:
            self._shared.close()

    # `Residency` calls the next six, which its `Loader` describes.

    def prepare(self, name: str) -> PendingLoad:
        if model := self.loaded.get(name):
            return PendingLoad(self._size(name, model.engine.model.config), partial(self._swap_in, name))
        opened = self._open(name)
        return PendingLoad(self._size(name, opened.checkpoint.config), partial(self._load, name, opened))

    def unload(self, name: str) -> None:
        with self._changing[name]:
            if model := self.loaded.get(name):
                self.thread.release(model.engine)
                if self._swap_out(name, model):
                    model.clear_cache()
                elif self.sources.must_stay(name):
                    model.clear_cache()
                    self._stay(name)
                else:
                    self._close(name)
        heap.trim()

    def can_pause(self, name: str) -> bool:
        model = self.loaded.get(name)
        return bool(model and model.weights) and name not in self._cannot_swap

    def pause(self, name: str) -> bool:
        with self._changing[name]:
            if model := self.loaded.get(name):
                self.thread.pause(model.engine)
                if not self._swap_out(name, model):
                    self.thread.resume(model.engine)
                    return False
        return True

    def set_draining(self, name: str, draining: bool) -> None:
        if model := self.loaded.get(name):
            model.engine.scheduler.draining = draining

    def fit_drafts(self, idle_s: dict[str, float], held_bytes: int) -> None:
        models, spare = self.loaded.copy().items(), self._draft_budget - held_bytes
        drafts = {name: draft for name, model in models if (draft := model.engine.self_draft)}

        def rank(name: str) -> tuple[bool, bool, bool, float]:
            idle, draft = idle_s.get(name, math.inf), drafts[name]
            return not draft.is_wanted, idle > DRAFT_KEPT_S, not draft.held_bytes, idle

        for name in sorted(drafts, key=rank):
            size = drafts[name].copy.nbytes
            drafts[name].allow(fits := name in idle_s and size <= spare)
            spare -= size * fits
            if drafts[name].is_due:
                self.thread.wake()

    def _open(self, name: str) -> OpenedModel:
        return self.sources.open(name, self._own_settings[name])

    def _stay(self, name: str) -> None:
        if name not in self._staying:
            logger.warning(f"{name} stays in memory beyond model_memory_bytes, since it has new weights")
        self._staying.add(name)

    def _load(self, name: str, opened: OpenedModel) -> None:
        with self._changing[name], self._building:
            if self._stopped:
                return
            try:
                self.loaded[name] = model = load_model(opened, self._engine_options(name))
            except Exception as error:
                if isinstance(error.__cause__, RuntimeError) and device_failed(error.__cause__):
                    self.thread.fail(f"The GPU failed while {name} was loading.")
                raise
            finally:
                heap.trim()
            self.infos[name], self.pins[name] = model.info, opened.pins
        logger.info(f"Loaded {name}, in {model.info.precision}")
        if logger.hasHandlers():  # or Python would print them in the user's program
            for warning in model.info.warnings:
                logger.warning(f"{name}: {warning}")

    def _swap_out(self, name: str, model: LoadedModel) -> bool:
        """Returns False if the weights cannot be kept on disk. The next load then reads the checkpoint."""
        if not model.weights:
            return False
        try:
            model.weights.swap_out()
        except OSError as error:
            logger.warning(f"{name} cannot be swapped to disk: {error}")
            self._cannot_swap.add(name)
            return False
        self._cannot_swap.discard(name)
        return True

    def _swap_in(self, name: str) -> None:
        with self._changing[name]:
            if (model := self.loaded.get(name)) and model.weights and name not in self._cannot_swap:
                try:
                    model.weights.swap_in()
                except OSError as error:
                    self.thread.abandon(model.engine, f"The model's swap file failed: {error}")
                    self._close(name)
                    raise
                self.thread.resume(model.engine)

    def _close(self, name: str) -> None:
        if model := self.loaded.pop(name, None):
            self._closed_counters[name] += model.engine.counters
            with self._building:
                model.engine.close()

    def _describe(self, name: str) -> tuple[ModelInfo, Vocabulary]:
        if model := self.loaded.get(name):
            return model.info, model.vocabulary
        opened = self._open(name)
        return describe(opened, opened.digest()), opened.vocabulary

    def _engine_options(self, name: str) -> EngineOptions:
        given = self._own_settings[name].model_dump(include={field.name for field in fields(EngineOptions)})
        return EngineOptions(**given, fill_device=self._serving, shared=self._shared)

    def _size(self, name: str, config: ModelConfig) -> int:
        limit = self.settings.model_memory_bytes
        return budgeted_bytes(name, config, self._engine_options(name), self.default_info, limit)

    def _known(self, name: str) -> str:
        if name not in self._own_settings:  # while a new configuration rolls out
            raise Unavailable(f"This generator does not have the model {name}. Try again shortly.")
        return name

    def _loaded(self, name: str) -> LoadedModel:
        if model := self.loaded.get(name):
            return model
        raise ModelUnavailable(f"The model {name} is closed.")


def _holding(lock: threading.Lock, work: Callable[[], None]) -> None:
    with lock:
        work()


def budgeted_bytes(
    name: str, config: ModelConfig, options: EngineOptions, like: ModelInfo, limit: int | None
) -> int:
    """Returns what a model counts for in the budget, on the device and kernels of `like`, or refuses it."""
    size = model_bytes(config, options, like.device, like.kernels)
    if limit and size > limit:
        parts = "weights and CUDA graphs" if like.cuda_graphs else "weights"
        raise StartupError(
            f"the {parts} of {name} take {size} bytes, but model_memory_bytes is {limit:d}. "
            "Raise it, or choose a smaller precision"
        )
    return size

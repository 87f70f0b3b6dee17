"""Holds all of a generator's models, the thread that steps them, and the budget that they share."""

import asyncio
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import asdict
from typing import TYPE_CHECKING

from gpt2_serve.engine.engine import Counters
from gpt2_serve.engine.load import pick_device
from gpt2_serve.engine.sharing import SharedDevice
from gpt2_serve.engine.sizing import default_model_memory
from gpt2_serve.errors import ModelUnavailable, StartupError, Unavailable
from gpt2_serve.machine.shortage import naming_shortages
from gpt2_serve.messages import ModelInfo, ModelStatus
from gpt2_serve.sampling_params import Constraint
from gpt2_serve.services.generator.engine_thread import EngineThread
from gpt2_serve.services.generator.flush_clock import FlushClock
from gpt2_serve.services.generator.load import load
from gpt2_serve.services.generator.loaded_model import LoadedModel
from gpt2_serve.services.generator.model_slot import Host, ModelSlot
from gpt2_serve.services.generator.opening import open_model
from gpt2_serve.services.generator.request import GrammarFor
from gpt2_serve.services.generator.residency import Residency, State, Tenant
from gpt2_serve.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from gpt2_serve.services.generator.grammars import Grammars
    from gpt2_serve.settings import Settings

FIRST_REQUEST_S = 0.25  # a model that was loaded to be described stays this long, for the request that asked
KEPT_VOCABULARIES = 8  # whose grammars, and the processes that try them, are kept


class ModelPool:
    @naming_shortages()
    def __init__(self, settings: "Settings", serving: bool = True) -> None:
        """Returns when the default model is loaded and warm. The others load at their first request.

        Unless `serving`, the readers are in this process and may want the GPU too. Streams then get every
        step's text, and a KV cache takes no more than the batch can fill.
        """
        self.settings, self.default_name = settings, settings.names[0]
        self._grammars: dict[object, Grammars] = {}  # the latest used is last
        self._shared, self.memory_bytes = None, settings.model_memory_bytes or sys.maxsize
        if settings.models:
            default_bytes = default_model_memory(pick_device(settings.device), settings.gpus_per_replica)
            self.memory_bytes = settings.model_memory_bytes or default_bytes
            self._shared = SharedDevice(len(settings.model_names), self.memory_bytes)
        default = load(settings, open_model(settings), serving, self._shared)
        self.default_info = default.info
        clock = FlushClock(shares_cores=default.info.device == "cpu") if serving else None
        self.thread = EngineThread(settings, clock)
        self._host = host = Host(self.thread, self._shared, serving, default.info)
        self.slots = {self.default_name: ModelSlot(settings, host, default)}
        self.slots |= {name: ModelSlot(settings.for_model(name), host) for name in settings.models}
        tenants = [Tenant(name, slot) for name, slot in self.slots.items()]
        try:
            tenants[0].size = min(self.slots[self.default_name].size(), self.memory_bytes)
        except StartupError:
            self.stop()
            raise
        tenants[0].state, tenants[0].events["load"] = State.LOADED, 1
        self.residency = Residency(
            tenants, self.memory_bytes, settings.max_waiting_rows, settings.work_timeout_s
        )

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
        if info := self.slots[self._known(name)].info:
            return info
        await self.residency.acquire(name, background)
        asyncio.get_running_loop().call_later(FIRST_REQUEST_S, self.residency.release, name, background)
        return self._loaded(name).info

    async def outline(self, name: str, constraint: Constraint | None, owner: str) -> ModelInfo:
        """Describes a model, and compiles any constraint for it, without loading it."""
        slot = self.slots[self._known(name)]
        if slot.info and not constraint:
            return slot.info
        try:
            info, vocabulary = await asyncio.to_thread(slot.outline)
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

    def statuses(self) -> dict[str, ModelStatus]:
        return {
            name: ModelStatus.of(tenant.status, self.slots[name].info, tenant.failure)
            for name, tenant in self.residency.tenants.items()
        }

    def stats(self) -> dict[str, int]:
        """Sums the figures of all the models."""
        counters = sum((slot.counters() for slot in self.slots.values()), Counters())
        schedulers = [model.engine.scheduler for slot in self.slots.values() if (model := slot.loaded)]
        return asdict(counters) | {
            "evictions": sum(tenant.events["eviction"] for tenant in self.residency.tenants.values()),
            "running_rows": sum(each.num_running for each in schedulers),
            "used_blocks": sum(each.num_blocks - each.num_free_blocks for each in schedulers),
        }

    def stop(self) -> None:
        """Returns once the current step or load has ended, and the threads and the memory are free."""
        self._host.closed = True
        self.thread.stop()
        for grammars in self._grammars.values():
            grammars.close()
        for slot in self.slots.values():
            slot.close()
        if self._shared:
            self._shared.close()

    def _known(self, name: str) -> str:
        if name not in self.slots:  # while a new configuration rolls out
            raise Unavailable(f"This generator does not have the model {name}. Try again shortly.")
        return name

    def _loaded(self, name: str) -> LoadedModel:
        if model := self.slots[name].loaded:
            return model
        raise ModelUnavailable(f"The model {name} is closed.")

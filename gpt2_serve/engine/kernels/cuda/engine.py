"""An engine on a card that it shares: with other engines of its process, and with the user's own models.

A library's cache takes a part of the card, which bounds the rows that run at once and refuses none. A beam
search needs all its blocks together, so one that outgrows that cache borrows more until the engine is idle.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from gpt2_serve.engine.engine import Engine, Graphs
from gpt2_serve.engine.kernels.cuda.checks import summary
from gpt2_serve.engine.kernels.cuda.stream import CAPTURE_LOCK, empty_cache
from gpt2_serve.engine.model import Model
from gpt2_serve.engine.sequence import Sequence
from gpt2_serve.engine.sizing import EngineOptions, FairLock, gpu_cache_bytes, scheduler_for
from gpt2_serve.errors import device_failed

logger = logging.getLogger(__name__)

_CARD_LOCKS: dict[str, FairLock] = {}  # each is held for a step or a capture, by any engine of the process


class GpuEngine(Engine):
    def __init__(self, model: Model[Any, Any, Any], options: EngineOptions, vocab_size: int) -> None:
        super().__init__(model, scheduler_for(model, options), vocab_size)
        self.device_lock = _CARD_LOCKS.setdefault(self.kernels.device, FairLock())
        self.capture: Callable[[Engine], Graphs] | None = None  # makes the graphs anew, for another cache
        self._options, self._own_blocks = options, self.scheduler.num_blocks
        self._resized = False  # its cache or its graphs are not as they were at the start
        self._capture_due = False

    def add(self, sequences: list[Sequence]) -> None:
        needed = max((sequence.num_blocks for sequence in sequences if sequence.search), default=0)
        lacking, options = needed - self.scheduler.num_common_blocks, self._options
        if lacking > 0 and options.kv_cache_bytes is None and not options.fill_device:
            empty_cache()
            spare = gpu_cache_bytes(self.kernels.device, options.gpus_per_replica) // self.block_bytes
            if lacking <= spare:  # if there is more, the other requests keep their room
                self._resize(min(self._own_blocks + needed, self.scheduler.num_blocks + spare))
        # Only while a caller waits: a capture can fail the CUDA calls of the user's own code meanwhile.
        if self._capture_due and self.capture:
            self._capture_due = False
            with self.kernels.scope(), self._until_idle("The CUDA graphs could not be captured again"):
                self.graphs = self.capture(self)
        super().add(sequences)

    def step(self) -> list[Sequence]:
        recorded = super().step()
        if self._resized and self.idle:
            self._resize(self._own_blocks)
        return recorded

    def close(self) -> None:
        with CAPTURE_LOCK:
            super().close()

    def _resize(self, num_blocks: int) -> None:
        """Moves the cache a layer at a time, so that the card never holds both. Graphs hold its addresses."""
        with self.device_lock, self.kernels.scope():
            self._record()
            with CAPTURE_LOCK:
                self.graphs = None
            self._resized, self._capture_due = num_blocks != self._own_blocks, True
            with self._until_idle("The KV cache could not be resized"):
                # Until every layer has been moved, the pool has only the blocks that all of them have.
                self.scheduler.pool.resize(min(num_blocks, self.scheduler.num_blocks))
                for layer in range(len(self.caches)):
                    self._resize_layer(layer, num_blocks)
                    empty_cache()
                self.scheduler.pool.resize(num_blocks)

    def _resize_layer(self, layer: int, num_blocks: int) -> None:
        old, new = self.caches[layer], self.kernels.cache(self.model.config, num_blocks)
        new[: len(old)] = old[: len(new)]
        self.caches[layer] = new

    @contextmanager
    def _until_idle(self, failure: str) -> Iterator[None]:
        """Goes on after a failure, such as a lack of memory. It starts afresh once the engine is idle."""
        try:
            yield
        except Exception as error:
            if device_failed(error):
                raise
            self._resized = True
            logger.warning(f"{failure}: {summary(error)}")

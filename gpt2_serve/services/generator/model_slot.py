"""Loads and unloads one of a generator's models. Its slow methods run on the threads of `Residency`."""

import logging
import threading
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from gpt2_serve.engine.engine import Counters
from gpt2_serve.engine.sharing import SharedDevice
from gpt2_serve.engine.sizing import model_bytes
from gpt2_serve.errors import StartupError, device_failed
from gpt2_serve.machine import heap
from gpt2_serve.messages import ModelInfo
from gpt2_serve.models.config import ModelConfig
from gpt2_serve.services.generator.engine_thread import EngineThread
from gpt2_serve.services.generator.load import engine_options, load, outline
from gpt2_serve.services.generator.loaded_model import LoadedModel
from gpt2_serve.services.generator.opening import OpenedModel, open_model
from gpt2_serve.services.generator.residency import Opening
from gpt2_serve.text.vocabulary import Vocabulary

if TYPE_CHECKING:  # it needs pydantic, and `scripts/check-gpu` runs this without
    from gpt2_serve.settings import Settings

logger = logging.getLogger("ray.serve")


@dataclass
class Host:
    """What a generator's models have in common."""

    thread: EngineThread
    shared: SharedDevice | None
    fill_device: bool
    default: ModelInfo  # the others run on the same device and kernels
    # One model is built or closed at a time, since building takes more memory than the result.
    building: threading.Lock = field(default_factory=threading.Lock)
    closed: bool = False


class ModelSlot:
    def __init__(self, settings: "Settings", host: Host, loaded: LoadedModel | None = None) -> None:
        self._settings, self._host = settings, host
        self.loaded = loaded  # it stays while its weights are swapped out
        self.info = loaded.info if loaded else None  # from its last load
        self._changing = threading.Lock()
        self._disk_failed = False  # when its weights were last swapped out
        self._earlier = Counters()  # of its engines that have been closed

    def open(self) -> Opening:
        if self.loaded:
            return Opening(self.size(), self._swap_in)
        opened = open_model(self._settings)
        return Opening(self._size(opened.checkpoint.config, self._host.default), partial(self._load, opened))

    def size(self) -> int:
        """Returns the bytes that the loaded model counts for in the budget."""
        assert self.loaded
        return self._size(self.loaded.engine.model.config, self.loaded.info)

    def outline(self) -> tuple[ModelInfo, Vocabulary]:
        """Describes the model without loading it."""
        if model := self.loaded:
            return model.info, model.vocabulary
        opened = open_model(self._settings)
        return outline(self._settings, opened, opened.digest()), opened.vocabulary

    def counters(self) -> Counters:
        earlier, model = self._earlier, self.loaded
        return earlier + model.engine.counters if model else earlier

    def unload(self) -> None:
        with self._changing:
            if model := self.loaded:
                self._host.thread.release(model.engine)
                if self._swap_out(model):
                    model.clear_cache()
                else:
                    self._close()
        heap.trim()

    @property
    def can_pause(self) -> bool:
        return bool(self.loaded and self.loaded.weights) and not self._disk_failed

    def pause(self) -> bool:
        with self._changing:
            if model := self.loaded:
                self._host.thread.pause(model.engine)
                if not self._swap_out(model):
                    self._host.thread.resume(model.engine)
                    return False
        return True

    def set_draining(self, draining: bool) -> None:
        if model := self.loaded:
            model.engine.scheduler.draining = draining

    def close(self) -> None:
        """Frees the model, after any load that has begun."""
        with self._changing:
            self._close()

    def _size(self, config: ModelConfig, like: ModelInfo) -> int:
        size = model_bytes(config, engine_options(self._settings), like.device, like.kernels)
        limit = self._settings.model_memory_bytes
        if limit and size > limit:
            parts = "weights and CUDA graphs" if like.cuda_graphs else "weights"
            raise StartupError(
                f"the {parts} of {self._settings.names[0]} take {size} bytes, but model_memory_bytes is "
                f"{limit:d}. Raise it, or choose a smaller precision"
            )
        return size

    def _load(self, opened: OpenedModel) -> None:
        host = self._host
        with self._changing, host.building:
            if host.closed:
                return
            try:
                self.loaded = load(self._settings, opened, host.fill_device, host.shared)
            except Exception as error:
                if isinstance(error.__cause__, RuntimeError) and device_failed(error.__cause__):
                    host.thread.fail(f"The GPU failed while {self._settings.names[0]} was loading.")
                raise
            finally:
                heap.trim()
            self.info = self.loaded.info
        logger.info(f"Loaded {self._settings.names[0]}, in {self.info.precision}")
        for warning in self.info.warnings if logger.hasHandlers() else ():
            logger.warning(f"{self._settings.names[0]}: {warning}")

    def _swap_out(self, model: LoadedModel) -> bool:
        """Returns False if the weights cannot be kept on disk. The next load then reads the checkpoint."""
        if not model.weights:
            return False
        try:
            model.weights.swap_out()
        except OSError as error:
            logger.warning(f"{self._settings.names[0]} cannot be swapped to disk: {error}")
            self._disk_failed = True
        else:
            self._disk_failed = False
        return not self._disk_failed

    def _swap_in(self) -> None:
        with self._changing:
            if self.loaded and self.loaded.weights:
                try:
                    self.loaded.weights.swap_in()
                except OSError as error:
                    self._host.thread.abandon(self.loaded.engine, f"The model's swap file failed: {error}")
                    self._close()
                    raise
                self._host.thread.resume(self.loaded.engine)

    def _close(self) -> None:
        model, self.loaded = self.loaded, None
        if model:
            self._earlier += model.engine.counters
            with self._host.building:
                model.engine.close()

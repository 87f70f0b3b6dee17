"""Replaces a warm engine's weights with those of another checkpoint, which has the same config.

The new weights are *staged* first: the model is built a second time, by the code of a fresh load, on a twin
of the engine's kernels. That may fail, and the engine may step meanwhile. The *commit* then hands what the
twin has stored to the engine's own layers, so nothing is compiled, warmed up, timed or captured again.
Adapters hold nothing of their base, so those that have been loaded then apply to the new weights.
"""

from typing import Any

from gpt2_serve.engine.engine import Engine
from gpt2_serve.engine.model import Model
from gpt2_serve.machine.shortage import naming_shortages
from gpt2_serve.models.checkpoint import Checkpoint


class StagedWeights:
    """Weights that are ready to serve. They refer to none of the checkpoint's memory."""

    def __init__(self, engine: Engine, model: Model[Any, Any, Any]) -> None:
        self._engine, self._model = engine, model

    def commit(self) -> None:
        """Makes the engine serve these weights. It must be idle, and take no step meanwhile."""
        engine = self._engine
        if not (self._model.layers and engine.model.layers and engine.idle):
            raise RuntimeError("staged weights are committed once, to an engine that is open and idle")
        with engine.device_lock:
            try:
                self._replace()
            except KeyboardInterrupt:  # it must not leave a mixture of two models
                self._replace()
                raise
            finally:
                self.discard()

    def discard(self) -> None:
        """Frees the weights, unless they have been committed."""
        self._model.close()

    def _replace(self) -> None:
        engine = self._engine
        engine.scheduler.pool.clear()
        if engine.self_draft:
            engine.self_draft.forget_weights()
        engine.kernels.take_weights(self._model.kernels)


@naming_shortages()
def stage_weights(engine: Engine, checkpoint: Checkpoint) -> StagedWeights:
    """Reads, checks and packs a checkpoint's weights. Any thread may call it, while the engine steps."""
    twin = engine.kernels.twin()
    try:
        return StagedWeights(engine, Model(checkpoint, twin))
    except BaseException:
        twin.close()
        raise

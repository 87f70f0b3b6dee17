"""Follows one text whose hidden states are wanted, and pools them."""

import numpy as np

from gpt2_serve.engine.batch import Floats
from gpt2_serve.engine.hidden_states import HiddenStates
from gpt2_serve.engine.sequence import Priority, Sequence
from gpt2_serve.messages import Chunk, StatesQuery


class PooledText:
    reads_every_step = False

    def __init__(self, index: int, query: StatesQuery) -> None:
        self._index, self._pooling = index, query.pooling
        ids = query.texts[index].tolist()
        self._states = HiddenStates(query.layer, len(ids) - 1 if query.pooling == "last" else 0, len(ids))
        self.result: Floats = self._states.rows
        self.sequence = Sequence(
            ids,
            max_tokens=0,
            priority=Priority.QUEUED if query.background else Priority.SCORING,
            cache_salt=query.cache_salt,
            hidden_states=self._states,
        )

    def advance(self) -> bool:
        """Fills `result` once the sequence has ended."""
        if not self.sequence.done:
            return False
        rows, self._states.rows = self._states.rows, self.result
        # Whole texts are pooled, so no sum depends on how the prompt was cut into chunks.
        self.result = (
            rows if self._pooling == "none" else rows.mean(axis=0, dtype=np.float64).astype(np.float32)
        )
        return True

    def take(self) -> Chunk:
        """Returns a chunk that only says that `result` is ready."""
        return Chunk(self._index, finish_reason="length")

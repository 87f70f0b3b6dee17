"""Collects the hidden states that sequences ask for, from the steps that compute their prompts.

Layers are numbered as transformers' `hidden_states` are: 0 is the embeddings, i is what the i-th layer gives,
and the last has also been through the final norm.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from gpt2_serve.engine.batch import Floats, Ints
from gpt2_serve.engine.model import Model


@dataclass(eq=False, slots=True)
class HiddenStates:
    """One layer's states for a prompt's positions from `first` up to `end`."""

    layer: int
    first: int
    end: int
    rows: Floats = field(init=False, default_factory=lambda: np.empty((0, 0), np.float32))

    def write(self, position: int, rows: Floats) -> None:
        """Stores the states from `position` on. A step that is run again writes the same ones."""
        if not len(self.rows):  # only now, so that a sequence that waits holds no memory
            self.rows = np.empty((self.end - self.first, rows.shape[1]), np.float32)
        start = position - self.first
        self.rows[start : start + len(rows)] = rows


class Tap(NamedTuple):
    """Consecutive rows of a step whose states a sequence wants."""

    states: HiddenStates
    position: int  # of the first
    rows: Ints


def tap_for(states: HiddenStates, position: int, count: int, first_row: int) -> Tap:
    """Finds the wanted rows among `count` that start at `position` of a prompt. There may be none."""
    skipped = max(states.first - position, 0)
    return Tap(states, position + skipped, np.arange(first_row + skipped, first_row + count, dtype=np.int32))


class Collector:
    """Sets a step's tapped rows aside as the layers run, and reads them once all have been launched."""

    def __init__(self, model: Model[Any, Any, Any], taps: list[Tap]) -> None:
        self._model = model
        self._taps: dict[int, list[Tap]] = {}
        for tap in taps:
            self._taps.setdefault(tap.states.layer, []).append(tap)
        self._taken: dict[int, Any] = {}
        self.final_rows = self._rows(len(model.layers))  # which the last layer must finish

    def before_layer(self, layer: int, x: Any) -> None:
        if layer in self._taps:
            self._taken[layer] = self._model.kernels.take(x, self._rows(layer))

    def finish(self, hidden: Any, outputs: Ints) -> None:
        """Gives each sequence its states. `hidden` is what the last layer gave, for the rows `outputs`."""
        model = self._model
        if len(self.final_rows):
            rows = np.searchsorted(outputs, self.final_rows).astype(np.int32)
            self._taken[len(model.layers)] = model.final_norm(model.kernels.take(hidden, rows))
        for layer, taps in self._taps.items():
            found, start = model.kernels.read(self._taken.pop(layer))[:, : model.config.n_embd], 0
            for states, position, rows in taps:
                states.write(position, found[start : start + len(rows)])
                start += len(rows)

    def _rows(self, layer: int) -> Ints:
        return np.concatenate([np.empty(0, np.int32), *(tap.rows for tap in self._taps.get(layer, ()))])

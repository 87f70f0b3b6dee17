"""Keeps one of a running batch's arrays from step to step."""

from collections.abc import Callable, Collection
from itertools import filterfalse
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from gpt2_serve.engine.sequence import Sequence


class RowTable:
    """Holds a row for each running sequence. It is written once, when the sequence is first asked for."""

    def __init__(self, width: int, dtype: DTypeLike, row_of: Callable[[Sequence], Collection[float]]) -> None:
        """A row that is shorter than `width` is padded with zeros."""
        self._array = np.zeros((1, width), dtype)
        self._row_of = row_of
        self._index: dict[Sequence, int] = {}
        self._free = [0]

    def gather(self, sequences: list[Sequence]) -> NDArray[Any]:
        """Returns a new array of these sequences' rows."""
        for sequence in filterfalse(self._index.__contains__, sequences):
            self._add(sequence)
        rows = np.fromiter(map(self._index.__getitem__, sequences), np.intp, len(sequences))
        return self._array.take(rows, axis=0)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self._index:
            self._free.append(self._index.pop(sequence))

    def _add(self, sequence: Sequence) -> None:
        values = self._row_of(sequence)
        if not self._free:
            self._free += range(len(self._array), 2 * len(self._array))
            self._array = np.concatenate([self._array, self._array])
        row = self._index[sequence] = self._free.pop()
        self._array[row, : len(values)] = values
        self._array[row, len(values) :] = 0

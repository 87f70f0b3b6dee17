"""Keeps one of a running batch's arrays from step to step."""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from gpt2_serve.engine.sequence import Sequence


class RowTable(dict[Sequence, int]):
    """Gives each running sequence a row of an array. It is written once, when it is first asked for."""

    def __init__(self, width: int, dtype: DTypeLike, row_of: Callable[[Sequence], Collection[float]]) -> None:
        """A row that is shorter than `width` is padded with zeros."""
        self._array = np.zeros((1, width), dtype)
        self._row_of = row_of
        self._free = [0]

    def gather(self, sequences: list[Sequence]) -> NDArray[Any]:
        """Returns a new array of these sequences' rows."""
        rows = np.fromiter(map(self.__getitem__, sequences), np.intp, len(sequences))
        return self._array.take(rows, axis=0)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self:
            self._free.append(self.pop(sequence))

    def __missing__(self, sequence: Sequence) -> int:
        values = self._row_of(sequence)
        if not self._free:
            self._free += range(len(self._array), 2 * len(self._array))
            self._array = np.concatenate([self._array, self._array])
        row = self[sequence] = self._free.pop()
        self._array[row] = 0
        self._array[row, : len(values)] = values
        return row

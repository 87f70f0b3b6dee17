"""Holds the log-probabilities of one sequence's tokens, as an array."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from gpt2_serve.engine.batch import Floats

# The columns of a row. Pairs of an id and its log-probability follow from TOP, the likeliest first.
# float32 holds ids and ranks exactly.
LOGPROB, RANK, ENTROPY, WORD_START, VARIANCE, TOP = range(6)

_NO_ROWS = np.empty((0, TOP), np.float32)


class TokenLogprobs(NamedTuple):
    """One token's log-probability, and the top log-probabilities at its position."""

    logprob: float
    top: tuple[tuple[int, float], ...]  # (id, log-probability), most likely first
    rank: int = 0  # from here on, only for a `detailed` sequence
    entropy: float = 0.0
    word_start: float = 0.0  # the log-probability of all the tokens that begin a word
    variance: float = 0.0


class ScoreTable(Mapping[int, TokenLogprobs]):
    """Maps consecutive positions to their scores. An object is made only for a position that is looked up."""

    __slots__ = ("_array", "_count", "_detailed", "_end", "_first", "_num_top")

    def __init__(self, end: int, num_top: int, detailed: bool) -> None:
        """No position from `end` on will be scored."""
        self._end, self._num_top, self._detailed = end, num_top, detailed
        self._array: Floats = _NO_ROWS
        self._first = self._count = 0

    @property
    def rows(self) -> Floats:
        return self._array[: self._count]

    def write(self, position: int, rows: Floats) -> None:
        """Stores the scores from `position` on. The rows may have more top tokens than this table keeps."""
        if not self._count:
            width = min(TOP + 2 * self._num_top, rows.shape[1])
            self._array, self._first = np.empty((self._end - position, width), np.float32), position
        start = position - self._first
        self._count = start + len(rows)
        self._array[start : self._count] = rows[:, : self._array.shape[1]]

    def clear(self) -> None:
        self._array, self._first, self._count = _NO_ROWS, 0, 0

    def __getitem__(self, position: int) -> TokenLogprobs:
        if not 0 <= position - self._first < self._count:
            raise KeyError(position)
        row = self._array[position - self._first].tolist()
        top = tuple(zip(map(int, row[TOP::2]), row[TOP + 1 :: 2], strict=True))
        if self._detailed:
            return TokenLogprobs(
                row[LOGPROB], top, int(row[RANK]), row[ENTROPY], row[WORD_START], row[VARIANCE]
            )
        return TokenLogprobs(row[LOGPROB], top)

    def __iter__(self) -> Iterator[int]:
        return iter(range(self._first, self._first + self._count))

    def __len__(self) -> int:
        return self._count

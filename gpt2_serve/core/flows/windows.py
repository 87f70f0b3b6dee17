"""Cuts a sequence of any length into the windows that score each of its tokens once."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gpt2_serve.messages import Window


@dataclass(frozen=True, repr=False)
class Document:
    ids: NDArray[np.int32]
    first_scored: int  # the start token and the context come before it

    def __repr__(self) -> str:
        """Its cache key."""
        return f"{self.first_scored} {hashlib.sha256(self.ids.tobytes()).hexdigest()}"

    def windows(self, size: int, stride: int, look_past_end: bool) -> Iterator[Window]:
        scored = self.first_scored
        for start in _starts(len(self.ids), size, stride):
            end = min(start + size, len(self.ids))
            if end > scored:
                yield Window(self.ids[start:end], scored - start, look_past_end and end == len(self.ids))
                scored = end


def tokens_in_windows(length: int, size: int, stride: int) -> int:
    starts = _starts(length, size, stride)
    return (len(starts) - 1) * size + length - starts[-1]


def _starts(length: int, size: int, stride: int) -> range:
    return range(0, max(length - size, 0) + stride, stride)

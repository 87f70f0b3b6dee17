"""Keeps a copy of each adapter's factors on disk, from which an evicted one comes back with the same bits.

The adapter's own files may have been saved over by then, and the kernels keep only rounded values. All the
copies share one file, which has no name, so it goes when the process does.
"""

import os
import pickle
import threading
import weakref
from collections import defaultdict
from contextlib import suppress
from typing import BinaryIO

from gpt2_serve.machine.home import nameless_file
from gpt2_serve.models.formats.lora import AdapterWeights


class AdapterFile:
    """Any thread may use it. A copy's room is used again once nothing refers to that copy."""

    def __init__(self) -> None:
        self._file: BinaryIO | None = None
        self._end = 0
        self._free: defaultdict[int, list[int]] = defaultdict(list)  # offsets, by the size of their room
        self._lock = threading.Lock()

    def save(self, weights: AdapterWeights) -> "SavedAdapter":
        """With no room on the disk, the copy stays in memory."""
        data = pickle.dumps(weights, pickle.HIGHEST_PROTOCOL)
        room = 1 << (len(data) - 1).bit_length()  # what is never written takes no space
        with self._lock, suppress(OSError):
            self._file = self._file or nameless_file()
            free = self._free[room]
            if not free:
                free.append(self._end)
                self._end += room
            if os.pwrite(self._file.fileno(), data, free[0]) == len(data):
                saved = SavedAdapter(len(data), (self, free[0]))
                weakref.finalize(saved, free.append, free.pop(0)).atexit = False
                return saved
        return SavedAdapter(len(data), data)

    def read(self, size: int, offset: int) -> bytes:
        with self._lock:
            if not self._file or len(data := os.pread(self._file.fileno(), size, offset)) < size:
                raise OSError("the adapters' swap file is closed, or cut short")
            return data

    def close(self) -> None:
        with self._lock:
            if self._file:
                self._file.close()
            self._file = None


class SavedAdapter:
    def __init__(self, size: int, place: tuple[AdapterFile, int] | bytes) -> None:
        self.size = size  # in float32, so at least what the kernels store
        self._place = place

    def read(self) -> AdapterWeights:
        place = self._place
        data = place if isinstance(place, bytes) else place[0].read(self.size, place[1])
        weights: AdapterWeights = pickle.loads(data)
        return weights

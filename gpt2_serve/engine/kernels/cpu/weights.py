"""Holds one model's packed weights, and can swap them to disk and back.

Layers and recordings keep the weights' addresses. So a swap gives the pages back to the system and later
fills the same addresses again, and nothing needs to be built or packed a second time.
"""

import math
import mmap
import tempfile
from contextlib import suppress
from typing import BinaryIO

import numpy as np
from numpy.typing import DTypeLike

from gpt2_serve.engine.kernels.cpu.arrays import CACHE_LINE
from gpt2_serve.machine.home import cache_folder

ARENA_BYTES = 256 << 20  # they double up to this size


class WeightStore:
    def __init__(self) -> None:
        self.mappings: list[mmap.mmap] = []  # whoever holds this list keeps every weight alive
        self._used: dict[mmap.mmap, int] = {}  # the bytes in use of each arena
        self._swap_file: BinaryIO | None = None

    def allocate(self, *shape: int, dtype: DTypeLike = np.float32) -> np.ndarray:
        """Returns an array that lives until `close`.

        They lie side by side in large arenas, in huge pages where Linux grants them. In small ones,
        address translation slows the reading of weights by about a tenth.
        """
        size = -(-math.prod(shape) * np.dtype(dtype).itemsize // CACHE_LINE) * CACHE_LINE
        arena = next(reversed(self._used), None)
        if arena is None or self._used[arena] + size > len(arena):
            arena = self.map(max(size, min(sum(map(len, self._used)), ARENA_BYTES)))
            self._used[arena] = 0
        self._used[arena] += size
        return np.ndarray(shape, dtype, arena, self._used[arena] - size)

    def map(self, size: int) -> mmap.mmap:
        """Returns memory that lives until `close`. A swap keeps only what `allocate` has given out."""
        mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        with suppress(AttributeError, OSError):  # not Linux, or built without huge pages
            mapping.madvise(mmap.MADV_HUGEPAGE)
        self.mappings.append(mapping)
        return mapping

    def map_from_disk(self, array: np.ndarray) -> np.ndarray:
        """Returns a copy that lies in a file, for a table of which a step reads few rows. Raises OSError."""
        with _temporary_file() as file:
            file.write(np.ascontiguousarray(array).data)
            file.flush()
            self.mappings.append(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
        return np.ndarray(array.shape, array.dtype, self.mappings[-1])

    def swap_out(self) -> None:
        """Frees the weights' memory. Only the first call writes them to disk. Raises OSError if it cannot."""
        if not self._swap_file:
            file = _temporary_file()
            try:
                for arena, used in self._used.items():
                    file.write(memoryview(arena)[:used])
                file.flush()
            except OSError:
                with suppress(OSError):  # it would try to flush again
                    file.close()
                raise
            self._swap_file = file
        for mapping in self.mappings:
            mapping.madvise(mmap.MADV_DONTNEED)

    def swap_in(self) -> None:
        """Reads back what `swap_out` freed. Raises OSError if it cannot."""
        assert self._swap_file
        self._swap_file.seek(0)
        for arena, used in self._used.items():
            if self._swap_file.readinto(memoryview(arena)[:used]) != used:  # type: ignore[attr-defined]
                raise OSError("the swap file is cut short")

    def close(self) -> None:
        """Lets the memory go, once nothing holds `mappings`."""
        self.mappings, self._used = [], {}
        if self._swap_file:
            self._swap_file.close()


def _temporary_file() -> BinaryIO:
    """Returns a file with no name, which goes when the process does. /tmp is often held in memory."""
    folder = cache_folder()
    folder.mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryFile(dir=folder)

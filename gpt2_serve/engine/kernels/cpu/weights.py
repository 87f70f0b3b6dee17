"""Holds one model's packed weights. It can swap them to disk and back, or replace them with another store's.

Layers and recordings keep the weights' addresses. So a swap to disk gives the pages back to the system and
later fills the same addresses again, and nothing needs to be built or packed a second time.

A replacement copies nothing: each `Address` is pointed at the other store's array, and recordings are made
anew. The old arenas are kept for the next replacement, since faulting in new pages can take several times as
long as packing. The system may take them back if it runs short.
"""

import math
import mmap
from contextlib import suppress
from typing import BinaryIO

import numpy as np
from numpy.typing import DTypeLike

from gpt2_serve.engine.kernels.cpu.arrays import CACHE_LINE, address
from gpt2_serve.machine.home import nameless_file

ARENA_BYTES = 256 << 20  # they double up to this size


class Address:
    """Where a stored array now lies. An operation takes it as an integer, which is read when it is queued."""

    __slots__ = ("value",)

    def __init__(self, value: int) -> None:
        self.value = value

    def __index__(self) -> int:
        return self.value


class WeightStore:
    def __init__(self) -> None:
        self.mappings: list[mmap.mmap] = []  # whoever holds this list keeps every weight alive
        self.version = 0  # it rises when the addresses change
        self._addresses: list[Address] = []
        self._used: dict[mmap.mmap, int] = {}  # the bytes in use of each arena
        self._lent: list[mmap.mmap] = []  # by `map`
        self._spare: list[mmap.mmap] = []  # the arenas of the weights that were last replaced
        self._swap_file: BinaryIO | None = None

    def allocate(self, *shape: int, dtype: DTypeLike = np.float32) -> np.ndarray:
        """Returns an uninitialized array that lives until `close` or `take`.

        They lie side by side in large arenas, in huge pages where Linux grants them. In small ones,
        address translation slows the reading of weights by about a tenth.
        """
        size = -(-math.prod(shape) * np.dtype(dtype).itemsize // CACHE_LINE) * CACHE_LINE
        arena = next(reversed(self._used), None)
        if arena is None or self._used[arena] + size > len(arena):
            arena = self._arena(max(size, min(sum(map(len, self._used)), ARENA_BYTES)))
        self._used[arena] += size
        return np.ndarray(shape, dtype, arena, self._used[arena] - size)

    def address_of(self, array: np.ndarray) -> Address:
        """Takes an array of `allocate` or `map_from_disk`."""
        self._addresses.append(Address(address(array)))
        return self._addresses[-1]

    def map(self, size: int) -> mmap.mmap:
        """Returns memory that lives until `close`. A swap keeps only what `allocate` has given out."""
        mapping = _anonymous(size)
        self.mappings.append(mapping)
        self._lent.append(mapping)
        return mapping

    def map_from_disk(self, array: np.ndarray) -> np.ndarray:
        """Returns a copy that lies in a file, for a table of which a step reads few rows. Raises OSError."""
        with nameless_file() as file:
            file.write(np.ascontiguousarray(array).data)
            file.flush()
            self.mappings.append(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
        return np.ndarray(array.shape, array.dtype, self.mappings[-1])

    def twin(self) -> "WeightStore":
        """Returns an empty store for `take`, and gives it the spare arenas."""
        twin = WeightStore()
        twin._spare, self._spare = self._spare, []
        return twin

    def take(self, twin: "WeightStore") -> None:
        """Replaces each array with the one that a twin stored in the same turn. It may be called again."""
        for own, new in list(zip(self._addresses, twin._addresses, strict=True)):
            own.value = new.value
        self.version += 1
        self._forget_swap_file()
        old = [arena for arena in self._used if arena not in twin._used]
        self.mappings, self._used, self._spare = [*twin.mappings, *self._lent], twin._used, old
        for arena in old:
            with suppress(AttributeError, OSError):
                arena.madvise(mmap.MADV_FREE)

    def swap_out(self) -> None:
        """Frees the weights' memory. Only the first call writes them to disk. Raises OSError if it cannot."""
        self._spare = []
        if not self._swap_file:
            file = nameless_file()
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
        if not self._swap_file:  # they have been replaced since
            return
        self._swap_file.seek(0)
        for arena, used in self._used.items():
            if self._swap_file.readinto(memoryview(arena)[:used]) != used:  # type: ignore[attr-defined]
                raise OSError("the swap file is cut short")

    def close(self) -> None:
        """Lets the memory go, once nothing holds `mappings`."""
        self.mappings, self._used, self._lent, self._spare = [], {}, [], []
        self._forget_swap_file()

    def _arena(self, size: int) -> mmap.mmap:
        """Starts an arena. A twin asks for the same sizes as the store before it, in the same order."""
        arena = self._spare.pop(0) if self._spare and len(self._spare[0]) == size else _anonymous(size)
        self.mappings.append(arena)
        self._used[arena] = 0
        return arena

    def _forget_swap_file(self) -> None:
        file, self._swap_file = self._swap_file, None
        if file:
            file.close()


def _anonymous(size: int) -> mmap.mmap:
    mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # not Linux, or built without huge pages
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping

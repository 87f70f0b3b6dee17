"""A command buffer: it queues operations, as a GPU's stream does, and lends them memory.

Between two matmuls Python would run with cold caches while the other threads stood idle, which costs a
sixth of a step at batch 1. So layers only describe their work, and it all runs when a result is needed.
"""

import array as compact
from collections import defaultdict
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike

from gpt2_serve.engine.kernels.cpu.arrays import address, aligned, padded_width
from gpt2_serve.engine.kernels.cpu.host import Kernel
from gpt2_serve.engine.kernels.cpu.thread_pool import LINE, ThreadPool
from gpt2_serve.engine.kernels.cpu.weights import Address, WeightStore

Recording = tuple[bytes, int]
_HELD_TYPES = {np.dtype(np.int32), np.dtype(np.float32)}


class Pinned:
    """A contiguous array, with its address looked up once."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = np.ascontiguousarray(array)
        self.address = address(self.array)


class Buffer:
    """A float32 matrix that queued operations write.

    Once unreferenced, its memory may be lent to a later operation. That is safe while earlier ones are
    still queued, because they run in order.
    """

    __slots__ = ("_free", "_memory", "address", "rows", "width")

    def __init__(self, rows: int, width: int, memory: Pinned, free: list[Pinned]) -> None:
        self.rows, self.width, self.address = rows, width, memory.address
        self._memory, self._free = memory, free

    def __del__(self) -> None:
        self._free.append(self._memory)

    def view(self) -> np.ndarray:
        return self._memory.array[: self.rows * self.width].reshape(self.rows, self.width)


class Workspace:
    """The threads, and the buffers that steps borrow. Models may share one, if their steps take turns."""

    def __init__(self, threads: int) -> None:
        self.pool = ThreadPool(threads)
        self.free: defaultdict[int, list[Pinned]] = defaultdict(list)  # by size, a power of two

    def close(self) -> None:
        """Ends the threads, and only then frees the memory that a late one might have been reading."""
        self.pool.close()
        for free in self.free.values():
            free.clear()
        self.free.clear()


class CommandBuffer:
    def __init__(self, workspace: Workspace, weights: WeightStore | None = None) -> None:
        self.pool, self._free = workspace.pool, workspace.free
        self.weights = weights or WeightStore()
        self.drafting = False  # whether matmuls are queued on the low-bit copy of their weights
        self.clear()

    def clear(self) -> None:
        self._words = compact.array("q")
        self._counters = 0
        self._held: list[Any] = []

    def buffer(self, rows: int, width: int) -> Buffer:
        size = 1 << (rows * width - 1).bit_length()
        free = self._free[size]
        return Buffer(rows, width, free.pop() if free else Pinned(aligned(size)), free)

    def keep(self, values: ArrayLike) -> Address:
        """Stores float32 values until `close`, with zeros after each row. Returns their address."""
        *rows, width = np.shape(values)
        copy = self.weights.allocate(*rows, padded_width(width))
        copy[..., :width], copy[..., width:] = np.asarray(values), 0
        return self.weights.address_of(copy)

    def hold(self, array: np.ndarray) -> int:
        """Returns the address of an array that operations use, and keeps it alive until they have run."""
        if array.dtype not in _HELD_TYPES:
            raise TypeError(f"the kernels take int32 and float32 arrays, not {array.dtype}")
        pinned = Pinned(array)
        self._held.append(pinned)
        return pinned.address

    def add(self, kernel: Kernel, tasks: int, *arguments: SupportsIndex, repeatable: bool = False) -> None:
        """Queues one operation, which the threads share as `tasks` tasks. thread_pool.py has the rest."""
        if tasks:
            share = -(-tasks // (self.pool.threads * LINE)) * LINE
            words = kernel.address, tasks, repeatable, share, len(arguments), *arguments
            self._words.extend(words)  # type: ignore[arg-type]
            self._counters += LINE + self.pool.threads * share

    def recording(self) -> Recording:
        """Returns what is queued, for `restore` to queue again."""
        return self._words.tobytes(), self._counters

    def restore(self, recording: Recording) -> None:
        self._words, self._counters = compact.array("q", recording[0]), recording[1]

    def run(self) -> None:
        if self._words:
            self._words.extend((0, 0))  # an operation with no tasks ends the list
            memory = self, self._held, self.weights.mappings  # after Ctrl-C, the helpers may go on alone
            self.pool.run(np.frombuffer(self._words, np.int64), self._counters, memory)
            self._held.clear()
        self.clear()

    def close(self) -> None:
        self.clear()
        self.weights.close()

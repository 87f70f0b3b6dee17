"""Makes arrays as the kernels need them: aligned, and with rows padded to whole panels."""

import ctypes
import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from gpt2_serve.engine.kernels.cpu.host import LANES

CACHE_LINE = 64
PANEL = 4 * LANES  # output columns that are computed together

_NO_BYTES = ctypes.c_char * 0


def padded_width(width: int) -> int:
    return -(-width // PANEL) * PANEL


def address(array: Any) -> int:
    """Returns where a contiguous array starts. A step asks often, and NumPy's own way is the slower."""
    return ctypes.addressof(_NO_BYTES.from_buffer(array)) if array.flags.writeable else array.ctypes.data


def aligned(*shape: int, dtype: DTypeLike = np.float32) -> np.ndarray:
    """Returns an uninitialized array on a cache line: a vector that straddles two is loaded twice.

    A vector that starts in it may be loaded whole, though it ends past the array.
    """
    memory = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + 2 * CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, memory, -address(memory) % CACHE_LINE)


def padded(array: np.ndarray) -> np.ndarray:
    """Returns a copy, with zeros after each row."""
    width = array.shape[-1]
    result = aligned(*array.shape[:-1], padded_width(width), dtype=array.dtype)
    result[..., :width] = array
    result[..., width:] = 0
    return result

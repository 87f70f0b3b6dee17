"""Keeps the garbage collector out of the way, and returns freed memory to the operating system."""

import ctypes
import gc

# Python's are 700, 10 and 10. With these, a step's own objects die before any collection, and none is large.
THRESHOLDS = 5000, 1, 500


def freeze() -> None:
    """Hides what the process has loaded from the garbage collector, and makes full collections rare.

    With PyTorch imported, a full collection stops every thread for as long as hundreds of steps on a GPU.
    Call this once, after loading, and only in a process that is the server's own.
    """
    gc.collect()
    gc.freeze()
    gc.set_threshold(*THRESHOLDS)


def collect_if_frozen() -> None:
    """Does the full collection that `freeze` has put off. Call it when the process is idle."""
    if gc.get_threshold()[0] == THRESHOLDS[0]:
        gc.collect()


def trim() -> None:
    """Makes glibc release its free pages: it keeps hundreds of megabytes after a large request."""
    malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if malloc_trim:
        malloc_trim(0)

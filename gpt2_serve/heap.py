"""Returns freed memory to the operating system."""

import ctypes


def trim() -> None:
    """Makes glibc release its free pages: it keeps hundreds of megabytes after a large request."""
    malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if malloc_trim:
        malloc_trim(0)

"""Keeps what another library computes for a test from run to run. Nothing of the engine's goes in it."""

import contextlib
import hashlib
import os

from gpt2_serve.machine.home import cache_folder


def cached(key, compute):
    """Returns the bytes that `compute` gives. The repr of `key` must hold all that they depend on."""
    path = cache_folder() / "tests" / hashlib.sha256(repr(key).encode()).hexdigest()
    with contextlib.suppress(OSError):
        return path.read_bytes()
    result = compute()
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        partial.write_bytes(result)
        partial.replace(path)
    return result

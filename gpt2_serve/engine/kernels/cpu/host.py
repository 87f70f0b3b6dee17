"""What this processor offers, and how the kernels are compiled and cached for it."""

import contextlib
import os
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core import codegen
from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

from gpt2_serve.engine.kernels.cpu.target import Target
from gpt2_serve.model_files import digest

LANES = 16  # float32 values in a vector: one AVX-512 register, two of AVX2, four of NEON

_features = set((numba.config.CPU_FEATURES or codegen.get_host_cpu_features()).split(","))
ARM = platform.machine() in ("aarch64", "arm64")

# Without fused multiply-add and float16 conversion in hardware, each would be a library call.
SUPPORTED = ARM or {"+fma", "+f16c"} <= _features
# LLVM does not report all of an Arm processor's features, so NumPy is asked.
TARGET = Target.aarch64(__cpu_features__["ASIMDDP"]) if ARM else Target.x86(_features)

# Numba checks only a function's own file for changes, but the kernels are built from one another.
_CACHE = Path(
    os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache",
    "gpt2-serve",
    "kernels",
    digest(sorted(Path(__file__).parent.glob("*.py"))) + "-dot" * TARGET.dot_product,
)


def entry_point(function: Callable[..., Any]) -> Any:
    """For a function that Python calls. It is compiled on first use, and kept on disk."""
    dispatcher = numba.njit(function, nogil=True, error_model="numpy")
    previous, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(_CACHE)
    try:
        with contextlib.suppress(RuntimeError):  # nowhere is writable, so compile at each start
            dispatcher.enable_caching()
    finally:
        numba.config.CACHE_DIR = previous
    return dispatcher


def compiled(function: Callable[..., Any]) -> Any:
    """For functions that only compiled code calls."""
    return numba.njit(function, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)

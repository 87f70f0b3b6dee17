"""Finds what this processor offers, and compiles and caches the kernels for it."""

import contextlib
import hashlib
import os
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, codegen
from numba.core.runtime import rtsys
from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

from gpt2_serve.engine.batch import SAMPLING_COLUMNS
from gpt2_serve.engine.kernels.cpu.target import Target
from gpt2_serve.model_files import cache_folder, digest

LANES = 16  # float32 values in a vector: one AVX-512 register, two of AVX2, four of NEON

_features = set((numba.config.CPU_FEATURES or codegen.get_host_cpu_features()).split(","))
ARM = platform.machine() in ("aarch64", "arm64")

# Without fused multiply-add and float16 conversion in hardware, each would be a library call.
SUPPORTED = ARM or {"+fma", "+f16c"} <= _features
# LLVM does not report all of an Arm processor's features, so NumPy is asked.
TARGET = Target.aarch64(__cpu_features__["ASIMDDP"]) if ARM else Target.x86(_features)

# Numba checks only a function's own file for changes, but the kernels are built from one another, and
# have the sampling columns' indices compiled in.
_CACHE = Path(
    cache_folder(os.environ.get("NUMBA_CACHE_DIR")),
    "kernels",
    digest(sorted(Path(__file__).parent.glob("*.py"))) + "-dot" * TARGET.dot_product,
    hashlib.sha256(repr(SAMPLING_COLUMNS).encode()).hexdigest()[:8],
)


class _QuickCache(caching.FunctionCache):  # type: ignore[misc]
    """Loads compiled code without first setting up Numba's compiler.

    That setup imports SciPy and all of Numba's NumPy, which takes longer than reading GPT-2's weights. The
    kernels need only Numba's runtime. After a miss, the compiler sets itself up.
    """

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            rtsys.initialize(context)
            return self._load_overload(signature, context)
        except Exception:  # these are Numba's internals, which a later version may change
            return super().load_overload(signature, context)


def entry_point(function: Callable[..., Any]) -> Any:
    """Compiles a function that Python calls, on first use, and keeps the result on disk."""
    dispatcher = numba.njit(function, nogil=True, error_model="numpy")
    previous, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(_CACHE)
    try:
        with contextlib.suppress(RuntimeError):  # nowhere is writable, so compile at each start
            dispatcher._cache = _QuickCache(function)
    finally:
        numba.config.CACHE_DIR = previous
    return dispatcher


def compiled(function: Callable[..., Any]) -> Any:
    """Compiles a function that only other compiled code calls."""
    return numba.njit(function, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)

"""Finds what this processor offers, and compiles and caches the kernels for it."""

import contextlib
import ctypes
import functools
import gc
import hashlib
import mmap
import os
import platform
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numba
from numba.core import caching, codegen
from numba.core.runtime import rtsys
from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

from gpt2_serve.engine import batch
from gpt2_serve.machine.home import cache_folder
from gpt2_serve.models.file_versions import digest

LANES = 16  # float32 values in a vector: one AVX-512 register, two of AVX2, four of NEON
COMPILER_BYTES = 224 << 20  # of address space, for Numba's compiler and all that it imports

FEATURES = set((numba.config.CPU_FEATURES or codegen.get_host_cpu_features()).split(","))
ARM = platform.machine() in ("aarch64", "arm64")

# Without fused multiply-add and float16 conversion in hardware, each would be a library call.
SUPPORTED = ARM or {"+fma", "+f16c"} <= FEATURES

_AT_HWCAP2, _HWCAP2_I8MM = 26, 1 << 13
_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA = 158, 0x1023, 18

# The instructions that multiply integers and accumulate them. "plain" has only products of 16 bits.
DotProduct = Literal["plain", "vnni", "sdot", "smmla"]


@dataclass(frozen=True)
class CpuTarget:
    """The traits of a processor that decide which instructions and tile shapes the kernels use."""

    arm: bool
    lanes: int  # float32 values in one register
    registers: int
    dot_product: DotProduct
    # For which tiles weights bypass the outer caches. It is measured on Zen 4 and Zen 5, and off elsewhere.
    non_temporal: Literal["none", "one row", "all"] = "none"
    amx: bool = False
    winograd: bool = False  # it adds vectors on ports that cannot multiply. It is measured on Zen 5

    @classmethod
    def x86(cls, features: Collection[str]) -> "CpuTarget":
        """Takes LLVM's names for the features, such as "+avx2"."""
        if "+avx512bw" not in features:
            return cls(
                False, 8 if "+avx2" in features else 4, 16, "vnni" if "+avxvnni" in features else "plain"
            )
        if "+avx512vnni" not in features:
            return cls(False, 16, 32, "plain")
        if "+sse4a" in features:  # which only AMD has
            zen5 = "+avx512vp2intersect" in features
            return cls(False, 16, 32, "vnni", "all" if zen5 else "one row", winograd=zen5)
        return cls(False, 16, 32, "vnni", amx="+amx-int8" in features)

    @classmethod
    def aarch64(cls, dot_product: DotProduct) -> "CpuTarget":
        return cls(True, 4, 32, dot_product)


def _find_target() -> tuple[CpuTarget, bool]:
    """Also returns whether the processor has AMX that the system does not let this process use."""
    linux, libc = sys.platform == "linux", ctypes.CDLL(None)
    if ARM:  # LLVM does not report all of an Arm processor's features
        if linux and libc.getauxval(ctypes.c_ulong(_AT_HWCAP2)) & _HWCAP2_I8MM:
            return CpuTarget.aarch64("smmla"), False
        return CpuTarget.aarch64("sdot" if __cpu_features__["ASIMDDP"] else "plain"), False
    target = CpuTarget.x86(FEATURES)
    request = map(ctypes.c_long, (_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA))
    refused = target.amx and not (linux and libc.syscall(*request) == 0)
    return replace(target, amx=False) if refused else target, refused


TARGET, AMX_REFUSED = _find_target()

# Numba checks only a function's own file for changes, but the kernels are built from one another, and
# have the noise and the sampling columns' indices compiled in. Each Numba has a folder of its own: after a
# save that failed halfway, its index could name another's code.
_CACHE = Path(
    cache_folder(os.environ.get("NUMBA_CACHE_DIR")),
    "kernels",
    digest([*sorted(Path(__file__).parent.glob("*.py")), Path(batch.__file__)]),
    hashlib.sha256(repr((batch.SAMPLING_COLUMNS, numba.__version__)).encode()).hexdigest()[:8],
)

WORDS, FLOATS, COUNTER = (numba.types.CPointer(kind) for kind in (numba.int64, numba.float32, numba.int32))
INTEGER = numba.int64


class _QuickCache(caching.FunctionCache):  # type: ignore[misc]
    """Loads compiled code without first setting up Numba's compiler.

    That setup imports SciPy and all of Numba's NumPy, which takes longer than reading GPT-2's weights. The
    kernels need only Numba's runtime. After a miss, the compiler sets itself up.
    """

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            rtsys.initialize(context)
            found = self._load_overload(signature, context)
        except Exception:  # these are Numba's internals, which a later version may change
            found = super().load_overload(signature, context)
        if found is None:
            _check_room_for_compiler()
        return found

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with contextlib.suppress(OSError):  # as on a full disk, which only costs the next start time
            super().save_overload(signature, compiled)

    def _index_key(self, signature: Any, generator: Any) -> Any:
        """Leaves out a closure's contents, which pickle differently in each process. Its name has them."""
        return signature, generator.magic_tuple()


@functools.cache
def _check_room_for_compiler() -> None:
    """Raises under a tight `ulimit -v`, where LLVM would abort, and SciPy's import might never end."""
    mmap.mmap(-1, COMPILER_BYTES, flags=mmap.MAP_PRIVATE).close()


def _cached(dispatcher: Any) -> Any:
    previous, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(_CACHE)
    try:
        with contextlib.suppress(RuntimeError):  # nowhere is writable, so compile at each start
            cache = _QuickCache(dispatcher.py_func)
            if Path(cache.cache_path).is_relative_to(_CACHE):  # Numba's own fallbacks would go stale
                dispatcher._cache = cache
    finally:
        numba.config.CACHE_DIR = previous
    return dispatcher


class Kernel:
    """A function that other kernels call through its address.

    Each is compiled alone, when its address is first asked for, and kept on disk. So a start compiles only
    what its model needs, and each piece once: Numba optimizes a direct callee again in every caller.
    """

    def __init__(self, function: Callable[..., None], *parameters: Any, variant: str = "") -> None:
        """A closure needs a `variant`, which names what it closes over."""
        function.__qualname__ = function.__name__ + variant
        self.function, self.parameters = function, parameters

    @property
    def is_ready(self) -> bool:
        """Whether it has been compiled, by this process or by an earlier one."""
        name = f"*.{self.function.__qualname__}-*.nbi"
        return "address" in vars(self) or any(_CACHE.glob(f"*/{name}"))

    @functools.cached_property
    def address(self) -> int:
        dispatcher = _cached(compiled(self.function))
        collecting = gc.isenabled()
        gc.disable()  # or a tenth of the compiler's time goes to collections
        try:
            dispatcher.compile(self.parameters)
        finally:
            if collecting:
                gc.enable()
        self._result = result = dispatcher.overloads[self.parameters]  # which owns the code
        return int(result.library.get_pointer_to_function(result.fndesc.llvm_func_name))


def compile_all(*kernels: Kernel) -> list[int]:
    return [each.address for each in kernels]


def kernel(*parameters: Any) -> Callable[[Callable[..., None]], Kernel]:
    return lambda function: Kernel(function, *parameters)


operation = kernel(WORDS, INTEGER)  # it runs one task of a command buffer's operation, given its arguments


def entry_point(function: Callable[..., Any]) -> Any:
    """Compiles a function that Python calls, on first use, and keeps the result on disk."""
    return _cached(numba.njit(function, nogil=True, error_model="numpy"))


def compiled(function: Callable[..., Any]) -> Any:
    """Compiles a function that only other compiled code calls."""
    return numba.njit(
        function, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False
    )

"""Loads and runs a model without changing the process's PyTorch or transformers settings.

In a notebook or a script, those belong to the user, whose own threads may be using them meanwhile.
"""

import ctypes
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import transformers
from torch.overrides import TorchFunctionMode

_TORCH = ctypes.CDLL(torch._C.__file__)  # a search from here finds the OpenMP and MKL that PyTorch uses
_LOADING = threading.Lock()  # two loads at once would each put back the other's settings


@contextmanager
def one_thread() -> Iterator[None]:
    """Keeps PyTorch's operations on the calling thread, so that no sum depends on the number of cores.

    `torch.set_num_threads` would also set the number for every thread that starts later. OpenMP's and MKL's
    own limits are for the calling thread alone.
    """
    threads = torch.get_num_threads()  # a thread's first call sets both limits, so it must come before ours
    with ExitStack() as restore:
        if set_openmp := getattr(_TORCH, "omp_set_num_threads", None):
            set_openmp(1)
            restore.callback(set_openmp, threads)
        if set_mkl := getattr(_TORCH, "MKL_Set_Num_Threads_Local", None):
            restore.callback(set_mkl, set_mkl(1))  # it returns the previous limit
        yield


@contextmanager
def quiet_loading() -> Iterator[None]:
    """Hides the libraries' reports and progress bars during a load, and spares the global random state."""
    with _LOADING, ExitStack() as restore, _NewLayers():
        for logger in (transformers.logging.get_logger(), logging.getLogger("sentence_transformers")):
            restore.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        restore.callback(transformers.logging.set_tqdm_hook, transformers.logging.set_tqdm_hook(_hidden_bar))
        yield


def _hidden_bar(make: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    return transformers.logging.EmptyTqdm(*args, **options)


class _NewLayers(TorchFunctionMode):
    """Makes the calling thread's new layers float32, and draws their first weights from its own generator.

    The default dtype and generator are the whole process's. If the generator were saved and then restored,
    the user's other threads would draw the same numbers twice.
    """

    def __init__(self) -> None:
        self._generator = torch.Generator()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func is torch.empty:
            kwargs["dtype"] = kwargs.get("dtype") or torch.float32
        elif getattr(func, "__name__", None) in ("uniform_", "normal_", "kaiming_uniform_"):
            kwargs["generator"] = self._generator
        return func(*args, **kwargs)

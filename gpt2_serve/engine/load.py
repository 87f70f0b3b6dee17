"""Builds a warm engine on the device and the kernels that the options and the machine allow.

PyTorch and Numba are slow to import, so each is imported only on the path that needs it.
"""

import ctypes
import logging
import math
import os
import time
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from gpt2_serve.engine.engine import Counters, Engine
from gpt2_serve.engine.kernels.interface import Kernels
from gpt2_serve.engine.model import Model
from gpt2_serve.engine.prompt_lookup import PromptLookup
from gpt2_serve.engine.sequence import Sequence
from gpt2_serve.engine.sizing import EngineOptions, build_engine, precision_on, weight_bytes
from gpt2_serve.engine.speculation import MAX_DRAFT_STEP_ROWS, Speculator
from gpt2_serve.engine.torch_build import torch_finds
from gpt2_serve.errors import StartupError
from gpt2_serve.machine.capacity import usable_cores
from gpt2_serve.models.checkpoint import Checkpoint
from gpt2_serve.models.config import ModelConfig
from gpt2_serve.sampling_params import SamplingParams

logger = logging.getLogger(__name__)

GPU_DRIVER_FILES = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")  # NVIDIA's, WSL's and AMD's
LEAST_ROW_SHARE = 0.02  # of a step on a CPU, that a further row takes. A noisy timing may show it as free
LEAST_DRAFTED_WEIGHTS = 20_000_000  # a smaller model's step is not bound by reading them


def load_engine(checkpoint: Checkpoint, options: EngineOptions, vocab_size: int | None = None) -> Engine:
    """Loads a model and warms it up. `vocab_size` is the tokenizer's, which may be below the model's."""
    device = pick_device(options.device)
    if options.precision.startswith("int") and (device != "cpu" or options.kernels == "reference"):
        raise StartupError(
            f"precision {options.precision} needs the CPU's own kernels: "
            "use auto or float16, or device cpu with kernels auto"
        )
    try:
        with ExitStack() as on_failure, ExitStack() as compiling:
            if device == "cpu":
                kernels, threads = _cpu_kernels(checkpoint.config, options, compiling)
                options = replace(options, threads=threads)
                on_failure.callback(kernels.close)
                engine = build_engine(Model(checkpoint, kernels), options, vocab_size)
            else:
                from gpt2_serve.engine.kernels.cuda.load import load_gpu_engine

                engine = load_gpu_engine(checkpoint, device, options, vocab_size)
            on_failure.callback(engine.close)
            engine.warm_up()
            compiling.close()  # before steps are timed, since a child may be compiling on one of the cores
            if options.speculation and engine.kernels.batch_invariant:  # or drafts could change the last bits
                _add_speculation(engine)
            on_failure.pop_all()
    except RuntimeError as error:
        raise StartupError(f"model {checkpoint.source!r} does not run on {device}: {error}") from error
    if options.device == "auto" and device == "cpu" and _has_nvidia_driver():
        engine.warnings += (f"The model runs on the CPU, since {torch_finds('no CUDA device')}",)
    return engine


def pick_device(name: str) -> str:
    """Turns the `device` setting into "cpu" or "cuda:N". Raises if it names a GPU that is not there."""
    if name == "cpu" or (name == "auto" and not _may_have_gpu()):
        return "cpu"
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name == "auto" and not count:
        return "cpu"
    index = int(name.partition(":")[2] or 0)
    if index >= count:
        raise StartupError(f"device is {name}, but {torch_finds(f'{count} CUDA devices')}")
    return f"cuda:{index}"


def _may_have_gpu() -> bool:
    """Returns False if PyTorch would surely find no GPU: all are hidden, or there is no driver."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return False
    return _has_libcuda() or any(map(os.path.exists, GPU_DRIVER_FILES))  # PyTorch may have its own path to it


def _has_nvidia_driver() -> bool:
    """Returns whether there is a sign of NVIDIA's driver, and its cards have not been hidden."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and (os.path.exists(GPU_DRIVER_FILES[0]) or _has_libcuda())


def _has_libcuda() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def _add_speculation(engine: Engine) -> None:
    overlap, engine.overlap = engine.overlap, False
    seconds = _time_steps(engine)
    engine.overlap = overlap
    if engine.kernels.device == "cpu":
        seconds = {
            rows: max(each, seconds[1] * (1 + LEAST_ROW_SHARE * (rows - 1))) for rows, each in seconds.items()
        }
    saved = max(seconds[1] - _time_overlapped_step(engine), 0) if overlap else 0
    engine.counters = Counters()
    engine.speculator = Speculator(seconds, [PromptLookup()], saved)
    if _drafts_itself(engine.model.config) and (copy := engine.kernels.low_bit_copy()):
        engine.draft_with(copy)


def _drafts_itself(config: ModelConfig) -> bool:
    return weight_bytes(config, "int8", "numba") >= LEAST_DRAFTED_WEIGHTS


def _time_overlapped_step(engine: Engine) -> float:
    """Returns the seconds that a step of one sequence takes while the next is being prepared."""
    steps, seconds = min(16, engine.model.config.n_positions - 1), math.inf
    for _ in range(3):
        with engine.device_lock:
            start = time.perf_counter()
            engine.run([Sequence([0], steps, SamplingParams(top_p=0.9))])
            seconds = min(seconds, (time.perf_counter() - start) / steps)
    return seconds


def _time_steps(engine: Engine) -> dict[int, float]:
    """Times decode steps at the sizes that drafts may reach. Returns the seconds, by number of rows."""
    scheduler, context = engine.scheduler, engine.model.config.n_positions
    most = max(min(MAX_DRAFT_STEP_ROWS, scheduler.max_rows, scheduler.max_step_tokens, context - 1), 1)
    seconds = dict.fromkeys((min(rows, most) for rows in (1, 3, 6, 10, MAX_DRAFT_STEP_ROWS)), math.inf)
    for rows in 3 * list(seconds):
        engine.add([sequence := Sequence([0], rows, SamplingParams(top_p=0.9), draft=[0] * (rows - 1))])
        with engine.device_lock:  # so that no other model's step is timed
            start = time.perf_counter()
            engine.step()
            seconds[rows] = min(seconds[rows], time.perf_counter() - start)
        sequence.error = "cancelled"
    scheduler.release_done()
    return seconds


def _cpu_kernels(
    config: ModelConfig, options: EngineOptions, compiling: ExitStack
) -> tuple[Kernels[Any, Any, Any], int]:
    """Returns the kernels, and their number of threads. Closing `compiling` finishes compiling them."""
    if options.kernels == "auto":
        from gpt2_serve.engine.kernels.cpu import host
        from gpt2_serve.engine.kernels.cpu.kernels import CpuKernels
        from gpt2_serve.engine.kernels.cpu.precompile import precompiling

        if host.SUPPORTED:
            threads = options.threads or usable_cores()
            precision = precision_on("cpu", CpuKernels.name, options.precision)
            drafts = options.speculation and _drafts_itself(config)
            compiling.enter_context(precompiling(precision, threads, drafts))
            workspace = options.shared.workspace(threads) if options.shared else None
            return CpuKernels(precision, threads, workspace), threads
        logger.warning("This processor lacks FMA or F16C, so the slower reference kernels are used")
    import torch

    from gpt2_serve.engine.kernels.reference import ReferenceKernels

    threads = options.threads or min(torch.get_num_threads(), usable_cores())  # PyTorch ignores a quota
    return ReferenceKernels(
        "cpu", precision_on("cpu", ReferenceKernels.name, options.precision), threads
    ), threads

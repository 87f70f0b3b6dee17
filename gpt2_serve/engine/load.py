"""Builds a warm engine on the device and the kernels that the options and the machine allow."""

import logging
import math
import os
import time
from typing import Any

import torch

from gpt2_serve.engine.checkpoint import Checkpoint
from gpt2_serve.engine.engine import Counters, Engine
from gpt2_serve.engine.gpu.load import load_gpu_engine
from gpt2_serve.engine.kernels.interface import Kernels
from gpt2_serve.engine.kernels.reference import ReferenceKernels
from gpt2_serve.engine.model import Model
from gpt2_serve.engine.sequence import Sequence
from gpt2_serve.engine.sizing import EngineOptions, build_engine
from gpt2_serve.engine.speculation import MOST_ROWS, Speculator
from gpt2_serve.errors import StartupError
from gpt2_serve.sampling_params import SamplingParams

logger = logging.getLogger(__name__)


def load_engine(checkpoint: Checkpoint, options: EngineOptions, vocab_size: int | None = None) -> Engine:
    """`vocab_size` is the tokenizer's, where that is smaller than the model's."""
    device = pick_device(options.device)
    if options.precision == "int8" and (device.type == "cuda" or options.kernels == "reference"):
        raise StartupError(
            "precision int8 needs the CPU's own kernels: use float16, or device cpu with kernels auto"
        )
    try:
        if device.type == "cuda":
            engine = load_gpu_engine(checkpoint, device, options, vocab_size)
        else:
            engine = build_engine(Model(checkpoint, _cpu_kernels(options)), options, vocab_size)
        engine.warm_up()
        if options.speculation and engine.kernels.batch_invariant:  # or drafts could change the last bits
            engine.speculator = Speculator(_time_steps(engine))
    except RuntimeError as error:
        raise StartupError(f"model {checkpoint.source!r} does not run on {device}: {error}") from error
    return engine


def pick_device(name: str) -> torch.device:
    count = torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0
    if name == "cpu" or (name == "auto" and not count):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or 0)
    if index >= count:
        raise StartupError(f"device is {name}, but PyTorch {torch.__version__} finds {count} CUDA devices")
    return torch.device("cuda", index)


def _time_steps(engine: Engine) -> dict[int, float]:
    """Returns the seconds that a decoding step takes here, by its rows, for those that drafts may fill."""
    scheduler, context = engine.scheduler, engine.model.config.n_positions
    most = max(min(MOST_ROWS, scheduler.max_rows, scheduler.max_step_tokens, context - 1), 1)
    seconds = dict.fromkeys((min(rows, most) for rows in (1, 3, 6, 10, MOST_ROWS)), math.inf)
    for rows in 3 * list(seconds):
        engine.add([sequence := Sequence([0], rows, SamplingParams(top_p=0.9), draft=[0] * (rows - 1))])
        start = time.perf_counter()
        engine.step()
        seconds[rows] = min(seconds[rows], time.perf_counter() - start)
        sequence.error = "cancelled"
    scheduler.release_done()
    engine.counters = Counters()
    return seconds


def _cpu_kernels(options: EngineOptions) -> Kernels[Any, Any, Any]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if options.kernels == "auto":
        from gpt2_serve.engine.kernels.cpu import host  # here, since a GPU machine need not have Numba
        from gpt2_serve.engine.kernels.cpu.kernels import CpuKernels

        if host.SUPPORTED:
            return CpuKernels(options.precision, options.threads or cores)
        logger.warning("This processor lacks FMA or F16C, so the slower reference kernels are used")
    torch.set_num_threads(options.threads or cores)
    # PyTorch's float16 products are many times slower than float32 on most CPUs.
    return ReferenceKernels(torch.device("cpu"), "float32")

"""An engine's options, and the sizes of its weights, batch and KV cache on a device that it may share."""

import threading
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from gpt2_serve.engine.admission import NUM_RESERVES, most_live_rows, reserve_blocks
from gpt2_serve.engine.batch import blocks_for
from gpt2_serve.engine.engine import Engine
from gpt2_serve.engine.model import Model
from gpt2_serve.engine.scheduler import Scheduler
from gpt2_serve.errors import StartupError
from gpt2_serve.machine.capacity import (
    LEAST_ROWS,
    MOST_ROWS,
    address_space,
    cpu_rows,
    usable_cores,
    usable_memory,
)
from gpt2_serve.models.config import ModelConfig

if TYPE_CHECKING:  # it imports Numba, which a GPU machine need not have
    from gpt2_serve.engine.kernels.cpu.command_buffer import Workspace

CPU_STEP_TOKENS_PER_ROW = 4
CPU_CACHE_BYTES_PER_ROW = 32 << 20
LEAST_CPU_PART = 0.25  # of the cache, for each of many models. Unused pages cost nothing
CPU_PREFIX_BYTES = 256 << 20  # an idle server keeps this much
LEAST_PREFIX_TOKENS = 2048  # it keeps at least this much of one context
CUDA_CONTEXT_BYTES = 600 << 20  # what a process holds on a card that PyTorch does not count
WORKING_BYTES = 1 << 30  # for activations, logits and one model's graphs
LIBRARY_SHARE = 0.25  # of a GPU's free memory, for the cache of a process that may have models of its own
MAX_GRAPH_TOKENS = 8192  # a larger step takes so long that its launches do not matter
MAX_EDITS_PER_ROW = 2048  # on average, in a graph. A step with more runs eagerly
ATTENTION_SPLITS = 16  # the parts of a sequence's keys that a GPU sums apart
MAX_SPLIT_TOKENS = 32  # in a step that stores those sums. A larger one fills the card without that
LAUNCHES_BYTES = 6 << 20  # an allowance for the driver's record of one layer's launches, in all its graphs
MAX_PREFIX_BLOCKS = 1 << 18  # 155 GB for GPT-2 small. Each costs the host some memory, whatever its size


class FairLock:
    """A reentrant lock that goes to a thread that is waiting, and not back to the one that released it."""

    def __init__(self) -> None:
        self._lock, self._next = threading.RLock(), threading.Lock()
        self._local = threading.local()

    def __enter__(self) -> None:
        depth = getattr(self._local, "depth", 0)
        if depth:
            self._lock.acquire()
        else:
            with self._next:
                self._lock.acquire()
        self._local.depth = depth + 1

    def __exit__(self, *_: object) -> None:
        self._local.depth -= 1
        self._lock.release()


class SharedDevice:
    """What several models' engines share in one process: the device, its threads, and a memory budget."""

    def __init__(self, num_models: int, memory_bytes: int) -> None:
        self.num_models = num_models
        self.memory_bytes = memory_bytes  # for the weights and CUDA graphs of all that are loaded
        # Held for a step on a CPU. A model warms up on the thread that loads it, between the others' steps.
        self.lock = FairLock()
        self._workspace: Workspace | None = None

    def workspace(self, threads: int) -> "Workspace":
        """Returns the CPU kernels' threads and buffers. The first call starts them."""
        from gpt2_serve.engine.kernels.cpu.command_buffer import Workspace

        self._workspace = self._workspace or Workspace(threads)
        return self._workspace

    def cache_share(self, model_bytes: int) -> float:
        """Returns a model's part of the KV cache. The parts of the loaded ones sum to less than two."""
        return min(max(model_bytes / self.memory_bytes, 1 / self.num_models), 1)

    def close(self) -> None:
        if self._workspace:
            self._workspace.close()


@dataclass(frozen=True)
class EngineOptions:
    """The engine's part of the settings, under the same names. None is "what suits the device"."""

    device: str = "auto"
    precision: str = "auto"
    kernels: str = "auto"
    cuda_graphs: bool = True
    overlap: bool = True
    threads: int | None = None
    gpus_per_replica: float = 1
    max_running_rows: int | None = None
    max_step_tokens: int | None = None
    kv_cache_bytes: int | None = None
    prefix_cache_bytes: int | None = None
    speculation: bool = True
    # Not a setting. A server gives all that is left of its share of a GPU to the cache; a library does not.
    fill_device: bool = False
    shared: SharedDevice | None = None  # not a setting either. It is set where there are several models


def build_engine(
    model: Model[Any, Any, Any], options: EngineOptions, vocab_size: int | None = None
) -> Engine:
    """Gives a model a scheduler and a KV cache."""
    engine = Engine(model, scheduler_for(model, options), usable_vocabulary(model.config, vocab_size))
    if options.shared:
        engine.device_lock = options.shared.lock
    return engine


def scheduler_for(model: Model[Any, Any, Any], options: EngineOptions) -> Scheduler:
    """Sizes the batch and the KV cache, within the options and the device's memory."""
    config, device = model.config, model.kernels.device
    threads = options.threads or 1
    default_rows, default_tokens = batch_limits(device, model.kernels.name, threads)
    max_rows = options.max_running_rows or default_rows

    per_context = blocks_for(config.n_positions)
    block_bytes = config.n_layer * model.kernels.block_bytes(config)
    least = per_context * block_bytes
    shared = options.shared
    part = shared.cache_share(model_bytes(config, options, device, model.kernels.name)) if shared else 1
    if options.kv_cache_bytes is not None:
        budget, source = options.kv_cache_bytes, "kv_cache_bytes is"
    elif device.startswith("cuda"):
        budget = gpu_cache_bytes(device, options.gpus_per_replica)
        if shared:  # the rest is for the models that may come, and their caches
            left = _gpu_bytes(device, options.gpus_per_replica) - shared.memory_bytes - WORKING_BYTES
            budget = min(budget, max(int(left * part / 2), least))
        if not options.fill_device:
            budget = min(budget, max(int(budget * LIBRARY_SHARE), least))
        source = f"a share of {options.gpus_per_replica:g} of the GPU leaves the cache"
    else:
        budget, source = max(int(cpu_cache_bytes(threads) * max(part, LEAST_CPU_PART)), least), ""
    if budget < least:
        raise StartupError(f"{source} {budget} bytes, but one full context of this model needs {least}")
    prefix_bytes = options.prefix_cache_bytes
    if prefix_bytes is None:
        least_prefix = min(least, blocks_for(LEAST_PREFIX_TOKENS) * block_bytes)
        prefix_bytes = (
            budget if device.startswith("cuda") else max(int(CPU_PREFIX_BYTES * part), least_prefix)
        )
    most_blocks = max_rows * per_context
    if device.startswith("cuda") and options.fill_device:
        most_blocks += min(prefix_bytes // block_bytes, MAX_PREFIX_BLOCKS)
    reserve = reserve_blocks(budget // block_bytes, max_rows, per_context)
    num_blocks = min(budget // block_bytes, most_blocks) + NUM_RESERVES * reserve
    if source:  # a CPU's default has the reserves on top, since unused pages cost nothing
        num_blocks = min(num_blocks, budget // block_bytes)
    step_tokens = options.max_step_tokens or default_tokens
    return Scheduler(num_blocks, max_rows, step_tokens, prefix_bytes // block_bytes, reserve)


def precision_on(device: str, kernels: str, setting: str) -> str:
    """Returns the precision that the named kernels run in, for the setting `precision`."""
    if (device, kernels) == ("cpu", "reference"):  # PyTorch's float16 is many times slower on most CPUs
        return "float32"
    if setting == "auto":
        return "int16" if kernels == "numba" else "float16"
    return setting


def model_bytes(config: ModelConfig, options: EngineOptions, device: str, kernels: str) -> int:
    """Returns a model's size in the shared memory budget: its weights, and its CUDA graphs."""
    precision = precision_on(device, kernels, options.precision)
    return weight_bytes(config, precision, kernels) + graph_bytes(config, options, device)


def graph_bytes(config: ModelConfig, options: EngineOptions, device: str) -> int:
    """Returns about how much memory a model's CUDA graphs keep: that of its largest step."""
    if not (device.startswith("cuda") and wants_triton(options) and options.cuda_graphs):
        return 0
    default_rows, default_tokens = batch_limits(device, "triton")
    tokens = min(options.max_step_tokens or default_tokens, MAX_GRAPH_TOKENS)
    picks = min(most_live_rows(options.max_running_rows or default_rows), tokens)
    token = 28 * config.n_embd + 6 * config.inner_dim  # a layer's activations and deltas, and its input
    pick = 9 * config.vocab_size + 16 * MAX_EDITS_PER_ROW  # logits, the sampler's padded copy, and a mask
    splits = min(tokens, MAX_SPLIT_TOKENS) * ATTENTION_SPLITS * 4 * (config.n_embd + 2 * config.n_head)
    return tokens * token + picks * pick + splits + config.n_layer * LAUNCHES_BYTES


def wants_triton(options: EngineOptions) -> bool:
    """Returns whether a GPU runs the Triton kernels, unless they fail their check."""
    return options.kernels == "auto" and options.precision != "float32"


def weight_bytes(config: ModelConfig, precision: str, kernels: str) -> int:
    """Returns about how much memory the weights take in one of several models, on the named kernels."""
    width, inner, vocabulary = config.n_embd, config.inner_dim, config.vocab_size
    itemsize = {"float32": 4, "float16": 2, "int16": 2 + 8 / 256, "int8": 1 + 4 / 256}[precision]
    layers = config.n_layer * (itemsize * 2 * width * (2 * width + inner) + 4 * (9 * width + inner))
    head = vocabulary * (width * (itemsize if kernels in ("numba", "triton") else 4) + 4)
    rows = vocabulary + (0 if config.alibi_slopes else config.n_positions)
    tables = 0 if kernels == "numba" else 4 * rows * width  # the CPU's own kernels read them from disk
    return int(layers + head + tables)


def default_model_memory(device: str, gpu_share: float) -> int:
    """Returns half of a replica's share of its GPU, or half of the machine's or the container's memory."""
    if device.startswith("cuda"):
        return max(_gpu_bytes(device, gpu_share) // 2, 1)
    return usable_memory() // 2


def batch_limits(device: str, kernels: str, threads: int = 1) -> tuple[int, int]:
    """Returns the default running sequences and token budget, which bounds a prefill's delay of streams."""
    if not device.startswith("cuda"):
        return (rows := cpu_rows(threads)), CPU_STEP_TOKENS_PER_ROW * rows
    if kernels == "reference":  # its attention copies every row's keys, padded to the longest
        return LEAST_ROWS, 1024
    import torch  # here, since the CPU's own kernels run without it

    return (MOST_ROWS, 4096) if torch.cuda.get_device_capability(device) >= (8, 0) else (128, 1024)


def cpu_cache_bytes(threads: int) -> int:
    """Returns the default KV cache. It grows with the batch, up to a quarter of these threads' memory."""
    memory = int(usable_memory() * min(threads / usable_cores(), 1))
    least, most = (CPU_CACHE_BYTES_PER_ROW * rows for rows in (LEAST_ROWS, cpu_rows(threads)))
    if limit := address_space():  # all of the cache is reserved at once
        most = min(most, limit // 8)
    return min(max(memory // 4, least), most)


def gpu_cache_bytes(device: str, share: float) -> int:
    """Returns what is left of a replica's share, with its weights loaded. Ray does not enforce shares."""
    import torch

    free, total = torch.cuda.mem_get_info(device)
    left = int(share * total) - CUDA_CONTEXT_BYTES - torch.cuda.memory_reserved(device)
    return max(0, int(0.9 * (min(left, free) - WORKING_BYTES)))


def _gpu_bytes(device: str, share: float) -> int:
    import torch

    return int(share * torch.cuda.mem_get_info(device)[1]) - CUDA_CONTEXT_BYTES


def usable_vocabulary(config: ModelConfig, tokenizer_size: int | None) -> int:
    return min(tokenizer_size or config.vocab_size, config.vocab_size)

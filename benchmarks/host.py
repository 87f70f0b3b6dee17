"""How fast the host could feed a GPU, timed on a stand-in device that takes no time. It needs no GPU.

The engine, the graphs' buffers and Triton's launch path are the real ones. Kernels are compiled for an H100,
and the driver then launches nothing. In place of the sampler's picks come the tokens of a real text.
"""

import asyncio
import gc
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np
import torch
import triton
import uvloop
from torch import Tensor
from triton.backends.compiler import GPUTarget

from benchmarks.text import parser_with_text, read_tokens
from gpt2_serve.engine.kernels.cuda.cards import card_for
from gpt2_serve.engine.kernels.cuda.kernels import TritonKernels
from gpt2_serve.engine.sizing import EngineOptions
from tests import workloads
from tests.check_gpu import generator
from tests.hardware import describe
from tests.oracle import save_random_model

Result = TypeVar("Result")

CAPABILITY = (9, 0)
H100_OPTIONS = EngineOptions("cpu", max_running_rows=256, max_step_tokens=4096)
TURN_S = 2  # at least, since a shared machine's speed changes from one moment to the next
# Each takes a generator and tokens to make prompts of, and returns tokens a second.
MEASUREMENTS: dict[str, Callable[[Any, list[int]], float]] = {
    "the crowd at 256 clients": lambda thread, ids: generator.crowd(thread, workloads.crowd(ids, 256, 1536)),
    "batch 256 with a repetition penalty": lambda thread, ids: generator.crowd(
        thread, workloads.batch(ids, 256), repetition_penalty=1.2
    ),
    "scoring": lambda thread, ids: generator.scoring(thread, ids[: 64 * 1024]),
    "batch 1": lambda thread, ids: generator.crowd(thread, workloads.batch(ids, 1)),
}


class _Driver:
    utils = SimpleNamespace(
        load_binary=lambda *_: (1, 1, 0, 0, 1024),  # module, function, registers, spills, most threads
        unload_module=lambda module: None,
        get_device_properties=lambda device: {"max_shared_mem": 227 << 10},
    )

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", 10 * CAPABILITY[0] + CAPABILITY[1], 32)

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0

    def launcher_cls(self, source: object, metadata: object) -> Callable[..., None]:
        return lambda *arguments: None


class InstantDevice(TritonKernels):
    """The kernels, and also the stream that captures and replays their graphs."""

    def __init__(self, device: Any, text: list[int]) -> None:
        super().__init__(device, card_for(CAPABILITY))
        triton.runtime.driver.set_active(_Driver())
        self.eager_steps = 0
        self._text, self._picks = np.array(text, np.int32), 0
        self._captured: list[Callable[[], None]] | None = None
        self._zeros = {dtype: torch.zeros(1, dtype=dtype) for dtype in (torch.float16, torch.float32)}

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        super().launch(kernel, grid, *arguments, **constants)
        if kernel.fn.__name__ == "sample":
            pick = partial(self._pick, arguments[2].numpy()[: grid[0]])
            pick() if self._captured is None else self._captured.append(pick)

    def prepare(self, batch: Any) -> Any:
        self.eager_steps += 1
        return super().prepare(batch)

    def capture(self, work: Callable[[], Result]) -> tuple[Callable[[], None], Result]:
        captured: list[Callable[[], None]] = []
        self._captured = captured
        result, self._captured = work(), None

        def replay() -> None:
            for pick in captured:
                pick()

        return replay, result

    def copy(self, target: Tensor, source: Tensor) -> None:
        target.copy_(source)

    def mark(self) -> Callable[[], None]:
        return lambda: None

    def _empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Returns zeros that take no memory, since the host must not pay for the device's."""
        if dtype in self._zeros:
            return self._zeros[dtype].expand(shape)
        return torch.zeros(shape, dtype=dtype)

    def _pick(self, out: np.ndarray) -> None:
        start = self._picks % (len(self._text) - len(out))
        out[:] = self._text[start : start + len(out)]
        self._picks += len(out)


def use_instant_device(text: list[int]) -> None:
    """Makes the generator take its path for a GPU. The checks at start are left out: nothing is computed."""
    torch.set_num_threads(1)
    device = "cpu:0"  # "cpu" would take the path for a CPU
    instant = InstantDevice(device, text)
    gpu: Any = import_module("gpt2_serve.engine.kernels.cuda.load")
    gpu.triton_kernels = lambda device: instant
    gpu.device_stream = lambda: instant
    gpu.check_kernels = gpu.check_graphs = lambda *_: True
    gpu.check_overlap = lambda engine: setattr(engine, "overlap", True)
    loader: Any = import_module("gpt2_serve.engine.load")
    loader.pick_device = lambda name: device


def take_turn(thread: Any, name: str, text: list[int], draw: np.random.Generator) -> tuple[float, ...]:
    """Returns tokens/s on new prompts, the share of steps that were graphs, and the longest collection."""
    engine, times = thread.engine, [0.0, 0.0]  # and then each garbage collection's start and end

    def note(phase: str, info: dict[str, int]) -> None:
        times.append(time.thread_time())

    steps, engine.kernels.eager_steps = engine.counters.steps, 0
    speeds, ends = [], time.perf_counter() + TURN_S
    while time.perf_counter() < ends:
        tokens = draw.choice(text, 200_000).tolist()
        gc.collect(1)  # ages that list, which is no work of the generator's
        gc.callbacks.append(note)
        speeds.append(MEASUREMENTS[name](thread, tokens))
        gc.callbacks.remove(note)
    graphs = 1 - engine.kernels.eager_steps / (engine.counters.steps - steps)
    pause = max(end - began for began, end in zip(times[::2], times[1::2], strict=False))
    return statistics.harmonic_mean(speeds), graphs, pause


def main() -> None:
    parser = parser_with_text(__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="after one to warm up; the median counts")
    args = parser.parse_args()
    asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())  # as Ray does in each replica
    text, draw = read_tokens(args.text, args.model, 50_000), np.random.default_rng(0)
    use_instant_device(text)
    with tempfile.TemporaryDirectory() as folder:
        save_random_model(Path(folder), args.model, n_layer=12, n_embd=16, n_head=1)
        thread = generator.start(Path(folder), H100_OPTIONS)
    if thread.engine.warnings or not thread.engine.graphs:
        raise SystemExit(f"The stand-in device did not get the fastest path: {thread.engine.warnings}")
    print(f"The host's ceilings, and no GPU's figures, on {describe()}\n")
    print("| | Tokens/s | µs a token | Steps as graphs | Longest garbage collection |\n" + "|---" * 5 + "|")
    for name in MEASUREMENTS:
        _, *turns = [take_turn(thread, name, text, draw) for _ in range(args.rounds + 1)]
        speeds, graphs, pauses = zip(*turns, strict=True)
        speed = statistics.median(speeds)
        print(
            f"| {name} | {speed:,.0f} | {1e6 / speed:.2f} | {min(graphs):.1%} | {1e3 * max(pauses):.0f} ms |"
        )
    thread.stop()


if __name__ == "__main__":
    main()

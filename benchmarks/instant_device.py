"""A stand-in for a GPU on which everything takes no time, so that what is timed is the host.

The engine, the graphs' buffers and Triton's launch path are the real ones. Kernels are compiled for an H100,
and the driver then launches nothing. In place of the sampler's picks come the tokens of a real text.
"""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np
import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget

from gpt2_serve.engine.kernels.cuda.cards import card_for
from gpt2_serve.engine.kernels.cuda.kernels import TritonKernels

Result = TypeVar("Result")

CAPABILITY = (9, 0)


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

"""Carries a step's arrays to the device in one copy."""

import math

import torch
from torch import Tensor

from gpt2_serve.engine.kernels.cuda.stream import DeviceStream

SIDES = 2  # copies on the host: one is filled while the device has yet to read the other
PAGE = 1024  # a copy is a whole number of these elements


def pinned(size: int, device: str) -> Tensor:
    return torch.zeros(size, dtype=torch.int32, device="cpu", pin_memory=device.startswith("cuda"))


class Staging:
    """Named 4-byte arrays, side by side in one buffer on the device and in its twins on the host."""

    def __init__(
        self, shapes: dict[str, tuple[torch.dtype, tuple[int, ...]]], device: str, stream: DeviceStream
    ) -> None:
        sizes = [-(-math.prod(shape) // 4) * 4 for _, shape in shapes.values()]  # each starts on 16 bytes
        self._stream = stream
        self._host = [pinned(sum(sizes), device) for _ in range(SIDES)]
        self._device = torch.zeros(sum(sizes), dtype=torch.int32, device=device)
        self._copies: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}  # slicing costs more than copying
        self._last_start, self._last_width = sum(sizes[:-1]), math.prod([*shapes.values()][-1][1][1:])

        def views(buffer: Tensor) -> dict[str, Tensor]:
            parts = zip(shapes.items(), buffer.split(sizes), strict=True)
            return {
                name: part[: math.prod(shape)].view(dtype).view(shape)
                for (name, (dtype, shape)), part in parts
            }

        self.host = [{name: view.numpy() for name, view in views(side).items()} for side in self._host]
        self.device = views(self._device)

    def upload(self, side: int, last_rows: int) -> None:
        """Queues the copy of one side's arrays. Of the last array, only so many rows are sure to go."""
        end = -(-(self._last_start + last_rows * self._last_width) // PAGE) * PAGE
        if (side, end) not in self._copies:
            self._copies[side, end] = self._device[:end], self._host[side][:end]
        self._stream.copy(*self._copies[side, end])

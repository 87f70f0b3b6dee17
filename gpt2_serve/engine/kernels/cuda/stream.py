"""The little that the graphs ask of CUDA: capturing, copying without waiting, and waiting."""

from collections.abc import Callable
from typing import Protocol, TypeVar

import torch
from torch import Tensor

Result = TypeVar("Result")


class DeviceStream(Protocol):
    """A queue of work, which the device runs in order while the host goes on."""

    def capture(self, work: Callable[[], Result]) -> tuple[Callable[[], None], Result]:
        """Returns a function that queues the work's kernels again, and the tensors that they fill."""

    def copy(self, target: Tensor, source: Tensor) -> None:
        """Queues a copy. The host may not touch its side until it has waited for a later mark."""

    def mark(self) -> Callable[[], None]:
        """Returns a function that waits for all that has been queued so far, and for nothing later."""


class CudaStream:
    """Queues work on the calling thread's current stream. Its graphs share one pool of memory."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._warming = torch.cuda.Stream()

    def capture(self, work: Callable[[], Result]) -> tuple[Callable[[], None], Result]:
        self._warming.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._warming):
            work()  # compiles and loads its kernels, which a capture may not
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        # A capture that fails does not put the thread's stream back, so the outer context does.
        with (
            torch.cuda.stream(torch.cuda.current_stream()),
            torch.cuda.graph(graph, pool=self._pool, stream=self._warming, capture_error_mode="thread_local"),
        ):
            result = work()
        return graph.replay, result

    def copy(self, target: Tensor, source: Tensor) -> None:
        target.copy_(source, non_blocking=True)

    def mark(self) -> Callable[[], None]:
        event = torch.cuda.Event()
        event.record()
        return event.synchronize

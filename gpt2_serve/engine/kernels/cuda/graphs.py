"""Replays a whole decode step, head and sampler included, as a CUDA graph.

At GPT-2's size a step is bound by launches and Python, not by arithmetic. There is a graph for each bucket
of batch sizes. All read the same fixed buffers and share one pool of memory, and a step costs one copy to
the device, two more if it edits logits, one replay, and one copy back.
"""

import bisect
import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from gpt2_serve.engine.batch import BLOCK_SIZE, SAMPLING_COLUMNS, Batch, Ints, SamplingBatch, blocks_for
from gpt2_serve.engine.kernels.cuda.kernels import TritonKernels, TritonStep
from gpt2_serve.engine.model import Model

Outputs = tuple[Tensor, Tensor]  # tokens, and the logits that they were picked from
# Captures a step. It returns a function that replays it, and the tensors that each replay fills.
Capture = Callable[[Callable[[], Outputs]], tuple[Callable[[], None], Outputs]]


def buckets(max_rows: int) -> list[int]:
    """Returns the batch sizes that get a graph. Past 16 rows, padding is under a third of a bucket."""
    sizes = {1, 2, 4, 8, *(factor << shift for factor in (2, 3) for shift in range(3, max_rows.bit_length()))}
    return sorted({size for size in sizes if size < max_rows} | {max_rows})


class CudaCapture:
    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, step: Callable[[], Outputs]) -> tuple[Callable[[], None], Outputs]:
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()  # compiles and loads its kernels, which a capture may not
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        # A capture that fails does not put the thread's stream back, so the outer context does.
        with (
            torch.cuda.stream(torch.cuda.current_stream()),
            torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"),
        ):
            outputs = step()
        return graph.replay, outputs


class _Inputs:
    """Named 4-byte arrays, side by side in one buffer on the host and its twin on the device."""

    def __init__(self, shapes: dict[str, tuple[torch.dtype, tuple[int, ...]]], device: str) -> None:
        sizes = [-(-math.prod(shape) // 4) * 4 for _, shape in shapes.values()]  # each starts on 16 bytes
        self._host = torch.zeros(
            sum(sizes), dtype=torch.int32, device="cpu", pin_memory=device.startswith("cuda")
        )
        self._device = torch.zeros(sum(sizes), dtype=torch.int32, device=device)

        def views(buffer: Tensor) -> dict[str, Tensor]:
            parts = zip(shapes.items(), buffer.split(sizes), strict=True)
            return {
                name: part[: math.prod(shape)].view(dtype).view(shape)
                for (name, (dtype, shape)), part in parts
            }

        self.host = {name: view.numpy() for name, view in views(self._host).items()}
        self.device = views(self._device)

    def upload(self) -> None:
        """Starts the copy to the device. The host's side must not change until the step has ended."""
        self._device.copy_(self._host, non_blocking=True)


class DecodeGraphs:
    def __init__(
        self,
        model: Model[Tensor, TritonStep, Tensor],
        kernels: TritonKernels,
        caches: list[Tensor],
        vocab_size: int,
        max_rows: int,
        capture: Capture,
    ) -> None:
        self._model, self._kernels, self._caches, self._vocab_size = model, kernels, caches, vocab_size
        self._spare_block = len(caches[0]) // BLOCK_SIZE - 1
        self.buckets = buckets(max_rows)
        device, context = kernels.device, model.config.n_positions
        self._inputs = _Inputs(
            dict.fromkeys(("tokens", "positions", "slots"), (torch.int32, (max_rows,)))
            | {
                "params": (torch.float32, (max_rows, len(SAMPLING_COLUMNS))),
                "edit_starts": (torch.int32, (max_rows + 1,)),
                "tables": (torch.int32, (max_rows, blocks_for(context))),
            },
            device,
        )
        self._tiles = torch.tensor([(row, row, 1) for row in range(max_rows)], dtype=torch.int32).to(device)
        self._edit_tokens = torch.zeros(max_rows * context, dtype=torch.int32, device=device)
        self._edit_values = torch.zeros(max_rows * context, 3, dtype=torch.float32, device=device)

        kernels.select_device()
        self._pad(0, max_rows)
        self._inputs.upload()
        # The largest first, so that the smaller ones fit in the memory that it has used.
        self._graphs = {rows: capture(partial(self.step, rows)) for rows in reversed(self.buckets)}

    def step(self, rows: int) -> Outputs:
        """Runs what a graph captures. It may depend only on `rows` and the fixed buffers' contents."""
        given = {name: array[:rows] for name, array in self._inputs.device.items()}
        step = TritonStep(
            given["tokens"],
            given["positions"],
            given["slots"],
            self._tiles[:rows],
            given["tables"],
            given["tokens"],
        )
        logits = self._model.head(self._model.forward(step, self._caches))
        edits = self._inputs.device["edit_starts"], self._edit_tokens, self._edit_values
        sampling = [*edits, given["params"]]
        tokens = torch.empty_like(given["tokens"])
        self._kernels.sample_on_device(logits, sampling, self._vocab_size, tokens)
        return tokens, logits

    def run(self, batch: Batch, sampling: SamplingBatch) -> tuple[Ints, Tensor] | None:
        """Replays a step in which every row picks a token, or returns None if its edits do not fit.

        Each token of a draft runs as a sequence of its own, over the same blocks.
        """
        rows, edits, host = len(batch.tokens), len(sampling.edit_tokens), self._inputs.host
        if edits > len(self._edit_tokens):
            return None
        bucket = self.buckets[bisect.bisect_left(self.buckets, rows)]
        host["tokens"][:rows], host["positions"][:rows], host["slots"][:rows] = (
            batch.tokens,
            batch.positions,
            batch.slots(),
        )
        host["tables"][:rows, : batch.block_tables.shape[1]] = batch.block_tables[batch.sequence_of_rows()]
        host["edit_starts"][: rows + 1] = sampling.edit_starts
        host["params"][:rows] = sampling.params
        self._pad(rows, bucket)

        self._kernels.select_device()
        self._inputs.upload()
        if edits:
            self._edit_tokens[:edits].copy_(torch.from_numpy(sampling.edit_tokens))
            self._edit_values[:edits].copy_(torch.from_numpy(sampling.edit_values))
        replay, (tokens, logits) = self._graphs[bucket]
        replay()
        return np.array(tokens[:rows].cpu().numpy()), logits

    def _pad(self, rows: int, bucket: int) -> None:
        """Fills a bucket with greedy rows of token 0, at position 0 of a block that no sequence holds."""
        host = self._inputs.host
        for name in ("tokens", "positions", "params"):
            host[name][rows:bucket] = 0
        host["slots"][rows:bucket] = self._spare_block * BLOCK_SIZE
        host["tables"][rows:bucket, 0] = self._spare_block
        host["edit_starts"][rows + 1 : bucket + 1] = host["edit_starts"][rows]

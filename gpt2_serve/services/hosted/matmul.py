"""Makes a transformers model batch-invariant on the CPU: an input has the same bits in every batch.

PyTorch's matmuls choose their method by the number of rows and threads, so a row's last digits change with
its neighbours. The engine's matmul sums in one fixed order, and replaces them in the linear layers. The
other operations work row by row, and must run under `one_thread`.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from gpt2_serve.machine.capacity import usable_cores

if TYPE_CHECKING:
    from gpt2_serve.engine.kernels.cpu.kernels import CpuKernels

MAX_THREADS = 4  # by default: the cores are the generator's; more load starts more replicas
# In these architectures the only other matmuls are attention's, which take one head of one input at a time.
# Others are never batched: a few trial lengths could not show that all of their matmuls are invariant.
BATCHED_TYPES = ("bert", "distilbert", "roberta", "xlm-roberta", "camembert", "electra")


def use_fixed_order(module: nn.Module, threads: int | None = None) -> "CpuKernels | None":
    """Replaces each linear layer's matmul. Returns the kernels, or None if the processor cannot run them."""
    from gpt2_serve.engine.kernels.cpu import host  # here, since a GPU machine need not have Numba
    from gpt2_serve.engine.kernels.cpu.kernels import CpuKernels

    if not host.SUPPORTED:
        return None
    kernels = CpuKernels("float32", threads or min(usable_cores(), MAX_THREADS))
    for layer in module.modules():
        if type(layer) is nn.Linear:
            layer.forward = _matmul(kernels, layer)  # type: ignore[method-assign, assignment]
    return kernels


def _matmul(kernels: "CpuKernels", layer: nn.Linear) -> Callable[[Tensor], Tensor]:
    inputs, outputs = layer.in_features, layer.out_features
    bias = np.zeros(outputs, np.float32) if layer.bias is None else layer.bias.detach().numpy()
    multiply = kernels.linear(layer.weight.detach().numpy().T, bias, "linear")

    def forward(x: Tensor) -> Tensor:
        rows = kernels.commands.buffer(x.numel() // inputs, inputs)
        torch.from_numpy(rows.view()).view(x.shape).copy_(x)
        result = multiply(rows)
        kernels.finish()
        # The buffer's memory is reused once it is dropped, so this must be a copy.
        return torch.from_numpy(result.view()[:, :outputs].copy()).view(*x.shape[:-1], outputs)

    return forward


@torch.inference_mode()
def is_batch_invariant(model: nn.Module, ids: list[int]) -> bool:
    """Checks the architecture, and that prefixes of `ids` give the same bits alone and in a batch."""

    def states(batch: Tensor) -> Tensor:
        output: Tensor = model(input_ids=batch, attention_mask=torch.ones_like(batch))[0]
        return output

    config: Any = model.config
    if config.model_type not in BATCHED_TYPES or config.hidden_size % (16 * config.num_attention_heads):
        return False
    for length in (2, 3, 5, 8, len(ids)):  # methods differ most among small sizes
        batch = torch.tensor([ids[: length - 1] + ids[-1:]]).repeat(3, 1)
        alone = states(batch[:1])
        if not all(torch.equal(row, alone[0]) for row in states(batch)):
            return False
    return True

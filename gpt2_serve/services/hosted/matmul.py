"""Makes a transformers model give a row the same bits in every batch, on the CPU.

PyTorch's matrix products choose their method by the number of rows and threads, so a row's last digits
change with its neighbours. The engine's product sums in one fixed order, and takes their place. What is
left works row by row, and runs on one thread.
"""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from gpt2_serve.engine.kernels.cpu.kernels import CpuKernels

MOST_THREADS = 4  # the cores are the generator's; more load starts more replicas
# Their only other products are in attention, one head at a time. A few tries cannot clear any other kind.
BATCHED_TYPES = ("bert", "distilbert", "roberta", "xlm-roberta", "camembert", "electra")


def use_fixed_order(*modules: nn.Module) -> str:
    """Replaces the product of each linear layer, where the processor allows. Returns the kernels' name."""
    from gpt2_serve.engine.kernels.cpu import host  # here, since a GPU machine need not have Numba
    from gpt2_serve.engine.kernels.cpu.kernels import CpuKernels

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    torch.set_num_threads(1)
    if not host.SUPPORTED:
        return "reference"
    kernels = CpuKernels("float32", min(cores, MOST_THREADS))
    for module in modules:
        for layer in module.modules():
            if type(layer) is nn.Linear:
                layer.forward = _product(kernels, layer)  # type: ignore[method-assign, assignment]
    return kernels.name


def _product(kernels: "CpuKernels", layer: nn.Linear) -> Callable[[Tensor], Tensor]:
    inputs, outputs = layer.in_features, layer.out_features
    bias = torch.zeros(outputs) if layer.bias is None else layer.bias.detach()
    multiply = kernels.linear(layer.weight.detach().T, bias, "linear")

    def forward(x: Tensor) -> Tensor:
        rows = kernels.commands.buffer(x.numel() // inputs, inputs)
        torch.from_numpy(rows.view()).view(x.shape).copy_(x)
        result = multiply(rows)
        kernels.finish()
        # The buffer's memory is lent again once it is dropped, so this must be a copy.
        return torch.from_numpy(result.view()[:, :outputs].copy()).view(*x.shape[:-1], outputs)

    return forward


@torch.inference_mode()
def batches_exactly(model: nn.Module, ids: list[int]) -> bool:
    """Whether a row has the same bits alone and beside others. Some architectures multiply in other ways."""

    def states(rows: Tensor) -> Tensor:
        output: Tensor = model(input_ids=rows, attention_mask=torch.ones_like(rows))[0]
        return output

    config: Any = model.config
    if config.model_type not in BATCHED_TYPES or config.hidden_size % (16 * config.num_attention_heads):
        return False
    for length in (2, 3, 5, 8, len(ids)):  # methods differ most among small sizes
        rows = torch.tensor([ids[: length - 1] + ids[-1:]]).repeat(3, 1)
        alone = states(rows[:1])
        if not all(torch.equal(row, alone[0]) for row in states(rows)):
            return False
    return True

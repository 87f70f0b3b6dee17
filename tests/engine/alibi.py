"""A tiny random GPT-2 with ALiBi and exact GELU, and its forward pass in plain PyTorch."""

import math

import numpy as np
import torch
import torch.nn.functional as F

from gpt2_serve.engine.batch import Batch, blocks_for
from gpt2_serve.models.checkpoint import Checkpoint
from gpt2_serve.models.config import ModelConfig


def slopes_for(heads):
    """Returns ALiBi's slopes. Heads past a power of two take every other slope of the next power."""
    power = 2 ** int(math.log2(heads))
    steps = [*range(2, 2 * power + 1, 2), *range(1, 2 * (heads - power), 2)]
    return tuple(2 ** (-4 * step / power) for step in steps)


def alibi_checkpoint(n_head=3, n_embd=42, n_layer=2, vocab_size=203, n_positions=170, **options):
    options = {"alibi_slopes": slopes_for(n_head), "activation_function": "gelu"} | options
    config = ModelConfig(vocab_size, n_positions, n_embd, n_layer, n_head, **options)
    random, width, inner = torch.Generator().manual_seed(0), n_embd, config.inner_dim
    parts = {"ln_1": (width,), "attn.c_attn": (width, 3 * width), "attn.c_proj": (width, width)}
    parts |= {"ln_2": (width,), "mlp.c_fc": (width, inner), "mlp.c_proj": (inner, width)}
    shapes = {f"h.{layer}.{name}": shape for layer in range(n_layer) for name, shape in parts.items()}
    weights = {"wte.weight": torch.randn(vocab_size, width, generator=random) / math.sqrt(width)}
    for name, shape in (shapes | {"ln_f": (width,)}).items():
        noise = torch.randn(shape, generator=random)
        weights[f"{name}.weight"] = 1 + 0.1 * noise if len(shape) == 1 else noise / math.sqrt(shape[0])
        weights[f"{name}.bias"] = 0.1 * torch.randn(shape[-1], generator=random)
    return Checkpoint("alibi", config, {name: weight.numpy().copy for name, weight in weights.items()})


def plain_logits(checkpoint, ids):
    """Returns every position's logits, computed in float64."""
    config = checkpoint.config
    weights = {name: torch.from_numpy(read()).double() for name, read in checkpoint.readers.items()}

    def norm(x, name):
        return F.layer_norm(x, x.shape[1:], weights[f"{name}.weight"], weights[f"{name}.bias"])

    def linear(x, name):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x = weights["wte.weight"][ids]
    for layer in (f"h.{i}" for i in range(config.n_layer)):
        qkv = linear(norm(x, f"{layer}.ln_1"), f"{layer}.attn.c_attn")
        mixed = plain_attention(qkv, config.alibi_slopes, torch.arange(len(ids)))
        x = x + linear(mixed, f"{layer}.attn.c_proj")
        x = x + linear(F.gelu(linear(norm(x, f"{layer}.ln_2"), f"{layer}.mlp.c_fc")), f"{layer}.mlp.c_proj")
    return (norm(x, "ln_f") @ weights["wte.weight"].T).float()


def plain_attention(qkv, slopes, rows):
    """Returns the given rows of causal attention over a whole sequence's [T, 3D]."""
    queries, keys, values = qkv.view(len(qkv), 3, len(slopes), -1).permute(1, 2, 0, 3)  # each [H, T, d]
    distances = rows[:, None] - torch.arange(len(qkv))
    scores = queries[:, rows] @ keys.mT / math.sqrt(keys.shape[-1])
    scores -= torch.tensor(slopes, dtype=qkv.dtype)[:, None, None] * distances
    return (scores.masked_fill(distances < 0, -math.inf).softmax(-1) @ values).transpose(0, 1).flatten(1)


def far_keys(length):
    """Returns a config of one head, a sequence's [T, 3D] in float16, and its last row of attention.

    Two early keys score enough to make up for their distance, so their weights show any rounding of it.
    """
    slope, qkv = 453.7 / length, torch.randn(length, 48, generator=torch.Generator().manual_seed(0))
    qkv[-1, :16] = 4 * torch.eye(16)[0]  # so that a key's first number is its scaled score
    for early in (5, 77):
        qkv[early, 16] = slope * (length - early) + 3
    qkv = qkv.half()
    config = ModelConfig(n_positions=length, n_embd=16, n_head=1, alibi_slopes=(slope,))
    return config, qkv, plain_attention(qkv.double(), (slope,), torch.tensor([length - 1])).float()


def batch_of(start, end):
    """Returns a step of one sequence, whose blocks lie in order."""
    positions, blocks = np.arange(start, end, dtype=np.int32), np.arange(blocks_for(end), dtype=np.int32)
    return Batch(positions, positions, np.array([0, end - start], np.int32), blocks[None])

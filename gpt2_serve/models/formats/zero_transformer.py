"""Reads ZeRO-transformer's GPT-2, which has ALiBi in place of a position embedding, and no config."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from gpt2_serve.errors import StartupError
from gpt2_serve.models.config import EMBEDDING, parse_config
from gpt2_serve.models.formats.nanogpt import from_linear_layers, zeros
from gpt2_serve.models.state_dict import LazyTensor, ModelWeights

SLOPES = "blocks.0.attn.slopes"
_MODULES = {
    "ln1": "ln_1",
    "ln2": "ln_2",
    "attn.fc_resid": "attn.c_proj",
    "mlp.fc1": "mlp.c_fc",
    "mlp.fc_resid": "mlp.c_proj",
}


def read(source: str, tensors: dict[str, LazyTensor], path: Path) -> ModelWeights:
    rest = dict(tensors)

    def take(name: str, dimensions: int) -> LazyTensor:
        if name not in rest or len(rest[name].shape) != dimensions:
            raise StartupError(f"model {source!r} has no {dimensions}-dimensional weight named {name}")
        return rest.pop(name)

    def layer_of(block: str, module: str, dimensions: int) -> tuple[LazyTensor, LazyTensor]:
        """Takes a weight and its bias, which is zero if no block has one there."""
        weight = take(f"{block}{module}.weight", dimensions)
        has_bias = any(name.endswith(f"{module}.bias") for name in tensors)
        return weight, take(f"{block}{module}.bias", 1) if has_bias else zeros(weight.shape[:1])

    layers = len({found[1] for name in tensors if (found := re.match(r"blocks\.(\d+)\.", name))})
    renamed = {EMBEDDING: take(EMBEDDING, 2)}
    renamed["ln_f.weight"], renamed["ln_f.bias"] = layer_of("", "norm", 1)
    slopes, contexts = set(), []
    for layer in range(layers):
        block = f"blocks.{layer}."
        slopes.add(tuple(take(f"{block}attn.slopes", 1)().tolist()))
        contexts.append(take(f"{block}attn.mask", 4).shape[-1])
        qkv = [layer_of(block, f"attn.{each}", 2) for each in ("query", "key", "value")]
        for index, part in enumerate(("weight", "bias")):
            renamed[f"h.{layer}.attn.c_attn.{part}"] = _stacked(source, [each[index] for each in qkv])
        for theirs, ours in _MODULES.items():
            found_layer = layer_of(block, theirs, 1 if theirs.startswith("ln") else 2)
            renamed[f"h.{layer}.{ours}.weight"], renamed[f"h.{layer}.{ours}.bias"] = found_layer
    if len(slopes) != 1 or not np.isfinite(list(slopes)).all():
        raise StartupError(f"model {source!r}: the ALiBi slopes must be finite, and the same in every block")

    alibi = tuple(map(float, slopes.pop()))
    vocab_size, width = renamed[EMBEDDING].shape
    sizes = {"vocab_size": vocab_size, "n_embd": width, "n_layer": layers, "n_head": len(alibi)}
    sizes |= {"n_positions": min(contexts), "n_inner": renamed["h.0.mlp.c_fc.weight"].shape[0]}
    config = replace(parse_config({**sizes, "activation_function": "gelu"}, path), alibi_slopes=alibi)
    extras = {"alibi_slopes": list(alibi)}
    return from_linear_layers(source, config, rest | renamed, "ZeRO-transformer model", extras)


def _stacked(source: str, parts: list[LazyTensor]) -> LazyTensor:
    if len({part.shape for part in parts}) != 1:
        raise StartupError(f"model {source!r}: its query, key and value differ in shape")
    rows, *others = parts[0].shape
    return LazyTensor((len(parts) * rows, *others), lambda: np.concatenate([part() for part in parts]))

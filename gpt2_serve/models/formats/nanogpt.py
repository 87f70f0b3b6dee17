"""Reads nanoGPT's checkpoints: GPT-2's names, with [out, in] weights and optional biases."""

import re
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from gpt2_serve.errors import StartupError
from gpt2_serve.models.config import ModelConfig, parse_config
from gpt2_serve.models.formats.base import (
    EMBEDDING,
    HEAD,
    POSITIONS,
    Stored,
    Weights,
    refuse_unknown,
    shapes,
)

_MATRIX = re.compile(r"h\.\d+\.(attn|mlp)\.\w+\.weight")
_MASK = re.compile(r"h\.\d+\.attn\.bias")  # saved where PyTorch had no flash attention


def has_layout(tensors: dict[str, Stored]) -> bool:
    """Says whether the weights are [out, in]. The query, key and value matrix shows it, being not square."""
    qkv = tensors.get("h.0.attn.c_attn.weight")
    return qkv is not None and len(qkv.shape) == 2 and qkv.shape[0] == 3 * qkv.shape[1]


def read(source: str, tensors: dict[str, Stored], options: dict[str, Any], path: Path) -> Weights:
    """Reads the weights. `options` are as `read_options` gives them, from `path`."""
    tensors = {name: tensor for name, tensor in tensors.items() if not _MASK.fullmatch(name)}
    if HEAD in tensors:
        tensors.setdefault(EMBEDDING, tensors[HEAD])
    for name in (EMBEDDING, POSITIONS):
        if name not in tensors or len(tensors[name].shape) != 2:
            raise StartupError(f"model {source!r} has no matrix named {name}, which nanoGPT's GPT-2 has")
    (vocab_size, width), (context, _) = tensors[EMBEDDING].shape, tensors[POSITIONS].shape
    # Early checkpoints leave vocab_size out of their model_args.
    sizes = {"vocab_size": vocab_size, "n_embd": width, "n_positions": context}
    raw = {**options, **sizes, "model_type": "gpt2"}
    config = parse_config(raw, path)
    special = {key: raw[key] for key in ("bos_token_id", "eos_token_id") if isinstance(raw.get(key), int)}
    return from_linear_layers(source, config, tensors, "nanoGPT model", special)


def from_linear_layers(
    source: str, config: ModelConfig, tensors: dict[str, Stored], kind: str, extras: dict[str, Any]
) -> Weights:
    """Turns `nn.Linear` weights to [in, out], and gives zeros to each kind of layer that has no biases."""
    tensors = {name: each.transposed() if _MATRIX.fullmatch(name) else each for name, each in tensors.items()}
    if config.n_layer > len(tensors):
        raise StartupError(f"model {source!r} has too few weights for {config.n_layer} layers")
    expected = dict(shapes(config))
    refuse_unknown(source, tensors.keys() - expected.keys(), kind)
    held = set(map(_kind, tensors))
    lacking = (name for name in expected if name.endswith(".bias") and _kind(name) not in held)
    tensors |= {name: zeros(expected[name]) for name in lacking}
    described = {name: value for name, value in asdict(config).items() if name != "alibi_slopes"}
    return Weights(config, tensors, {"model_type": "gpt2", **described, **extras})


def zeros(shape: tuple[int, ...]) -> Stored:
    return Stored(shape, partial(np.zeros, shape, "f"))


def _kind(name: str) -> str:
    return re.sub(r"^h\.\d+\.", "", name)

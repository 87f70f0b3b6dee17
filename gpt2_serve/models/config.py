"""Reads the shape of a GPT-2 from its config.json. Imports no torch, so a start can fail fast."""

import sys
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from gpt2_serve.errors import StartupError, quote
from gpt2_serve.models.model_files import read_json

# transformers' names for one function. Two more, prelu and xielu, have weights, and are refused.
_SAME_ACTIVATION = {
    "gelu_accurate": "gelu_new",
    "gelu_fast": "gelu_new",
    "gelu_python_tanh": "gelu_new",
    "gelu_pytorch_tanh": "gelu_new",
    "gelu_python": "gelu",
    "swish": "silu",
}
ACTIVATIONS = (
    *("linear", "gelu_new", "gelu", "gelu_10", "quick_gelu", "silu", "mish", "hardswish"),
    *("relu", "relu2", "relu6", "leaky_relu", "sigmoid", "tanh", "laplace", "sqrtsoftplus"),
)
SAME_FIELD = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}
# transformers' classes with no language-model head: the module that each has instead, and any task.
OTHER_HEADS: dict[str, tuple[str, str | None]] = {
    "GPT2ForSequenceClassification": ("score", "text-classification"),
    "GPT2ForTokenClassification": ("classifier", "token-classification"),
    "GPT2ForQuestionAnswering": ("qa_outputs", None),
}


@dataclass(frozen=True)
class ModelConfig:
    """The fields of transformers' GPT2Config that change what the model computes."""

    vocab_size: int = 50257
    n_positions: int = 1024
    n_embd: int = 768
    n_layer: int = 12
    n_head: int = 12
    n_inner: int | None = None
    activation_function: str = "gelu_new"
    layer_norm_epsilon: float = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    tie_word_embeddings: bool = True
    alibi_slopes: tuple[float, ...] = ()  # one for each head, in a model with no position embedding

    @property
    def head_dim(self) -> int:
        return self.n_embd // self.n_head

    @property
    def inner_dim(self) -> int:
        return self.n_inner or 4 * self.n_embd

    def attention_scale(self, layer: int) -> float:
        scale: float = self.head_dim**-0.5 if self.scale_attn_weights else 1.0
        return scale / (layer + 1) if self.scale_attn_by_inverse_layer_idx else scale


def read_config(folder: Path) -> ModelConfig:
    return parse_config(read_json(folder / "config.json"), folder / "config.json")


def parse_config(raw: dict[str, Any], path: Path) -> ModelConfig:
    """Checks a config in transformers' terms. Errors name `path`, where it came from."""
    # The oldest checkpoints have no model_type.
    if raw.get("model_type", "gpt2" if "n_embd" in raw else None) != "gpt2":
        raise StartupError(f"{path} has model_type {quote(raw.get('model_type'))}: only gpt2 can be served")
    if raw.get("quantization_config"):
        raise quantized(f"{path} sets quantization_config")
    for name in ("add_cross_attention", "pruned_heads"):
        if raw.get(name):
            raise StartupError(f"{path} sets {name}, which is not supported")
    if "AutoModelForCausalLM" in str(raw.get("auto_map")):
        raise StartupError(f"{path} sets auto_map: a checkpoint's own code is never run")
    for architecture, (_, task) in OTHER_HEADS.items():
        if architecture in str(raw.get("architectures")):
            raise not_a_language_model(f"{path} describes a {architecture}", task)

    raw = raw | {name: raw[alias] for alias, name in SAME_FIELD.items() if alias in raw}
    names = [field.name for field in fields(ModelConfig) if field.name != "alibi_slopes"]
    values = {name: raw[name] for name in names if raw.get(name) is not None}
    for name, value in values.items():
        if not _valid(name, value):
            raise StartupError(f"{path} sets {name} to {quote(value)}, which is not supported")
    if values.get("activation_function") in _SAME_ACTIVATION:
        values["activation_function"] = _SAME_ACTIVATION[values["activation_function"]]
    config = ModelConfig(**values)
    if config.n_embd % config.n_head:
        raise StartupError(f"{path}: n_embd ({config.n_embd}) is no multiple of n_head ({config.n_head})")
    return config


def quantized(found: str) -> StartupError:
    return StartupError(f"{found}, so the model is quantized: serve the model that it was made from")


def not_a_language_model(found: str, task: str | None) -> StartupError:
    if task is None:
        return StartupError(f"{found}, which cannot be served: transformers no longer has its pipeline")
    return StartupError(
        f"{found}, which is not a language model: serve it at /forward, "
        f"with --task {task} and --pipeline-model"
    )


def _valid(name: str, value: Any) -> bool:
    default = getattr(ModelConfig, name)
    if name == "activation_function":
        return value in (*ACTIVATIONS, *_SAME_ACTIVATION)
    if isinstance(default, bool):
        return value in (True, False)
    if isinstance(default, float):
        return isinstance(value, int | float) and 0 <= value <= sys.float_info.max
    return type(value) is int and value > 0

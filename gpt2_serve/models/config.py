"""Reads what a model's configs say: the shape of the GPT-2, and its defaults for generating."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from gpt2_serve.errors import StartupError, quote
from gpt2_serve.sampling_params import ALIASES, OPTIONS, EarlyStopping, Phrases, TokenIds

Shape = tuple[int, ...]

EMBEDDING, POSITIONS, HEAD = "wte.weight", "wpe.weight", "lm_head.weight"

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

# The options of a generation config that the setting `generation_config: model` applies.
APPLIED = (
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p", "repetition_penalty"),
    *("no_repeat_ngram_size", "bad_words_ids", "suppress_tokens", "num_beams", "length_penalty"),
    *("early_stopping", "max_new_tokens", "min_new_tokens", "max_length", "min_length"),
)
# The first two are always used, and the rest change no token.
_NOT_OPTIONS = (
    *("bos_token_id", "eos_token_id", "pad_token_id", "transformers_version", "use_cache"),
    *("cache_implementation", "output_attentions", "output_hidden_states", "output_scores", "output_logits"),
    "return_dict_in_generate",
)
# transformers' other options that change the tokens.
_NOT_APPLIED = (
    *("max_time", "stop_strings", "top_h", "epsilon_cutoff", "eta_cutoff", "encoder_repetition_penalty"),
    *("renormalize_logits", "forced_bos_token_id", "forced_eos_token_id", "remove_invalid_values"),
    *("exponential_decay_length_penalty", "begin_suppress_tokens", "sequence_bias", "token_healing"),
    *("guidance_scale", "watermarking_config", "num_return_sequences", "encoder_no_repeat_ngram_size"),
    *("penalty_alpha", "dola_layers", "diversity_penalty", "num_beam_groups", "force_words_ids"),
)
TRANSFORMERS_TOP_K = 50
_UNASKED = {"max_length": 20, "do_sample": False, "top_k": TRANSFORMERS_TOP_K}  # in every old config.json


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


def shapes(config: ModelConfig) -> Iterator[tuple[str, Shape]]:
    """Names each weight of a model, with its shape."""
    width, inner = config.n_embd, config.inner_dim
    layer: dict[str, Shape] = {
        "ln_1": (width,),
        "attn.c_attn": (width, 3 * width),
        "attn.c_proj": (width, width),
        "ln_2": (width,),
        "mlp.c_fc": (width, inner),
        "mlp.c_proj": (inner, width),
    }
    yield EMBEDDING, (config.vocab_size, width)
    if not config.alibi_slopes:
        yield POSITIONS, (config.n_positions, width)
    for index in range(config.n_layer):
        for module, shape in layer.items():
            yield f"h.{index}.{module}.weight", shape
            yield f"h.{index}.{module}.bias", shape[-1:]
    yield from (("ln_f.weight", (width,)), ("ln_f.bias", (width,)), (HEAD, (config.vocab_size, width)))


def parse_config(raw: dict[str, Any], path: Path | str) -> ModelConfig:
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


def options_in(model_config: dict[str, Any]) -> dict[str, Any]:
    """Returns the options in a config.json, which stand in for a missing generation_config.json."""
    return {name: value for name, value in model_config.items() if name in APPLIED or name in _NOT_APPLIED}


def read_defaults(
    file: dict[str, Any], wanted: bool, vocab_size: int, context: int
) -> tuple[dict[str, Any], list[str]]:
    """Returns the defaults, by option, and a warning if any of the file's options is not among them."""
    options = {name: value for name, value in file.items() if _changes_tokens(name, value)}
    applied = {name: value for name, value in options.items() if wanted and name in APPLIED}
    if applied.get("do_sample"):
        applied.pop("num_beams", None)  # beam search does not sample
    warnings = []
    chosen = (name for name, value in options.items() if value != _UNASKED.get(name))
    if left := ", ".join(quote(name) for name in chosen if name not in applied):
        remedy = "They are not supported" if wanted else "The setting generation_config: model applies them"
        warnings.append(f"The checkpoint has generation options that are not applied: {left}. {remedy}")
    if not wanted:
        return {}, warnings

    defaults = {ALIASES.get(name, name): _checked(name, value, vocab_size) for name, value in applied.items()}
    # What the file leaves out has transformers' default, and a count of new tokens wins over a length.
    defaults.setdefault("do_sample", False)
    if file.get("top_k") is None:
        defaults["top_k"] = TRANSFORMERS_TOP_K
    for tokens, length in (("max_tokens", "max_length"), ("min_tokens", "min_length")):
        if tokens in defaults:
            defaults.pop(length, None)
    for name, most in (("max_tokens", context - 1), ("max_length", context)):
        if name in defaults:
            defaults[name] = min(defaults[name], most)
    return defaults, warnings


def _changes_tokens(name: str, value: Any) -> bool:
    if value is None or value == [] or name.startswith("_") or name in _NOT_OPTIONS:
        return False
    if name in APPLIED:
        return name == "max_new_tokens" or bool(value != OPTIONS[ALIASES.get(name, name)].default)
    return value is True or (value not in (0, 1) or name.endswith("_id"))


def _checked(name: str, value: Any, vocab_size: int) -> Any:
    def are_ids(ids: Any) -> bool:
        return (
            isinstance(ids, list) and bool(ids) and all(type(i) is int and 0 <= i < vocab_size for i in ids)
        )

    option = OPTIONS[ALIASES.get(name, name)]
    if option.type == TokenIds and are_ids(value):
        return tuple(value)
    if option.type == Phrases and isinstance(value, list) and all(map(are_ids, value)):
        return tuple(map(tuple, value))
    if option.bounds and type(value) in ((int, float) if option.type is float else (int,)):
        if option.bounds["ge"] <= value <= option.bounds.get("le", sys.float_info.max):
            return float(value) if option.type is float else value
    elif option.type in (bool | None, EarlyStopping) and (
        isinstance(value, bool) or (value, option.type) == ("never", EarlyStopping)
    ):
        return value
    raise StartupError(
        f"the checkpoint's generation config sets {name} to {quote(value)}, which is not valid"
    )

"""Reads the checkpoints of nanoGPT's family: GPT-2's names, with [out, in] weights and optional biases.

It finds the options that the model was built with, and refuses those that only a fork has.
"""

import re
from dataclasses import asdict, fields
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from gpt2_serve.errors import StartupError, quote
from gpt2_serve.models.config import EMBEDDING, HEAD, POSITIONS, SAME_FIELD, ModelConfig, parse_config, shapes
from gpt2_serve.models.model_files import read_json
from gpt2_serve.models.saved_model import SavedModel
from gpt2_serve.models.state_dict import LazyTensor, ModelWeights, StateDict, refuse_unknown, unwrapped

_MATRIX = re.compile(r"h\.\d+\.(attn|mlp)\.\w+\.weight")
_MASK = re.compile(r"h\.\d+\.attn\.bias")  # saved where PyTorch had no flash attention

EXACT, TANH = "gelu", "gelu_new"
_HONOURED = {*(field.name for field in fields(ModelConfig)), *SAME_FIELD} - {"alibi_slopes"}
# These show in the weights, or steer only training or speed.
_HARMLESS = re.compile(
    r"block_size|bias|model_type|architectures|(bos|eos|pad)_token_id|(\w+_)?(dropout|pdrop)"
    r"|(use_)?flash(_attn|_attention)?|gradient_checkpointing|compile|device|(torch_)?dtype|batch_size"
    r"|n_ctx|initializer_range|summary_\w+|task_specific_params|use_cache|transformers_version|temperature"
    r"|learning_rate|(min_)?lr|weight_decay|beta[12]|grad_clip|(max|warmup|lr_decay|eval)_iters|seed"
)
_ACTIVATION = re.compile(r"(hidden_|mlp_)?act(ivation)?(_(fn|func|function|type))?|nonlinearity")


def read(model: SavedModel, saved: StateDict, tensors: dict[str, LazyTensor]) -> ModelWeights:
    """`tensors` are those of `saved`, without their prefix."""
    source = model.source
    options, path = _read_options(model, saved)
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
    source: str, config: ModelConfig, tensors: dict[str, LazyTensor], kind: str, extras: dict[str, Any]
) -> ModelWeights:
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
    return ModelWeights(config, tensors, {"model_type": "gpt2", **described, **extras})


def zeros(shape: tuple[int, ...]) -> LazyTensor:
    return LazyTensor(shape, partial(np.zeros, shape, "f"))


def _kind(name: str) -> str:
    return re.sub(r"^h\.\d+\.", "", name)


def _read_options(model: SavedModel, saved: StateDict) -> tuple[dict[str, Any], Path]:
    """Returns the options in transformers' terms, and the file that they came from."""
    path, options = model.weights[0], saved.model_args or _model_config(saved)
    _refuse_unknown(path, options)
    in_weights = bool(options)
    beside = read_json(config := model.folder / "config.json")
    by_transformers = "transformers_version" in beside
    if beside and not saved.model_args:
        if not by_transformers:
            _refuse_unknown(config, beside)
        path, options = config, options | beside
    if not options.get("n_head", options.get("num_attention_heads")):
        raise StartupError(
            f"model {model.source!r} has nanoGPT's weights, but nothing gives its n_head: "
            "save its model_args beside it, as config.json"
        )
    own, named = options.get("activation_function"), beside.get("activation_function")
    chosen = None if by_transformers and named == TANH else named  # which it writes unasked
    if own and chosen and own != chosen:
        raise StartupError(
            f"activation_function is {quote(own)} in {path}, but {quote(chosen)} in {config}: "
            "remove the wrong one"
        )
    if not (activation := own or chosen or _form_of_gelu(saved, options, in_weights) or named):
        raise StartupError(
            f"model {model.source!r} does not show its activation: add activation_function to {config}, "
            f"such as {EXACT} for nn.GELU(), {TANH} for its tanh form, or relu"
        )
    return options | {"activation_function": activation}, path


def _model_config(saved: StateDict) -> dict[str, Any]:
    """Returns the `config` in a file if it is the model's, as in build-nanogpt, and not the trainer's."""
    is_models = re.search(r"(GPT|Model)\w*$", saved.config_class) or not _unknown(saved.config)
    return dict(saved.config) if is_models and "n_head" in saved.config else {}


def _unknown(options: Any) -> list[Any]:
    return [name for name in options if name not in _HONOURED and not _HARMLESS.fullmatch(str(name))]


def _refuse_unknown(path: Path, options: dict[str, Any]) -> None:
    if unknown := _unknown(options):
        raise StartupError(
            f"{path} has options that nanoGPT does not: {', '.join(map(quote, unknown[:20]))}. "
            "If the model computes what GPT-2 does in spite of them, save it again without them"
        )


def _form_of_gelu(saved: StateDict, options: dict[str, Any], in_weights: bool) -> str | None:
    """Tells the relatives apart, best by the modules that a state dict lists, even those with no weights.

    nanoGPT's MLP had a dropout and called the tanh form as a function, until in June 2023 it gained the exact
    `gelu`. Its options have had `bias` since January 2023. build-nanogpt's has a tanh `gelu`, and no dropout.
    """
    if any(_ACTIVATION.fullmatch(str(name)) for name in saved.config):  # a fork's trainer chose one
        return None
    parts = (re.fullmatch(r"(?:.*\.)?h\.0\.mlp\.(\w+)", unwrapped(name)) for name in saved.modules)
    mlp = {part[1] for part in parts if part}
    may_be_build = not saved.model_args and "bias" not in options
    if "c_fc" in mlp:
        others = mlp - {"c_fc", "c_proj"}
        if others == {"gelu", "dropout"}:
            return EXACT
        return TANH if others == {"dropout"} or (others == {"gelu"} and may_be_build) else None
    if "bias" in options or not any(name.endswith("ln_f.bias") for name in saved.tensors):
        return EXACT
    return TANH if in_weights and may_be_build else None  # a config.json may have been written for either

"""Finds what a model of nanoGPT's family was built with, and refuses the options that only a fork has."""

import re
from dataclasses import fields
from pathlib import Path
from typing import Any

from gpt2_serve.errors import StartupError, quote
from gpt2_serve.models.config import SAME_FIELD, ModelConfig
from gpt2_serve.models.formats.prefixes import unwrapped
from gpt2_serve.models.formats.state_dict import StateDict
from gpt2_serve.models.model_files import read_json
from gpt2_serve.models.saved_model import SavedModel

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


def read_options(model: SavedModel, saved: StateDict) -> tuple[dict[str, Any], Path]:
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

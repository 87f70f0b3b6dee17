"""Finds what a model of nanoGPT's family was built with, and refuses the options that only a fork has."""

import re
from dataclasses import fields
from pathlib import Path
from typing import Any

from gpt2_serve.engine.checkpoints.prefixes import unwrapped
from gpt2_serve.engine.checkpoints.state_dict import StateDict
from gpt2_serve.engine.config import SAME_FIELD, ModelConfig
from gpt2_serve.errors import StartupError, quote
from gpt2_serve.model_files import read_json
from gpt2_serve.saved_model import SavedModel

EXACT, TANH = "gelu", "gelu_new"
_HONOURED = {*(field.name for field in fields(ModelConfig)), *SAME_FIELD} - {"alibi_slopes"}
# These show in the weights, or steer only training or speed.
_HARMLESS = re.compile(
    r"block_size|bias|model_type|architectures|(bos|eos|pad)_token_id|(\w+_)?(dropout|pdrop)"
    r"|(use_)?flash(_attn|_attention)?|gradient_checkpointing|compile|device|dtype|batch_size"
)


def read_options(model: SavedModel, saved: StateDict) -> tuple[dict[str, Any], Path]:
    """Returns the options in transformers' terms, and the file that they came from."""
    path, options = model.weights[0], saved.model_args or _model_config(saved)
    _refuse_unknown(path, options)
    in_weights = bool(options)
    if not saved.model_args and model.has("config.json"):
        path = model.folder / "config.json"
        if (beside := read_json(path)).get(
            "model_type"
        ) != "gpt2":  # or it means what it does to transformers
            _refuse_unknown(path, beside)
        options = options | beside
    if not options.get("n_head", options.get("num_attention_heads")):
        raise StartupError(
            f"model {model.source!r} has nanoGPT's weights, but nothing gives its n_head: "
            "save its model_args beside it, as config.json"
        )
    activation = options.get("activation_function") or _form_of_gelu(saved, options, in_weights)
    if not activation:
        where = f"the model_args in {path}" if saved.model_args else model.folder / "config.json"
        raise StartupError(
            f"model {model.source!r} does not show its activation: add activation_function to {where}, "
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
    parts = (re.fullmatch(r"(?:.*\.)?h\.0\.mlp\.(\w+)", unwrapped(name)) for name in saved.modules)
    mlp = {part[1] for part in parts if part}
    is_nanogpt = "bias" in options or "dropout" in mlp
    if "c_fc" in mlp:
        others = mlp - {"c_fc", "c_proj", "dropout"}
        if others == {"gelu"}:
            return EXACT if is_nanogpt else TANH
        return TANH if "dropout" in mlp and not others else None
    if is_nanogpt or not any(name.endswith("ln_f.bias") for name in saved.tensors):
        return EXACT
    return TANH if in_weights else None  # a config.json may have been written for either

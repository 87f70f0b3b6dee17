"""Reads a GPT-2 under transformers' names, beside its config.json."""

import re
from pathlib import Path
from typing import Any

from gpt2_serve.errors import StartupError, quote
from gpt2_serve.models.config import (
    EMBEDDING,
    HEAD,
    OTHER_HEADS,
    not_a_language_model,
    parse_config,
    quantized,
    shapes,
)
from gpt2_serve.models.model_files import read_json
from gpt2_serve.models.saved_model import ADAPTER_CONFIG, ADAPTER_WEIGHTS, SavedModel
from gpt2_serve.models.state_dict import LazyTensor, ModelWeights, refuse_unknown
from gpt2_serve.models.weight_files import WHAT_LOADS

FIRST_NORM = "h.0.ln_1.weight"
# Causal masks, and heads that sit beside the language model's: GPT2DoubleHeadsModel's, and TRL's value head.
_UNUSED = re.compile(r"h\.\d+\.attn\.(masked_)?bias|(multiple_choice_head|v_head)\..*")
_SCALE = re.compile(r"\.(weight_scale(_inv)?|scale_weight|qweight|SCB|absmax)$")  # of quantized weights


def read(model: SavedModel, tensors: dict[str, LazyTensor], strict: bool) -> ModelWeights:
    """With `strict`, a tensor that GPT-2 does not have is refused."""
    _check_names(model, tensors)
    path = model.folder / "config.json"
    return with_config(model.source, tensors, read_json(path), path, strict)


def with_config(
    source: str, tensors: dict[str, LazyTensor], raw: dict[str, Any], path: Path | str, strict: bool
) -> ModelWeights:
    """Joins tensors with a config, whose errors name `path`."""
    config = parse_config(raw, path)
    if HEAD not in tensors and not raw.get("architectures"):
        for architecture, (module, task) in OTHER_HEADS.items():
            if f"{module}.weight" in tensors:
                raise not_a_language_model(f"model {source!r} has the head of a {architecture}", task)
    if config.tie_word_embeddings and HEAD in tensors:  # safetensors' save_model keeps one of a tied pair
        tensors = {EMBEDDING: tensors[HEAD]} | tensors
    weights = ModelWeights(config, tensors, raw)
    if strict:
        weights.check(source)
        unknown = tensors.keys() - dict(shapes(config)).keys()
        refuse_unknown(source, [name for name in unknown if not _UNUSED.fullmatch(name)], "GPT-2")
    return weights


def _for_lora(model: SavedModel) -> str:
    """Advises on a PEFT model's own state dict, as older Trainers saved it."""
    if not model.has(ADAPTER_CONFIG):
        return f"save the adapter with save_pretrained(), which writes an {ADAPTER_CONFIG} beside them"
    if name := next(filter(model.has, ADAPTER_WEIGHTS), None):
        return f"name the adapter's file, {model.folder / name}"
    return (
        f"load {model.weights[0].name} into the PEFT model with load_state_dict(), "
        f"then call its save_pretrained(), which writes {ADAPTER_WEIGHTS[0]}"
    )


def _check_names(model: SavedModel, tensors: dict[str, LazyTensor]) -> None:
    """Says what the tensors are, if they are not a GPT-2's or have no config."""
    found = f"model {model.source!r}"
    if any(".lora_" in name for name in tensors):
        raise StartupError(f"{found} holds LoRA weights that are not a saved adapter's: {_for_lora(model)}")
    check_is_gpt2(model.source, tensors)
    if not model.has("config.json"):
        raise StartupError(
            f"{found} has no config.json, and its weights do not say how many heads it has: "
            "save one beside it with model.config.save_pretrained()"
        )


def check_is_gpt2(source: str, tensors: dict[str, LazyTensor]) -> None:
    found = f"model {source!r}"
    if scale := next(filter(_SCALE.search, tensors), None):
        raise quantized(f"{found} holds {quote(scale)}")
    if FIRST_NORM not in tensors:
        some = ", ".join(repr(name[:60]) for name in list(tensors)[:3]) or "none"
        raise StartupError(f"{found} is not a GPT-2 (its weights begin {some}): {WHAT_LOADS}")

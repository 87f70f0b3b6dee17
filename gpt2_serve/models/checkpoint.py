"""Opens a GPT-2 in whichever format it was saved. No weight is read until the model asks for it."""

from dataclasses import replace

from gpt2_serve.errors import StartupError
from gpt2_serve.models.config import read_config
from gpt2_serve.models.formats import lora, nanogpt, pretrained, zero_transformer
from gpt2_serve.models.formats.base import POSITIONS, Checkpoint, Reader, Stored, Weights
from gpt2_serve.models.formats.lora_config import LoraConfig
from gpt2_serve.models.formats.nanogpt_options import read_options
from gpt2_serve.models.formats.prefixes import without_prefix
from gpt2_serve.models.formats.state_dict import read_state_dict
from gpt2_serve.models.generation_config import options_in
from gpt2_serve.models.model_files import read_json
from gpt2_serve.models.saved_model import ADAPTER_CONFIG, SavedModel, find_model

__all__ = ["Checkpoint", "Reader", "check_configs", "open_checkpoint", "read_checkpoint"]

GENERATION_CONFIG = "generation_config.json"
MAX_ALIBI_CONTEXT = 16_384  # to which `max_model_len` may extend a model with no position embedding


def open_checkpoint(
    source: str,
    revision: str | None = None,
    base_model: str | None = None,
    base_revision: str | None = None,
    max_model_len: int | None = None,
) -> Checkpoint:
    """Reads the config and the names of the weights, and downloads them first if need be."""
    return read_checkpoint(find_model(source, revision, base_model, base_revision), max_model_len)


def read_checkpoint(model: SavedModel, max_model_len: int | None = None) -> Checkpoint:
    with model.versions.unchanged():
        return _read(model, max_model_len)


def _read(model: SavedModel, max_model_len: int | None) -> Checkpoint:
    check_configs(model)
    whole = model.base or model
    weights, files = _read_whole(whole, adapted=model.base is not None), whole.weights
    weights.check(whole.source)
    if model.base:
        config = LoraConfig(model.folder / ADAPTER_CONFIG)
        weights = lora.merge(model.source, weights, config, read_state_dict(model).tensors)
        weights.check(model.source)
        files = (*files, *model.weights, model.folder / ADAPTER_CONFIG)
    if max_model_len:
        weights = _with_context(model.source, weights, max_model_len)
    described = {name: value for name, value in weights.config_json.items() if name != "_name_or_path"}
    saved = [each.folder / GENERATION_CONFIG for each in (model, whole) if each.has(GENERATION_CONFIG)]
    defaults = read_json(saved[0]) if saved else options_in(described)
    return Checkpoint(
        model.source, weights.config, dict(weights.tensors), files, described, defaults, model.versions
    )


def check_configs(model: SavedModel) -> None:
    """Raises for what a model's configs show, before any weights are downloaded."""
    if model.base:
        LoraConfig(model.folder / ADAPTER_CONFIG)
        model = model.base
    if model.has("config.json"):
        try:
            read_config(model.folder)
        except StartupError:
            if not model.loose_names:  # which may describe themselves
                raise


def _read_whole(model: SavedModel, adapted: bool) -> Weights:
    saved = read_state_dict(model)
    tensors, is_usual = without_prefix(model, saved.tensors)
    has_alibi = zero_transformer.SLOPES in tensors
    if not has_alibi and not nanogpt.has_layout(tensors):
        # What save_pretrained() wrote is read as transformers reads it. Other weights may be another model's.
        return pretrained.read(model, tensors, strict=not (is_usual and model.is_pretrained))
    if adapted:
        raise StartupError(f"base model {model.source!r} must be in transformers' format")
    if has_alibi:
        return zero_transformer.read(model.source, tensors, model.weights[0])
    return nanogpt.read(model.source, tensors, *read_options(model, saved))


def _with_context(source: str, weights: Weights, context: int) -> Weights:
    config, tensors = weights.config, weights.tensors
    if config.alibi_slopes:
        if context > (limit := max(MAX_ALIBI_CONTEXT, config.n_positions)):
            raise StartupError(f"max_model_len is {context}, above the limit of {limit} for an ALiBi model")
    elif context > config.n_positions:
        raise StartupError(
            f"max_model_len is {context}, but model {source!r} has only {config.n_positions} positions"
        )
    else:
        table = tensors[POSITIONS]
        tensors = tensors | {POSITIONS: Stored((context, config.n_embd), lambda: table()[:context].copy())}
    aliases = weights.config_json.keys() & {"n_ctx", "max_position_embeddings"}
    described = weights.config_json | dict.fromkeys(("n_positions", *sorted(aliases)), context)
    return Weights(replace(config, n_positions=context), tensors, described)

"""Opens a GPT-2 in whichever format it was saved. No weight is read until the model asks for it."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gpt2_serve.errors import StartupError, quote
from gpt2_serve.models.config import POSITIONS, ModelConfig, Shape, options_in, parse_config
from gpt2_serve.models.file_versions import FileVersions
from gpt2_serve.models.formats import lora, nanogpt, pretrained, zero_transformer
from gpt2_serve.models.model_files import read_json
from gpt2_serve.models.saved_model import ADAPTER_CONFIG, SavedModel
from gpt2_serve.models.state_dict import (
    LazyTensor,
    ModelWeights,
    check_shape,
    has_nanogpt_layout,
    missing_weight,
    read_state_dict,
    without_prefix,
)
from gpt2_serve.models.weight_files import raise_if_out_of_memory, summary_of

GENERATION_CONFIG = "generation_config.json"
MAX_ALIBI_CONTEXT = 16_384  # to which `max_model_len` may extend a model with no position embedding
_ENCODERS = re.compile("bert|mpnet|electra")  # among model types

WeightReader = Callable[[], ArrayLike]  # returns one weight: a new copy, or a view that is read-only


@dataclass(frozen=True)
class Checkpoint:
    source: str
    config: ModelConfig
    readers: dict[str, WeightReader]  # lazy, so that one tensor is in memory at a time
    files: tuple[Path, ...] = ()
    config_json: dict[str, Any] = field(default_factory=dict)  # as transformers would save it
    generation_json: dict[str, Any] = field(default_factory=dict)  # its options for generating
    versions: FileVersions = field(default_factory=FileVersions)  # of the files, as they were opened

    def view(self, name: str, *shape: int) -> NDArray[np.float32]:
        """Returns a weight of the given shape in float32. It may be read-only, and may not be finite."""
        if name not in self.readers:
            raise missing_weight(self.source, name)
        try:
            return self._as_float32(name, np.asarray(self.readers[name]()), shape)
        except StartupError:
            raise
        except Exception as error:  # as from merging an adapter that is not floating point
            raise_if_out_of_memory(f"model {self.source!r}", error)
            raise StartupError(
                f"model {self.source!r}: {name} cannot be read ({summary_of(error)})"
            ) from error

    def tensor(self, name: str, *shape: int) -> NDArray[np.float32]:
        """Returns a float32 copy of a weight, which must have the given shape and be finite."""
        weight: NDArray[np.float32] = np.require(self.view(name, *shape), requirements="W")
        with np.errstate(over="ignore", invalid="ignore"):
            if not np.isfinite(weight.sum()):
                raise self.not_finite(name)
        return weight

    def not_finite(self, name: str) -> StartupError:
        return StartupError(f"model {self.source!r}: {name} holds NaN or infinity")

    def _as_float32(self, name: str, tensor: np.ndarray, shape: Shape) -> NDArray[np.float32]:
        check_shape(self.source, name, tensor.shape, shape)
        if tensor.dtype.kind != "f":
            raise StartupError(f"model {self.source!r}: {name} is {tensor.dtype}, not floating point")
        with np.errstate(over="ignore", invalid="ignore"):
            return np.ascontiguousarray(tensor, np.float32)


def open_adapter(model: SavedModel) -> lora.LowRankAdapter | None:
    """Opens an adapter that shares its base, and nothing of the base. Any other model gives None."""
    if not model.base:
        return None
    path, generation = model.folder / ADAPTER_CONFIG, model.folder / GENERATION_CONFIG
    with model.versions.unchanged():
        config = lora.LoraConfig(path)
        adapter = lora.low_rank(model.source, config, read_state_dict(model.weights, model.versions).tensors)
        options = read_json(generation) if adapter and model.has(GENERATION_CONFIG) else None
    files = (*model.weights, path)
    return adapter and replace(adapter, files=files, generation_json=options, versions=model.versions)


def read_checkpoint(model: SavedModel, max_model_len: int | None = None) -> Checkpoint:
    """Opens a whole model, or an adapter merged into its base."""
    with model.versions.unchanged():
        return _read(model, max_model_len)


def _read(model: SavedModel, max_model_len: int | None) -> Checkpoint:
    check_configs(model)
    whole = model.base or model
    weights, files = _read_whole(whole, adapted=model.base is not None), whole.weights
    weights.check(whole.source)
    if model.base:
        config = lora.LoraConfig(model.folder / ADAPTER_CONFIG)
        adapter = read_state_dict(model.weights, model.versions)
        weights = lora.merge(model.source, weights, config, adapter.tensors)
        weights.check(model.source)
        files = (*files, *model.weights, model.folder / ADAPTER_CONFIG)
    saved = [each.folder / GENERATION_CONFIG for each in (model, whole) if each.has(GENERATION_CONFIG)]
    checkpoint = checkpoint_of(model.source, weights, read_json(saved[0]) if saved else None, max_model_len)
    return replace(checkpoint, files=files, versions=model.versions)


def checkpoint_of(
    source: str, weights: ModelWeights, generation: dict[str, Any] | None, max_model_len: int | None
) -> Checkpoint:
    """With no `generation` config, the options for generating are those in the model's own."""
    if max_model_len:
        weights = _with_context(source, weights, max_model_len)
    described = {name: value for name, value in weights.config_json.items() if name != "_name_or_path"}
    defaults = options_in(described) if generation is None else generation
    return Checkpoint(source, weights.config, dict(weights.tensors), (), described, defaults)


def check_configs(model: SavedModel) -> None:
    """Raises for what a model's configs show, before any weights are downloaded."""
    if model.base:
        lora.LoraConfig(model.folder / ADAPTER_CONFIG)
        model = model.base
    if model.has("config.json"):
        raw: dict[str, Any] = {}
        try:
            parse_config(raw := read_json(model.folder / "config.json"), model.folder / "config.json")
        except StartupError:
            if model.candidate_names:  # which may describe themselves
                return
            if _ENCODERS.search(kind := str(raw.get("model_type"))):
                raise StartupError(
                    f"model {model.source!r} is an encoder, of model_type {quote(kind)}, and no GPT-2: "
                    f"to embed with it, name it as embedding_model={model.source!r}, or --embedding-model"
                ) from None
            raise


def _read_whole(model: SavedModel, adapted: bool) -> ModelWeights:
    """Chooses the format of a model that is no adapter, by the names and shapes of its weights."""
    saved = read_state_dict(model.weights, model.versions)
    tensors, was_wrapped = without_prefix(model.source, saved.tensors, model.is_pretrained)
    has_alibi = zero_transformer.SLOPES in tensors
    qkv = tensors.get("h.0.attn.c_attn.weight")
    if not has_alibi and not (qkv and has_nanogpt_layout(qkv.shape)):
        # What save_pretrained() wrote is read as transformers reads it. Other weights may be another model's.
        return pretrained.read(model, tensors, strict=was_wrapped or not model.is_pretrained)
    if adapted:
        raise StartupError(f"base model {model.source!r} must be in transformers' format")
    if has_alibi:
        return zero_transformer.read(model.source, tensors, model.weights[0])
    return nanogpt.read(model, saved, tensors)


def _with_context(source: str, weights: ModelWeights, context: int) -> ModelWeights:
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
        tensors = tensors | {
            POSITIONS: LazyTensor((context, config.n_embd), lambda: table()[:context].copy())
        }
    aliases = weights.config_json.keys() & {"n_ctx", "max_position_embeddings"}
    described = weights.config_json | dict.fromkeys(("n_positions", *sorted(aliases)), context)
    return ModelWeights(replace(config, n_positions=context), tensors, described)

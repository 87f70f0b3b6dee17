"""Opens a GPT-2 that is in memory, as a transformers module or a state dict, as if it had been saved.

Nothing is copied until the model asks for a weight, and what was given is never changed.
"""

import json
import sys
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from gpt2_serve.errors import StartupError, quote
from gpt2_serve.models.checkpoint import Checkpoint, checkpoint_of
from gpt2_serve.models.config import EMBEDDING, HEAD, POSITIONS, options_in, parse_config, quantized
from gpt2_serve.models.formats import lora, pretrained
from gpt2_serve.models.module_tree import ModuleTree, options_of, transformers_model_in
from gpt2_serve.models.state_dict import LazyTensor, ModelWeights, without_prefix
from gpt2_serve.models.weights import Weights

STATE_DICT = "state dict"  # what messages call one
NEW_LLM = "make a new LLM for weights of another shape or config"


def read_in_memory(
    given: Any, config: Any, max_model_len: int | None, served: Checkpoint | None = None
) -> tuple[Weights, lora.LowRankAdapter | None]:
    """Opens a module, or a state dict with its config. That of `served` stands in for a missing one.

    An adapter that can share its base comes apart from that. Any other is merged.
    """
    if isinstance(given, Mapping):
        return Weights(_read_state_dict(given, config, max_model_len, served)), None
    torch = sys.modules.get("torch")
    if not (torch and isinstance(given, torch.nn.Module)):
        raise StartupError(
            f"a model is a path, a hub id, a transformers or PEFT model, or a state dict: not {quote(given)}"
        )
    if config is not None:
        raise StartupError("config is for a state dict: leave it out, since a module has its own")
    return _read_module(given, max_model_len)


def is_adapter_alone(given: Any) -> bool:
    """Says whether this is the state dict of an adapter without its base."""
    names = list(map(str, given)) if isinstance(given, Mapping) else []
    return any(".lora_" in name for name in names) and not any(".ln_1." in name for name in names)


def read_adapter_state(
    state: Mapping[Any, Any], config: Any, served: lora.LoraConfig | None
) -> lora.LowRankAdapter:
    """Opens an adapter's state dict with its PEFT config. That of `served` stands in for a missing one."""
    if config is not None:
        if not ("peft_type" in config if isinstance(config, Mapping) else hasattr(config, "to_dict")):
            raise StartupError(
                f"an adapter's config is a LoraConfig, as in peft_config['default']: not {quote(config)}"
            )
        served = lora.LoraConfig("config", options_of(config))
    if not served:
        raise StartupError(
            "an adapter's state dict does not say how it is scaled: pass its LoraConfig too, as config="
        )
    saved = {str(name): _lazy(STATE_DICT, str(name), t) for name, t in state.items() if hasattr(t, "shape")}
    if adapter := lora.low_rank(STATE_DICT, served, saved):
        return adapter
    raise StartupError(
        "the state dict holds more than the factors that get_peft_model_state_dict() gives for a plain LoRA. "
        "Use that function, or if the adapter must be merged into its base, pass the PEFT model itself"
    )


def origin_of(given: Any, config: Any) -> str:
    """Returns the folder or hub id that a model was loaded from, or nothing if it names none."""
    config = config if isinstance(given, Mapping) else transformers_model_in(given).config
    name = config.get("_name_or_path") if isinstance(config, Mapping) else config.name_or_path
    return str(name or "")


def _read_module(module: Any, max_model_len: int | None) -> tuple[Weights, lora.LowRankAdapter | None]:
    model = transformers_model_in(module)
    source = type(model).__name__
    # A config keeps the architecture that it was loaded with, until it is saved.
    classes = (each for each in type(model).__mro__ if each.__module__.startswith("transformers."))
    raw = _as_json(model.config) | {"architectures": [next(classes).__name__]}
    parse_config(raw, f"the config of {source}")  # another architecture is named before any of its layers
    tree = ModuleTree(source, module, model)
    weights = _weights(source, tree.weights, raw, head_apart=tree.adapts_embedding_or_head)
    adapter = None
    if tree.adapter:
        changes = {name: _lazy(source, name, tensor) for name, tensor in tree.changes.items()}
        adapter = None if tree.trains_its_base else lora.low_rank(source, tree.adapter, changes)
        if not adapter:
            weights = lora.merge(source, weights, tree.adapter, changes)
    saved = getattr(model, "generation_config", None)
    checkpoint = checkpoint_of(source, weights, _as_json(saved) if saved else None, max_model_len)
    return Weights(checkpoint, is_merged=tree.has_merged or bool(tree.adapter and not adapter)), adapter


def _read_state_dict(
    state: Mapping[Any, Any], config: Any, max_model_len: int | None, served: Checkpoint | None
) -> Checkpoint:
    tensors = {str(name): value for name, value in state.items() if hasattr(value, "shape")}
    if not tensors:
        keys = ", ".join(map(quote, list(state)[:6])) or "nothing"
        raise StartupError(f"the state dict holds {keys}, and no tensors: pass model.state_dict() itself")
    if any(".lora_" in name or ".base_layer." in name for name in tensors):
        lacks = "base" if is_adapter_alone(tensors) else "adapter's config"
        raise StartupError(
            f"the state dict is a PEFT model's, and lacks its {lacks}: pass the PEFT model itself"
        )
    if config is not None:
        raw = _as_json(config)
        return checkpoint_of(STATE_DICT, _weights(STATE_DICT, tensors, raw), options_in(raw), max_model_len)
    if not served:
        raise StartupError("a state dict does not say how many heads it has: pass config=model.config too")
    raw = served.config_json
    table = next((each for name, each in tensors.items() if name.endswith(POSITIONS)), None)
    if max_model_len and table is not None and table.shape:  # the served config has the shortened context
        raw = raw | dict.fromkeys(raw.keys() & {"n_positions", "max_position_embeddings"}, table.shape[0])
    try:
        weights = _weights(STATE_DICT, tensors, raw)
        return checkpoint_of(STATE_DICT, weights, served.generation_json, max_model_len)
    except StartupError as error:
        raise StartupError(f"{error}. It was read with the served model's config: {NEW_LLM}") from None


def _as_json(config: Any) -> dict[str, Any]:
    """Returns a copy of a config, as it would be read back from its file."""
    try:
        text = json.dumps(dict(config)) if isinstance(config, Mapping) else config.to_json_string()
    except (AttributeError, TypeError, ValueError) as error:
        raise StartupError(f"config must be a transformers config, or a dict of JSON: {error}") from None
    return dict(json.loads(text))


def _weights(
    source: str, tensors: dict[str, Any], raw: dict[str, Any], head_apart: bool = False
) -> ModelWeights:
    """With `head_apart`, the head is untied, so that an adapter can change it or the embedding alone."""
    lazy = {name: _lazy(source, name, tensor) for name, tensor in tensors.items()}
    # A tied model lists one tensor under both names, and save_pretrained() keeps only the embedding's.
    places = {id(lazy[name]): _place(tensor) for name, tensor in tensors.items()}
    named, _ = without_prefix(source, lazy, is_pretrained=False)
    pretrained.check_is_gpt2(source, named)
    weights = pretrained.with_config(source, named, raw, f"the config of {source}", strict=True)
    if head_apart and HEAD in named:
        return replace(weights, config=replace(weights.config, tie_word_embeddings=False))
    pair = [places[id(each)] for name in (EMBEDDING, HEAD) if (each := weights.tensors.get(name))]
    if weights.config.tie_word_embeddings and pair[1:] == pair[:1]:
        del weights.tensors[HEAD]
    return weights


def _place(tensor: Any) -> object:
    """Returns what is equal for two views of the same values."""
    if isinstance(tensor, np.ndarray) or not hasattr(tensor, "data_ptr"):
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _lazy(source: str, name: str, tensor: Any) -> LazyTensor:
    if not hasattr(tensor, "detach"):
        return LazyTensor(tuple(tensor.shape), lambda: _read_only(np.asarray(tensor)))
    found, plain = f"model {source!r}: {name}", tensor.detach()
    if plain.is_meta:
        raise StartupError(f"{found} is on the meta device, so it has no values, as when offloaded")
    # Those of FSDP 2 and tensor parallelism, of FSDP 1, and of ZeRO 3.
    if hasattr(plain, "placements") or "_flat_param" in name or not plain.numel():
        raise StartupError(f"{found} is sharded: gather the whole state dict, and pass that")
    if plain.is_quantized or hasattr(tensor, "quant_state"):
        raise quantized(f"model {source!r} holds {name} as integers")
    if type(plain) is not sys.modules["torch"].Tensor or plain.is_sparse:
        raise StartupError(f"{found} is no plain, dense tensor: pass a state dict that has only those")
    return LazyTensor(tuple(plain.shape), partial(_read, plain))


def _read(tensor: Any) -> np.ndarray:
    on_host = tensor.cpu().float() if tensor.is_floating_point() else tensor.cpu()
    array = np.from_dlpack(on_host)  # after `numpy()`, the user's storage could no longer be resized
    return _read_only(array) if on_host is tensor else array


def _read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view

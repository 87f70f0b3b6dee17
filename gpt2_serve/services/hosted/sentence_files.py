"""Reads what a checkpoint's sentence-transformers files ask for, and refuses by name what is not done."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn

from gpt2_serve.errors import StartupError, quote
from gpt2_serve.flows.embed import PoolingConfig
from gpt2_serve.model_files import fetch, read_json
from gpt2_serve.services.hosted.pretrained import SMALL_FILES

# Older files have a flag for each mode. Those that are set are joined in this order.
POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
ACTIVATIONS = {"Tanh": nn.Tanh, "Identity": nn.Identity, "ReLU": nn.ReLU}
# Options that may have only their default value.
ON_SENTENCES = {"module_input_name": "sentence_embedding", "module_output_name": "sentence_embedding"}
PLAIN_ENCODER = {
    "transformer_task": "feature-extraction",
    "module_output_name": "token_embeddings",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
}


@dataclass
class SentenceFiles:
    """The defaults are for a checkpoint without such files."""

    encoder: str  # a hub id or a folder
    recipe: PoolingConfig = field(
        default_factory=lambda: PoolingConfig(("pooler",), dense=False, normalize=False)
    )
    dense: nn.Sequential = field(default_factory=nn.Sequential)
    max_tokens: int | None = None
    lower_case: bool = False
    prompt: str = ""  # goes before every text
    files: list[Path] = field(default_factory=list)


def read_sentence_files(source: str) -> SentenceFiles:
    folder = fetch(source, None, SMALL_FILES)
    if not (folder / "modules.json").is_file():
        return SentenceFiles(source)
    kinds, paths = _modules(folder / "modules.json")
    # The weights at the root are fetched later, in one format.
    fetch(source, None, [f"{path}/*" for path in paths if path])
    found = SentenceFiles(str(folder / paths[0]) if paths[0] else source)
    found.files = sorted(file for path in paths if path for file in (folder / path).glob("*.*"))
    found.files += sorted(folder.glob("*.json"))

    for file in sorted((folder / paths[0]).glob("sentence_*_config.json"))[:1]:
        options = read_json(file)
        _only(options, file, ("max_seq_length", "do_lower_case", "unpad_inputs"), PLAIN_ENCODER)
        found.max_tokens, found.lower_case = options.get("max_seq_length"), bool(options.get("do_lower_case"))

    overall = read_json(folder / "config_sentence_transformers.json")
    if overall.get("truncate_dim"):
        raise StartupError("config_sentence_transformers.json sets truncate_dim, which is not supported")
    found.prompt = (overall.get("prompts") or {}).get(overall.get("default_prompt_name")) or ""

    modes = _pooling(folder / paths[1] / "config.json", found.prompt)
    for kind, path in zip(kinds[2:], paths[2:], strict=True):
        if kind == "Dense":
            found.dense.extend(_dense(folder / path))
        elif path:
            _only(read_json(folder / path / "config.json"), folder / path / "config.json", (), ON_SENTENCES)
    found.recipe = PoolingConfig(modes, dense=len(found.dense) > 0, normalize=kinds[-1] == "Normalize")
    return found


def _modules(file: Path) -> tuple[list[str], list[str]]:
    modules = json.loads(file.read_bytes())
    kinds = [
        name.rpartition(".")[2] if name.startswith("sentence_transformers.") else name
        for name in (module["type"] for module in modules)
    ]
    layers = kinds[2:-1] if kinds[-1:] == ["Normalize"] else kinds[2:]
    if kinds[:2] != ["Transformer", "Pooling"] or set(layers) - {"Dense"}:
        raise StartupError(
            f"modules.json lists {', '.join(kinds)}, but only a Transformer, a Pooling, any Dense layers and "
            "a Normalize are supported, in that order"
        )
    paths = [module["path"] for module in modules]
    if any(Path(path).is_absolute() or ".." in Path(path).parts for path in paths):
        raise StartupError("modules.json names a path outside the model's folder")
    return kinds, paths


def _pooling(file: Path, prompt: str) -> tuple[str, ...]:
    if not file.is_file():
        raise StartupError(f"modules.json names {file.parent.name}, which has no config.json")
    options = read_json(file)
    known = ("pooling_mode", "include_prompt", "embedding_dimension", "word_embedding_dimension")
    _only(options, file, (*known, *POOLING_FLAGS), {})
    if prompt and not options.get("include_prompt", True):
        raise StartupError("a default prompt with include_prompt false is not supported")
    named = options.get("pooling_mode") or [mode for flag, mode in POOLING_FLAGS.items() if options.get(flag)]
    modes = (named,) if isinstance(named, str) else tuple(named) or ("mean",)
    for mode in modes:
        if mode not in POOLING_FLAGS.values():
            raise StartupError(f"the pooling mode {quote(mode)} is not supported")
    return modes


def _dense(folder: Path) -> list[nn.Module]:
    options = read_json(folder / "config.json")
    known = ("in_features", "out_features", "bias", "activation_function")
    _only(options, folder / "config.json", known, ON_SENTENCES)
    name = options.get("activation_function", "torch.nn.Tanh")
    activation = ACTIVATIONS.get(name.rpartition(".")[2]) if name.startswith("torch.") else None
    if activation is None:
        raise StartupError(f"the activation_function {quote(name)} of {folder.name} is not supported")
    if (folder / "model.safetensors").is_file():
        weights = load_file(folder / "model.safetensors")
    else:
        weights = torch.load(folder / "pytorch_model.bin", map_location="cpu", weights_only=True)
    linear = nn.Linear(options["in_features"], options["out_features"], options.get("bias", True))
    linear.load_state_dict({key.removeprefix("linear."): value for key, value in weights.items()})
    return [linear, activation()]


def _only(options: dict[str, Any], file: Path, known: tuple[str, ...], defaults: dict[str, Any]) -> None:
    for name, value in options.items():
        if value and name not in known and value != defaults.get(name):
            raise StartupError(f"{file.name} sets {name} to {quote(value)}, which is not supported")

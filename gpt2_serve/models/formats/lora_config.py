"""Reads PEFT's adapter_config.json, and refuses by name what merging cannot honour."""

import math
import re
import sys
from pathlib import Path
from typing import Any

from gpt2_serve.errors import StartupError, quote
from gpt2_serve.models.config import not_a_language_model
from gpt2_serve.models.model_files import MERGE_FIRST, read_json

_TYPES: dict[str, Any] = {
    "r": int,
    "lora_alpha": int | float,
    "rank_pattern": dict,
    "alpha_pattern": dict,
    "use_rslora": bool,
    "use_dora": bool,
    "modules_to_save": list,
    "trainable_token_indices": list | dict,
}
# These only steer training, or show in which tensors were saved. Any other option must be unset.
_HARMLESS = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias", "lora_bias"),
    *("ensure_weight_tying", "modules_to_tie", "target_modules_to_tie", "fan_in_fan_out", "merge_weights"),
    *("inference_mode", "lora_dropout", "init_lora_weights", "runtime_config", "velora_config"),
    *("eva_config", "corda_config", "astra_config", "lora_ga_config", "loftq_config"),
    *("megatron_core", "qalora_group_size"),
}
_INITS_THAT_KEEP_THE_BASE = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
_OTHER_TASKS = {
    "SEQ_CLS": "text-classification",
    "TOKEN_CLS": "token-classification",
}
# PEFT's other methods that work on GPT-2's layers, and whose merged model computes what they did.
MERGEABLE = (
    *("ADALORA", "DEFT", "FOURIERFT", "FROD", "GRALORA", "HIRA", "IA3", "LN_TUNING", "PVERA", "RANDLORA"),
    *("TINYLORA", "TRAINABLE_TOKENS", "UNILORA", "VBLORA", "VERA", "WAVEFT"),
)
_NEVER_MERGED = ("alora_invocation_tokens", "arrow_config", "layer_replication")
_ONLY_PEFT = "run it with PEFT itself"


class LoraConfig:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._raw = raw = {name: value for name, value in read_json(path).items() if value is not None}
        if raw.get("num_virtual_tokens"):
            learned = "it learned virtual tokens to put before each prompt, which no weights can stand for"
            raise self._unsupported("peft_type", f"{learned}, so {_ONLY_PEFT}")
        if (kind := raw.get("peft_type")) != "LORA":
            remedy = MERGE_FIRST if kind in MERGEABLE else _ONLY_PEFT
            raise self._unsupported("peft_type", f"only LORA is merged at load, so {remedy}")
        if raw.get("task_type") == "QUESTION_ANS":
            raise not_a_language_model(f"{path} has task_type QUESTION_ANS", None)
        if task := _OTHER_TASKS.get(str(raw.get("task_type"))):
            error = not_a_language_model(f"{path} has task_type {raw['task_type']}", task)
            raise StartupError(f"{error}, after you {MERGE_FIRST}")
        if raw.get("task_type", "CAUSAL_LM") not in ("CAUSAL_LM", "FEATURE_EXTRACTION"):
            raise self._unsupported("task_type", "a language model's is CAUSAL_LM")
        if str(raw.get("init_lora_weights")).lower() not in _INITS_THAT_KEEP_THE_BASE:
            raise self._unsupported(
                "init_lora_weights",
                "that changed the base's weights, so save the adapter with "
                f"path_initial_model_for_weight_conversion, or {MERGE_FIRST}",
            )
        for name, value in raw.items():
            if name in _TYPES and not isinstance(value, _TYPES[name]):
                raise self._unsupported(name, "it has the wrong type")
            if value and name in _NEVER_MERGED:
                raise self._unsupported(name, f"PEFT cannot merge such an adapter, so {_ONLY_PEFT}")
            if value and name not in _TYPES and name not in _HARMLESS:
                raise self._unsupported(name, f"remove it if it changes nothing, or else {MERGE_FIRST}")
        self.use_dora: bool = raw.get("use_dora", False)

    def rank(self, module: str) -> int:
        return int(self._for_module(module, "r", "rank_pattern"))

    def scale(self, module: str) -> float:
        rank = self.rank(module)
        alpha = self._for_module(module, "lora_alpha", "alpha_pattern")
        return alpha / (math.sqrt(rank) if self._raw.get("use_rslora") else rank)

    def is_copied(self, module: str) -> bool:
        """Says whether a module was trained as a copy of the base's, which unties it from any other."""
        return any(_ends_with(module, name) for name in self._raw.get("modules_to_save", ()))

    def token_indices(self, module: str) -> list[int] | None:
        """Returns the rows of an embedding, or of the head, that were trained alone."""
        indices = self._raw.get("trainable_token_indices")
        if isinstance(indices, dict):
            indices = next((rows for name, rows in indices.items() if _ends_with(module, name)), None)
        if indices is None or (isinstance(indices, list) and all(type(row) is int for row in indices)):
            return indices
        raise self._unsupported("trainable_token_indices", "it must list token ids")

    def _for_module(self, module: str, option: str, patterns: str) -> float:
        """Returns the value of the first pattern that matches the end of a module's name, as PEFT does."""
        value = self._raw.get(option, 8)  # PEFT's default for both
        try:
            for pattern, own in self._raw.get(patterns, {}).items():
                if re.match(rf"(.*\.)?({pattern})$", module):
                    option, value = patterns, own
                    break
        except (re.error, OverflowError, RecursionError) as error:
            raise self._unsupported(patterns, str(error)) from error
        if type(value) not in (int, float) or not abs(value) <= sys.float_info.max:
            raise self._unsupported(option, "it must be a number")
        if patterns == "rank_pattern" and value < 1:
            raise self._unsupported(option, "a rank must be at least 1")
        return float(value)

    def _unsupported(self, name: str, remedy: str) -> StartupError:
        value = quote(self._raw.get(name))
        return StartupError(f"{self._path} sets {quote(name)} to {value}, which is not supported: {remedy}")


def _ends_with(module: str, name: Any) -> bool:
    return f".{module}".endswith(f".{name}")

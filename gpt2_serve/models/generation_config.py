"""Reads a checkpoint's generation config as defaults for the sampling options."""

import sys
from typing import Any

from gpt2_serve.errors import StartupError, quote
from gpt2_serve.sampling_params import ALIASES, OPTIONS, EarlyStopping, Phrases, TokenIds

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

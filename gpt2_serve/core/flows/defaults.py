"""Fills a request's unset options from the checkpoint's defaults, under `generation_config: model`."""

from dataclasses import replace
from typing import Any

from gpt2_serve.core.flows.validation import CompletionRequest
from gpt2_serve.messages import ModelInfo
from gpt2_serve.sampling_params import FILTERS, INT_MAX


def applicable_defaults(request: CompletionRequest, info: ModelInfo) -> dict[str, Any]:
    """Returns the defaults of which the request says nothing, under any name."""
    params, given = request.params, request.given
    overridden = set(given)
    if given & {"do_sample", "temperature", "best_of", *FILTERS} or params.num_beams > 1:
        overridden.add("do_sample")
        if not params.greedy:
            overridden.add("num_beams")
    if params.do_sample and info.defaults.get("temperature") == 0:
        overridden.add("temperature")
    for pair in ({"max_tokens", "max_length"}, {"min_tokens", "min_length"}):
        if given & pair:
            overridden |= pair
    if request.shrinks_to_fit:  # such a route takes any prompt that fits the context
        overridden.add("max_length")
    if params.constraint:  # which these could lead into a dead end
        overridden |= {"min_tokens", "min_length", "no_repeat_ngram_size", "bad_words_ids", "suppress_tokens"}
    return {name: value for name, value in info.defaults.items() if name not in overridden}


def with_defaults(request: CompletionRequest, info: ModelInfo) -> CompletionRequest:
    if not info.defaults:
        return request
    defaults = applicable_defaults(request, info)
    if "max_length" in defaults:
        defaults["max_tokens"] = INT_MAX
    shrinks = request.shrinks_to_fit or "max_tokens" in defaults
    return replace(request, params=request.params.changed(**defaults), shrinks_to_fit=shrinks)

"""Gives a completion request the checkpoint's defaults, checks it against the limits and the model, and fixes
its seeds."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from gpt2_serve.errors import (
    ContextLengthExceeded,
    InvalidRequest,
    bad_ids,
    check_ids,
    check_setting,
    over_setting,
    refuse,
)
from gpt2_serve.messages import Encoded, Generation, LogitsCallback, ModelInfo, Prompt, TextOrIds
from gpt2_serve.sampling_params import FILTERS, INT_MAX, OPTIONS, SamplingParams
from gpt2_serve.services.interface import TokenizerService
from gpt2_serve.services.token_counts import LONG_TEXT, AtLeast, encode_prompts
from gpt2_serve.settings import Settings

EVERY_OPTION = frozenset(OPTIONS)


@dataclass(frozen=True)
class CompletionRequest:
    """What a dialect decodes: values in their ranges, but not yet checked against the model.

    Where `max_length` alone limits the text, `max_tokens` is INT_MAX.
    """

    prompts: tuple[TextOrIds, ...]
    params: SamplingParams
    echo: bool = False
    stream: bool = False
    given: frozenset[str] = EVERY_OPTION  # the options that the checkpoint's defaults may not change
    shrinks_to_fit: bool = False  # max_tokens is only a default, and gives way to a long prompt
    return_token_ids: bool = False
    turn_ends: tuple[str, ...] = ()  # a chat transcript's stop strings, which no limit counts
    callbacks: tuple[Callable[[], LogitsCallback], ...] = ()  # as in a Generation

    @property
    def repeatable(self) -> bool:
        return self.params.seed not in (None, -1) or self.params.greedy or not self.params.max_tokens

    @property
    def cacheable(self) -> bool:
        return self.repeatable and not self.callbacks


async def validate(
    request: CompletionRequest,
    info: ModelInfo,
    settings: Settings,
    tokenizer: TokenizerService,
    entropy: int | None,
) -> tuple[Generation, list[int]]:
    """Returns what to generate, and the tokens that each non-empty text prompt had before it was cut."""
    params = request.params
    refuse([*_conflicts(request, info), *filter(None, _out_of_bounds(request, info, settings))])

    texts = [prompt for prompt in request.prompts if isinstance(prompt, str) and prompt]
    leaves_no_room = params.max_tokens >= info.context and not (params.max_length or request.shrinks_to_fit)
    if leaves_no_room and sum(map(len, texts)) > LONG_TEXT:
        _check_lengths(AtLeast(1), request, info.context)
    may_cut = params.truncate_prompt_tokens is not None and params.truncate_prompt_tokens <= info.context
    try:
        encodings = await encode_prompts(tokenizer, texts, info.context, params.add_special_tokens, may_cut)
    except InvalidRequest as error:  # the vocabulary lacks a character
        raise type(error)(error.message, error.param or "prompt") from None
    from_text = iter(encodings)
    prompts = []
    draw = random.SystemRandom() if entropy is None else random.Random(entropy)
    for given in request.prompts:
        if isinstance(given, str):
            encoded = next(from_text) if given else Encoded(0, ())
        else:
            encoded = Encoded(len(given), given)
        prompts.append(_prompt(encoded, request, info, draw))

    params = _canonical(request, info.context - max((len(prompt.ids) for prompt in prompts), default=0), info)
    if params.reports_logprobs:
        _check_logprob_entries(params, prompts, settings)
    generation = Generation(tuple(prompts), params, version=info.version, callbacks=request.callbacks)
    return generation, [encoded.count for encoded in encodings]


def _canonical(request: CompletionRequest, room: int, info: ModelInfo) -> SamplingParams:
    """Gives the same cache key to requests that must give the same text."""
    params = request.params
    # Where the only special tokens are those that end the text unwritten, there is none to skip.
    may_write_special = (
        params.ignore_eos
        or params.eos_token_id
        or params.include_stop_str_in_output
        or info.special_ids != info.stop_ids
    )
    return params.changed(
        skip_special_tokens=params.skip_special_tokens and bool(may_write_special),
        best_of=params.n if params.greedy else params.num_candidates,  # greedy candidates are all the same
        temperature=0.0 if params.do_sample is False or params.num_beams > 1 else params.temperature,
        top_k=max(params.top_k, 0),
        num_beams=params.num_beams if params.max_tokens else 1,
        max_length=params.max_length or (info.context if params.max_tokens > room else None),
        stop=params.stop + request.turn_ends,
        do_sample=None,
        seed=None,
        pad_token_id=None,
        add_special_tokens=True,
        truncate_prompt_tokens=None,
    )


def _conflicts(request: CompletionRequest, info: ModelInfo) -> Iterator[InvalidRequest]:
    """Yields a fault for each option that does not go with another."""
    params, n, beams = request.params, request.params.n, request.params.num_beams
    if params.num_candidates < n:
        yield InvalidRequest(f"best_of ({params.num_candidates}) must be at least n ({n}).", "best_of")
    if params.num_candidates > n and request.stream and beams == 1:
        yield InvalidRequest(
            "best_of above n cannot be streamed: the best is known only at the end.", "best_of"
        )
    if params.prompt_logprobs is not None and request.stream:
        yield InvalidRequest(
            "prompt_logprobs cannot be streamed. "
            "Leave out stream, or on /v1/completions, use echo with logprobs.",
            "prompt_logprobs",
        )
    if params.do_sample and params.temperature == 0:
        yield InvalidRequest("do_sample is true, but temperature 0 is greedy. Leave one out.", "do_sample")
    if params.eos_token_id and params.ignore_eos:
        yield InvalidRequest("eos_token_id does not go with ignore_eos. Use stop_token_ids.", "eos_token_id")
    if beams > 1 and params.max_tokens:
        search = f"Beam search (num_beams {beams}{_origin(request, 'num_beams')})"
        for name, wrong, reason in (
            ("num_beams", request.stream, "cannot be streamed. Leave out stream, or set num_beams to 1"),
            (
                "do_sample",
                params.do_sample,
                "does not sample. Leave out do_sample, or use best_of in place of num_beams",
            ),
            ("n", n > beams, f"cannot return more texts than it has beams, but n is {n}"),
            ("best_of", params.num_candidates not in (n, beams), "does not go with best_of. Leave one out"),
        ):
            if wrong:
                yield InvalidRequest(f"{search} {reason}.", name)
    if params.reports_processed and (beams > 1 or params.num_candidates > n):
        yield InvalidRequest(
            "processed_logprobs are those of sampling one text, so they do not go with num_beams or best_of. "
            "Leave out logprobs_mode.",
            "logprobs_mode",
        )
    if params.constraint:
        field = params.constraint.param
        if params.stop:
            yield InvalidRequest(f"stop could cut a match of {field} short. Leave one out.", "stop")
        if not params.stop_token_ids and (params.ignore_eos or not (params.eos_token_id or info.stop_ids)):
            lack = "ignore_eos is set" if params.ignore_eos else "this model has none. Send eos_token_id"
            yield InvalidRequest(f"{field} needs an end-of-text token to end a match, but {lack}.", field)


def _out_of_bounds(
    request: CompletionRequest, info: ModelInfo, settings: Settings
) -> Iterator[InvalidRequest | None]:
    params = request.params
    if params.num_beams > 1:
        yield over_setting("num_beams", params.num_beams, settings, "max_beams", "num_beams")
        what, name = "num_beams", "prompt"
    else:
        what = "max(n, best_of)"
        name = "best_of" if params.num_candidates > params.n else "n" if params.n > 1 else "prompt"
    rows = len(request.prompts) * params.num_rows
    yield over_setting(f"The number of prompts times {what}", rows, settings, "max_choices", name)
    if (params.max_length or 0) > info.context:
        yield ContextLengthExceeded(
            f"max_length ({params.max_length}) is above the model's context of {info.context}.", "max_length"
        )
    if params.stop:
        yield over_setting(
            "The number of stop strings", len(params.stop), settings, "max_stop_strings", "stop"
        )
        yield over_setting(
            "A stop string's length", max(map(len, params.stop)), settings, "max_stop_length", "stop"
        )
    if params.reports_logprobs:
        for name in ("logprobs", "prompt_logprobs"):
            yield over_setting(name, getattr(params, name) or 0, settings, "max_logprobs", name)
    if params.constraint:
        _, source, name = params.constraint
        yield over_setting(
            f"The size of {name} in bytes", len(source.encode()), settings, "max_grammar_bytes", name
        )
    if params.pad_token_id is not None:
        yield bad_ids([params.pad_token_id], info.vocab_size, "pad_token_id")
    for name, ids, setting in (
        ("logit_bias", [token for token, _ in params.logit_bias], "max_logit_bias"),
        ("stop_token_ids", params.stop_token_ids, "max_stop_token_ids"),
        ("eos_token_id", params.eos_token_id, "max_stop_token_ids"),
        ("suppress_tokens", params.suppress_tokens, "max_listed_tokens"),
        ("allowed_token_ids", params.allowed_token_ids, "max_listed_tokens"),
        ("bad_words_ids", [i for word in params.bad_words_ids for i in word], "max_listed_tokens"),
    ):
        if ids:
            fault = over_setting(f"The number of {name} entries", len(ids), settings, setting, name)
            yield fault or bad_ids(ids, info.vocab_size, name)


def _check_logprob_entries(params: SamplingParams, prompts: list[Prompt], settings: Settings) -> None:
    entries = 0
    for prompt in prompts:
        length = len(prompt.ids)
        if params.logprobs is not None:
            echoed = length if prompt.echo else 0
            entries += (params.most_tokens(length) + echoed) * (params.logprobs + 1)
        if params.prompt_logprobs is not None:
            entries += length * (params.prompt_logprobs + 1)
    check_setting(
        "The number of log-probabilities to compute",
        entries * params.num_candidates,
        settings,
        "max_logprob_entries",
        "prompt_logprobs" if params.logprobs is None else "logprobs",
    )


def _prompt(encoded: Encoded, request: CompletionRequest, info: ModelInfo, draw: random.Random) -> Prompt:
    params = request.params
    if len(encoded.ids) <= max(info.context, LONG_TEXT) or params.truncate_prompt_tokens:  # or it is too long
        check_ids(encoded.ids, info.vocab_size, "prompt")
    count = max(encoded.count, 1)
    if params.truncate_prompt_tokens == -1:
        count = min(count, max(info.context - (1 if params.max_length else params.max_tokens), 1))
    elif params.truncate_prompt_tokens:
        count = min(count, params.truncate_prompt_tokens)
    _check_lengths(count, request, info.context)

    # With no seed given, each prompt draws its own: a prompt sent twice in a list is sampled twice.
    # It may be reported, and a JavaScript number holds 53 bits.
    seed = draw.getrandbits(53) if not request.repeatable else params.seed or 0
    if params.greedy:
        seed = 0
    if encoded.ids:
        return Prompt(encoded.ids[-count:], seed, request.echo)
    if info.start_id is None:
        raise InvalidRequest(
            "The prompt is empty, and this model has no start or end-of-text token to start from. "
            "Send some text, such as a line break.",
            "prompt",
        )
    return Prompt((info.start_id,), seed)  # the client sent no such token, so it is not echoed


def _check_lengths(count: int, request: CompletionRequest, context: int) -> None:
    """Checks the limits on length against a prompt of `count` tokens."""
    params, most = request.params, request.params.most_tokens(count)
    if params.max_length:
        name = f"max_length ({params.max_length}{_origin(request, 'max_length')})"
        if count >= params.max_length:
            raise ContextLengthExceeded(
                f"{name} counts the prompt, which has {count} tokens. Raise it, or use max_tokens.",
                "max_length",
            )
        if params.max_tokens not in (INT_MAX, params.max_length - count):
            raise InvalidRequest(
                f"{name} and max_tokens ({params.max_tokens}) disagree for a prompt of {count} tokens. "
                "Send one of them.",
                "max_length",
            )
    elif request.shrinks_to_fit and count < context:
        most = min(most, context - count)
    elif count + most > context:
        cut = f"Shorten one, or set truncate_prompt_tokens to {context - most}"
        raise ContextLengthExceeded(
            f"The model's context is {context} tokens, but the prompt has {count} and max_tokens is "
            f"{most}, which makes {count + most}. {cut if most < context else 'Lower max_tokens'}.",
            "prompt" if count >= context else "max_tokens",
        )

    if params.min_length and params.min_tokens and params.min_length - count != params.min_tokens:
        raise InvalidRequest(
            f"min_length ({params.min_length}) and min_tokens ({params.min_tokens}) disagree for a prompt of "
            f"{count} tokens. Send one of them.",
            "min_length",
        )
    if params.min_tokens > most and "min_tokens" in request.given:
        raise InvalidRequest(
            f"min_tokens ({params.min_tokens}) must be at most max_tokens ({most}).", "min_tokens"
        )
    if params.min_length > count + most and "min_length" in request.given:
        raise InvalidRequest(
            f"min_length ({params.min_length}) must be at most the longest text, which has {count + most} "
            "tokens with its prompt. Raise max_length or max_tokens.",
            "min_length",
        )


def _origin(request: CompletionRequest, option: str) -> str:
    return "" if option in request.given else ", from the checkpoint's generation config"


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
    """Fills the unset options from the checkpoint, under `generation_config: model`."""
    if not info.defaults:
        return request
    defaults = applicable_defaults(request, info)
    if "max_length" in defaults:
        defaults["max_tokens"] = INT_MAX
    shrinks = request.shrinks_to_fit or "max_tokens" in defaults
    return replace(request, params=request.params.changed(**defaults), shrinks_to_fit=shrinks)

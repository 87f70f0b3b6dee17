"""Runs /forward's default task: decodes the text-generation pipeline's arguments, and gives its results."""

import json
import re
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from more_itertools import chunked
from pydantic import Field, ValidationInfo, create_model, field_validator

from gpt2_serve.api.huggingface.forward_parameters import Count, Padding, Parameters
from gpt2_serve.core.chat import Message
from gpt2_serve.core.fields import SamplingFields
from gpt2_serve.core.forward import Prompting, answer_chats, continue_texts
from gpt2_serve.core.registry import Flows
from gpt2_serve.core.requests import GenerationBody
from gpt2_serve.errors import InvalidRequest, check_setting, refuse
from gpt2_serve.messages import Caller
from gpt2_serve.sampling_params import ALIASES, INT_MAX, SamplingParams
from gpt2_serve.settings import Settings

# The text-generation pipeline's defaults, and `generate`'s own top_k.
PIPELINE_PARAMS = SamplingParams(temperature=0.7, top_k=50, max_tokens=256, skip_special_tokens=True)

_SAME_NAMES = (
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p", "repetition_penalty", "seed"),
    *("no_repeat_ngram_size", "bad_words_ids", "suppress_tokens", "num_beams", "length_penalty"),
    *("early_stopping", "max_length", "min_length", "eos_token_id", "pad_token_id"),
    *("skip_special_tokens", "add_special_tokens"),
)
# Each sampling option that is allowed, by its name in transformers.
_OPTIONS = {name: name for name in _SAME_NAMES} | ALIASES | {"stop_sequence": "stop", "stop_strings": "stop"}
_THEIR_NAMES = {option: alias for alias, option in ALIASES.items()} | {"stop": "stop_sequence"}


def _field(option: str) -> Any:
    """Returns a sampling option's type and field, with the pipeline's default."""
    field, default = SamplingFields.model_fields[option], getattr(PIPELINE_PARAMS, option)
    return field.rebuild_annotation(), Field(
        None if default == () else default, description=field.description
    )


if TYPE_CHECKING:
    _Sampling = Parameters
else:
    _Sampling = create_model(
        "_Sampling", __base__=Parameters, **{name: _field(option) for name, option in _OPTIONS.items()}
    )

_COMPLETIONS = (
    "Use /v1/completions, which has {}. For this route's defaults, send it echo, "
    f"temperature {PIPELINE_PARAMS.temperature}, top_k {PIPELINE_PARAMS.top_k} "
    f"and max_tokens {PIPELINE_PARAMS.max_tokens}."
)
_AS_FOR_COMPLETIONS = (
    *("penalty_alpha", "bad_words", "bos_token_id", "epsilon_cutoff", "eta_cutoff", "top_h"),
    *("num_beam_groups", "diversity_penalty", "encoder_repetition_penalty", "encoder_no_repeat_ngram_size"),
)


class TextGeneration(_Sampling):
    field_advice: ClassVar[dict[str, str]] = {
        **Parameters.field_advice,
        **{name: GenerationBody.field_advice[name] for name in _AS_FOR_COMPLETIONS},
        **{option: f"Use {name}." for option, name in _THEIR_NAMES.items()},
        "stop": "Use stop_sequence, which stays in the text.",
        **dict.fromkeys(("tools", "documents"), "GPT-2 reads only the messages."),
        "output_scores": _COMPLETIONS.format('logprobs, with logprobs_mode "processed_logprobs"'),
        "output_logits": _COMPLETIONS.format("logprobs for the likeliest tokens"),
        "return_tensors": _COMPLETIONS.format("return_token_ids"),
        "sequence_bias": _COMPLETIONS.format("logit_bias for single tokens"),
        "force_words_ids": "No word can be forced. " + _COMPLETIONS.format("a regex in structured_outputs"),
        "streamer": _COMPLETIONS.format("stream"),
        "begin_suppress_tokens": GenerationBody.field_advice["begin_suppress_tokens"],
        "return_type": "Set return_full_text to true or false. "
        "For ids, /v1/completions has return_token_ids.",
        "tokenizer_encode_kwargs": "Use truncation, max_length and add_special_tokens. "
        "Send max_new_tokens too, or max_length limits the whole text and cuts no prompt.",
        "generation_config": "Put its options in parameters.",
        "generate_kwargs": "Put its options in parameters.",
    }

    max_new_tokens: Count = Field(PIPELINE_PARAMS.max_tokens, description="The default shrinks to what fits.")
    return_full_text: bool = Field(True, description="Start each result with its input.")
    return_text: Literal[True] = Field(True, description="It changes nothing.")
    prefix: str = Field("", description="Goes before each text, and is left out of the results.")
    handle_long_generation: Literal["hole"] | None = Field(
        None, description="Drop the start of a prompt that leaves too little room."
    )
    truncation: bool = Field(False, description="Beside max_new_tokens, max_length cuts each prompt.")
    padding: Padding = False
    use_cache: bool = Field(True, description="It changes nothing.")
    clean_up_tokenization_spaces: bool = Field(False, description="Only false.")
    continue_final_message: bool = Field(False, description="Only false: a chat gets a new message.")

    @field_validator("clean_up_tokenization_spaces", "continue_final_message")
    @classmethod
    def _only_false(cls, value: bool) -> bool:
        if value:
            raise ValueError("should be false, or be left out")
        return value

    @field_validator("stop_strings", check_fields=False)
    @classmethod
    def _same_stops(cls, stops: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
        if info.data.get("stop_sequence") not in (None, stops):
            raise ValueError("should agree with stop_sequence, or be left out")
        return stops

    def decode(self) -> tuple[SamplingParams, Prompting]:
        sent = self.model_fields_set
        params = PIPELINE_PARAMS.changed(
            **{_OPTIONS[name]: getattr(self, name) for name in sent & {*_OPTIONS}}
        )
        prompting = Prompting(
            self.prefix,
            drop_start=self.handle_long_generation is not None,
            shrinks_to_fit=not sent & {"max_new_tokens", "max_length"},
        )
        if params.max_length and "max_new_tokens" not in sent:
            params = params.changed(max_tokens=INT_MAX)
        elif params.max_length and self.truncation:
            prompting = replace(prompting, keep_first=params.max_length)
            params = params.changed(max_length=None)
        # transformers' text has whatever ended it, unless that is a special token to skip.
        keeps_end = bool(params.stop or params.eos_token_id) or not params.skip_special_tokens
        return params.changed(include_stop_str_in_output=keeps_end), prompting


async def generated(
    inputs: list[Any], parameters: TextGeneration, flows: Flows, caller: Caller
) -> list[list[dict[str, Any]]]:
    """Gives the pipeline's records for each text or chat."""
    params, prompting = parameters.decode()
    # More sequences than `max_choices` have an error of their own.
    if parameters.return_full_text and 1 < params.n <= flows.settings.max_choices:
        _check_copies(inputs, params.n, flows.settings)
    try:
        if isinstance(inputs[0], str):
            endings = await continue_texts(inputs, params, flows, caller, prompting)
            found = list(chunked(endings, params.n))
        else:
            _check_chats(inputs, parameters, prompting)
            found = await answer_chats(inputs, params, flows, caller, prompting)
    except InvalidRequest as error:
        raise _renamed(error) from None
    return [
        [{"generated_text": _whole(given, text) if parameters.return_full_text else text} for text in texts]
        for given, texts in zip(inputs, found, strict=True)
    ]


def _whole(given: str | list[Message], text: str) -> str | list[Message]:
    return given + text if isinstance(given, str) else [*given, {"role": "assistant", "content": text}]


def _check_copies(inputs: list[Any], n: int, settings: Settings) -> None:
    """Each result repeats its whole input, however little of that the model reads."""
    size = sum(
        len(each if isinstance(each, str) else json.dumps(each, ensure_ascii=False)) for each in inputs
    )
    what = "With return_full_text, the number of the inputs' characters times num_return_sequences"
    check_setting(what, size * n, settings, "max_body_bytes", "num_return_sequences")


def _check_chats(chats: list[list[Message]], parameters: TextGeneration, prompting: Prompting) -> None:
    unfinished = "continue_final_message" not in parameters.model_fields_set and any(
        chat[-1]["role"] == "assistant" for chat in chats
    )
    faults = (
        ("prefix", prompting.prefix, "prefix does not go with a chat. Use a message with the role system."),
        (
            "truncation",
            prompting.keep_first,
            "truncation cannot cut a chat. Leave out truncation and max_length, and set "
            "handle_long_generation to 'hole' to drop the turns that do not fit.",
        ),
        (
            "inputs",
            unfinished,
            "A chat's last message is the assistant's, and cannot be continued. "
            "Set continue_final_message to false for a new one.",
        ),
    )
    refuse([InvalidRequest(message, name) for name, wrong, message in faults if wrong])


def _renamed(error: InvalidRequest) -> InvalidRequest:
    """Words one of the completion flow's errors with this route's fields."""
    message = re.sub(
        r"\b(max_tokens|min_tokens|n(?= is))\b", lambda name: _THEIR_NAMES[name[0]], error.message
    )
    param = "inputs" if error.param in ("prompt", "messages") else _THEIR_NAMES.get(error.param or "")
    return type(error)(message.replace(", or use best_of in place of num_beams", ""), param or error.param)

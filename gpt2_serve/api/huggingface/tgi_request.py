"""Decodes the bodies of Text Generation Inference, with its defaults."""

from typing import Annotated, Any, ClassVar

from pydantic import Field

from gpt2_serve.core.fields import Body, TgiGrammar, read_tgi_grammar, sampling_field, sampling_params
from gpt2_serve.core.validation import CompletionRequest
from gpt2_serve.errors import InvalidRequest, refuse
from gpt2_serve.sampling_params import ALIASES, INT_MAX, OPTIONS

# The flow's names for what it refuses, and this dialect's.
NAMES = {"max_tokens": "max_new_tokens", "logprobs": "top_n_tokens", "truncate_prompt_tokens": "truncate"}


class Parameters(Body):
    instead: ClassVar[dict[str, str]] = {
        **dict.fromkeys((*OPTIONS, *ALIASES), "It is a field of /v1/completions."),
        "max_tokens": "Use max_new_tokens.",
        "max_length": "Use max_new_tokens, or /v1/completions.",
        "stop_sequences": "Use stop.",
    }

    max_new_tokens: int = Field(100, ge=1, le=INT_MAX, description="The default shrinks to what fits.")
    do_sample: bool = Field(False, description="A temperature or any filter turns sampling on too.")
    temperature: float = sampling_field("temperature", ge=None, gt=0, description=None)
    top_k: int = sampling_field("top_k")
    top_p: float = sampling_field("top_p", ge=None, gt=0)
    repetition_penalty: float = sampling_field("repetition_penalty")
    frequency_penalty: float = sampling_field("frequency_penalty", description=None)
    seed: int | None = sampling_field("seed", ge=0)
    best_of: int = sampling_field("best_of", default=1, description=None)
    stop: list[Annotated[str, Field(min_length=1)]] = Field(default_factory=list, fail_fast=True)
    truncate: int | None = Field(None, ge=1, le=INT_MAX, description="Keep this many tokens from the end.")
    return_full_text: bool | None = Field(None, description="True by default at /, and false elsewhere.")
    details: bool = False
    decoder_input_details: bool = Field(False, description="Also score the prompt's tokens.")
    top_n_tokens: int = Field(0, ge=0, le=INT_MAX)
    typical_p: float = sampling_field("typical_p", ge=None, gt=0)
    grammar: TgiGrammar | None = Field(None, description="Constrains the text: {type: json or regex, value}.")
    adapter_id: str | None = Field(None, description="Chooses a model, as `model` does.")
    watermark: bool = Field(False, description="Only false.")

    @property
    def samples(self) -> bool:
        return self.do_sample or self.temperature != 1 or sampling_params(self).filtered

    @property
    def detailed(self) -> bool:
        return self.details or self.decoder_input_details


class GenerateBody(Body):
    model: str | None = Field(None, description="A served name, or its last part.")
    inputs: str = Field(min_length=1)
    parameters: Parameters = Field(default_factory=lambda: Parameters.model_validate({}))
    stream: bool | None = Field(None, description="Chooses at /. Elsewhere the route does.")

    @property
    def asked_model(self) -> str | None:
        adapter = self.parameters.adapter_id
        if None not in (self.model, adapter) and self.model != adapter:
            raise InvalidRequest("model and adapter_id disagree. Send one of them.", "adapter_id")
        return adapter if self.model is None else self.model

    def decode(self, stream: bool) -> CompletionRequest:
        given = self.parameters
        rules = (
            ("stream", self.stream not in (None, stream), "does not suit this route"),
            ("watermark", given.watermark, "is not supported"),
            ("best_of", given.best_of > 1 and stream, "above 1 cannot be streamed"),
            ("best_of", given.best_of > 1 and not given.samples, "above 1 needs sampling"),
            ("top_n_tokens", given.top_n_tokens and not (stream or given.detailed), "needs details"),
            ("decoder_input_details", given.decoder_input_details and stream, "cannot be streamed"),
        )
        refuse([InvalidRequest(f"{name} {reason}.", name) for name, broken, reason in rules if broken])
        params = sampling_params(
            given,
            do_sample=given.samples,
            max_tokens=given.max_new_tokens,
            stop=tuple(given.stop),
            include_stop_str_in_output=True,
            skip_special_tokens=True,
            constraint=given.grammar and read_tgi_grammar(given.grammar),
            logprobs=given.top_n_tokens if stream or given.detailed else None,
            n=given.best_of,
            best_first=given.best_of > 1,
            truncate_prompt_tokens=given.truncate,
        )
        # This dialect has no beams, so a checkpoint's are not for it either.
        sent = frozenset(ALIASES.get(name, name) for name in given.model_fields_set) | {"num_beams"}
        return CompletionRequest(
            (self.inputs,), params, given.decoder_input_details, stream, sent, "max_tokens" not in sent
        )


EXAMPLES: dict[str, dict[str, Any]] = {
    "Greedy": {"inputs": "Once upon a time,", "parameters": {"max_new_tokens": 20}},
    "Sampled, with details": {
        "inputs": "Once upon a time,",
        "parameters": {"max_new_tokens": 8, "temperature": 0.8, "seed": 7, "details": True},
    },
}

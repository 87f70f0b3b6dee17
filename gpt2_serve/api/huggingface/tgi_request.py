"""Decodes the bodies of Text Generation Inference, with its defaults."""

from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field

from gpt2_serve.api.body import Body
from gpt2_serve.api.sampling_fields import sampling_field, sampling_values
from gpt2_serve.errors import InvalidRequest
from gpt2_serve.flows.validation import CompletionRequest
from gpt2_serve.sampling_params import INT_MAX, SamplingParams

# The flow's names for what it refuses, and this dialect's.
NAMES = {"max_tokens": "max_new_tokens", "logprobs": "top_n_tokens", "truncate_prompt_tokens": "truncate"}


class Parameters(Body):
    max_new_tokens: int = Field(100, ge=1, le=INT_MAX)
    do_sample: bool = Field(False, description="A temperature, top_k or top_p turns sampling on too.")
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
    typical_p: float = Field(1.0, description="Only 1.")
    watermark: bool = Field(False, description="Only false.")

    @property
    def samples(self) -> bool:
        return self.do_sample or self.temperature != 1 or SamplingParams(**sampling_values(self)).filtered

    @property
    def detailed(self) -> bool:
        return self.details or self.decoder_input_details


class GenerateBody(Body):
    inputs: str = Field(min_length=1)
    parameters: Parameters = Field(default_factory=lambda: Parameters.model_validate({}))
    stream: bool | None = Field(None, description="Chooses at /. Elsewhere the route does.")

    def decode(self, stream: bool) -> CompletionRequest:
        given = self.parameters
        for name, refused, reason in (
            ("stream", self.stream not in (None, stream), "does not suit this route"),
            ("typical_p", given.typical_p != 1, "is not supported"),
            ("watermark", given.watermark, "is not supported"),
            ("best_of", given.best_of > 1 and stream, "above 1 cannot be streamed"),
            ("best_of", given.best_of > 1 and not given.samples, "above 1 needs sampling"),
            ("top_n_tokens", given.top_n_tokens and not (stream or given.detailed), "needs details"),
            ("decoder_input_details", given.decoder_input_details and stream, "cannot be streamed"),
        ):
            if refused:
                raise InvalidRequest(f"{name} {reason}.", name)
        params = replace(
            SamplingParams(**sampling_values(given)),
            temperature=given.temperature if given.samples else 0,
            max_tokens=given.max_new_tokens,
            stop=tuple(given.stop),
            keep_stop=True,
            logprobs=given.top_n_tokens if stream or given.detailed else None,
            n=given.best_of,
            best_first=given.best_of > 1,
            truncate_prompt_tokens=given.truncate,
        )
        return CompletionRequest((self.inputs,), params, given.decoder_input_details, stream)


EXAMPLES: dict[str, dict[str, Any]] = {
    "Greedy": {"inputs": "Once upon a time,", "parameters": {"max_new_tokens": 20}},
    "Sampled, with details": {
        "inputs": "Once upon a time,",
        "parameters": {"max_new_tokens": 8, "temperature": 0.8, "seed": 7, "details": True},
    },
}

"""Decodes the body of POST /v1/completions."""

from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field, PlainValidator, field_validator

from gpt2_serve.api.body import Body
from gpt2_serve.api.sampling_fields import SamplingFields, sampling_values
from gpt2_serve.errors import InvalidRequest
from gpt2_serve.flows.validation import CompletionRequest
from gpt2_serve.sampling_params import INT_MAX, SamplingParams


def _prompts(value: Any) -> tuple[str | tuple[int, ...], ...]:
    if isinstance(value, str):
        return (value,)
    kinds = set(map(type, value)) if isinstance(value, list) else set()
    if kinds == {str}:
        return tuple(value)
    if kinds == {int}:
        return (tuple(value),)
    if kinds == {list} and all(set(map(type, ids)) == {int} for ids in value):
        return tuple(tuple(ids) for ids in value)
    raise ValueError(
        "should be a text, or a non-empty list of texts, of token ids or of non-empty lists of ids"
    )


Prompts = Annotated[
    tuple[str | tuple[int, ...], ...],
    PlainValidator(_prompts, json_schema_input_type=str | list[str] | list[int] | list[list[int]]),
]


class StreamOptions(Body):
    include_usage: bool = Field(
        default=False, description="End with a chunk that has the usage and no choices."
    )
    continuous_usage_stats: bool = Field(default=False, description="Put the usage so far in every chunk.")


class CompletionBody(SamplingFields):
    model: str | None = Field(None, description="A served name, or its last part.")
    prompt: Prompts = Field(
        default_factory=lambda: ("",),
        description="A text, texts, token ids, or lists of ids. Empty text starts a new document.",
    )
    max_new_tokens: int | None = Field(None, ge=0, le=INT_MAX, description="Overrides max_tokens.")
    echo: bool = Field(False, description="Start the text, and any log-probabilities, with the prompt.")
    stream: bool = Field(False, description="Reply with server-sent events.")
    stream_options: StreamOptions | None = None
    user: str | None = Field(None, description="An end user's id. It does not change the reply.")
    suffix: str = Field("", description="Only the empty string: GPT-2 cannot fill a gap.")
    num_beams: int = Field(1, description="Only 1: there is no beam search.")

    @field_validator("truncate_prompt_tokens")
    @classmethod
    def _keeps_something(cls, count: int) -> int:
        if count == 0:
            raise ValueError("should be positive, or -1")
        return count

    def decode(self) -> CompletionRequest:
        if self.suffix:
            raise InvalidRequest("suffix is not supported: GPT-2 cannot fill a gap in a text.", "suffix")
        if self.num_beams != 1:
            raise InvalidRequest("num_beams must be 1: there is no beam search. See best_of.", "num_beams")
        if self.stream_options and not self.stream and any(self.stream_options.model_dump().values()):
            raise InvalidRequest("stream_options needs stream to be true.", "stream_options")
        return CompletionRequest(self.prompt, self.sampling_params(), self.echo, self.stream)

    def sampling_params(self) -> SamplingParams:
        params = SamplingParams(**sampling_values(self))
        return params if self.max_new_tokens is None else replace(params, max_tokens=self.max_new_tokens)


EXAMPLES: dict[str, dict[str, Any]] = {
    "Continue a text": {"prompt": "Once upon a time,", "max_tokens": 32},
    "Repeatable sampling": {
        "prompt": "The recipe calls for",
        "temperature": 0.8,
        "top_p": 0.95,
        "seed": 7,
        "n": 2,
    },
    "Stream one line": {"prompt": "Q: What is a star?\nA:", "max_tokens": 64, "stop": "\n", "stream": True},
    "Score a text": {"prompt": "The cat sat on the mat.", "max_tokens": 0, "echo": True, "logprobs": 1},
}

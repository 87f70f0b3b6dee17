"""Decodes the body of POST /v1/completions."""

from typing import Annotated, Any, ClassVar

from pydantic import Field, PlainValidator, field_validator

from gpt2_serve.api.openai.generation import GenerationBody
from gpt2_serve.core.flows.validation import CompletionRequest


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


class CompletionBody(GenerationBody):
    overridable: ClassVar[frozenset[str]] = frozenset({"max_tokens"})  # as released programs expect
    instead: ClassVar[dict[str, str]] = GenerationBody.instead | {
        **dict.fromkeys(("input_ids", "inputs", "input", "text"), "Use prompt."),
        "messages": "Use prompt, or /v1/chat/completions.",
        "max_completion_tokens": "Use max_tokens.",
        "top_logprobs": "Use logprobs, with a number.",
        "return_full_text": "Use echo.",
    }

    prompt: Prompts = Field(
        default_factory=lambda: ("",),
        description="A text, texts, token ids, or lists of ids. Empty text starts a new document.",
    )
    echo: bool = Field(False, description="Start the text, and any log-probabilities, with the prompt.")
    suffix: str = Field("", description="Only the empty string: GPT-2 cannot fill a gap.")

    @field_validator("suffix")
    @classmethod
    def _empty(cls, suffix: str) -> str:
        if suffix:
            raise ValueError("should be empty, since GPT-2 cannot fill a gap in a text")
        return suffix

    def decode(self) -> CompletionRequest:
        return self.completion_request(self.prompt, self.echo)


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
    "Beam search": {"prompt": "The city of", "max_length": 30, "num_beams": 5, "no_repeat_ngram_size": 2},
    "Score a text": {"prompt": "The cat sat on the mat.", "max_tokens": 0, "echo": True, "logprobs": 1},
}

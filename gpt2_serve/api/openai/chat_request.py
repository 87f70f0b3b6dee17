"""Decodes the body of POST /v1/chat/completions."""

from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, Field, PlainValidator, field_validator

from gpt2_serve.api.body import Body
from gpt2_serve.api.openai.generation import GenerationBody
from gpt2_serve.api.sampling_fields import sampling_field
from gpt2_serve.core.flows.chat import ChatRequest, Message
from gpt2_serve.core.json_slices import Path
from gpt2_serve.errors import InvalidRequest, check_limit, quote
from gpt2_serve.sampling_params import ALIASES, INT_MAX
from gpt2_serve.settings import PLACEHOLDERS, Settings

DEFAULT_MAX_TOKENS = 256
_UNREAD = ("parsed", "provider_specific_fields")  # of a message
_NO_TOOLS = "GPT-2 cannot call tools. Use response_format for JSON"


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        raise ValueError("should be a text, or a list of text parts")
    for part in content:
        if part.get("type") != "text" or not isinstance(part.get("text"), str):
            raise ValueError(
                f"should have only text parts, and no {quote(part.get('type'))}: GPT-2 reads text alone"
            )
    return "\n".join(part["text"] for part in content)


def _condense(message: dict[str, Any]) -> None:
    """Drops what nothing reads of a message, and joins its parts."""
    for name in _UNREAD:
        message.pop(name, None)
    if type(message.get("content")) is list:
        with suppress(ValueError):
            message["content"] = _text(message["content"])


def _without_tools(value: Any) -> Any:
    if value not in ([], "none"):
        raise ValueError(f"should be left out ({_NO_TOOLS})")
    return value


NoTools = Annotated[Any, AfterValidator(_without_tools)]


class ChatMessage(Body):
    instead: ClassVar[dict[str, str]] = dict.fromkeys(("function_call", "tool_call_id"), f"{_NO_TOOLS}.")

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[str, PlainValidator(_text, json_schema_input_type=str | list[dict[str, str]])]
    name: str | None = Field(None, description="For a template that reads it.")
    # Clients send a reply back as they got it.
    tool_calls: NoTools = Field(None, description="Only an empty list.")
    annotations: list[Any] | None = Field(None, max_length=0, description="Only an empty list.")
    parsed: Any = Field(None, description="It changes nothing.")
    provider_specific_fields: Any = Field(None, description="It changes nothing.")

    @field_validator("role", mode="before")
    @classmethod
    def _no_tool(cls, role: Any) -> Any:
        if role in ("tool", "function"):
            raise ValueError(f"should be system, user or assistant ({_NO_TOOLS})")
        return role

    def decode(self) -> Message:
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": self.content} | ({"name": self.name} if self.name else {})


class ChatBody(GenerationBody):
    aliases: ClassVar[dict[str, str]] = ALIASES | {"max_completion_tokens": "max_tokens"}
    instead: ClassVar[dict[str, str]] = GenerationBody.instead | {
        **dict.fromkeys(("functions", "function_call"), f"{_NO_TOOLS}."),
        **dict.fromkeys(("audio", "modalities"), "GPT-2 writes text alone."),
        "prompt": "Use messages, or /v1/completions.",
        "echo": "Use /v1/completions.",
        "system": "Use a message with the role system.",
        "chat_template": "It is a setting of the server.",
    }

    messages: list[ChatMessage] = Field(min_length=1, fail_fast=True)
    max_tokens: int = sampling_field(
        "max_tokens", default=DEFAULT_MAX_TOKENS, description="The default shrinks to what fits."
    )
    max_completion_tokens: int | None = Field(None, ge=0, le=INT_MAX, description="The same as max_tokens.")
    logprobs: bool = Field(False, description="Report each token's log-probability.")
    top_logprobs: int | None = Field(None, ge=0, le=INT_MAX, description="And this many top ones.")
    skip_special_tokens: bool = sampling_field("skip_special_tokens", default=True)
    add_special_tokens: bool = sampling_field("add_special_tokens", default=False)
    tools: NoTools = Field(None, description="Only an empty list.")
    tool_choice: NoTools = Field(None, description="Only none.")
    parallel_tool_calls: bool | None = Field(None, description="It changes nothing.")
    store: Literal[False] = Field(False, description="Only false.")

    @field_validator("model")
    @classmethod
    def _no_placeholder(cls, name: str) -> str | None:
        return None if name in PLACEHOLDERS else name

    @classmethod
    def sift(cls, path: Path, members: Any) -> Any:
        """No limit counts the parts of a message, or what else they hold."""
        match path:
            case ("messages",):
                for message in members:
                    if type(message) is dict and "content" in message:
                        _condense(message)
            case ("messages", None) if type(members) is dict:
                _condense(members)
            case ("messages", None, name, *_) if name in _UNREAD:
                members.clear()
            case ("messages", None, "content"):
                with suppress(ValueError):
                    members[:] = [{"type": "text", "text": _text(members)}]
            case ("messages", None, "content", None) if type(members) is dict:
                for name in members.keys() - {"type", "text"}:
                    del members[name]
            case ("messages", None, "content", None, name, *_) if name not in ("type", "text"):
                members.clear()
        return super().sift(path, members)

    @classmethod
    def check_counts(cls, fields: dict[str, Any], settings: Settings) -> None:
        if isinstance(messages := fields.get("messages"), list):
            check_limit("The number of messages", len(messages), settings.max_messages, "messages")
        super().check_counts(fields, settings)

    def decode(self) -> ChatRequest:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs to be true.", "top_logprobs")
        request = self.completion_request((), logprobs=(self.top_logprobs or 0) if self.logprobs else None)
        request = replace(request, shrinks_to_fit="max_tokens" not in request.given)
        return ChatRequest(tuple(message.decode() for message in self.messages), request)


EXAMPLES: dict[str, dict[str, Any]] = {
    "A question": {"messages": [{"role": "user", "content": "What is a star?"}], "max_tokens": 32},
    "One of two answers": {
        "messages": [{"role": "user", "content": "Is the sun a star?"}],
        "structured_outputs": {"choice": ["Yes", "No"]},
    },
}

"""Encodes chat completions in OpenAI's shapes."""

from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict  # pydantic cannot read the standard one before Python 3.12

from gpt2_serve.api.openai.reply import ReplyWriter, Usage
from gpt2_serve.core.complete import Completion, prompt_logprobs
from gpt2_serve.messages import Chunk, TokenLogprob, Update
from gpt2_serve.results import FinishReason, PromptLogprobs


class TopLogprob(TypedDict):
    token: str
    logprob: float | None
    bytes: list[int]


class ContentLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(TypedDict):
    content: list[ContentLogprob]
    refusal: None


class AssistantMessage(TypedDict):
    role: Literal["assistant"]
    content: str
    refusal: None


class MessageChoice(TypedDict):
    index: int
    message: AssistantMessage
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason
    token_ids: NotRequired[list[int]]


class ChatReply(TypedDict):
    id: str
    object: Literal["chat.completion"]
    created: int
    model: str
    system_fingerprint: str
    dropped_messages: int
    choices: list[MessageChoice]
    usage: Usage
    prompt_token_ids: NotRequired[list[int]]
    prompt_logprobs: NotRequired[PromptLogprobs]


class ChatWriter(ReplyWriter):
    def __init__(self, completion: Completion, first: Update, model: str) -> None:
        super().__init__(completion, first, model)
        self._request = request = completion.request
        self._head |= {
            "id": f"chat{self._head['id']}",
            "object": "chat.completion.chunk" if request.stream else "chat.completion",
            "dropped_messages": completion.dropped_messages,
        }

    def lazy(self) -> dict[str, Any]:
        reply = super().lazy()
        if self._request.return_token_ids:
            reply["prompt_token_ids"] = list(self._completion.prompts[0].ids)
        if self._request.params.prompt_logprobs is not None:
            reply["prompt_logprobs"] = prompt_logprobs(self._first.chunks[0])
        return reply

    def _choice(self, chunk: Chunk, is_first: bool) -> dict[str, Any]:
        choice: dict[str, Any] = {"index": chunk.index}
        if not self._request.stream:
            choice["message"] = {"role": "assistant", "content": chunk.text, "refusal": None}
        else:
            choice["delta"] = ({"role": "assistant"} if is_first else {}) | {"content": chunk.text}
        logprobs = None
        if self._request.params.logprobs is not None:
            logprobs = {"content": list(map(_content_logprob, chunk.logprobs)), "refusal": None}
        choice |= {"logprobs": logprobs, "finish_reason": chunk.finish_reason}
        return choice | {"token_ids": list(chunk.ids)} if self._request.return_token_ids else choice


def _content_logprob(entry: TokenLogprob) -> ContentLogprob:
    top = [_logprob(name, logprob) for _, name, logprob in entry.top]
    return {**_logprob(entry.token, entry.logprob), "top_logprobs": top}


def _logprob(name: str, logprob: float | None) -> TopLogprob:
    spelt = name.startswith("bytes:\\x")  # it is part of a character
    data = bytes.fromhex(name.removeprefix("bytes:").replace("\\x", "")) if spelt else name.encode()
    return {"token": name, "logprob": logprob, "bytes": list(data)}

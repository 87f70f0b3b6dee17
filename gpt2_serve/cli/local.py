"""`--local`: answers a command's requests in this process, as a server's routes would."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any, Self, TypeVar

from gpt2_serve.api.huggingface.embed import EmbedBody, answer_embed
from gpt2_serve.api.openai.chat_request import ChatBody
from gpt2_serve.api.openai.request import CompletionBody
from gpt2_serve.api.openai.routes import start_completion, start_flow
from gpt2_serve.api.score import ScoreBody, answer_score
from gpt2_serve.cli.errors import as_failures
from gpt2_serve.cli.terminal import hide_download_bars
from gpt2_serve.core.caller import Caller
from gpt2_serve.core.in_process.inputs import body_of
from gpt2_serve.core.in_process.runtime import Runtime, local_settings

T = TypeVar("T")


class LocalBackend:
    """Loads a model at the first request for it, so that a fault in the input is reported at once."""

    def __init__(self, settings: dict[str, Any]) -> None:
        hide_download_bars()
        warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
        with as_failures():
            self._runtime = Runtime(local_settings(settings))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is KeyboardInterrupt:  # another thread may be loading a model, and is not waited for
            self._runtime.begin_closing()
        else:
            self._runtime.close()

    def post(self, path: str, body: dict[str, Any], read: Callable[[Any], T], patience_s: float = 0) -> T:
        runtime = self._runtime
        with as_failures():
            if path == "/embed":
                asked = body_of(EmbedBody, body)
                _, arrays, model = runtime.run(answer_embed, asked, runtime.embed_flow(asked), Caller())
                return read({"vectors": [array.tolist() for array in arrays], "system_fingerprint": model})
            if path == "/score":
                scoring = body_of(ScoreBody, body)
                return read(runtime.run(answer_score, scoring, runtime.flows(), Caller())[1])
            completion = _generation_body(path, body)
            return read(runtime.run(start_completion, completion, runtime.flows(), Caller()).whole())

    def fingerprint(self, model: str | None, embeds: bool, patience_s: float = 0) -> str:
        with as_failures():
            if embeds:
                return self._runtime.run(self._runtime.services.embed.load).fingerprint
            return self._runtime.run(self._runtime.flows().load).fingerprint

    def stream(self, path: str, body: dict[str, Any], watch: Callable[[Any], None]) -> Iterator[str]:
        with as_failures():
            runtime, streamed = self._runtime, _generation_body(path, body | {"stream": True})
            completion = runtime.run(start_flow, streamed, runtime.flows(), Caller())
            watch({"dropped_messages": completion.dropped_messages})
            yield from runtime.pieces(completion)

    def batch_rows(self) -> int:
        return self._runtime.batch_limits.sequences


def _generation_body(path: str, body: dict[str, Any]) -> CompletionBody | ChatBody:
    return body_of(ChatBody, body) if path == "/v1/chat/completions" else body_of(CompletionBody, body)

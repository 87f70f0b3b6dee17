"""The backend of `--local`, and of each actor of `--ray`: a model in this process."""

import re
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import Any, Self, cast

from gpt2_serve.core.fields import B, validate_fields
from gpt2_serve.core.requests import ChatBody, CompletionBody, EmbedBody, ScoreBody
from gpt2_serve.core.runtime import Runtime, pieces_of
from gpt2_serve.corpus.tasks import Options
from gpt2_serve.errors import InvalidRequest, quote
from gpt2_serve.results import Answer, ChatChoice, Choice, TextScore

_SURROGATE = re.compile("[\ud800-\udfff]")


class LocalBackend:
    """Loads a model at the first request for it, so that a fault in the input is reported at once."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._runtime = Runtime(settings)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is KeyboardInterrupt:  # another thread may be loading a model, and is not waited for
            self._runtime.begin_closing()
        else:
            self._runtime.close()

    def complete(self, request: Options) -> Future[Answer[Choice]]:
        return self._runtime.complete(_body(CompletionBody, request))

    def chat(self, request: Options) -> Future[Answer[ChatChoice]]:
        return cast(Future[Answer[ChatChoice]], self._runtime.complete(_body(ChatBody, request)))

    def score(self, request: Options) -> Future[Answer[TextScore]]:
        return self._runtime.score(_body(ScoreBody, request))

    def embed(self, request: Options) -> Future[Answer[Any]]:
        return self._runtime.embed(_body(EmbedBody, request))

    def stream(self, request: Options, on_dropped: Callable[[], None]) -> Iterator[str]:
        request = request | {"stream": True}
        body = _body(ChatBody, request) if "messages" in request else _body(CompletionBody, request)
        completion = self._runtime.start(body)
        if completion.dropped_messages:
            on_dropped()
        return pieces_of(partial(self._runtime.forward, completion))

    def fingerprint(self, model: str | None, embeds: bool) -> str:
        return self._runtime.fingerprint(embeds)

    def batch_rows(self) -> int:
        return self._runtime.batch_limits.sequences


def _body(kind: type[B], request: Options) -> B:
    """A server's parser refuses a lone surrogate, which is what a stray byte in an argument becomes."""
    for name, value in request.items():
        if not _is_unicode(value):
            raise InvalidRequest(f"{name} is not valid Unicode: {quote(value)}.", name)
    return validate_fields(request, kind)


def _is_unicode(value: Any) -> bool:
    if isinstance(value, str):
        return value.isascii() or not _SURROGATE.search(value)
    if isinstance(value, dict):
        return all(map(_is_unicode, [*value, *value.values()]))
    return not isinstance(value, list) or all(map(_is_unicode, value))

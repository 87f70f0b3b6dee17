"""Sends JSON. A long reply is encoded in turns, so as not to hold the event loop, which every stream shares.

A thread would not help: the encoder keeps the interpreter's lock until it is done. Nor could it be cancelled.
"""

import asyncio
import functools
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from dataclasses import is_dataclass
from itertools import islice
from typing import Any

import pydantic_core
from pydantic import TypeAdapter
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from gpt2_serve.core.per_text import CacheStatus

PART_BYTES = 32 << 10  # about as many are encoded at once
MESSAGE_BYTES = 1 << 20  # and sent at once
TURN_S = 0.005

FINGERPRINT_HEADER = "X-System-Fingerprint"


def json_reply(content: Any, cache: CacheStatus | None = None) -> Response:
    headers = {"X-Cache": cache} if cache else {}
    return Response(pydantic_core.to_json(content), headers=headers, media_type="application/json")


def with_fingerprint(reply: Response, fingerprint: str) -> Response:
    """The body of a reply of vectors has no field for it."""
    reply.headers[FINGERPRINT_HEADER] = fingerprint
    return reply


async def long_json_reply(content: Any, cache: CacheStatus | None = None) -> Response:
    """An iterator in `content` stands for a list. Its items are made, encoded and sent a few at a time."""
    headers: dict[str, str] = {"X-Cache": cache} if cache else {}
    messages = _messages(_parts(content))
    first = await anext(messages)
    if len(first) < MESSAGE_BYTES:
        await messages.aclose()
        return Response(first, headers=headers, media_type="application/json")

    async def every() -> AsyncIterator[bytes]:
        yield first
        async for message in messages:
            yield message

    return _Streamed(every(), headers)


def with_lists(content: Any) -> Any:
    """Returns what `long_json_reply` would send, with a list for each iterator."""
    if not _is_lazy(content):
        return content
    if isinstance(content, dict):
        return {key: with_lists(member) for key, member in content.items()}
    items = list(content)
    return list(map(with_lists, items)) if items and _is_lazy(items[0]) else items


def _is_lazy(value: Any) -> bool:
    """If one item of an iterator is, all must be."""
    return isinstance(value, Iterator) or (type(value) is dict and any(map(_is_lazy, value.values())))


def _parts(value: Any) -> Iterator[bytes]:
    if not _is_lazy(value):
        yield pydantic_core.to_json(value)
    elif isinstance(value, dict):
        for index, (key, member) in enumerate(value.items()):
            yield (b"," if index else b"{") + pydantic_core.to_json(key) + b":"
            yield from _parts(member)
        yield b"}"
    else:
        yield b"["
        at_once = 1
        for index, item in enumerate(value):
            yield b"," if index else b""
            if _is_lazy(item):
                yield from _parts(item)
            else:
                yield (part := _list_encoder(item.__class__)([item, *islice(value, at_once - 1)])[1:-1])
                at_once = max(min(2 * at_once, at_once * PART_BYTES // len(part)), 1)
        yield b"]"


@functools.cache
def _list_encoder(kind: type) -> Callable[[list[Any]], bytes]:
    """An encoder that knows a dataclass's fields is four times as fast as one that finds them."""
    return TypeAdapter(list[kind]).dump_json if is_dataclass(kind) else pydantic_core.to_json  # type: ignore[valid-type]


async def _messages(parts: Iterator[bytes]) -> AsyncGenerator[bytes, None]:
    """Only the last is shorter than MESSAGE_BYTES."""
    unsent, began = bytearray(), time.monotonic()
    for part in parts:
        unsent += part
        if len(unsent) >= MESSAGE_BYTES:
            yield bytes(unsent)
            unsent.clear()
        if (taken := time.monotonic() - began) > TURN_S:
            await asyncio.sleep(min(taken / 4, TURN_S))  # another request needs many rounds of the loop
            began = time.monotonic()
    yield bytes(unsent)


class _Streamed(StreamingResponse):
    def __init__(self, content: AsyncIterator[bytes], headers: dict[str, str]) -> None:
        super().__init__(content, headers=headers, media_type="application/json")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.stream_response(send)  # Ray cancels this when the client leaves

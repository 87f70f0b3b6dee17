"""Sends a long JSON list without holding the event loop, which every stream shares."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from typing import Any

import numpy as np
import pydantic_core
from numpy.typing import NDArray
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from gpt2_serve.flows.each_cached import CacheStatus

ITEMS_A_TURN = 32


async def long_json_reply(
    items: Iterable[Any],
    cache: CacheStatus | None = None,
    within: tuple[dict[str, Any], str] | None = None,
) -> Response:
    """`within` is an object to put the list in, and its key there.

    A thread would not help: the encoder keeps the interpreter's lock until it is done.
    """
    parts = []
    for count, item in enumerate(items, 1):
        parts.append(pydantic_core.to_json(item))
        if count % ITEMS_A_TURN == 0:
            await asyncio.sleep(0)
    opening, closing = b"[", b"]"
    if within:
        fields, key = within
        others = {name: value for name, value in fields.items() if name != key}
        opening, closing = pydantic_core.to_json(others | {key: []}).removesuffix(b"]}"), b"]}"
    headers = {"X-Cache": cache} if cache else {}
    return Response(opening + b",".join(parts) + closing, headers=headers, media_type="application/json")


class MatricesReply(StreamingResponse):
    """Sends a list of matrices a few rows at a time. As JSON, they are five times their size."""

    def __init__(self, matrices: list[NDArray[np.float32]], cache: CacheStatus) -> None:
        super().__init__(
            _encode_matrices(matrices), headers={"X-Cache": cache}, media_type="application/json"
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.stream_response(send)  # Ray cancels this when the client leaves


async def _encode_matrices(matrices: list[NDArray[np.float32]]) -> AsyncIterator[bytes]:
    unsent = b"["
    for index, matrix in enumerate(matrices):
        unsent += b",[" if index else b"["
        for start in range(0, len(matrix), ITEMS_A_TURN):
            rows = pydantic_core.to_json(matrix[start : start + ITEMS_A_TURN].tolist())[1:-1]
            yield unsent + (b"," if start else b"") + rows
            unsent = b""
            await asyncio.sleep(0)
        unsent += b"]"
    yield unsent + b"]"

"""Sends a large request to a generator in parts, so that it never holds much of it, and never runs dry."""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine, Iterable, Sequence
from typing import Any, TypeVar

from more_itertools import constrained_batches

from gpt2_serve.errors import Unavailable

PART_TOKENS, PART_SEQUENCES, PARTS_AT_ONCE = 16_384, 256, 2

Item = TypeVar("Item")
Result = TypeVar("Result")


async def in_parts(
    items: Iterable[Item],
    num_tokens: Callable[[Item], int],
    send: Callable[[tuple[Item, ...], bool], Coroutine[Any, Any, tuple[str, Sequence[Result]]]],
    fingerprint: str,
) -> list[Result]:
    """Returns each item's result, in order. All must come from the model with that fingerprint.

    `send` takes a part, and whether an earlier one was admitted. It returns a fingerprint and the results.
    """
    found: list[Result] = []
    calls: deque[asyncio.Task[tuple[str, Sequence[Result]]]] = deque()
    parts = constrained_batches(items, PART_TOKENS, PART_SEQUENCES, num_tokens, strict=False)
    try:
        while True:
            # The first part goes alone. Only it may be refused, so that no work is wasted.
            while len(calls) < (PARTS_AT_ONCE if found else 1) and (part := next(parts, None)):
                calls.append(asyncio.create_task(send(part, bool(found))))
            if not calls:
                return found
            computed_by, results = await calls.popleft()
            if computed_by != fingerprint:
                raise Unavailable("The model was replaced during the request. Send it again.")
            found += results
    finally:
        for call in calls:
            call.cancel()

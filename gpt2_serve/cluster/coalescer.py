"""Lets many requests share one call to another deployment."""

import asyncio
import contextvars
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


class Coalescer(Generic[Item, Result]):
    """Makes one call at a time, with the items that gathered during the last. A lone item waits for nothing.

    `call` returns a result for each item. It outlives a caller that leaves.
    """

    def __init__(
        self, call: Callable[[list[Item]], Coroutine[Any, Any, list[Result]]], max_items: int
    ) -> None:
        self._call = call
        self._max_items = max_items
        self._waiting: deque[tuple[Item, asyncio.Future[Result]]] = deque()
        self._calling: asyncio.Task[None] | None = None

    async def run(self, item: Item) -> Result:
        result: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._waiting.append((item, result))
        self._start_call()
        return await result

    def _start_call(self) -> None:
        if self._waiting and not self._calling:
            # Ray cancels the calls made in a request's context when that request's client leaves.
            self._calling = asyncio.create_task(self._call_once(), context=contextvars.Context())

    async def _call_once(self) -> None:
        batch = [self._waiting.popleft() for _ in range(min(len(self._waiting), self._max_items))]
        try:
            results = await self._call([item for item, _ in batch])
            for (_, future), result in zip(batch, results, strict=True):
                if not future.done():
                    future.set_result(result)
        except Exception as error:
            for _, future in batch:
                if not future.done():
                    future.set_exception(error)
        finally:
            for _, future in batch:
                future.cancel()  # only if the call itself was cancelled is any still pending
            self._calling = None
            self._start_call()

"""Calls the cache. Small look-ups and stores share their calls, and a failure is a miss."""

import asyncio
import contextvars
import itertools
import logging
import time
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any, Generic, NamedTuple, TypeVar

from gpt2_serve.cluster.calls import Handle, Method
from gpt2_serve.errors import quote

logger = logging.getLogger("ray.serve")

DEADLINE_S = 2.0
REST_S = 5.0  # after a failure, so that every request need not wait out the deadline
FEW_KEYS, FEW_BYTES = 16, 64 << 10  # more have a call of their own, and so hold up no other request
MOST_SHARING = 256  # look-ups and stores in one call

Found = list[bytes | None]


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


class _Operation(NamedTuple):
    entries: dict[str, bytes]  # to store
    keys: list[str]  # to look up

    @property
    def is_small(self) -> bool:
        few = len(self.entries) + len(self.keys) <= FEW_KEYS
        return few and sum(map(len, self.entries.values())) <= FEW_BYTES


class CacheClient:
    def __init__(self, handle: Handle) -> None:
        self._put_and_get = Method(handle, "put_and_get", DEADLINE_S, allow_grpc=True)
        self._shared = Coalescer(self._call, MOST_SHARING)
        self._resting_until = 0.0

    async def get(self, keys: list[str]) -> Found:
        return await self._run(_Operation({}, keys))

    async def put(self, entries: dict[str, bytes]) -> None:
        await self._run(_Operation(entries, []))

    async def _run(self, operation: _Operation) -> Found:
        if operation.is_small:
            return await self._shared.run(operation)
        return (await self._call([operation]))[0]

    async def _call(self, operations: list[_Operation]) -> list[Found]:
        entries = {key: value for operation in operations for key, value in operation.entries.items()}
        keys = [key for operation in operations for key in operation.keys]
        found: Found = [None] * len(keys)
        if time.monotonic() >= self._resting_until:
            try:
                found = await self._put_and_get(entries, keys)
            except Exception as error:
                self._resting_until = time.monotonic() + REST_S
                # The cache is given only hashes and pickles, so its errors hold no user's text.
                logger.warning(f"The cache did not answer: {type(error).__name__}: {quote(str(error))}")
        values = iter(found)
        return [list(itertools.islice(values, len(operation.keys))) for operation in operations]

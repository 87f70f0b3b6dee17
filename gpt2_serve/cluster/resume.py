"""Lets a request outlive its generator.

A result depends on its request alone. So a whole reply is simply asked for again, and a stream is resumed
from the ids that its client already has.

When a process dies, nothing says which request killed it, if any did. So a request has few retries, and those
that have lost more than one generator take turns at their last: one that kills then takes no other with it.
The wait for a turn is bounded, since the one before may be long.
"""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import partial
from typing import Self, TypeVar

from gpt2_serve.errors import Overloaded, ReplicaBroken, ReplicaLost, Unavailable
from gpt2_serve.messages import (
    Generation,
    ScoreQuery,
    StatesQuery,
    Update,
)
from gpt2_serve.settings import Settings

PAUSE_S = 0.25
TURN_WAIT_S = 10

Part = TypeVar("Part", ScoreQuery, StatesQuery)
Reply = TypeVar("Reply")


class Resumer:
    """`ping` returns once a replica has answered. `on_resume` hears of each request that lost one."""

    def __init__(
        self, settings: Settings, ping: Callable[[], Awaitable[None]], on_resume: Callable[[], None]
    ) -> None:
        self._recovery = partial(_Recovery, settings, ping, on_resume, asyncio.Lock())

    async def generate(
        self, call: Callable[[Generation], AsyncGenerator[Update, None]], generation: Generation
    ) -> AsyncGenerator[Update, None]:
        rows = len(generation.prompts) * generation.params.num_candidates
        delivered: list[list[int] | None] = [[] for _ in range(rows)]
        fingerprint = None
        async with self._recovery() as recovery:
            while any(ids is not None for ids in delivered):
                try:
                    async with aclosing(call(generation)) as updates:
                        async for update in updates:
                            if fingerprint not in (None, update.fingerprint):
                                raise Unavailable("The replica died, and its replacement has another model.")
                            fingerprint = update.fingerprint
                            _record(update, delivered)
                            yield update
                    return
                except (ReplicaLost, Overloaded) as error:
                    if any(ids is not None for ids in delivered):
                        await recovery.wait(error, accepted=bool(generation.delivered))
                    generation = replace(
                        generation, delivered=tuple(None if i is None else tuple(i) for i in delivered)
                    )

    async def repeat(self, call: Callable[[Part], Awaitable[Reply]], part: Part) -> Reply:
        async with self._recovery() as recovery:
            while True:
                try:
                    return await call(part)
                except (ReplicaLost, Overloaded) as error:
                    await recovery.wait(error, part.accepted)
                    part = replace(part, accepted=True)


class _Recovery:
    """One request's retries. They are bounded, since the request itself may be what kills replicas."""

    def __init__(
        self,
        settings: Settings,
        ping: Callable[[], Awaitable[None]],
        on_resume: Callable[[], None],
        last_try: asyncio.Lock,
    ) -> None:
        self._timeout_s = settings.call_timeout_s
        self._retries = settings.max_retries
        self._last_try = last_try if settings.max_retries > 1 else None
        self._has_turn = False
        self._ping = ping
        self._on_resume = on_resume
        self._deadline = 0.0

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._last_try and self._has_turn:
            self._last_try.release()

    async def wait(self, error: ReplicaLost | Overloaded, accepted: bool) -> None:
        """Returns when it is worth trying again, and otherwise raises."""
        if isinstance(error, Overloaded) and not accepted:
            raise error
        ran = not isinstance(error, Overloaded | ReplicaBroken)
        if ran:
            if not self._retries:
                raise ReplicaLost("Each generator that took the request died. It is not tried again.")
            self._retries -= 1
            self._on_resume()
        if ran or not self._deadline:
            self._deadline = time.monotonic() + self._timeout_s
        await self._until_one_answers(PAUSE_S)
        if ran and self._last_try and not self._retries:
            with suppress(TimeoutError):
                async with asyncio.timeout(TURN_WAIT_S):
                    self._has_turn = await self._last_try.acquire()
            self._deadline = time.monotonic() + self._timeout_s
            await self._until_one_answers(0)  # the request before may have killed it

    async def _until_one_answers(self, first_pause_s: float) -> None:
        try:
            async with asyncio.timeout(self._deadline - time.monotonic()):
                await asyncio.sleep(first_pause_s)
                while True:
                    with suppress(Unavailable, Overloaded):
                        return await self._ping()
                    await asyncio.sleep(PAUSE_S)
        except TimeoutError:
            raise Unavailable(f"No generator could take over within {self._timeout_s:g} seconds.") from None


def _record(update: Update, delivered: list[list[int] | None]) -> None:
    for chunk in update.chunks:
        ids = delivered[chunk.index]
        if chunk.finish_reason:
            delivered[chunk.index] = None
        elif ids is not None:
            ids += chunk.ids

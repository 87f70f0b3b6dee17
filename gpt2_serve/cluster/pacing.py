"""Slows a very fast sender of a large body.

Serve's proxy reads a body as fast as it comes, whatever the ingress has taken, and holds the difference in
memory, in several copies. It has no back-pressure to hook into, so a fixed rate stands in for it.
"""

import asyncio

from starlette.types import ASGIApp, Message, Receive, Scope, Send

STEP_BYTES = 1 << 20
PAUSE_S = 0.03  # after each step: about 30 MB/s


class PaceBodies:
    """Pauses after each megabyte of a request's body. It runs in the proxy."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        unpaid = 0

        async def paced() -> Message:
            nonlocal unpaid
            if unpaid >= STEP_BYTES:
                unpaid -= STEP_BYTES
                await asyncio.sleep(PAUSE_S)
            message = await receive()
            unpaid += len(message.get("body", b""))
            return message

        await self._app(scope, paced, send)

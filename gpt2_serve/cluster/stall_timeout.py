"""Closes the connection of a reader that stalls.

Only Serve's proxy holds the socket, and only the ingress knows the settings. So the ingress names the
time-out in a header, and a middleware in the proxy takes it off the reply and gives it to the kernel.
"""

import contextlib
import socket

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gpt2_serve.cluster.ray_compat import client_socket

HEADER = b"x-stall-timeout-ms"


class NameStallTimeout:
    """Adds the time-out to each reply's headers. It runs in the ingress."""

    def __init__(self, app: ASGIApp, seconds: float) -> None:
        self._app = app
        self._header = HEADER, b"%d" % min(seconds * 1000, 2**31 - 1)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_header(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], self._header]
            await send(message)

        await self._app(scope, receive, send_with_header)


class ApplyStallTimeout:
    """Sets the time-out on the client's socket. It runs in the proxy, outermost, and only on Linux."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_without_header(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = message.get("headers", [])
                message["headers"] = [(name, value) for name, value in headers if name != HEADER]
                with contextlib.suppress(KeyError, AttributeError, OSError):
                    client_socket(send).setsockopt(
                        socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(dict(headers)[HEADER])
                    )
            await send(message)

        await self._app(scope, receive, send_without_header)

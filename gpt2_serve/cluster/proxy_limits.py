"""The limits on a client's connection that uvicorn and Serve's proxy lack.

- A request's line and headers are bounded in size and time.
- A header that Serve would decode and log is dropped unless it is short and plain.
- A reader that stalls is closed. Only the proxy holds the socket, and only the ingress knows the settings.
  So the ingress names the time-out in a header, which the proxy takes off the reply and gives to the kernel.

These reach into uvicorn, but use no private API of Ray's, so they hold with the patches to Ray off.
"""

import asyncio
import functools
import json
import logging
import re
import socket
import weakref
from http import HTTPStatus
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.config import HTTP_PROTOCOLS
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from gpt2_serve.errors import HeadersTooLarge, SenderStalled, ServeError

MOST_HEAD_BYTES = 64 << 10
MOST_HEAD_SECONDS = 30.0  # from the connection, or from a later request's first byte
LINGER_S = 2.0  # closing with input unread would reset the connection, and the client might lose the reply
PLAIN_VALUE = re.compile(rb"[ -~]{1,512}")
# Serve's proxy decodes these, and acts on them.
STEERING_HEADERS = {
    b"x-request-id",
    b"x-session-id",
    b"serve-multiplexed-model-id",
    b"x-request-timeout-seconds",
    b"x-request-disconnect-disabled",
}
STALL_HEADER = b"x-stall-timeout-ms"

_protocols: "weakref.WeakSet[BoundedHeadProtocol]" = weakref.WeakSet()  # one for each connection


def bound_request_heads() -> None:
    """Makes this proxy's uvicorn use `BoundedHeadProtocol`. Serve gives it no choice but the default."""
    HTTP_PROTOCOLS["auto"] = f"{__name__}:{BoundedHeadProtocol.__name__}"


def is_sending() -> bool:
    """Returns whether any of this proxy's replies is under way, or waits in a buffer."""
    return any(protocol.sending for protocol in list(_protocols))


def _refusal(cause: ServeError) -> bytes:
    error = {"message": cause.message, "type": "invalid_request_error", "param": None, "code": cause.code}
    body = json.dumps({"error": error})
    return (
        f"HTTP/1.1 {cause.status} {HTTPStatus(cause.status).phrase}\r\nconnection: close\r\n"
        f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n{body}"
    ).encode()


class BoundedHeadProtocol(HttpToolsProtocol):
    """Counts the bytes that the parser holds back, which covers a chunked body's trailers too.

    While a request is being answered, the ingress limits its time. At any other moment uvicorn's keep-alive
    timer or this deadline runs: any byte stops the former.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._held = 0
        self._refused = False
        self._deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        _protocols.add(self)
        self._start_deadline()

    def connection_lost(self, exc: Exception | None) -> None:
        self._progressed()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        while data and not self._refused and not self.transport.is_closing():
            room = MOST_HEAD_BYTES - self._held
            piece, data = data[:room], data[room:]
            self._held += len(piece)
            super().data_received(piece)
            if self._held >= MOST_HEAD_BYTES:
                limit = f"the limit of {MOST_HEAD_BYTES} bytes"
                self._refuse(HeadersTooLarge(f"The request's line and headers are longer than {limit}."))
        self._start_deadline()

    def on_headers_complete(self) -> None:
        self._progressed()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._progressed()
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._progressed()
        super().on_message_complete()

    @property
    def sending(self) -> bool:
        return self in self.connections and (self._answering or self.transport.get_write_buffer_size() > 0)

    @property
    def _answering(self) -> bool:
        return bool(self.cycle and not self.cycle.response_complete)

    def _start_deadline(self) -> None:
        if not self._deadline and not self._answering and self in self.connections:  # a WebSocket is not
            self._deadline = self.loop.call_later(MOST_HEAD_SECONDS, self._time_out)

    def _progressed(self) -> None:
        self._held = 0
        if self._deadline:
            self._deadline.cancel()
            self._deadline = None

    def _time_out(self) -> None:
        if self._held and not self._refused:
            self._refuse(
                SenderStalled(f"The request's line and headers took over {MOST_HEAD_SECONDS:g} seconds.")
            )
        else:  # nothing has been asked
            self.transport.close()

    def _refuse(self, cause: ServeError) -> None:
        self._refused = True
        if self._answering:  # so there can be no other reply
            self.transport.close()
        else:
            self.transport.write(_refusal(cause))
            self.loop.call_later(LINGER_S, self.transport.close)


class DropOddSteeringHeaders:
    """Drops a header that Serve would decode and log, such as X-Request-Id, unless it is short and plain."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["headers"] = [
            (name, value)
            for name, value in scope["headers"]
            if name.replace(b"_", b"-") not in STEERING_HEADERS or PLAIN_VALUE.fullmatch(value)
        ]
        await self._app(scope, receive, send)


class NameStallTimeout:
    """Adds the time-out to each reply's headers. It runs in the ingress."""

    def __init__(self, app: ASGIApp, seconds: float) -> None:
        self._app = app
        self._header = STALL_HEADER, b"%d" % min(seconds * 1000, 2**31 - 1)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_header(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], self._header]
            await send(message)

        await self._app(scope, receive, send_with_header)


class ApplyStallTimeout:
    """Sets the time-out on the client's socket. It runs in the proxy, and only on Linux."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_without_header(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = message.get("headers", [])
                message["headers"] = [(name, value) for name, value in headers if name != STALL_HEADER]
                if milliseconds := dict(headers).get(STALL_HEADER):  # Serve's own replies have none
                    _set_timeout(send, int(milliseconds))
            await send(message)

        await self._app(scope, receive, send_without_header)


def _set_timeout(send: Any, milliseconds: int) -> None:
    """`send` must be uvicorn's own, whose object has the transport."""
    try:
        if connection := send.__self__.transport.get_extra_info("socket"):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
    except AttributeError as error:  # this is not Linux, or a middleware outside this one has wrapped `send`
        _warn_once(str(error))
    except OSError:  # the client has left
        pass


@functools.cache
def _warn_once(cause: str) -> None:
    logging.getLogger("ray.serve").warning(f"Readers that stall will not be closed: {cause}")

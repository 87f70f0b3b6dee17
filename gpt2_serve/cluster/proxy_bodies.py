"""How the bodies of requests and replies pass between Serve's proxy and the ingress.

- A small request body travels with its request. Serve sends only the headers. The ingress then calls the
  proxy for the body, and again to hear of a hang-up, and those two calls cost as much as the request's own.
  So the proxy puts a copy of the body in the ASGI scope, and the ingress makes neither call. A hang-up still
  reaches it, as a cancellation. This needs a patch to Ray, and so is optional.
- A large request body is slowed. The proxy reads it as fast as it comes, whatever the ingress has taken, and
  holds the difference in several copies. It has no back-pressure to hook into, so a fixed rate stands in.
- A long reply keeps to its reader's pace. Serve takes it from the ingress as fast as it is made, and holds
  what the client has not read. So the ingress marks a message in each megabyte, and waits while a few are
  unconfirmed. The proxy confirms each that it has written to the socket, with a message among the request's.
"""

import asyncio
import contextlib

from starlette.types import ASGIApp, Message, Receive, Scope, Send

ATTACHED_BODY = "gpt2_serve.body"  # its key in the ASGI scope
MOST_ATTACHED_BYTES = 64 << 10
BODY_WAIT_S = 0.02  # for a body that is sent after its headers. The ingress deals with a slower sender

STEP_BYTES = 1 << 20
PAUSE_S = 0.03  # after each step of a request: about 30 MB/s
STEPS_AHEAD = 4  # of a reply, unconfirmed
# In a scope, it says that the proxy confirms. It is also the mark, and the type of a confirmation.
CONFIRM = "gpt2_serve.confirm"


class AttachSmallBodies:
    """Copies a small body that arrives in one piece to the scope. It runs in the proxy."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        unread: list[Message] = []
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(BODY_WAIT_S):
                unread.append(await receive())
        if unread and _is_small_and_whole(unread[0]):
            scope[ATTACHED_BODY] = unread[0].get("body", b"")

        async def receive_again() -> Message:  # the proxy may serve other applications too
            return unread.pop() if unread else await receive()

        await self._app(scope, receive_again, send)


def _is_small_and_whole(message: Message) -> bool:
    whole = message["type"] == "http.request" and not message.get("more_body")
    return whole and len(message.get("body", b"")) <= MOST_ATTACHED_BYTES


class PaceBodies:
    """Pauses after each megabyte of a request's body. It runs in the proxy."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        since_pause = 0

        async def paced() -> Message:
            nonlocal since_pause
            if since_pause >= STEP_BYTES:
                since_pause -= STEP_BYTES
                await asyncio.sleep(PAUSE_S)
            message = await receive()
            since_pause += len(message.get("body", b""))
            return message

        await self._app(scope, paced, send)


class PaceReplies:
    """Makes a reply wait for the proxy's confirmations. It runs in the ingress."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if CONFIRM not in scope:
            return await self._app(scope, receive, send)
        reply = _Reply(scope, receive, send)
        try:
            await self._app(scope, reply.receive, reply.send)
        finally:
            if reply.listening:
                reply.listening.cancel()


class _Reply:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope, self._receive, self._send = scope, receive, send
        self._room = asyncio.Semaphore(STEPS_AHEAD)
        self._unmarked_bytes = 0
        self._abandoned = False
        self.listening: asyncio.Task[None] | None = None  # only once the reply has turned out to be long

    async def receive(self) -> Message:
        """The application may be listening too, for a hang-up. Whoever gets a message acts on it."""
        while (message := await self._receive())["type"] == CONFIRM:
            self._room.release()
        if message["type"] == "http.disconnect":
            self._abandon()
        return message

    async def send(self, message: Message) -> None:
        self._unmarked_bytes += len(message.get("body", b""))
        if self._unmarked_bytes >= STEP_BYTES and message.get("more_body") and not self._abandoned:
            self.listening = self.listening or asyncio.create_task(self._listen())
            await self._room.acquire()
            self._unmarked_bytes, message = 0, {**message, CONFIRM: True}
        await self._send(message)

    async def _listen(self) -> None:
        if isinstance(wanted := self._scope.get(ATTACHED_BODY), asyncio.Event):
            wanted.set()  # a request whose body was attached now needs the proxy's messages after all
        try:
            while not self._abandoned:
                await self.receive()
        finally:
            self._abandon()

    def _abandon(self) -> None:
        """No more confirmations will come. Serve cancels such a request, unless a header forbids that."""
        self._abandoned = True
        self._room.release()


class ConfirmReplies:
    """Confirms each marked message. It runs in the proxy, whose `send` waits while the socket is full."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        scope[CONFIRM] = True
        arrivals: asyncio.Queue[asyncio.Future[Message] | None] = asyncio.Queue()  # None is a confirmation
        reading: asyncio.Future[Message] | None = None

        async def receive_either() -> Message:
            nonlocal reading
            if not reading:
                reading = asyncio.ensure_future(receive())
                reading.add_done_callback(arrivals.put_nowait)
            if not (arrived := await arrivals.get()):
                return {"type": CONFIRM}
            reading = None
            return arrived.result()

        async def send_confirming(message: Message) -> None:
            await send(message)
            if CONFIRM in message:
                arrivals.put_nowait(None)

        try:
            await self._app(scope, receive_either, send_confirming)
        finally:
            if reading:
                reading.cancel()

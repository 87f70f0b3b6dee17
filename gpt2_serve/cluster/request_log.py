"""One log line and one count for each request. Serve's formatter adds the request's id."""

import logging
import time

from ray.serve.metrics import Counter
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gpt2_serve.cluster.metrics import tags

logger = logging.getLogger("ray.serve")

LEFT = 499  # nginx's status for a client that hung up before its reply began


class RequestLog:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._requests = Counter("gpt2_serve_requests", "HTTP requests.", tags("path", "status"))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        began, status, cache = time.monotonic(), LEFT, "-"

        async def send_noting(message: Message) -> None:
            nonlocal status, cache
            if message["type"] == "http.response.start":
                status, cache = message["status"], Headers(raw=message["headers"]).get("x-cache", "-")
            await send(message)

        try:
            await self._app(scope, receive, send_noting)
        except Exception:
            status = 500
            raise
        finally:
            # The route's pattern, since the path is the client's own text, and would make endless labels.
            path = getattr(scope.get("route"), "path", "other")
            self._requests.inc(1, {"path": path, "status": str(status)})
            logger.info(
                f"{scope['method']} {path} {status} {1000 * (time.monotonic() - began):.0f}ms cache={cache}"
            )

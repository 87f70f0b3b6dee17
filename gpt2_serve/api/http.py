"""What every route takes from a request's headers, and how it sends JSON."""

from typing import Any

import pydantic_core
from starlette.requests import Request
from starlette.responses import Response

from gpt2_serve.core.per_text import CacheStatus
from gpt2_serve.messages import Caller

OWNER = "gpt2_serve.owner"  # in the ASGI scope
FINGERPRINT_HEADER = "X-System-Fingerprint"


def caller_of(request: Request) -> Caller:
    directives = {
        directive.strip()
        for directive in ",".join(request.headers.getlist("cache-control")).lower().split(",")
    }
    return Caller(
        request.scope.get(OWNER, ""),
        read_cache=not directives & {"no-cache", "no-store"},
        write_cache="no-store" not in directives,
    )


def json_reply(content: Any, cache: CacheStatus | None = None) -> Response:
    headers = {"X-Cache": cache} if cache else {}
    return Response(pydantic_core.to_json(content), headers=headers, media_type="application/json")


def with_fingerprint(reply: Response, fingerprint: str) -> Response:
    """The body of a reply of vectors has no field for it."""
    reply.headers[FINGERPRINT_HEADER] = fingerprint
    return reply

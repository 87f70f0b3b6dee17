"""Who may call: keys, other sites' pages, and how many at once. It covers every route, even a new one.

Pure ASGI, since Starlette's BaseHTTPMiddleware would hide a client's disconnection.
"""

import hashlib
import ipaddress
import re
import socket
from collections.abc import Container

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from gpt2_serve.api.errors import error_response
from gpt2_serve.errors import HostRefused, OriginRefused, Overloaded, ServeError, Unauthorized, quote
from gpt2_serve.messages import Caller
from gpt2_serve.settings import Settings

OPEN_PATHS = re.compile(r"/health|/openapi\.json|/(docs|playground)(/.*)?")
OWNER = "gpt2_serve.owner"  # in the ASGI scope
PROXY_HEADERS = ("forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-forwarded-proto", "x-real-ip")


def rebound_name(scope: Scope, headers: Headers, allowed: Container[str]) -> str | None:
    """Returns the foreign name by which a browser has reached loopback directly, if it has.

    That is DNS rebinding: a site points its own name at 127.0.0.1, to pass as this server's origin.
    """
    address, own_port = scope.get("server") or ("", None)
    name, port = _split(headers.get("host", "localhost"))
    if not _from_browser(headers) or not _is_loopback(address):
        return None
    if _is_own(name) or name in allowed or "*" in allowed:
        return None
    if _through_proxy(headers, other_port=port != str(own_port)):
        return None
    return name


def _split(host: str) -> tuple[str, str]:
    name, colon, port = host.lower().rpartition(":")
    if not colon or "]" in port:
        name, port = host.lower(), "80"
    return name.strip("[]").removesuffix("."), port


def _is_own(name: str) -> bool:
    """No site controls where an address leads, or this machine's name, or one under localhost."""
    machine = (own := socket.gethostname().lower()), f"{own}.local"
    return _address(name) is not None or name.rpartition(".")[2] == "localhost" or name in machine


def _is_loopback(text: str) -> bool:
    address = _address(text.removeprefix("::ffff:"))
    return address is not None and address.is_loopback


def _address(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(text)
    except ValueError:
        return None


def _from_browser(headers: Headers) -> bool:
    """A page can change its User-Agent, and its GET has no Origin. But it cannot remove Accept-Language.

    Node's `fetch` sends that header too, and Sec-Fetch-Mode with no Sec-Fetch-Site, which no browser does.
    """
    if "origin" in headers or "sec-fetch-site" in headers:
        return True
    return "accept-language" in headers and "sec-fetch-mode" not in headers


def _through_proxy(headers: Headers, other_port: bool) -> bool:
    """Wants two of three signs, since a page can add a proxy's header to its own request."""
    if headers.get("connection", "").lower() == "close":  # as nginx sends, and no browser
        return True
    # Browsers send Sec-Fetch-Site to a foreign name only over HTTPS, which something in between has ended.
    origin = headers.get("origin")
    https = origin.startswith("https:") if origin else "sec-fetch-site" in headers
    marked = https or any(name in headers for name in PROXY_HEADERS)
    reconnected = headers.get("connection") != "keep-alive"  # which a browser sends, and a page cannot change
    return other_port + marked + reconnected >= 2


def owner_of(key: bytes) -> str:
    """Queued work is stored under this, so it must never change. It is slow, since a key may be weak."""
    return hashlib.pbkdf2_hmac("sha256", key, b"gpt2-serve owner", 100_000, 16).hex()


def _to_playground(scope: Scope) -> RedirectResponse:
    """The address is relative, so that it holds behind a reverse proxy that takes off a prefix."""
    last = (scope.get("raw_path") or b"/").decode("latin-1").rpartition("/")[2]
    query = scope.get("query_string", b"").decode("latin-1")
    address = (f"./{last}/playground" if last else "playground") + (f"?{query}" if query else "")
    return RedirectResponse(address, headers={"Vary": "Accept"})


class Access:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._settings = settings
        keys = [key.get_secret_value().encode() for key in settings.api_keys]
        # Looked up by digest, so the time that a guess takes says nothing of a key.
        self._owners = {hashlib.sha256(key).digest(): owner_of(key) for key in keys}
        self._in_flight = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        if (scope["method"], scope["path"]) == ("GET", "/") and "text/html" in headers.get("accept", ""):
            return await _to_playground(scope)(scope, receive, send)
        try:
            self._check_host(scope, headers)
            self._check_origin(headers)
            if not (scope["method"] in ("GET", "HEAD") and OPEN_PATHS.fullmatch(scope["path"])):
                scope[OWNER] = self._owner(headers)
                if self._in_flight >= self._settings.max_in_flight:
                    raise Overloaded(
                        f"The server is busy with {self._in_flight} requests. Try again shortly."
                    )
        except ServeError as error:
            return await error_response(scope, error)(scope, receive, send)
        self._in_flight += 1
        try:
            await self._app(scope, receive, send)
        finally:
            self._in_flight -= 1

    def _check_host(self, scope: Scope, headers: Headers) -> None:
        """Keys stop a rebound page too, and a server that allows the page's origin has nothing to stop."""
        origins = self._settings.cors_origins
        if self._owners or "*" in origins or f"http://{headers.get('host')}" in origins:
            return
        if (name := rebound_name(scope, headers, self._settings.allowed_hosts)) is not None:
            raise HostRefused(
                f"Browsers may not call this server by the name {quote(name)}: list it in allowed_hosts."
            )

    def _check_origin(self, headers: Headers) -> None:
        """A body is read whatever its type, so any page could post one without a browser's preflight."""
        origin, allowed = headers.get("origin"), self._settings.cors_origins
        # An image or a script tag sends no Origin. A link that someone follows is no call by its page.
        embedded = (
            headers.get("sec-fetch-site") == "cross-site" and headers.get("sec-fetch-mode") != "navigate"
        )
        origin = origin or ("null" if embedded else None)
        if origin is None or origin in allowed or "*" in allowed:
            return
        # The browser's word holds behind a proxy that changes the Host.
        if headers.get("sec-fetch-site") == "same-origin" or origin.partition("://")[2] == headers.get(
            "host"
        ):
            return
        raise OriginRefused(f"Pages from {quote(origin)} may not call this server: list it in cors_origins.")

    def _owner(self, headers: Headers) -> str:
        if not self._owners:
            return ""
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not key.strip():
            raise Unauthorized("This server needs an API key: send the header Authorization: Bearer KEY.")
        owner = self._owners.get(hashlib.sha256(key.strip().encode("latin-1")).digest())
        if owner is None:
            raise Unauthorized("The API key is not one of this server's.")
        return owner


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

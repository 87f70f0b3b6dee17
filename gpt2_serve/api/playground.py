"""Serves the playground's static files under a strict content security policy."""

import mimetypes
from pathlib import Path

from fastapi import APIRouter, Request, Response
from starlette.exceptions import HTTPException
from starlette.responses import HTMLResponse
from starlette.staticfiles import StaticFiles

from gpt2_serve.errors import NotFound, quote

FOLDER = Path(__file__).parent.parent / "playground"
PAGE = "index.html"
# A machine's own table of types may differ, and a browser refuses a module of the wrong type.
TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # With these two, the browser refuses to parse any string as HTML.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
HEADERS = {
    "Content-Security-Policy": "; ".join(POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",  # checked at each load, so that old modules never meet a new page
}


def playground_routes() -> APIRouter:
    """Returns routes over StaticFiles. A mount would give the request log no route pattern."""
    router = APIRouter(prefix="/playground", include_in_schema=False)
    files = StaticFiles(directory=FOLDER)
    for suffix, media_type in TYPES.items():
        mimetypes.add_type(media_type, suffix)

    async def serve(request: Request, name: str) -> Response:
        try:
            response = await files.get_response(name, request.scope)
        except HTTPException:
            raise NotFound(f"The playground has no file {quote(name)}.") from None
        response.headers.update(HEADERS)
        return response

    @router.api_route("", methods=["GET", "HEAD"])
    async def show_page(request: Request) -> Response:
        response = await serve(request, PAGE)
        # Links are relative, so that the page works under a proxy's path prefix. A trailing slash, which
        # only the raw path still has, changes what they are relative to.
        if response.status_code == 200 and request.scope.get("raw_path", b"").endswith(b"/"):
            page = (FOLDER / PAGE).read_bytes().replace(b'="./', b'="../')
            return HTMLResponse(page, headers=HEADERS | {"ETag": response.headers["etag"]})
        return response

    @router.api_route("/{name}", methods=["GET", "HEAD"])
    async def show_asset(request: Request, name: str) -> Response:
        if name == PAGE:  # its links would not work from here
            raise NotFound(f"The playground has no file {quote(name)}.")
        return await serve(request, name)

    return router

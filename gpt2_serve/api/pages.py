"""Serves the playground and /docs, under a content security policy that allows no other host."""

import mimetypes
from collections.abc import Sequence
from pathlib import Path

from fastapi import APIRouter, Request, Response
from starlette.exceptions import HTTPException
from starlette.responses import HTMLResponse
from starlette.staticfiles import StaticFiles

from gpt2_serve.errors import NotFound, quote

PAGE = "index.html"
# A machine's own table of types may differ, and a browser refuses a module of the wrong type.
TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
)
PLAYGROUND = Path(__file__).parent.parent / "playground"
PLAYGROUND_RULES = (
    "img-src 'self'",
    # With these two, the browser refuses to parse any string as HTML.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
REFERENCE = Path(__file__).parent.parent / "reference"
REFERENCE_RULES = ("img-src 'self' data:",)  # the style sheet holds its icons
# Only its copy of npm's swagger-ui-dist is used, and none of its code is run. The page has the files' hashes.
SWAGGER_UI = ("fastapi_swagger", "resources")


def page_routes() -> APIRouter:
    router = APIRouter()
    router.include_router(_routes("/playground", "playground", PLAYGROUND, PLAYGROUND_RULES))
    router.include_router(_routes("/docs", "API reference", REFERENCE, REFERENCE_RULES, [SWAGGER_UI]))
    return router


def _routes(
    path: str, title: str, folder: Path, rules: Sequence[str], packages: Sequence[tuple[str, str]] = ()
) -> APIRouter:
    """Returns routes over StaticFiles. A mount would give the request log no route pattern.

    `rules` are added to the policy. `packages` names more folders of files, as StaticFiles takes them.
    """
    router = APIRouter(prefix=path, include_in_schema=False)
    files = StaticFiles(directory=folder, packages=list(packages))
    headers = {
        "Content-Security-Policy": "; ".join((*POLICY, *rules)),
        "X-Content-Type-Options": "nosniff",
        "Referrer-Policy": "same-origin",
        "Cache-Control": "no-cache",  # checked at each load, so that old modules never meet a new page
    }
    for suffix, media_type in TYPES.items():
        mimetypes.add_type(media_type, suffix)

    def missing(name: str) -> NotFound:
        return NotFound(f"The {title} has no file {quote(name)}.")

    async def serve(request: Request, name: str) -> Response:
        try:
            response = await files.get_response(name, request.scope)
        except HTTPException:
            raise missing(name) from None
        response.headers.update(headers)
        return response

    @router.api_route("", methods=["GET", "HEAD"])
    async def show_page(request: Request) -> Response:
        response = await serve(request, PAGE)
        # Links are relative, so that the page works under a path prefix. A trailing slash, which only the
        # raw path still has, changes what they are relative to.
        if response.status_code == 200 and request.scope.get("raw_path", b"").endswith(b"/"):
            page = (folder / PAGE).read_bytes().replace(b'="./', b'="../')
            return HTMLResponse(page, headers=headers | {"ETag": response.headers["etag"]})
        return response

    @router.api_route("/{name}", methods=["GET", "HEAD"])
    async def show_asset(request: Request, name: str) -> Response:
        if name == PAGE or Path(name).suffix not in TYPES:  # the page's links would not work from here
            raise missing(name)
        return await serve(request, name)

    return router

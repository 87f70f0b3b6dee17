"""Assembles the FastAPI application: the dialects, /health, and what holds for every route."""

from typing import Any
from urllib.parse import quote

from fastapi import FastAPI
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gpt2_serve import __version__
from gpt2_serve.api.access import OPEN_PATHS, Access
from gpt2_serve.api.draining import Draining, OpenRequests
from gpt2_serve.api.errors import handle_error
from gpt2_serve.api.health import health_routes
from gpt2_serve.api.huggingface.embed import embed_routes
from gpt2_serve.api.huggingface.forward import forward_routes
from gpt2_serve.api.huggingface.tgi import tgi_routes
from gpt2_serve.api.huggingface.tokenize import tokenizer_routes
from gpt2_serve.api.openai.completions import openai_routes
from gpt2_serve.api.openai.embeddings import embeddings_routes
from gpt2_serve.api.openai.models import model_routes
from gpt2_serve.api.pages import page_routes
from gpt2_serve.api.queue.routes import queue_routes
from gpt2_serve.api.replies import FINGERPRINT_HEADER
from gpt2_serve.api.score import score_routes
from gpt2_serve.core.registry import Registry
from gpt2_serve.errors import ServeError
from gpt2_serve.services.interface import PipelineService

EXPOSED_HEADERS = ("X-Cache", FINGERPRINT_HEADER, "X-Request-Id", "Retry-After", "X-Should-Retry", "Location")


class RoutePath:
    """Gives the application each path as its routes are written, with no route prefix or trailing slash.

    It changes the scope in place, so that outer middleware sees what the router adds to it. A `Location` that
    starts at the root gets the prefix back. `raw_path` stays as the client sent it.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        prefix = scope.get("root_path", "").removesuffix("/")
        scope["root_path"] = ""
        scope["path"] = scope["path"].removeprefix(prefix).removesuffix("/") or "/"

        async def send_with_prefix(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                if headers.get("location", "").startswith("/"):
                    headers["location"] = quote(prefix) + headers["location"]
            await send(message)

        await self._app(scope, receive, send_with_prefix if prefix else send)


def build_app(models: Registry, pipeline: PipelineService, jobs: Any) -> FastAPI:
    settings = models.settings
    app = FastAPI(
        title="gpt2-serve",
        version=__version__,
        description="A server for GPT-2 models. Every field is honoured, or refused by name.",
        redirect_slashes=False,
        servers=[{"url": "."}],  # beside openapi.json, whatever the prefix
        docs_url=None,
        redoc_url=None,
    )
    app.add_middleware(Access, settings=settings)
    app.state.open_requests = OpenRequests()
    app.add_middleware(Draining, requests=app.state.open_requests)
    if settings.cors_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.cors_origins,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=EXPOSED_HEADERS,
        )
    app.add_middleware(RoutePath)  # the last added is the first to run
    for kind in (ServeError, HTTPException, Exception):
        app.add_exception_handler(kind, handle_error)
    for router in (
        openai_routes(models),
        model_routes(models),
        embeddings_routes(models),
        score_routes(models),
        embed_routes(models),
        tokenizer_routes(models),
        tgi_routes(models),
        forward_routes(models, pipeline),
        queue_routes(models, jobs),
        page_routes(),
        health_routes(models),
    ):
        app.include_router(router)

    if settings.api_keys:
        _document_keys(app.openapi())
    return app


def _document_keys(document: dict[str, Any]) -> None:
    """Gives /docs its Authorize button."""
    document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    for path, operations in document["paths"].items():
        for operation in operations.values():
            operation["security"] = [] if OPEN_PATHS.fullmatch(path) else [{"key": []}]

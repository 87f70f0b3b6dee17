"""Turns any failure into a reply, in the shape of the route's dialect."""

from typing import Any

from fastapi import Request
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.types import Scope
from typing_extensions import TypedDict

from gpt2_serve.errors import InternalError, MethodNotAllowed, NotFound, ServeError, quote
from gpt2_serve.jobs.records import StorageFull

IN_TGI_SHAPE = "gpt2_serve.in_tgi_shape"  # in the ASGI scope, for a route that has several dialects
TGI_ROUTES = {("POST", "/"), ("POST", "/generate"), ("POST", "/generate_stream"), ("GET", "/info")}
HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 429: {"Retry-After": "1"}}


class TgiError(TypedDict):
    error: str
    error_type: str


def encode_tgi_error(error: ServeError) -> TgiError:
    """InferenceClient raises a class of its own for each type."""
    kinds = {401: "unauthorized", 403: "forbidden", 429: "overloaded", 503: "incomplete_generation"}
    kind = kinds.get(error.status, "validation" if error.status < 500 else "generation")
    return {"error": error.message, "error_type": kind}


def error_response(scope: Scope, error: ServeError) -> JSONResponse:
    tgi = scope.get(IN_TGI_SHAPE) or (scope["method"], scope["path"]) in TGI_ROUTES
    response = JSONResponse(
        encode_tgi_error(error) if tgi else encode_error(error), error.status, HEADERS.get(error.status)
    )
    if isinstance(error, StorageFull):
        response.headers["X-Should-Retry"] = "false"  # or OpenAI's clients would upload the file again
    return response


async def handle_error(request: Request, cause: Exception) -> JSONResponse:
    scope = request.scope
    if isinstance(cause, ServeError):
        return error_response(scope, cause)
    if not isinstance(cause, HTTPException):
        return error_response(scope, InternalError())
    if cause.status_code != 405:
        return error_response(scope, NotFound(f"There is no route {quote(scope['path'])}. See /docs."))
    allowed = (cause.headers or {}).get("Allow", "")
    response = error_response(scope, MethodNotAllowed(f"{quote(scope['path'])} takes {allowed} requests."))
    response.headers["Allow"] = allowed
    return response


class ErrorDetail(TypedDict):
    message: str
    type: str
    param: str | None
    code: str


class ErrorReply(TypedDict):
    error: ErrorDetail


ERRORS: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": ErrorReply, "description": "The request is refused, or the server is busy (429)."},
    "5XX": {"model": ErrorReply, "description": "A part of the server failed, or is not available."},
}


def encode_error(error: ServeError) -> ErrorReply:
    kind = "rate_limit_error" if error.status == 429 else "invalid_request_error"
    kind = "server_error" if error.status >= 500 else kind
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}

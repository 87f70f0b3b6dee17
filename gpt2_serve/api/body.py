"""Reads a JSON body within the limits, whatever its Content-Type, and validates it with clear errors."""

import asyncio
import json
from collections.abc import AsyncGenerator, Callable
from typing import Any, TypeVar

import numpy as np
import pydantic_core
from starlette.requests import ClientDisconnect, Request

from gpt2_serve.core.fields import B, Body, validate_fields
from gpt2_serve.errors import (
    BodyTooLarge,
    InvalidRequest,
    LimitExceeded,
    SenderStalled,
    quote,
)
from gpt2_serve.settings import Settings

Checked = TypeVar("Checked")

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_STEPS = bytes.maketrans(b'"[{]}', b"\0\1\1\xff\xff")  # how each changes the depth, as an int8
LARGE_BODY = 64 << 10  # megabytes can take seconds to check, and every stream shares the event loop


async def read_body(request: Request, shape: type[B], settings: Settings) -> B:
    return await read_body_as(request, lambda _: shape, settings)


async def read_body_as(
    request: Request, choose: Callable[[dict[str, Any]], type[B]], settings: Settings
) -> B:
    """For a route whose dialect depends on the body's keys."""

    def check() -> B:
        fields = parse_object(body, settings, settings.max_json_depth)
        return check_fields(fields, choose(fields), settings)

    body = b"".join(
        [part async for part in arriving(request, settings.max_body_bytes, settings.stall_timeout_s)]
    )
    return await in_thread_if_large(len(body), check)


async def in_thread_if_large(num_bytes: int, check: Callable[[], Checked]) -> Checked:
    """Checks a large body in a thread."""

    def outcome() -> Checked | InvalidRequest:
        try:
            return check()
        except InvalidRequest as error:  # its traceback would keep all that was parsed, until a collection
            return type(error)(error.message, error.param)

    if num_bytes < LARGE_BODY:
        return check()
    if isinstance(found := await asyncio.to_thread(outcome), InvalidRequest):
        raise type(found)(found.message, found.param)
    return found


def parse_body(body: bytes, shape: type[B], settings: Settings, max_depth: int) -> B:
    return check_fields(parse_object(body, settings, max_depth), shape, settings)


def check_fields(fields: dict[str, Any], shape: type[B], settings: Settings) -> B:
    shape.check_counts(fields, settings)
    return validate_fields(fields, shape)


def documented(shape: type[Body] | list[type[Body]], examples: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """The OpenAPI entry for a route that calls `read_body`, which FastAPI cannot see into."""
    schemas = [each.model_json_schema() for each in (shape if isinstance(shape, list) else [shape])]
    definitions = {name: part for each in schemas for name, part in each.pop("$defs", {}).items()}
    schema = {"anyOf": schemas} if isinstance(shape, list) else schemas[0]

    def inline(node: Any) -> Any:
        if isinstance(node, list):
            return [inline(item) for item in node]
        if not isinstance(node, dict):
            return node
        if "$ref" in node:
            return inline(definitions[node["$ref"].rpartition("/")[2]])
        return {key: inline(value) for key, value in node.items()}

    content = {
        "schema": inline(schema),
        "examples": {name: {"value": body} for name, body in examples.items()},
    }
    return {"requestBody": {"required": True, "content": {"application/json": content}}}


async def arriving(request: Request, limit: int, stall_timeout_s: float) -> AsyncGenerator[bytes, None]:
    """The parts of a body, counted as they arrive."""
    too_large = BodyTooLarge(
        f"The body is larger than the limit of {limit:d} bytes (the setting max_body_bytes)."
    )
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > limit:
        raise too_large
    size, parts = 0, request.stream()
    while True:
        try:
            async with asyncio.timeout(stall_timeout_s):
                part = await anext(parts, None)
        except TimeoutError:
            raise SenderStalled(f"No more of the body arrived for {stall_timeout_s:g} seconds.") from None
        except ClientDisconnect:
            raise InvalidRequest("The client left before its body had arrived.") from None
        if part is None:
            return
        size += len(part)
        if size > limit:
            raise too_large
        yield part


def most_values(settings: Settings) -> int:
    """Returns how many arrays, objects and strings a body may hold. Parsing them holds the event loop."""
    return settings.max_listed_tokens + settings.max_body_bytes // 64


def parse_object(body: bytes, settings: Settings, max_depth: int) -> dict[str, Any]:
    encoding = json.detect_encoding(body)
    try:
        data = body if encoding == "utf-8" else body.decode(encoding).encode()
        _check_structure(data, max_depth, most_values(settings))
        try:
            # This parser, unlike the standard one, refuses NaN and halves of surrogate pairs.
            value = pydantic_core.from_json(data, allow_inf_nan=False)
        except ValueError:
            data.decode()  # which has the better message, if that is the fault
            raise
    except UnicodeError as error:
        raise InvalidRequest(f"The body must be JSON in UTF-8 or UTF-16, but {error}.") from None
    except ValueError as error:
        hint = " A \\u escape may be half of a surrogate pair." if "hex escape" in str(error) else ""
        raise InvalidRequest(f"The body is not valid JSON: {error}.{hint}") from None
    if not isinstance(value, dict):
        raise InvalidRequest(f"The body must be a JSON object, but is {quote(value)}.")
    return value


def _check_structure(data: bytes, max_depth: int, max_values: int) -> None:
    """Refuses JSON by its quotes and the brackets outside them, before it is parsed."""
    brackets = data.count(b"[") + data.count(b"{")
    if brackets <= max_depth and brackets + data.count(b'"') // 2 <= max_values:
        return
    marks = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(_STEPS, _NOT_STRUCTURE)
    steps = np.frombuffer(marks, np.int8)
    quotes = steps == 0
    steps = steps * ~np.logical_xor.accumulate(quotes)
    # A depth that wraps round in 16 bits has passed the limit on its way.
    if steps.cumsum(dtype=np.int16).max() > max_depth:
        raise LimitExceeded(f"The JSON is nested deeper than the limit of {max_depth}.")
    if (count := np.count_nonzero(steps > 0) + np.count_nonzero(quotes) // 2) > max_values:
        raise LimitExceeded(
            f"The body has {count} arrays, objects and strings, and the limit is {max_values}."
        )

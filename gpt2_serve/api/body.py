"""Reads a JSON body within the limits, whatever its Content-Type, and validates it with clear errors."""

import asyncio
import difflib
import json
from collections.abc import AsyncGenerator, Callable
from itertools import islice
from typing import Annotated, Any, ClassVar, NamedTuple, TypeVar

import pydantic_core
from pydantic import BaseModel, ConfigDict, PlainValidator, ValidationError, model_validator
from starlette.requests import ClientDisconnect, Request

from gpt2_serve.errors import (
    MOST_FAULTS,
    BodyTooLarge,
    InvalidRequest,
    LimitExceeded,
    SenderStalled,
    joined,
    quote,
)
from gpt2_serve.settings import Settings


class _Unknown(NamedTuple):
    """Stands in for an unknown field's value, and so reaches its error."""

    advice: str


class Body(BaseModel):
    """Nothing is coerced, a null field is absent, and an unknown one is refused."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)
    instead: ClassVar[dict[str, str]] = {}  # what to say of a field that other servers have

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        known = cls.__pydantic_fields__
        present = {name: value for name, value in fields.items() if value is not None}
        if present.keys() <= known.keys():
            return present
        # A million would each become an error.
        unknown = islice((name for name in present if name not in known), MOST_FAULTS + 1)
        return {name: _Unknown(cls._advice(name)) for name in unknown} | {
            name: present[name] for name in known if name in present
        }

    @classmethod
    def _advice(cls, name: str) -> str:
        close = difflib.get_close_matches(name[:64].lower(), cls.__pydantic_fields__, n=1, cutoff=0.8)
        return cls.instead.get(name) or (f"Did you mean {close[0]}?" if close else "")


def _texts(value: Any) -> tuple[str, ...]:
    texts = [value] if isinstance(value, str) else value
    if not isinstance(texts, list) or set(map(type, texts)) != {str}:
        raise ValueError("should be a text, or a non-empty list of texts")
    return tuple(texts)


Texts = Annotated[tuple[str, ...], PlainValidator(_texts, json_schema_input_type=str | list[str])]

B = TypeVar("B", bound=Body)

LARGE_BODY = 64 << 10  # megabytes can take seconds to check, and every stream shares the event loop


async def read_body(request: Request, shape: type[B], settings: Settings) -> B:
    return await read_body_as(request, lambda _: shape, settings)


async def read_body_as(
    request: Request, choose: Callable[[dict[str, Any]], type[B]], settings: Settings
) -> B:
    """For a route whose dialect depends on the body's keys."""

    def check() -> B:
        fields = _parse(body, settings.max_json_depth)
        return validate_fields(fields, choose(fields))

    body = b"".join(
        [part async for part in arriving(request, settings.max_body_bytes, settings.stall_timeout_s)]
    )
    return check() if len(body) < LARGE_BODY else await asyncio.to_thread(check)


def parse_body(body: bytes, shape: type[B], max_depth: int) -> B:
    return validate_fields(_parse(body, max_depth), shape)


def validate_fields(fields: dict[str, Any], shape: type[B]) -> B:
    try:
        return shape.model_validate(fields)
    except ValidationError as error:
        found = sorted(error.errors(), key=lambda e: e["type"] != "extra_forbidden")
        raise joined([_fault(each) for each in found[: MOST_FAULTS + 1]]) from None


def _fault(error: pydantic_core.ErrorDetails) -> InvalidRequest:
    name = ".".join(str(part) for part in error["loc"])[:64]
    if error["type"] == "extra_forbidden":
        return InvalidRequest(
            f"The field {quote(name)} is not supported. {error['input'].advice}".strip(), name
        )
    if error["type"] == "missing":
        return InvalidRequest(f"The field {quote(name)} is required.", name)
    problem = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    return InvalidRequest(f"{name} {problem}, but is {quote(error['input'])}.", name)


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
    too_large = BodyTooLarge(f"The body is larger than the limit of {limit:d} bytes.")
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


def _parse(body: bytes, max_depth: int) -> dict[str, Any]:
    too_deep = LimitExceeded(f"The JSON is nested deeper than the limit of {max_depth}.")
    try:
        # This parser, unlike the standard one, refuses NaN and halves of surrogate pairs.
        value = pydantic_core.from_json(body.decode(json.detect_encoding(body)), allow_inf_nan=False)
    except UnicodeError as error:
        raise InvalidRequest(f"The body must be JSON in UTF-8 or UTF-16, but {error}.") from None
    except ValueError as error:
        if "recursion limit" in str(error):
            raise too_deep from None
        hint = " A \\u escape may be half of a surrogate pair." if "hex escape" in str(error) else ""
        raise InvalidRequest(f"The body is not valid JSON: {error}.{hint}") from None
    if not isinstance(value, dict):
        raise InvalidRequest(f"The body must be a JSON object, but is {quote(value)}.")

    level: list[Any] = [value]
    for _ in range(max_depth):
        children = (node.values() if type(node) is dict else node for node in level)
        level = [child for items in children for child in items if type(child) in (dict, list)]
    if level:
        raise too_deep
    return value

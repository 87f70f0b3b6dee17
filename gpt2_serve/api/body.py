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

from gpt2_serve.core import json_slices
from gpt2_serve.core.json_slices import Path, Sift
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
        if fields.keys() <= known.keys():
            return {name: value for name, value in fields.items() if value is not None}
        unknown = (name for name, value in fields.items() if value is not None and name not in known)
        # A million would each become an error.
        return {name: _Unknown(cls._advice(name)) for name in islice(unknown, MOST_FAULTS + 1)} | {
            name: fields[name] for name in known if fields.get(name) is not None
        }

    @classmethod
    def sift(cls, path: Path, members: Any) -> Any:
        """As `json_slices.Sift`, for a body that may rightly have more values than `most_values`."""
        return members

    @classmethod
    def check_counts(cls, fields: dict[str, Any], settings: Settings) -> None:
        """Refuses a field that has too many entries, where it would take long to validate each first."""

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
Checked = TypeVar("Checked")

VALUES_A_MESSAGE = 13  # the object, and three keys with their texts
OTHER_VALUES = 25_000  # for the fields themselves, and a pipeline's labels
LARGE_BODY = 64 << 10  # megabytes can take seconds to check, and every stream shares the event loop


async def read_body(request: Request, shape: type[B], settings: Settings) -> B:
    return await read_body_as(request, lambda _: shape, settings, shape.sift)


async def read_body_as(
    request: Request, choose: Callable[[dict[str, Any]], type[B]], settings: Settings, sift: Sift = Body.sift
) -> B:
    """For a route whose dialect depends on the body's keys."""

    def check() -> B:
        fields = parse_object(body, settings, settings.max_json_depth, sift)
        return check_fields(fields, choose(fields), settings)

    body = b"".join(
        [part async for part in arriving(request, settings.max_body_bytes, settings.stall_timeout_s)]
    )
    return await by_size(len(body), check)


async def by_size(num_bytes: int, check: Callable[[], Checked]) -> Checked:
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
    return check_fields(parse_object(body, settings, max_depth, shape.sift), shape, settings)


def check_fields(fields: dict[str, Any], shape: type[B], settings: Settings) -> B:
    shape.check_counts(fields, settings)
    return validate_fields(fields, shape)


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
    return InvalidRequest(f"{name} {problem}, but is {_quoted(error['input'])}.", name)


def _quoted(value: Any) -> str:
    """`quote` sorts an object's keys, of which there may be very many."""
    return quote(dict(islice(value.items(), json_slices.MANY_KEYS)) if type(value) is dict else value)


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


def most_values(settings: Settings) -> int:
    """Returns a number of values, as `json_slices` counts them, that no body within the limits exceeds."""
    inputs = max(settings.max_messages, settings.max_texts, settings.max_choices)
    entries = 3 * settings.max_logit_bias + 2 * settings.max_stop_strings + VALUES_A_MESSAGE * inputs
    return entries + settings.max_listed_tokens + settings.max_grammar_bytes // 2 + OTHER_VALUES


def parse_object(body: bytes, settings: Settings, max_depth: int, sift: Sift) -> dict[str, Any]:
    encoding, most = json.detect_encoding(body), most_values(settings)
    try:
        data = body if encoding == "utf-8" else body.decode(encoding).encode()
        try:
            value = json_slices.parse(data, max_depth, most, sift)
        except ValueError:
            data.decode()  # which has the better message, if that is the fault
            raise
    except UnicodeError as error:
        raise InvalidRequest(f"The body must be JSON in UTF-8 or UTF-16, but {error}.") from None
    except ValueError as error:
        hint = " A \\u escape may be half of a surrogate pair." if "hex escape" in str(error) else ""
        raise InvalidRequest(f"The body is not valid JSON: {error}.{hint}") from None
    except json_slices.TooDeep:
        raise LimitExceeded(f"The JSON is nested deeper than the limit of {max_depth}.") from None
    except json_slices.TooManyValues as error:
        name = ".".join(filter(None, error.path))[:64]
        raise LimitExceeded(
            f"The body has more arrays, objects and other values than the limit of {most:d}."
            + (f" It passes that in {quote(name)}." if name else ""),
            name or None,
        ) from None
    if not isinstance(value, dict):
        raise InvalidRequest(f"The body must be a JSON object, but is {quote(value)}.")
    return value

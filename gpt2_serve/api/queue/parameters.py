"""What the queue's routes take from a path, a query string or a form, and OpenAI's shape for a list."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, Generic, Literal, TypeVar

from pydantic import AfterValidator, ConfigDict, Field
from starlette.requests import Request
from typing_extensions import TypedDict

from gpt2_serve.core.fields import Body, validate_fields
from gpt2_serve.errors import NotFound, check_limit, quote
from gpt2_serve.settings import Settings

ID = re.compile(r"[a-z]+[-_][0-9a-f]{32}")

Item = TypeVar("Item")


class TextFields(Body):
    """Numbers arrive as text."""

    model_config = ConfigDict(strict=False)


Fields = TypeVar("Fields", bound=TextFields)


def _cursor(text: str) -> str:
    if not ID.fullmatch(text):
        raise ValueError("should be an id from the list")
    return text


class PageQuery(TextFields):
    after: Annotated[str, AfterValidator(_cursor)] | None = Field(
        None, description="The last id of the page before."
    )
    limit: int | None = Field(
        None,
        ge=1,
        description="The most entries to return. A page holds at most max_page_size: 100 by default.",
    )

    def size(self, settings: Settings) -> int:
        """A larger limit is not refused: OpenAI's clients may ask for 10,000, and follow `has_more`."""
        return min(self.limit or settings.max_page_size, settings.max_page_size)


class ListReply(TypedDict, Generic[Item]):
    object: Literal["list"]
    data: list[Item]
    first_id: str | None
    last_id: str | None
    has_more: bool


def encode_list(data: Sequence[Any], has_more: bool) -> ListReply[Any]:
    first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    return {"object": "list", "data": list(data), "first_id": first, "last_id": last, "has_more": has_more}


def read_query(request: Request, shape: type[Fields]) -> Fields:
    """A parameter with no value is absent."""
    return validate_fields({name: value for name, value in request.query_params.items() if value}, shape)


def documented_query(shape: type[TextFields]) -> dict[str, Any]:
    """The OpenAPI entry for a route that calls `read_query`."""
    parameters = [
        {
            "name": name,
            "in": "query",
            "description": schema.pop("description"),
            "schema": schema.get("anyOf", [schema])[0],
        }
        for name, schema in shape.model_json_schema()["properties"].items()
    ]
    return {"parameters": parameters}


def plausible_id(kind: str, text: str) -> str:
    """Keeps from the database what could not be an id. PostgreSQL would fail on a NUL."""
    if not ID.fullmatch(text):
        raise NotFound(f"There is no {kind} {quote(text)}.")
    return text


def lifetime_s(asked: int | None, settings: Settings, param: str) -> float:
    """A file may be asked to expire sooner than the server's own time, but not later."""
    if asked is None:
        return settings.job_retention_s
    check_limit(param, asked, int(settings.job_retention_s), param)
    return asked

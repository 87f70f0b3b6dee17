"""Turns a cell into text, for a format that lacks its type."""

import base64
import datetime
import json
from typing import Any


def _plain(value: Any) -> str:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value)


as_json = json.JSONEncoder(ensure_ascii=False, default=_plain).encode
_as_strict_json = json.JSONEncoder(ensure_ascii=False, default=_plain, allow_nan=False).encode


def json_line(row: dict[str, Any]) -> str:
    """JSON has no NaN, which becomes null, and no infinity, which becomes its name."""
    try:
        return _as_strict_json(row)
    except ValueError:
        return as_json(json.loads(as_json(row), parse_constant=lambda name: None if name == "NaN" else name))


def as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    return as_json(value) if isinstance(value, int | float | list | tuple | dict) else _plain(value)


def utf8(text: str) -> bytes:
    """A lone surrogate, which JSON can hold and UTF-8 cannot, becomes its escape."""
    return text.encode(errors="backslashreplace")

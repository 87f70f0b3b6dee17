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


def as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    return as_json(value) if isinstance(value, int | float | list | tuple | dict) else _plain(value)


def utf8(text: str) -> bytes:
    """A lone surrogate, which JSON can hold and UTF-8 cannot, becomes its escape."""
    return text.encode(errors="backslashreplace")

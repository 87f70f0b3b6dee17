"""Decides which cells of a typed table hold a text, for the command line and for Ray Data alike."""

from typing import Any, NamedTuple

from gpt2_serve.errors import quote


class Failed(NamedTuple):
    """Stands in for a row, or for its result."""

    reason: str


def checked_text(value: Any, what: str = "The text", required: bool = True) -> str | Failed:
    """Returns the text exactly. A number is none, since 007 or 1.50 would not be as it was typed."""
    if isinstance(value, bytes):  # as some programs store text in Parquet
        value = value.decode(errors="surrogateescape")
    if value is None or (isinstance(value, float) and value != value):  # NaN is how pandas writes a gap
        return Failed(f"{what} is null.") if required else ""
    if not isinstance(value, str):
        return Failed(f"{what} should be a string, but is {quote(value)}.")
    if required and not value:
        return Failed(f"{what} is empty.")
    try:
        value.encode()
    except UnicodeError:
        return Failed(f"{what} is not valid Unicode: it has a stray byte, or half of a surrogate pair.")
    return value

"""Reads JSON Lines, and a JSON array or indented objects."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from gpt2_serve.corpus.notices import Failure
from gpt2_serve.corpus.reading.source import Source
from gpt2_serve.corpus.rows import FENCE, InputRow
from gpt2_serve.errors import quote

MAX_DEPTH = 800  # Python can parse a row that is a little too deep for it to write out again

_BETWEEN = re.compile(r"[\s,\[\]]*")


def is_json(source: Source) -> bool:
    """Returns whether the file starts as JSON objects do."""
    start = "".join(line[:80] for _, line in islice(_lines(source), 3))
    return bool(re.match(r'\s*(\[\s*)?\{\s*"[^"]*"\s*:', start))


def json_rows(source: Source, column: str) -> Iterator[InputRow]:
    """Yields a row for each value. A bare string becomes a row with only `column`."""
    first = next((line.strip() for _, line in _lines(source)), "")
    if first == "{" or first.startswith("["):
        yield from _document(source, column)
        return
    for number, line in _lines(source):
        try:
            yield _row(number, json.loads(_without_last_commas(line), strict=False), column, line)
        except (ValueError, RecursionError) as error:
            yield InputRow(number, {}, f"The line is not JSON ({_cause(error)}): {quote(line.strip())}")


def _without_last_commas(line: str) -> str:
    line = line.rstrip().removesuffix(",")
    return line[:-1].rstrip().removesuffix(",") + "}" if line.endswith("}") else line


def _lines(source: Source) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(source.lines(), 1):
        if line.strip() and not line.lstrip().startswith(("//", "#")) and not FENCE.fullmatch(line):
            yield number, line


def _document(source: Source, column: str) -> Iterator[InputRow]:
    """Yields values that may span lines. Unlike the other formats, this holds the file's text in memory."""
    text = "".join("\n" if FENCE.fullmatch(line) else line for line in source.lines())
    decoder = json.JSONDecoder(strict=False)
    line, start, end = 1, 0, 0
    while (gap := _BETWEEN.match(text, end)) and gap.end() < len(text):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        try:
            if "[" in gap[0] and end and text[start] != "{":
                raise ValueError("a list is not a row")
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            where = getattr(error, "lineno", line)
            raise Failure(f"Line {where} of {source.name} cannot be read as JSON: {_cause(error)}.") from None
        yield _row(line, value, column, text[start:end])


def _row(line: int, value: Any, column: str, written: str) -> InputRow:
    if written.count("[") + written.count("{") > MAX_DEPTH and _is_too_deep(value):
        return InputRow(line, {}, f"The row is nested deeper than the limit of {MAX_DEPTH}.")
    if isinstance(value, dict):
        return InputRow(line, value)
    if isinstance(value, str):
        return InputRow(line, {column: value})
    return InputRow(line, {}, f"A row should be an object or a string, not {quote(value)}.")


def _is_too_deep(value: Any) -> bool:
    level: list[Any] = [[value]]
    for _ in range(MAX_DEPTH + 1):
        children = (node.values() if isinstance(node, dict) else node for node in level)
        if not (level := [child for items in children for child in items if isinstance(child, dict | list)]):
            return False
    return True


def _cause(error: Exception) -> str:
    return error.msg if isinstance(error, json.JSONDecodeError) else str(error)

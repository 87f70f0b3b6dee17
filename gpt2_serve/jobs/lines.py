"""Reads the lines of a batch's input file, and writes those of its output and error files."""

import codecs
import contextlib
import io
import json
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import pydantic_core

from gpt2_serve.errors import InvalidRequest, LimitExceeded
from gpt2_serve.jobs.records import new_id

LONGEST_NAME = 256
READ_BYTES = 64 << 10
# Files that were joined have a byte-order mark in the middle, and `copy` ends them in Ctrl-Z.
PADDING = "\ufeff\x1a \t\n"

_BLANK = re.compile(f"[{PADDING}]*\n")


def read_lines(chunks: Iterable[bytes], max_bytes: int) -> Iterator[tuple[int, bytes]]:
    """Yields each line that is not blank, in UTF-8, with the number that an editor gives it."""
    begun: list[str] = []  # the parts of a line that has not ended
    number, length = 1, 0
    try:
        for text in _texts(chunks):
            start = 0
            while (end := text.find("\n", start)) >= 0:
                if data := _checked("".join([*begun, text[start:end]]), number, max_bytes):
                    yield number, data
                # Blank lines are passed all at once, as far as none of them could be too long.
                blank = _BLANK.match(text, end + 1, end + 1 + min(max_bytes, len(text)))
                start = blank.end() if blank else end + 1
                number, begun, length = number + text.count("\n", end, start), [], 0
            begun.append(text[start:])
            if (length := length + len(text) - start) > max_bytes:
                raise _too_long(number, max_bytes)
    except UnicodeDecodeError:
        raise InvalidRequest(
            f"Line {number} is not text in UTF-8 or UTF-16. Save the file as UTF-8.", "file"
        ) from None
    if data := _checked("".join(begun), number, max_bytes):
        yield number, data


def _texts(chunks: Iterable[bytes]) -> Iterator[str]:
    """Decodes a file, with each line ending in \\n. It gives what comes before a fault, and raises."""
    stream = io.BufferedReader(_Joined(chunks))
    decoder = codecs.getincrementaldecoder(json.detect_encoding(stream.peek(4)[:4]))()
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    while True:
        data, state = stream.read(READ_BYTES), decoder.getstate()
        try:
            yield newlines.decode(decoder.decode(data, not data), not data)
        except UnicodeDecodeError:
            decoder.setstate(state)
            text = ""
            with contextlib.suppress(UnicodeDecodeError):
                for i in range(len(data)):
                    text += decoder.decode(data[i : i + 1])
            yield newlines.decode(text, True)
            raise
        if not data:
            return


def _checked(line: str, number: int, max_bytes: int) -> bytes:
    data = line.strip(PADDING).encode()
    if max(len(data), len(line)) > max_bytes:
        raise _too_long(number, max_bytes)
    if b"\0" in data:  # a line in another encoding than its file's
        raise InvalidRequest(f"Line {number} holds a NUL character. Save the whole file as UTF-8.", "file")
    return data


def _too_long(number: int, max_bytes: int) -> LimitExceeded:
    return LimitExceeded(f"Line {number} is longer than the limit of {max_bytes:d} bytes.", "file")


def parse_stored(line: bytes) -> dict[str, Any]:
    """Parses a line that was checked when its file was uploaded."""
    fields: dict[str, Any] = pydantic_core.from_json(line)
    return fields


def named_models(chunks: Iterable[bytes]) -> set[str | None]:
    """Returns the `model` of each line of a file that has been checked, but for those that are no name."""
    bodies = (parse_stored(line)["body"] for _, line in read_lines(chunks, sys.maxsize - 1))
    names = (body.get("model") for body in bodies)
    return {name for name in names if name is None or (isinstance(name, str) and len(name) <= LONGEST_NAME)}


def reply_line(request_line: bytes, status: int, body: object) -> bytes:
    """Returns the line for a request that ran, or that its route refused."""
    return _line(request_line, {"status_code": status, "request_id": new_id("req_"), "body": body}, None)


def error_line(request_line: bytes, code: str, message: str) -> bytes:
    """Returns the line for a request that has no reply."""
    return _line(request_line, None, {"code": code, "message": message})


def _line(request_line: bytes, response: object, error: object) -> bytes:
    custom_id = parse_stored(request_line)["custom_id"]
    line = pydantic_core.to_json(
        {"id": new_id("batch_req_"), "custom_id": custom_id, "response": response, "error": error}
    )
    for separator in "\x85\u2028\u2029":  # at which `str.splitlines` would cut the line
        line = line.replace(separator.encode(), json.dumps(separator)[1:-1].encode())
    return line + b"\n"


class _Joined(io.RawIOBase):
    """Presents chunks of bytes as one stream."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks = iter(chunks)
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        part, self._rest = self._rest[: len(buffer)], self._rest[len(buffer) :]
        buffer[: len(part)] = part
        return len(part)

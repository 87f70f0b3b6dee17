"""Parses JSON that has many values a slice at a time, so that they can be counted, or dropped, as they come.

Parsed whole, eight megabytes of `[],` take 200 MB, and keep the interpreter's lock from every other request.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pydantic_core

FEW_VALUES = 100_000  # are parsed whole
SLICE_BYTES = 64 << 10
MOST_SHARED_IDS = 100_000
MANY_KEYS = 10_000  # an object with more is no schema, so its nulls mean only that a field is absent

Path = tuple[str | None, ...]  # from the top: a key, or None for an array's items
# Takes some neighbouring members of the array or object at a path. It may drop from them what nothing reads.
# It returns what is to be counted of them.
Sift = Callable[[Path, Any], Any]

_STEPS = bytes(1 if byte in b"[{" else 255 if byte in b"]}" else 0 for byte in range(256))
_UNCOUNTED = bytes(byte for byte in range(256) if byte not in b"[{.eI")  # as in 0.5, 1e+30, true and Infinity
_SPACE = re.compile(rb"[ \t\r\n]*+")
_KEY = re.compile(rb'[ \t\r\n]*+("(?:[^"\\]++|\\.)*+")[ \t\r\n]*+:')


class TooDeep(Exception):
    pass


class TooManyValues(Exception):
    def __init__(self, path: Path) -> None:
        self.path = path


def parse(data: bytes, max_depth: int, max_values: float, sift: Sift) -> Any:
    """Returns the value of JSON in UTF-8, or raises ValueError. `max_depth` is at most 200.

    An array, an object, a fraction or a boolean counts as one value. A string or a key counts as two, for
    what it costs. Integers, nulls and the keys of nulls do not count.
    """
    if len(data) > FEW_VALUES and sum(map(data.count, b",:[{")) > FEW_VALUES:
        return _Slices(data, max_depth, max(max_values, FEW_VALUES), sift).value(0, len(data), ())
    value = _whole(data)
    level = [value] if type(value) in (dict, list) else []
    for _ in range(max_depth):
        children = (node.values() if type(node) is dict else node for node in level)
        if not (level := [child for items in children for child in items if type(child) in (dict, list)]):
            return value
    raise TooDeep


def _whole(data: bytes) -> Any:
    """This parser, unlike the standard one, refuses NaN and halves of surrogate pairs."""
    try:
        return pydantic_core.from_json(data, allow_inf_nan=False)
    except ValueError as error:
        if "recursion limit" in str(error):
            raise TooDeep from None
        raise


class _Slices:
    """Every byte is either a bracket, comma or colon that is looked at here, or goes through the parser."""

    def __init__(self, data: bytes, max_depth: int, max_values: float, sift: Sift) -> None:
        self._data, self._left, self._sift = data, max_values, sift
        self._commas = _depths_of_commas(data, max_depth)
        self._ids: dict[int, int] = {}

    def value(self, start: int, end: int, path: Path) -> Any:
        data = self._data
        start = _SPACE.match(data, start, end).end()  # type: ignore[union-attr]
        closing = {b"[": b"]", b"{": b"}"}.get(data[start : min(start + 1, end)])
        if not closing:
            return self._parsed(data[start:end], start)
        last = data.rfind(closing, start, end)
        if last < 0 or not _SPACE.fullmatch(data, last + 1, end):
            raise ValueError(f"what opens at byte {start} is not closed, or has more after it")
        found: Any = [] if closing == b"]" else {}
        if _SPACE.fullmatch(data, start + 1, last):
            return found
        brackets, depth = data[start : start + 1] + b"%s" + closing, len(path) + 1
        add = found.extend if closing == b"]" else partial(_update, found)
        while start < last:  # `start` is at the bracket or comma before the next members
            start += 1
            stop = start + SLICE_BYTES
            stop = last if stop >= last else self._commas.rfind(depth, start, stop)
            if stop >= 0:
                add(self._members(brackets % data[start:stop], start, path))
            else:
                stop = self._commas.find(depth, start, last)
                stop = last if stop < 0 else stop
                add(self._large_member(start, stop, path, is_keyed=closing == b"}"))
            start = stop
        return found

    def _members(self, text: bytes, start: int, path: Path) -> Any:
        members = self._parsed(text, start)
        if not members:
            raise ValueError(f"a value is missing at byte {start}")
        counted = self._sift(path, members)
        if text.translate(None, b"0123456789,- \t\r\n") != b"[]":
            self._left -= _count(counted) - 1
            if self._left < 0:
                raise TooManyValues(path)
        elif len(text) > 3 * len(members) and len(self._ids) < MOST_SHARED_IDS:
            return map(self._ids.setdefault, members, members)  # each above 256 would be an object
        return members

    def _large_member(self, start: int, end: int, path: Path, is_keyed: bool) -> Any:
        if not is_keyed:
            return [self.value(start, end, (*path, None))]
        if not (found := _KEY.match(self._data, start, end)):
            raise ValueError(f"a key and a colon are missing at byte {start}")
        key = self._parsed(found[1], start)
        return {key: self.value(found.end(), end, (*path, key))}

    def _parsed(self, text: bytes, start: int) -> Any:
        try:
            return _whole(text)
        except ValueError as error:
            raise ValueError(f"{str(error).partition(' at line ')[0]} after byte {start}") from None


def _update(found: dict[str, Any], members: dict[str, Any]) -> None:
    if len(found) > MANY_KEYS and None in members.values():
        found.update({key: value for key, value in members.items() if value is not None or key in found})
    else:
        found.update(members)


def _depths_of_commas(data: bytes, max_depth: int) -> bytearray:
    """Returns a byte for each: at a comma between values, the number of open brackets, and elsewhere 0."""
    plain, depths = _without_escaped_quotes(data), bytearray(len(data))
    written, depth, is_in_string = np.frombuffer(depths, np.uint8), 0, False
    for start in range(0, len(plain), SLICE_BYTES):
        block = plain[start : start + SLICE_BYTES]
        codes, steps = np.frombuffer(block, np.uint8), np.frombuffer(block.translate(_STEPS), np.int8)
        are_commas = codes == ord(",")
        if is_in_string or b'"' in block:
            outside = np.logical_xor.accumulate(codes == ord('"')) == is_in_string
            steps, are_commas, is_in_string = steps * outside, are_commas & outside, not outside[-1]
        levels = depth + steps.cumsum(dtype=np.int32) if steps.any() else np.array([depth])
        if levels.max() > max_depth:
            raise TooDeep
        written[start : start + SLICE_BYTES] = levels.astype(np.uint8) * are_commas
        depth = int(levels[-1])
    return depths


def _without_escaped_quotes(data: bytes) -> bytes:
    return data.replace(b"\\\\", b"__").replace(b'\\"', b"__") if b"\\" in data else data


def _count(value: Any) -> int:
    parts = _without_escaped_quotes(pydantic_core.to_json(value)).split(b'"')
    outside = b"".join(parts[::2])
    return len(parts) - 1 + len(outside.translate(None, _UNCOUNTED)) - 2 * outside.count(b":null")

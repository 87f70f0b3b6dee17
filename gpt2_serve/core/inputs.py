"""Reads the values that Python callers pass, and refuses a wrong one by its index."""

import numbers
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any, Generic, TypeVar

from more_itertools import consume, spy

from gpt2_serve.core.requests import ChatBody
from gpt2_serve.errors import InvalidRequest, quote

Item = TypeVar("Item")

PromptInput = str | tuple[int, ...]
_CONVERSATION = 'a list of messages, such as [{"role": "user", "content": "Hello"}]'


class Inputs(Generic[Item]):
    """One input or any number, read one at a time.

    A list, a column or an array is checked whole before any work is done. Anything else may be readable only
    once, so it is checked as it is read.
    """

    def __init__(self, given: Any, param: str, read: Callable[[Any], Item]) -> None:
        """`read` checks one item, and returns its plain form. `param` names the argument in errors."""
        self._param, self._read = param, read
        if isinstance(given, str):
            given = [given]
        if not _is_ordered(given):
            raise InvalidRequest(
                f"{param} should be a text, or a list, column or iterator of inputs, "
                f"but is a {type(given).__name__}.",
                param,
            )
        self._given: Iterable[Any] = given
        self.count = len(given) if _is_indexed(given) else None  # None if it can be read only once
        self.expected = operator.length_hint(given) or None  # for a progress bar
        if self.count:
            consume(iter(self))

    def __iter__(self) -> Iterator[Item]:
        for index, value in enumerate(self._given):
            try:
                yield self._read(_plain(value))
            except _Wrong as wrong:
                raise InvalidRequest(
                    f"{self._param}[{index}] should be {wrong}, but is {quote(value)}.", self._param
                ) from None


class _Wrong(Exception):
    """An item is not what it should be. The message says what that is."""


def texts(given: Any, param: str) -> Inputs[str]:
    return Inputs(given, param, _text)


def prompts(given: Any) -> Inputs[PromptInput]:
    return Inputs(_nested(given, numbers.Integral), "prompt", _prompt)


def conversations(given: Any) -> Inputs[tuple[dict[str, str], ...]]:
    if isinstance(given, str | Mapping) or (isinstance(given, list) and not given):
        raise InvalidRequest(f"messages should be {_CONVERSATION}, but is {quote(given)}.", "messages")
    return Inputs(_nested(given, Mapping), "messages", _conversation)


def word_lists(given: Any) -> Inputs[list[str]]:
    return Inputs(_nested(given, str), "words", _words)


def _is_ordered(value: Any) -> bool:
    """Returns whether iterating gives items in order, and not letters, bytes, keys or a table's columns."""
    return (
        isinstance(value, Iterable)
        and not isinstance(value, str | bytes | bytearray | Mapping | set | frozenset)
        and not hasattr(type(value), "columns")
        and getattr(value, "ndim", 1) > 0
    )


def _is_indexed(value: Any) -> bool:
    """Returns whether a value is like a list, and so can be read more than once."""
    return _is_ordered(value) and isinstance(value, Sized) and hasattr(value, "__getitem__")


def _nested(given: Any, part: type) -> Any:
    """Wraps a flat sequence of ids, words or messages in a list, since it is one input."""
    if not _is_ordered(given):
        return given
    head, whole = spy(given)
    if head and isinstance(_plain(head[0]), part):
        return [list(whole)]
    return given if _is_indexed(given) else whole


def _plain(value: Any) -> Any:
    """Turns the values of NumPy, PyTorch and Arrow into Python's."""
    if hasattr(value, "as_py"):
        return value.as_py()
    return value.tolist() if hasattr(value, "tolist") else value


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise _Wrong("a text")
    try:
        value.encode()
    except UnicodeError:
        raise _Wrong("valid Unicode, with no half of a surrogate pair") from None
    return value


def _prompt(value: Any) -> PromptInput:
    if isinstance(value, str):
        return _text(value)
    ids = tuple(map(_plain, value)) if _is_indexed(value) else ()
    if set(map(type, ids)) != {int}:
        raise _Wrong("a text, or a non-empty list of token ids")
    return ids


def _conversation(value: Any) -> tuple[dict[str, str], ...]:
    if not _is_ordered(value):
        raise _Wrong(_CONVERSATION)
    return ChatBody.of(messages=list(value)).decode().messages


def _words(value: Any) -> list[str]:
    if not (_is_indexed(value) and all(isinstance(word, str) for word in value)):
        raise _Wrong("a list of words")
    return [_text(word) for word in value]

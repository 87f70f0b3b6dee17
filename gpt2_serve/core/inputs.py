"""Reads the values that Python callers pass, and refuses a wrong one by its index."""

import itertools
import numbers
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from functools import partial
from typing import Any, Generic, TypeVar, cast

from more_itertools import consume, spy

from gpt2_serve.core.requests import ChatBody
from gpt2_serve.errors import InvalidRequest, quote
from gpt2_serve.messages import TextOrIds

Item = TypeVar("Item")

_CONVERSATION = 'a list of messages, such as [{"role": "user", "content": "Hello"}]'
_UNREAD_INPUTS = {
    "token_type_ids": "Tokenize with return_token_type_ids=False, unless the model was trained with them.",
    "position_ids": "Leave them out if they only count the tokens that the mask keeps.",
}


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


class Unpadded(tuple[int, ...]):
    """The ids of one row of a batch that its mask keeps."""

    padded: list[int]


class _Wrong(Exception):
    """An item is not what it should be. The message says what that is."""


def texts(given: Any, param: str) -> Inputs[str]:
    return Inputs(given, param, _text)


def prompts(given: Any, mask: Any = None) -> Inputs[TextOrIds]:
    return texts_or_ids(given, "prompt", mask, _prompt)


def texts_or_ids(
    given: Any, param: str, mask: Any = None, read: Callable[[Any], TextOrIds] | None = None
) -> Inputs[TextOrIds]:
    """Also reads a tokenizer's batch. The ids that its mask or this one marks as padding are left out."""
    if isinstance(given, Mapping) and "input_ids" in given:
        for name in given.keys() & _UNREAD_INPUTS:
            raise InvalidRequest(f"{param} has {name}, which would be ignored. {_UNREAD_INPUTS[name]}", param)
        given, mask = given["input_ids"], given.get("attention_mask") if mask is None else mask
    rows = _nested(given, numbers.Integral)
    return Inputs(rows if mask is None else _unpadded(rows, mask), param, read or _text_or_ids)


def id_lists(given: Any, param: str) -> Inputs[tuple[int, ...]]:
    return cast(Inputs[Any], texts_or_ids(given, param, read=partial(_ids, wanted="a list of token ids")))


def per_input(option: Any, depth: int, name: str) -> list[Any] | None:
    """Returns an option's value for each input, or None if it is one value, which has lists so deep."""
    if isinstance(option, Iterator) and not depth:
        raise InvalidRequest(f"{name} should be one value or a list of them, and not an iterator.", name)
    if not _is_indexed(option):
        return None
    values = list(map(_plain, _plain(option)))
    is_deeper = (each in (None, []) or per_input(each, depth - 1, name) is not None for each in values)
    return values if not depth or any(is_deeper) else None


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
    if type(value) in (str, int):
        return value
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


def _ids(value: Any, wanted: str) -> tuple[int, ...]:
    if not _is_indexed(value):
        raise _Wrong(wanted)
    ids = value if isinstance(value, tuple) else tuple(value)
    if not set(map(type, ids)) <= {int} and set(map(type, ids := tuple(map(_plain, ids)))) != {int}:
        raise _Wrong(wanted)
    return ids


def _text_or_ids(value: Any) -> TextOrIds:
    return _text(value) if isinstance(value, str) else _ids(value, "a text, or a list of token ids")


def _prompt(value: Any) -> TextOrIds:
    if isinstance(value, str):
        return _text(value)
    if ids := _ids(value, wanted := "a text, or a non-empty list of token ids"):
        return ids
    raise _Wrong(wanted)


def _unpadded(rows: Any, mask: Any) -> list[Unpadded]:
    """As in transformers' `generate`, positions count only the tokens that are kept."""
    fault = "attention_mask should have a 0 or a 1 for each token id"
    masks = _nested(_plain(mask), numbers.Real)
    if not (_is_ordered(rows) and _is_ordered(masks)):
        raise InvalidRequest(f"{fault}, and does not go with a text.", "attention_mask")
    found = []
    for index, pair in enumerate(itertools.zip_longest(rows, masks)):
        ids, flags = (list(map(_plain, _plain(part))) if _is_indexed(part) else None for part in pair)
        if (
            ids is None
            or flags is None
            or len(ids) != len(flags)
            or not all(flag in (0, 1) for flag in flags)
        ):
            raise InvalidRequest(
                f"{fault}, but row {index} has {quote(pair[1])} for {quote(pair[0])}.", "attention_mask"
            )
        found.append(Unpadded(itertools.compress(ids, flags)))
        found[-1].padded = ids
    return found


def _conversation(value: Any) -> tuple[dict[str, str], ...]:
    if not _is_ordered(value):
        raise _Wrong(_CONVERSATION)
    return ChatBody.of(messages=list(value)).decode().messages


def _words(value: Any) -> list[str]:
    if not (_is_indexed(value) and all(isinstance(word, str) for word in value)):
        raise _Wrong("a list of words")
    return [_text(word) for word in value]

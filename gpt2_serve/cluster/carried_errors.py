"""Carries an exception from a Ray worker to the driver, with its own class and message.

Ray would raise a class of its own making, with the worker's traceback in the message.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from ray import cloudpickle


class Carried(Exception):
    """Its argument is the pickled exception."""

    def unpacked(self) -> Exception:
        error: Exception = cloudpickle.loads(self.args[0])
        return error


@contextlib.contextmanager
def carrying_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise Carried(_pickled(error)) from error  # whose traceback Ray Data's log then has


def _pickled(error: Exception) -> bytes:
    for form in (error, _WithoutInit(error)):
        with contextlib.suppress(Exception):
            data: bytes = cloudpickle.dumps(form)
            if str(cloudpickle.loads(data)) == str(error):
                return data
    return bytes(cloudpickle.dumps(RuntimeError(f"{type(error).__name__}: {error}")))


class _WithoutInit:
    """Unpickles as an exception whose constructor takes other arguments than its `args`."""

    def __init__(self, error: Exception) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuilt, (type(self._error), self._error.args), vars(self._error)


def _rebuilt(kind: type[Exception], arguments: tuple[Any, ...]) -> Exception:
    error = kind.__new__(kind)
    error.args = arguments
    return error

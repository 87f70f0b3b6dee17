"""What ends a client command early."""

import contextlib
from collections.abc import Iterator

from gpt2_serve.errors import GenerationFailed, InternalError, InvalidRequest, ServeError


class Failure(Exception):
    """The command cannot go on. The message is one line, and names the cause."""


class Misuse(Failure):
    """An option is wrong, or does not go with another."""


class Outage(Failure):
    """The server was there, and may come back."""


class Refusal(Failure):
    """The server turned down one request, and may well take another."""

    def __init__(self, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.param = param


@contextlib.contextmanager
def as_failures() -> Iterator[None]:
    """Turns the errors of work done without a server into those that its replies would cause."""
    try:
        yield
    except (InvalidRequest, GenerationFailed, InternalError) as error:
        raise Refusal(error.message, error.code, error.param) from None
    except ServeError as error:
        raise Failure(error.message) from None

"""What a run tells its user: notes on standard error, and the failures that end it.

Text that others wrote is printed so that a terminal shows it, and does not obey it.
"""

import re
import sys

from gpt2_serve.errors import ServeError

# Control characters but tab and newline, and those that reorder a line.
_ACTIVE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class Failure(ServeError):
    """The command cannot go on. The message is one line, and names the cause."""


class Misuse(Failure):
    """An option is wrong, or does not go with another."""


class RowsFailed(Failure):
    """The run finished, but some of its rows failed."""


def printable(text: str) -> str:
    """Escapes control characters. The escapes are JSON's, so a line of JSON keeps its meaning."""
    return _ACTIVE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def write(text: str) -> None:
    """Writes to standard output. A terminal gets escapes, and a file or a pipe gets the exact text."""
    stream = sys.stdout
    stream.write(printable(text) if stream.isatty() else text)
    stream.flush()


def tell(message: str) -> None:
    """Writes one line on standard error."""
    sys.stderr.write(printable(message.replace("\n", " ")) + "\n")


class Notes:
    """Tells of the first case of each kind, since a long run may meet thousands."""

    def __init__(self, told: set[str] | None = None, file: str = "") -> None:
        self._told = set() if told is None else told
        self._file = file

    def about(self, file: str) -> "Notes":
        """Returns the notes for one file. They name it, unless `file` is empty."""
        return Notes(self._told, file)

    def once(self, kind: str, message: str) -> None:
        if kind not in self._told:
            self._told.add(kind)
            tell(f"note: {message}" if self._file in message else f"note: {self._file}: {message}")

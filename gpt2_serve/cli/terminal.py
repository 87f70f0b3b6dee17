"""Prints text that others wrote so that a terminal shows it and does not obey it, and ends a command."""

import contextlib
import io
import logging
import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import TextIO

from gpt2_serve.cli.errors import Failure, Misuse
from gpt2_serve.errors import StartupError
from gpt2_serve.machine.capacity import address_space
from gpt2_serve.machine.home import provide_cache
from gpt2_serve.machine.shortage import shortage

FAILED, MISUSED, ROWS_FAILED, INTERRUPTED, PIPE_CLOSED = 1, 2, 3, 130, 141

# Control characters but tab and newline, and those that reorder a line.
_ACTIVE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """The escapes are JSON's, so a line of JSON keeps its meaning."""
    return _ACTIVE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def write(text: str, stream: TextIO | None = None) -> None:
    """A file or a pipe gets the exact text."""
    stream = stream or sys.stdout
    stream.write(printable(text) if stream.isatty() else text)
    stream.flush()


def tell(message: str) -> None:
    """One line on standard error."""
    sys.stderr.write(printable(message.replace("\n", " ")) + "\n")


def hide_download_bars() -> None:
    """Keeps them out of a log. A terminal still shows them."""
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


class Notes:
    """Tells of the first case of each kind, since a long run may meet thousands."""

    def __init__(self, told: set[str] | None = None, file: str = "") -> None:
        self._told = set() if told is None else told
        self._file = file

    def about(self, file: str) -> "Notes":
        """Returns the notes for one of several files, which name it."""
        return Notes(self._told, file)

    def once(self, kind: str, message: str) -> None:
        if kind not in self._told:
            self._told.add(kind)
            tell(f"note: {message}" if self._file in message else f"note: {self._file}: {message}")


@contextlib.contextmanager
def progress_bar(total: int, done: int, wanted: bool) -> Iterator[Callable[[int], None]]:
    """Yields a function that shows how many rows are done."""
    if not (wanted and sys.stderr.isatty()):
        yield lambda done: None
        return
    from rich import console, progress

    with progress.Progress(
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        "rows, time left:",
        progress.TimeRemainingColumn(),
        console=console.Console(stderr=True),
        redirect_stdout=False,
        refresh_per_second=4,
        speed_estimate_period=300,  # rows arrive in bursts
    ) as bar:
        rows = bar.add_task("", total=total, completed=done)
        yield lambda done: bar.update(rows, completed=done)


@contextlib.contextmanager
def exit_status(abandon_threads: bool = False) -> Iterator[None]:
    """Turns whatever ends a command early into one line and a status.

    With `abandon_threads`, Ctrl-C ends the process at once. Python would wait for a model to finish loading.
    """
    try:
        _prepare_process()
        yield
    except BrokenPipeError:
        _discard_output()
        raise SystemExit(PIPE_CLOSED) from None
    except KeyboardInterrupt as error:
        tell(" ".join(["Interrupted.", *getattr(error, "__notes__", ())]))
        if abandon_threads:
            with contextlib.suppress(OSError):
                sys.stdout.flush()
            os._exit(INTERRUPTED)
        raise SystemExit(INTERRUPTED) from None
    except BaseException as error:
        if isinstance(error, SystemExit) or not (cause := _cause(error)):
            raise
        if isinstance(error, OSError):
            _discard_output()
        tell(" ".join(["error:", cause, *getattr(error, "__notes__", ())]))
        raise SystemExit(MISUSED if isinstance(error, Misuse) else FAILED) from None


def _prepare_process() -> None:
    """Comes before any large library is imported, since those read the environment as they load."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")
    if address_space():  # OpenBLAS, which is hardly used, hangs or raises SIGINT if its threads do not fit
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if logging.lastResort:
        logging.lastResort.addFilter(_is_no_shortage)
    provide_cache()


def _cause(error: BaseException) -> str | None:
    """Returns None for a fault of this program's, which keeps its traceback."""
    if found := shortage(error):
        return f"{found}."
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    return str(error) if isinstance(error, Failure | StartupError | OSError) else None


def _is_no_shortage(record: logging.LogRecord) -> bool:
    """The engine logs a failed step with its traceback, and the request's own error names a shortage."""
    return not (record.exc_info and shortage(record.exc_info[1]))


def _discard_output() -> None:
    """Python would otherwise try the failed write again as it exits, and report that too."""
    with contextlib.suppress(io.UnsupportedOperation):
        descriptor = sys.stdout.fileno()
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)

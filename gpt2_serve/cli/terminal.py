"""Prepares the process for a command, shows its progress, and turns its end into one line and a status."""

import contextlib
import io
import logging
import os
import sys
from collections.abc import Callable, Iterator

from gpt2_serve.corpus.notices import Misuse, RowsFailed, tell
from gpt2_serve.errors import ServeError
from gpt2_serve.machine.capacity import address_space
from gpt2_serve.machine.home import provide_cache
from gpt2_serve.machine.shortage import shortage

FAILED, MISUSED, ROWS_FAILED, INTERRUPTED, PIPE_CLOSED = 1, 2, 3, 130, 141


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
        status = (
            MISUSED if isinstance(error, Misuse) else ROWS_FAILED if isinstance(error, RowsFailed) else FAILED
        )
        raise SystemExit(status) from None


@contextlib.contextmanager
def progress_bar(total: int, done: int, wanted: bool = True) -> Iterator[Callable[[int], None]]:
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


def hide_download_bars() -> None:
    """Keeps them out of a log. A terminal still shows them."""
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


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
    return str(error) if isinstance(error, ServeError | OSError) else None


def _is_no_shortage(record: logging.LogRecord) -> bool:
    """The engine logs a failed step with its traceback, and the request's own error names a shortage."""
    return not (record.exc_info and shortage(record.exc_info[1]))


def _discard_output() -> None:
    """Python would otherwise try the failed write again as it exits, and report that too."""
    with contextlib.suppress(io.UnsupportedOperation):
        descriptor = sys.stdout.fileno()
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)

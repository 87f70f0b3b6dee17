"""Recognizes a lack of memory, which each library reports in its own way, and often as another fault."""

import contextlib
import errno
import re
from collections.abc import Iterator

from gpt2_serve.errors import StartupError
from gpt2_serve.machine.capacity import address_space

NO_MEMORY = "there is too little memory"
NO_THREAD = "a thread cannot start: there is too little memory, or a limit on threads"
NO_MAPPING = "a library cannot be loaded: there is too little memory, or its disk is mounted noexec"
# By the words of Python, Rust, the dynamic loader, PyTorch, OpenBLAS and C++.
SIGNS = {
    "can't start new thread|ThreadPoolBuildError": NO_THREAD,
    "failed to map segment|cannot map zero-fill": NO_MAPPING,
    r"\bMemoryError|[Cc]an(no|')t allocate memory|[Mm]emory allocation (of|still)": NO_MEMORY,
    "std::bad_alloc|not enough memory": NO_MEMORY,
}


def shortage(error: BaseException | None) -> str | None:
    """Returns a clause that names the shortage behind an error or its causes, if there is one."""
    while error:
        if found := _sign_in(error):
            return with_limit(found)
        error = error.__cause__ or error.__context__
    return None


def with_limit(message: str) -> str:
    limit = address_space()
    return f"{message} (ulimit -v allows {limit >> 20} MiB)" if limit else message


def _sign_in(error: BaseException) -> str | None:
    if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM):
        return NO_MEMORY
    # C code could not allocate, and did not say so.
    if isinstance(error, SystemError) and address_space():
        return NO_MEMORY
    # Other errors may quote the user's text. A panic in Rust is no Exception.
    if isinstance(error, RuntimeError | ImportError | OSError | StartupError) or not isinstance(
        error, Exception
    ):
        return next((clause for sign, clause in SIGNS.items() if re.search(sign, str(error))), None)
    return None


def cause_of(error: BaseException) -> str:
    """Says in one line why a load or a step failed."""
    line = str(error).strip().partition("\n")[0]
    return shortage(error) or (line if isinstance(error, StartupError) else f"{type(error).__name__}: {line}")


@contextlib.contextmanager
def naming_shortages() -> Iterator[None]:
    """Turns whatever a shortage has caused into a StartupError that names it."""
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:
        if found := shortage(error):
            raise StartupError(found) from error
        raise

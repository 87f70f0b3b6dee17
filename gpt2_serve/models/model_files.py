"""Fetches a model's files, from a folder or from the Hugging Face hub, and names the cause if it cannot.

The hub's client is slow to import, so `hub` is imported only for a source that is no path.
"""

import contextlib
import errno
import json
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from gpt2_serve.errors import StartupError

OUTAGE_S = 300  # how long a server that is starting waits for the hub
CANNOT_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS)
FIRST_PAUSE_S, LONGEST_PAUSE_S = 2, 30
IN_MEMORY = "<in memory>"  # stands for an object, where the settings have a source

logger = logging.getLogger("ray.serve")

T = TypeVar("T")


class HubStartupError(StartupError):
    """The hub could not be reached, was failing, or limited the rate of requests.

    `gpt2-serve start` finds an error in a replica's traceback by the end of this name.
    """


def is_on_hub(source: str) -> bool:
    """Says whether a source is taken for a hub id."""
    return not source.startswith(("/", ".", "~", IN_MEMORY)) and not os.path.exists(source)


def fetch(source: str, revision: str | None, patterns: list[str], role: str = "model") -> Path:
    """Returns a folder with those of the named files that `source` has, downloading them if need be."""
    if Path(source).is_dir():
        return Path(source)
    if Path(source).is_file():
        raise StartupError(f"{role} {source!r} is a file: name the folder that holds it")
    if not is_on_hub(source):
        raise StartupError(f"{role} {source!r} does not exist")

    from gpt2_serve.models.hub import download  # folders do not need it

    with hub_errors(source, revision, role):
        return download(source, revision, patterns)


def commit_of(source: str, folder: Path) -> str | None:
    """Returns the hub commit that `fetch` gave as `folder`, or None for a local model.

    Files fetched at that commit belong together, and the hub need not be asked which commit is the newest.
    """
    return None if Path(source).is_dir() else folder.name


def file_names(source: str, commit: str | None) -> list[str]:
    """Lists the files at the top of a folder, or of a hub model at a commit."""
    if commit is None:
        return sorted(path.name for path in Path(source).glob("*") if path.is_file())

    from gpt2_serve.models import hub

    with hub_errors(source, commit, "model"):
        return sorted(name for name in hub.file_names(source, commit) if "/" not in name)


def read_json(path: Path) -> dict[str, Any]:
    """Reads a JSON object in any Unicode encoding. A missing file is an empty object."""
    if not path.is_file():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise StartupError(f"{path} cannot be read as JSON: {error}") from error
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object")
    return content


def waiting_for_hub(load: Callable[[], T]) -> T:
    """Calls `load` again for as long as a short outage of the hub may last. Any other failure is raised.

    It is for a server's start, which Serve soon gives up for good. No person or request should wait so long.
    """
    import tenacity  # `scripts/check-gpu` runs this module without

    def warn(state: tenacity.RetryCallState) -> None:
        error = state.outcome and state.outcome.exception()
        logger.warning(f"Asking the hub again in {state.upcoming_sleep:.0f} s: {error}")

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(is_outage),
        wait=tenacity.wait_exponential(FIRST_PAUSE_S, LONGEST_PAUSE_S)
        + tenacity.wait_random(0, FIRST_PAUSE_S),
        stop=tenacity.stop_after_delay(OUTAGE_S),
        before_sleep=warn,
        reraise=True,
    )(load)


def is_outage(error: BaseException | None) -> bool:
    """Says whether an error, or its cause, is a failure of the hub that may pass."""
    return error is not None and (isinstance(error, HubStartupError) or is_outage(error.__cause__))


@contextlib.contextmanager
def hub_errors(source: str, revision: str | None, role: str) -> Iterator[None]:
    from huggingface_hub import constants

    from gpt2_serve.models.hub import is_transient

    try:
        yield
    except Exception as error:  # the hub client lets many libraries' errors through
        if isinstance(error, OSError) and error.errno in CANNOT_WRITE:
            raise StartupError(
                f"{role} {source!r} cannot be saved in {constants.HF_HUB_CACHE}: {error.strerror}. "
                "HF_HUB_CACHE moves that folder"
            ) from error
        at = f" at revision {revision!r}" if revision else ""
        cause = str(error).strip().partition("\n")[0]
        raise (HubStartupError if is_transient(error) else StartupError)(
            f"{role} {source!r} is not a folder, and could not be fetched from the Hugging Face hub{at}: "
            f"{type(error).__name__}: {cause}"
        ) from error

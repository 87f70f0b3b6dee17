"""Finds the user's home folder, and does without one, as under `docker run --user 12345`."""

import os
import stat
import tempfile
from pathlib import Path
from typing import BinaryIO

from gpt2_serve.errors import StartupError

PRIVATE_HOME = "gpt2-serve/ray-home"  # in the state folder. A local Ray's processes have it as their HOME
USERS_HOME = "GPT2_USERS_HOME"  # and this variable then has the user's own
XDG_FOLDERS = {"XDG_CACHE_HOME": ".cache", "XDG_DATA_HOME": ".local/share", "XDG_STATE_HOME": ".local/state"}


def users_home() -> Path:
    """Returns what `~` stands for. With neither HOME nor an account it is /, as Docker sets it."""
    home = Path(os.path.expanduser("~"))
    if home.match(PRIVATE_HOME):
        return Path(os.environ.get(USERS_HOME) or home)
    return home if home.is_absolute() else Path("/")


def expand_home(path: str) -> str:
    return f"{users_home() / path[2:].lstrip('/')}" if path == "~" or path.startswith("~/") else path


def xdg_folder(variable: str) -> Path:
    return Path(os.environ.get(variable) or users_home() / XDG_FOLDERS[variable]).absolute()


def can_write(path: Path) -> bool:
    """Returns whether a file or a folder can be written, or else made."""
    existing = next(each for each in (path, *path.parents) if os.path.exists(each))
    return os.access(existing, os.W_OK) and (existing == path or existing.is_dir())


def provide_cache() -> None:
    """If the home can hold no cache, points this process's libraries and children at a temporary one."""
    has_home = os.path.isabs(os.path.expanduser("~"))
    cache = xdg_folder("XDG_CACHE_HOME")
    if not os.environ.get("XDG_CACHE_HOME") and not (has_home and (os.path.isdir(cache) or can_write(cache))):
        os.environ["XDG_CACHE_HOME"] = str(stand_in_home() / ".cache")
    if not (has_home and can_write(users_home() / ".triton")):  # Triton does not read XDG_CACHE_HOME
        os.environ.setdefault("TRITON_HOME", str(xdg_folder("XDG_CACHE_HOME")))


def stand_in_home() -> Path:
    """Returns a folder in the temporary one that is this user's alone, since compiled code is run from it."""
    try:
        folder = Path(tempfile.gettempdir(), f"gpt2-serve-{os.getuid()}")
        folder.mkdir(mode=0o700, exist_ok=True)
        found = folder.lstat()
    except OSError as error:
        raise StartupError(
            f"no home folder can be written, nor a temporary one ({error}): set HOME"
        ) from None
    if found.st_uid != os.getuid() or not stat.S_ISDIR(found.st_mode) or found.st_mode & 0o077:
        raise StartupError(f"no home folder can be written, and {folder} is not this user's alone: set HOME")
    return folder


def cache_folder(root: str | None = None) -> Path:
    """Returns the folder for what can be computed again, under `root` or else in the user's cache."""
    return Path(root or xdg_folder("XDG_CACHE_HOME"), "gpt2-serve")


def nameless_file() -> BinaryIO:
    """Returns a file in the cache that goes when the process does. /tmp is often held in memory."""
    folder = cache_folder()
    folder.mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryFile(dir=folder)

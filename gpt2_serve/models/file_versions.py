"""Notices when a model's files change as it loads, as when a trainer saves over them.

Each file is noted before it is first read, and checked after. If none has changed by the last check, there
was a moment at which the disk held just what was read.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from gpt2_serve.errors import StartupError


class FileVersions:
    def __init__(self, paths: Iterable[Path] = ()) -> None:
        self._noted: dict[Path, tuple[int, ...]] = {}
        self.note(paths)

    def note(self, paths: Iterable[Path]) -> None:
        """Remembers how each file is now, or that it is missing, unless it has been noted before."""
        for path in paths:
            self._noted.setdefault(path, _version(path))

    def check(self, paths: Iterable[Path] | None = None) -> None:
        """Raises if any noted file has changed, among these or else among all."""
        for path in self._noted if paths is None else paths:
            if path in self._noted and _version(path) != self._noted[path]:
                raise StartupError(
                    f"{path} has changed since it was opened: load the model again once it has been saved"
                )

    @contextmanager
    def unchanged(self, paths: Iterable[Path] | None = None) -> Iterator[None]:
        """Checks after a block, even one that fails: a file that is half written is not damaged."""
        try:
            yield
        except Exception:
            self.check(paths)
            raise
        self.check(paths)


def _version(path: Path) -> tuple[int, ...]:
    try:
        stat = os.stat(path)
    except (OSError, ValueError):  # reading it says what is wrong
        return ()
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns

"""Reads a file again and again, and stops if it is no longer the file that was first read."""

import hashlib
import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gpt2_serve.cli.errors import Failure


class UnchangedFile:
    def __init__(self, name: str, path: Path) -> None:
        self._name, self._path = name, path
        self._status: tuple[int, ...] | None = None
        self.digest = b""
        self.open().close()

    def open(self) -> io.BufferedReader:
        """A file that was only touched since the last reading, or replaced by a copy, is still the same."""
        file: io.BufferedReader = io.BufferedReader(_Watched(self._path, self._changed), 1 << 16)
        found = os.fstat(file.fileno())
        status = found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
        if status != self._status:
            digest = hashlib.file_digest(file, "sha256").digest()
            if self.digest not in (b"", digest):
                file.close()
                raise self._changed()
            self._status, self.digest = status, digest
            file.seek(0)
        return file

    def _changed(self) -> Failure:
        return Failure(
            f"{self._name} has changed since the run began. Put it back as it was, or start again."
        )


class _Watched(io.FileIO):
    """Gives no byte that was read after a write to the file."""

    readall = io.RawIOBase.readall  # which goes through `readinto`

    def __init__(self, path: Path, changed: Callable[[], Failure]) -> None:
        super().__init__(path)
        self._changed, self._opened_as = changed, self._stamp()

    def readinto(self, buffer: Any) -> int:
        count = super().readinto(buffer)
        if self._stamp() != self._opened_as:
            raise self._changed()
        return count

    def _stamp(self) -> tuple[int, int]:
        status = os.fstat(self.fileno())
        return status.st_size, status.st_mtime_ns

"""Tells one version of a model's files from another: by their digest, and by any change as they are read."""

import contextlib
import hashlib
import json
import os
import time
from collections.abc import Hashable, Iterable, Iterator, Sequence
from pathlib import Path

from gpt2_serve.errors import StartupError
from gpt2_serve.machine.home import cache_folder

LARGE_FILE_BYTES = 16 << 20  # from this size, a file's digest is kept on disk
SETTLED_S = 2  # a file that changed this recently could change again and keep its timestamps


def digest(paths: Iterable[Path], more: Iterable[bytes] = ()) -> str:
    """Hashes the contents of files, in order, and then of those whose `content_digest` is given."""
    total = hashlib.blake2b(digest_size=16)
    for path in paths:
        total.update(_file_digest(path))
    total.update(b"".join(more))
    return total.hexdigest()


def file_digests(paths: Sequence[Path], versions: "FileVersions") -> tuple[bytes, ...]:
    """Hashes each file for `digest`, or raises if one has changed since it was opened."""
    with versions.unchanged(paths):
        return tuple(map(_file_digest, paths))


def content_digest(content: bytes) -> bytes:
    return hashlib.blake2b(content).digest()


def _file_digest(path: Path) -> bytes:
    """Hashes one file. A large one takes seconds, so its digest is kept until the file changes, as in Git."""
    with path.open("rb") as file:
        stat = os.fstat(file.fileno())
        if stat.st_size < LARGE_FILE_BYTES or time.time() - stat.st_ctime < SETTLED_S:
            return hashlib.file_digest(file, "blake2b").digest()
        version = repr(version_of(stat))
        note = cache_folder() / "digests" / hashlib.sha256(os.fsencode(path.resolve())).hexdigest()
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError):  # missing, damaged or outdated
            return bytes.fromhex(json.loads(note.read_bytes())[version])
        found = hashlib.file_digest(file, "blake2b").digest()
    with contextlib.suppress(OSError):  # a cache that cannot be written only costs time
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(json.dumps({version: found.hex()}))
    return found


class FileVersions:
    """Notices when a model's files change as it loads, as when a trainer saves over them.

    Each file is noted before it is first read, and checked after. If none has changed by the last check,
    there was a moment at which the disk held just what was read.
    """

    def __init__(self, paths: Iterable[Path] = ()) -> None:
        self._noted: dict[Path, tuple[int, ...]] = {}
        self.note(paths)

    def note(self, paths: Iterable[Path]) -> None:
        """Remembers how each file is now, or that it is missing, unless it has been noted before."""
        for path in paths:
            self._noted.setdefault(path, _version(path))

    def state(self) -> Hashable:
        """Is equal for the same versions of the same number of files."""
        return tuple(self._noted.values())

    def check(self, paths: Iterable[Path] | None = None) -> None:
        """Raises if any noted file has changed, among these or else among all."""
        for path in self._noted if paths is None else paths:
            if path in self._noted and _version(path) != self._noted[path]:
                raise StartupError(
                    f"{path} has changed since it was opened: load the model again once it has been saved"
                )

    @contextlib.contextmanager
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
        return version_of(os.stat(path))
    except (OSError, ValueError):  # reading it says what is wrong
        return ()


def version_of(stat: os.stat_result) -> tuple[int, ...]:
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns

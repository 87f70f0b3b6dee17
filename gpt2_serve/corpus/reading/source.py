"""Opens a file or standard input so that it can be read many times, and decodes its lines."""

import contextlib
import hashlib
import io
import math
import os
import re
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import IO, Any

import charset_normalizer

from gpt2_serve.corpus.files import DAMAGED, InputFormat, decompressed
from gpt2_serve.corpus.notices import Failure, Notes
from gpt2_serve.errors import quote

ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "mac_roman"]  # UTF-16 and UTF-32 with a byte-order mark
UNMARKED = ["utf_16_le", "utf_16_be"]
MAX_CHAOS = 0.45  # charset_normalizer's measure of how garbled a reading is
SAMPLE_BYTES = 4096

_MAC_VOWELS = set("áàäåéöüÉ".encode("mac-roman").decode("cp1252"))  # which are rare signs in Windows-1252
_ADVICE = "Give its --encoding, such as cp1252, cp1250, cp1251, mac-roman, shift-jis or utf-16-le."
_BINARY = {
    rb"PAR1[\x15\x19]": InputFormat.parquet,
    rb"ARROW1\0|\xff\xff\xff\xff": InputFormat.arrow,
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": InputFormat.xlsx,  # or any other zip archive or Office file
}
_NOT_READ = {
    rb"%PDF-": "a PDF",
    rb"{\\rtf": "rich text",
    rb"SQLite format 3\0": "a SQLite database",
    rb"(?s).{257}ustar[\0 ]": "a tar archive",
}


class Source:
    """A file on disk, perhaps compressed. It is open only while it is read, and so can be pickled."""

    def __init__(self, name: str, path: Path, encoding: str | None, notes: Notes) -> None:
        self.name, self.path, self.notes = name, path, notes
        self.file = UnchangedFile(name, path)
        with self.open() as file:
            start = file.read(512)
        if re.match(rb"version https://git-lfs\S+\s+oid ", start):
            raise Failure(f"{name} is a Git LFS pointer, and not the data. Run `git lfs pull` beside it.")
        for signature, kind in _NOT_READ.items():
            if re.match(signature, start):
                raise Failure(f"{name} is {kind}. Save its rows as CSV, JSON Lines or Parquet.")
        self.is_empty = not start
        self.binary = next((form for signature, form in _BINARY.items() if re.match(signature, start)), None)
        if encoding or self.binary:
            self._encoding = encoding
            return
        with self.open() as file:
            self._encoding = _detect_encoding(name, file)
        if self._encoding in ("windows-1252", "mac-roman"):
            self._refuse_utf8_lines()
        if self._encoding != "utf-8":
            self._note_encoding()

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Opens the file's content, decompressed."""
        with self.file.open() as stored, decompressed(stored) as file:
            try:
                yield file
            except DAMAGED as error:
                raise Failure(f"{self.name} is cut short or damaged: {error}.") from None

    @contextlib.contextmanager
    def seekable(self) -> Iterator[IO[bytes]]:
        """Opens the content for a reader that jumps about in it, which is slow through compression."""
        with self.open() as file, tempfile.TemporaryFile() as copy:
            if not isinstance(file, io.BufferedReader):
                shutil.copyfileobj(file, copy)
                copy.seek(0)
            yield file if isinstance(file, io.BufferedReader) else copy

    def lines(self) -> Iterator[str]:
        """Yields the lines from the start, with plain newlines."""
        with self.open() as file:
            try:
                for line in io.TextIOWrapper(file, self._encoding):
                    yield line.lstrip("\ufeff")  # on any line, since files get joined
            except UnicodeError as error:
                raise Failure(f"{self.name} is not valid {self._encoding}{_near(error)}. {_ADVICE}") from None

    def _note_encoding(self) -> None:
        """Names the encoding and quotes the first text that depends on it, so that a wrong guess shows."""
        example = f", as in {found}" if (found := _example(self.lines())) else ""
        self.notes.once(
            "encoding",
            f"{self.name} is read as {self._encoding}{example}. If that is wrong, give its --encoding.",
        )

    def _refuse_utf8_lines(self) -> None:
        """Stops at a line of UTF-8, as in joined files, which another encoding would garble with no error."""
        for number, line in enumerate(self.lines(), 1):
            with contextlib.suppress(UnicodeError):
                if not line.encode(str(self._encoding)).decode().isascii():
                    raise Failure(
                        f"Line {number} of {self.name} is UTF-8, but other lines are not. "
                        "Save the whole file in one encoding, or give its --encoding."
                    )


def _detect_encoding(name: str, file: IO[bytes]) -> str:
    """Returns the name of the file's encoding, or refuses the file."""
    sample = _sample(file)
    # Almost any bytes pass as unmarked UTF-16, but a file that really is has NULs.
    unmarked = UNMARKED if b"\0" in sample.rstrip(b"\0") else []
    # With no threshold, every encoding that decodes the sample is listed. The library's own threshold and
    # ranking both turn down some valid UTF-8, such as a short table with a euro sign.
    matches = charset_normalizer.from_bytes(
        sample,
        steps=1,
        chunk_size=len(sample),  # all of it is judged, since few of its characters tell encodings apart
        cp_isolation=ENCODINGS + unmarked,
        threshold=math.inf,
        preemptive_behaviour=False,
    )
    if any(match.encoding == "utf_8" and (not unmarked or match.chaos < MAX_CHAOS) for match in matches):
        return "utf-8"
    best = matches.best()
    if best is None or not (best.bom or best.chaos < MAX_CHAOS):
        raise Failure(f"{name} does not read as UTF-8, UTF-16, UTF-32, Windows-1252 or Mac Roman. {_ADVICE}")
    # The library takes each of these two for the other, and by the same margins as when it is right.
    readings = {each.encoding: str(each) for each in matches if each.chaos < MAX_CHAOS}
    windows, mac = readings.get("cp1252"), readings.get("mac_roman")
    if windows and mac and (str(best) == mac or (str(best) == windows and set(windows) & _MAC_VOWELS)):
        one, other = (_example(each.splitlines()) for each in (windows, mac))
        raise Failure(
            f"{name} may be in Windows-1252 or in Mac Roman. "
            f"Give --encoding cp1252 if it has {one}, or --encoding mac-roman for {other}."
        )
    return best.encoding.replace("_", "-").replace("cp", "windows-")


def _example(lines: Iterable[str]) -> str:
    """Quotes the first text that is not ASCII."""
    line = next((line for line in lines if not line.isascii()), "")
    start = next((index for index, character in enumerate(line) if not character.isascii()), 0)
    return line and quote(line[max(0, start - 15) : start + 35].strip())


def _sample(file: IO[bytes]) -> bytes:
    """Returns the file's first block that is not ASCII, however far in, or else its first block."""
    first = file.read(SAMPLE_BYTES)
    blocks = chain([first], iter(lambda: file.read(SAMPLE_BYTES), b""))
    sample = bytearray(next((block for block in blocks if not block.isascii()), b""))
    # Read on to bytes that end a character in every candidate, since half of one would rule its own out.
    while sample[-2:-1] >= b"\xc0" or sample[-1:] >= b"\x80":
        if not (more := file.read(4)):
            break
        sample += more
    return bytes(sample) or first


def _near(error: UnicodeError) -> str:
    if not isinstance(error, UnicodeDecodeError):
        return ""
    around = error.object[max(0, error.start - 24) : error.start + 24]
    return f" near {quote(around.decode(error.encoding, 'replace'))}"


@contextlib.contextmanager
def open_source(
    path: Path, encoding: str | None, output: Path | None, notes: Notes | None = None
) -> Iterator[Source]:
    """Opens a path, or standard input for `-`. A pipe is copied to disk, since it is read several times."""
    try:
        io.TextIOWrapper(io.BytesIO(), encoding or "utf-8")
    except LookupError:
        raise Failure(f"--encoding {quote(encoding)} is not known. Try a name such as cp1252.") from None
    piped = str(path) == "-"
    name = "standard input" if piped else str(path)
    status = None
    with contextlib.suppress(io.UnsupportedOperation):  # standard input may have no descriptor
        status = os.stat(sys.stdin.fileno() if piped else path)
    on_disk = status is not None and stat.S_ISREG(status.st_mode)
    with contextlib.suppress(OSError):  # an output that does not exist yet
        written = output.stat() if output else os.fstat(sys.stdout.fileno())
        if status and on_disk and os.path.samestat(status, written):
            raise Failure(f"The output would overwrite the input, {name}. Write to another place.")
    if on_disk and not piped and path.resolve().exists():  # a shell's here-document has no path
        yield Source(name, path.resolve(), encoding, notes or Notes())
        return
    with tempfile.NamedTemporaryFile(prefix="gpt2-serve-") as copy:
        with contextlib.nullcontext(sys.stdin.buffer) if piped else path.open("rb") as file:
            shutil.copyfileobj(file, copy)
        copy.flush()
        yield Source(name, Path(copy.name), encoding, notes or Notes())


class UnchangedFile:
    """Reads a file again and again, and stops if it is no longer the file that was first read."""

    def __init__(self, name: str, path: Path) -> None:
        self._name, self._path = name, path
        self._status: tuple[int, ...] | None = None
        self.digest = b""
        self._hash: Any = None
        self.open().close()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_hash": None}  # which cannot be pickled

    def digest_with(self, suffix: bytes) -> str:
        """Returns the SHA-256 of the file's bytes and these, without reading the file again."""
        longer = self._hash.copy()
        longer.update(suffix)
        return str(longer.hexdigest())

    def open(self) -> io.BufferedReader:
        """A file that was only touched since the last reading, or replaced by a copy, is still the same."""
        file: io.BufferedReader = io.BufferedReader(_Watched(self._path, self._changed), 1 << 16)
        found = os.fstat(file.fileno())
        status = found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
        if status != self._status:
            hashed = hashlib.file_digest(file, "sha256")
            if self.digest not in (b"", hashed.digest()):
                file.close()
                raise self._changed()
            self._status, self._hash, self.digest = status, hashed, hashed.digest()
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

"""Opens a file or standard input as lines of text that can be read many times."""

import contextlib
import io
import math
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import charset_normalizer

from gpt2_serve.cli.errors import Failure
from gpt2_serve.cli.terminal import Notes
from gpt2_serve.errors import quote

ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]  # these UTF-16 and UTF-32 need a byte-order mark
UNMARKED = ["utf_16_le", "utf_16_be"]
MAX_CHAOS = 0.45  # charset_normalizer's measure of how garbled a reading is
SAMPLE_BYTES = 4096

_ADVICE = "Give its --encoding, such as cp1252, cp1250, cp1251, mac-roman, shift-jis or utf-16-le."
_NOT_TEXT = {
    b"PK\x03\x04": "a workbook, a document or a zip archive",
    b"\xd0\xcf\x11\xe0": "an Office file",
    b"\x1f\x8b": "compressed with gzip",
    b"PAR1\x15": "a Parquet file",
    b"%PDF-": "a PDF",
    b"{\\rtf": "rich text",
}


class Source:
    """Decodes a seekable file, in the encoding given or else in the one detected."""

    def __init__(self, name: str, file: IO[bytes], encoding: str | None) -> None:
        self.name = name
        self.notes = Notes()
        self._descriptor = file.fileno()
        self._encoding = encoding or _detect_encoding(name, file)
        if not encoding and self._encoding == "windows-1252":
            self._refuse_utf8_lines()
        if not encoding and self._encoding != "utf-8":
            self._note_encoding()

    def lines(self) -> Iterator[str]:
        """Yields the lines from the start, with plain newlines. Only one pass may run at a time."""
        os.lseek(self._descriptor, 0, os.SEEK_SET)
        with open(self._descriptor, encoding=self._encoding, closefd=False) as file:
            try:
                for line in file:
                    yield line.lstrip("\ufeff")  # on any line, since files get joined
            except UnicodeError as error:
                raise Failure(f"{self.name} is not valid {self._encoding}{_near(error)}. {_ADVICE}") from None

    def _note_encoding(self) -> None:
        """Names the encoding and quotes the first text that depends on it, so that a wrong guess shows."""
        line = next((line for line in self.lines() if not line.isascii()), "")
        start = next((index for index, character in enumerate(line) if not character.isascii()), 0)
        example = f", as in {quote(line[max(0, start - 15) : start + 35].strip())}" if line else ""
        self.notes.once(
            "encoding",
            f"{self.name} is read as {self._encoding}{example}. If that is wrong, give its --encoding.",
        )

    def _refuse_utf8_lines(self) -> None:
        """Stops at a line of UTF-8, as in joined files, which Windows-1252 would garble with no error."""
        for number, line in enumerate(self.lines(), 1):
            with contextlib.suppress(UnicodeError):
                if not line.encode("cp1252").decode().isascii():
                    raise Failure(
                        f"Line {number} of {self.name} is UTF-8, but other lines are not. "
                        "Save the whole file in one encoding, or give its --encoding."
                    )


def _detect_encoding(name: str, file: IO[bytes]) -> str:
    """Returns the name of the file's encoding, or refuses the file."""
    start = os.pread(file.fileno(), 8, 0)
    for signature, kind in _NOT_TEXT.items():
        if start.startswith(signature):
            raise Failure(f"{name} is {kind}. Save it as CSV or as plain text.")
    sample = _sample(file)
    # Almost any bytes pass as unmarked UTF-16, but a file that really is has NULs.
    unmarked = UNMARKED if b"\0" in sample.rstrip(b"\0") else []
    # With no threshold, every encoding that decodes the sample is listed. The library's own threshold and
    # ranking both turn down some valid UTF-8, such as a short table with a euro sign.
    matches = charset_normalizer.from_bytes(
        sample, cp_isolation=ENCODINGS + unmarked, threshold=math.inf, preemptive_behaviour=False
    )
    if any(match.encoding == "utf_8" and (not unmarked or match.chaos < MAX_CHAOS) for match in matches):
        return "utf-8"
    best = matches.best()
    if best is None or not (best.bom or best.chaos < MAX_CHAOS):
        raise Failure(f"{name} does not read as UTF-8, UTF-16, UTF-32 or Windows-1252. {_ADVICE}")
    return best.encoding.replace("_", "-").replace("cp", "windows-")


def _sample(file: IO[bytes]) -> bytes:
    """Returns the file's first block that is not ASCII, however far in, or else its first block."""
    file.seek(0)
    blocks = iter(lambda: file.read(SAMPLE_BYTES), b"")
    sample = bytearray(next((block for block in blocks if not block.isascii()), b""))
    # Read on to bytes that end a character in every candidate, since half of one would rule its own out.
    while sample[-2:-1] >= b"\xc0" or sample[-1:] >= b"\x80":
        if not (more := file.read(4)):
            break
        sample += more
    return bytes(sample) or os.pread(file.fileno(), SAMPLE_BYTES, 0)


def _near(error: UnicodeError) -> str:
    if not isinstance(error, UnicodeDecodeError):
        return ""
    around = error.object[max(0, error.start - 24) : error.start + 24]
    return f" near {quote(around.decode(error.encoding, 'replace'))}"


@contextlib.contextmanager
def open_source(path: Path, encoding: str | None, output: Path | None) -> Iterator[Source]:
    """Opens a path, or standard input for `-`. A pipe is copied to disk, since it is read several times."""
    try:
        io.TextIOWrapper(io.BytesIO(), encoding or "utf-8")
    except LookupError:
        raise Failure(f"--encoding {quote(encoding)} is not known. Try a name such as cp1252.") from None
    piped = str(path) == "-"
    name = "standard input" if piped else str(path)
    with contextlib.ExitStack() as stack:
        file: IO[bytes] = sys.stdin.buffer if piped else stack.enter_context(path.open("rb"))
        _refuse_to_overwrite(name, file, output)
        if piped or not file.seekable():
            copy = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(file, copy)
            copy.flush()
            file = copy
        yield Source(name, file, encoding)


def _refuse_to_overwrite(name: str, file: IO[bytes], output: Path | None) -> None:
    with contextlib.suppress(OSError):  # an output that does not exist yet
        read = os.fstat(file.fileno())
        written = output.stat() if output else os.fstat(sys.stdout.fileno())
        if stat.S_ISREG(read.st_mode) and os.path.samestat(read, written):
            raise Failure(f"The output would overwrite the input, {name}. Write to another file.")

"""Writes a run's rows to one file, or to standard output.

Plain text grows as rows arrive, unless that would replace an earlier result. Otherwise the chunks wait in a
spool, and the file is made of them at the end.
"""

import contextlib
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from gpt2_serve.cli.compression import zstd
from gpt2_serve.cli.errors import Misuse
from gpt2_serve.cli.terminal import write
from gpt2_serve.corpus.writing.layout import Results, Tally, Writer, encoded

_LENGTH_BYTES = 8  # before each chunk in a spool


class Output:
    """An output that cannot be resumed, such as a pipe."""

    def __init__(self, writer: Writer, path: Path | None) -> None:
        self.tally = Tally()
        self.writer, self._path = writer, path
        self._spooled = writer.header is None or bool(path and path.is_file() and path.stat().st_size)
        self._file: IO[bytes] | None = None  # the output itself, or else the spool
        if not writer.is_text and path is None and sys.stdout.isatty():
            raise Misuse("This --format is not text. Give --output, or pipe it.")

    def write(self, results: Results) -> None:
        """Writes whole rows, which is what a run that is cut short then leaves."""
        length, checksum, tally = 0, 0, Tally.of(results)
        for data in encoded(self.writer, results, tally):
            if self.writer.header is None:
                data = zstd.compress(data, 1)
                data = len(data).to_bytes(_LENGTH_BYTES) + data
            elif not (self.tally.rows or length):
                data = self.writer.header + data
            self._append(data)
            length, checksum = length + len(data), zlib.crc32(data, checksum)
        self._count(tally, length, checksum)

    def finish(self) -> None:
        if self._spooled:
            with tempfile.TemporaryFile() as whole:  # since a pipe cannot seek
                self._assemble(whole, None)
                whole.seek(0)
                with (
                    self._path.open("wb") if self._path else contextlib.nullcontext(sys.stdout.buffer) as file
                ):
                    shutil.copyfileobj(whole, file)
                    file.flush()

    def store(self) -> str:
        """Returns a path for a SQLite database that lasts as long as the run can be resumed."""
        return ""  # for which SQLite makes a temporary file

    def kept(self, total: int) -> str:
        """Says what a run that is cut short has left."""
        if not self.tally.rows or self._spooled:
            return ""
        return f"The first {self.tally.rows:,} of {total:,} rows were written."

    def close(self) -> None:
        if self._file:
            with contextlib.suppress(OSError):  # all was flushed, so this could only repeat a write's error
                self._file.close()

    def _append(self, data: bytes) -> None:
        if self._path is None and not self._spooled:
            write(data.decode())
        else:
            # Only now, so that a run that never starts leaves an earlier result alone.
            self._file = self._file or self._open()
            self._file.write(data)
            self._file.flush()

    def _count(self, tally: Tally, length: int, checksum: int) -> None:
        self.tally.add(tally)

    def _open(self) -> IO[bytes]:
        if self._path and not self._spooled:
            return self._path.open("wb")
        return tempfile.TemporaryFile()

    def _assemble(self, whole: IO[bytes], scratch: Path | None) -> None:
        assert self._file
        self._file.seek(0)
        if self.writer.header is None:
            self.writer.assemble(_chunks(self._file), whole, scratch)
        else:
            shutil.copyfileobj(self._file, whole)


def _chunks(spool: IO[bytes]) -> Iterator[bytes]:
    while length := spool.read(_LENGTH_BYTES):
        yield zstd.decompress(spool.read(int.from_bytes(length)))

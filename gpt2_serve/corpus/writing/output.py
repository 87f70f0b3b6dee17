"""Writes a run's rows to one file, or to standard output.

Plain text grows as rows arrive, unless that would replace an earlier result. Otherwise the chunks wait in a
spool, and the file is made of them at the end.

So that `--resume` can go on after a kill at any moment, a folder beside the output holds its journal and its
spool until the run ends. Each entry of the journal has a write's length and checksum, and the run goes on
after the last write that is really there.
"""

import contextlib
import json
import os
import shutil
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import astuple
from pathlib import Path
from typing import IO, Any

from gpt2_serve.corpus.files import zstd
from gpt2_serve.corpus.journal import (
    PARTIAL,
    Journal,
    Run,
    cannot_resume,
    check_model,
    half_finished,
    partial_folder,
    read_receipt,
    receipt_path,
    stamp,
)
from gpt2_serve.corpus.notices import Misuse, tell, write
from gpt2_serve.corpus.rows import Results, Tally
from gpt2_serve.corpus.writing.writer import Writer, encoded

_LENGTH_BYTES = 8  # before each chunk in a spool
_JOURNAL, _SPOOL, _WHOLE, _STORE, _SCRATCH = "journal", "rows", "whole", "scores", "scratch"
_READ_BYTES = 1 << 20


class OutputFile:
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


def can_resume(path: Path) -> bool:
    """Returns whether the output is a plain file, in a folder where its journal can go."""
    real = path.resolve()
    if str(path).startswith(("/dev/std", "/dev/fd/", "/proc/")) or (path.exists() and not path.is_file()):
        return False
    return len(os.fsencode(real.name + PARTIAL)) < 256 and os.access(real.parent, os.W_OK)


class ResumableFile(OutputFile):
    """An output that keeps a journal. `model` returns the fingerprint of the model that answers."""

    def __init__(self, writer: Writer, path: Path, run: Run, model: Callable[[], str]) -> None:
        super().__init__(writer, path)
        self._name, self._real, self._run, self._model = path, path.resolve(), run, model
        self._folder = partial_folder(path)
        self._kept = self._folder / f"kept-{self._real.name}"  # the finished rows, if the run cannot go on
        self._journal = Journal(self._folder / _JOURNAL, path)
        self._receipt = receipt_path(path)
        self._record: dict[str, Any] | None = None  # once this run has a journal

    @property
    def _rows(self) -> Path:
        return self._folder / _SPOOL if self._spooled else self._real

    def begin(self, resume: bool, overwrite: bool) -> None:
        """Finds what an earlier run has left, and changes nothing unless it is to be resumed."""
        begun = self._journal.path.exists()
        recorded = self._journal.open() if begun else None
        if recorded and not resume:
            if not overwrite:
                raise half_finished(self._name)
        elif recorded:
            self._run.check(recorded, self._name)
            self._spooled = self.writer.header is None or bool(recorded.get("spooled"))
            check_model(recorded["model"], self._model(), self._name, self._finished_rows)
            self._go_on()
            self._record = recorded
            tell(f"note: Going on after the first {self.tally.rows:,} rows.")
        elif resume and not begun and self._real.exists() and self._real.stat().st_size:
            receipt = self._read_receipt()
            self._run.check(receipt["run"], self._name)
            check_model(receipt["run"]["model"], self._model(), self._name, lambda: self._name)
            self.tally = Tally(*receipt["tally"])
            tell(f"note: {self._name} is already finished.")

    def finish(self) -> None:
        if self._record:
            if self._spooled:
                (self._folder / _SCRATCH).mkdir(exist_ok=True)  # here, what a kill leaves is found again
                with (self._folder / _WHOLE).open("wb") as whole:
                    self._assemble(whole, self._folder / _SCRATCH)
                    whole.flush()
                    os.fsync(whole.fileno())  # before the spool goes
                with contextlib.suppress(OSError):
                    shutil.copymode(self._real, whole.name)
                shutil.move(whole.name, self._real)  # which copies onto a file that is itself a mount
            super().close()  # after which the time of the last change is settled
            self._write_receipt()
        for name in (_JOURNAL, _SPOOL, _WHOLE, _STORE, f"{_STORE}-journal", self._kept.name):
            (self._folder / name).unlink(missing_ok=True)
        shutil.rmtree(self._folder / _SCRATCH, ignore_errors=True)
        self._journal.close()
        with contextlib.suppress(OSError):
            self._folder.rmdir()

    def store(self) -> str:
        self._file = self._file or self._open()
        return str(self._folder / _STORE)

    def kept(self, total: int) -> str:
        if not self._record:
            return ""
        where = f"{self._name}{PARTIAL}" + (f"/{_SPOOL}" if self.writer.header is not None else "")
        spooled = f"{self.tally.rows:,} of {total:,} rows are kept in {where}."
        return f"{super().kept(total) or spooled} --resume goes on from there."

    def close(self) -> None:
        super().close()
        self._journal.close()

    def _finished_rows(self) -> Path | None:
        """Returns a file with the rows so far, if it can: a copy, unless the output is just those rows."""
        try:
            size = self._count_intact_rows()
            if not self.tally.rows:
                return None
            if self.writer.header is None:  # no other program reads a spool
                self._file = self._rows.open("a+b")
                self._file.truncate(size)
                with self._kept.open("wb") as file:
                    self._assemble(file, None)
            elif size == self._rows.stat().st_size:
                return self._rows if self._spooled else self._name
            else:
                os.truncate(shutil.copyfile(self._rows, self._kept), size)
        except OSError:
            return None
        return self._kept

    def _go_on(self) -> None:
        self._file = self._rows.open("a+b")
        self._file.truncate(self._count_intact_rows())

    def _count_intact_rows(self) -> int:
        """Tallies the rows that are still as the journal recorded them, and returns their bytes."""
        with self._rows.open("rb") as file, contextlib.closing(self._journal.entries()) as entries:
            size, kept = file.seek(0, os.SEEK_END), file.seek(0)
            for length, checksum, tally in entries:
                if kept + length > size or _checksum(file, length) != checksum:
                    tell(f"note: {self._name} was cut or changed after row {self.tally.rows:,}.")
                    break
                kept += length
                self.tally.add(tally)
        return kept

    def _open(self) -> IO[bytes]:
        record = self._run.record(self._model()) | {"spooled": self._spooled}
        self._folder.mkdir(exist_ok=True)
        self._journal.open()
        for name in (_STORE, f"{_STORE}-journal", self._kept.name):
            (self._folder / name).unlink(missing_ok=True)
        self._journal.start(record)
        self._record = record
        return self._rows.open("w+b")

    def _count(self, tally: Tally, length: int, checksum: int) -> None:
        if self.tally.first_error:
            tally.first_error = ""
        super()._count(tally, length, checksum)
        self._journal.append([length, checksum, *astuple(tally)])

    def _write_receipt(self) -> None:
        receipt = {"run": self._record, "tally": astuple(self.tally), "file": stamp(self._real)}
        with contextlib.suppress(OSError):
            self._receipt.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._receipt.write_text(json.dumps(receipt))

    def _read_receipt(self) -> Any:
        if not (receipt := read_receipt(self._real)):
            raise cannot_resume(self._name, "there is no record of a run that left it half finished")
        if receipt["file"] != stamp(self._real):
            raise cannot_resume(self._name, "it was finished, and has changed since")
        return receipt


def _checksum(file: IO[bytes], length: int) -> int:
    checksum = 0
    for left in range(length, 0, -_READ_BYTES):
        checksum = zlib.crc32(file.read(min(left, _READ_BYTES)), checksum)
    return checksum

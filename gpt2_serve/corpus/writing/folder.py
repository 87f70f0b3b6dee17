"""Writes the shards of a run on Ray to a folder, a file each, in whatever order they finish.

If the folder holds a finished run, the new one goes to a folder inside it, and takes its place at the end.
"""

import io
import os
import re
import shutil
from dataclasses import astuple
from pathlib import Path
from typing import NamedTuple

from gpt2_serve.corpus.files import zstd
from gpt2_serve.corpus.journal import (
    PARTIAL,
    SHARD_JOURNAL,
    SUCCESS,
    Journal,
    Run,
    check_model,
    half_finished,
)
from gpt2_serve.corpus.notices import Failure, tell
from gpt2_serve.corpus.rows import Tally

_UNFINISHED, _NEXT = "_unfinished", f"_next{PARTIAL}"
_SHARD = re.compile(r"part-\d{12}\.[a-z0-9.]+")


class Written(NamedTuple):
    """A finished shard."""

    start: int  # the index of its first row in the input
    content: bytes  # compressed with zstd, since a text may be repeated for each of its tokens
    tally: Tally
    model: str


class OutputFolder:
    def __init__(self, path: Path, ending: str, run: Run) -> None:
        self.path, self._ending, self._run = path, ending, run
        self.finished: dict[int, Tally] = {}  # by each shard's start
        self.num_rows = 0
        self._folder = path  # where this run's shards go
        self._journal = self._lock = Journal(path / SHARD_JOURNAL, path)
        self._model: str | None = None  # once this run has a journal
        self._checked = False

    def begin(self, resume: bool, overwrite: bool) -> None:
        """Finds what an earlier run has left, and discards nothing."""
        if not self._journal.path.exists():
            if self.path.is_dir() and any(not each.name.startswith(".") for each in self.path.iterdir()):
                raise Failure(
                    f"{self.path} holds files that no run on --ray wrote. Give a new or empty folder."
                )
            return
        recorded, finished = self._journal.open(), (self.path / SUCCESS).exists()
        if (self.path / _NEXT / SHARD_JOURNAL).exists() or (finished and not resume):
            self._folder = self.path / _NEXT
            self._journal = Journal(self._folder / SHARD_JOURNAL, self.path)
            recorded = self._journal.open() if self._journal.path.exists() else None
        elif not finished:
            self._move_shards_up()  # if a kill stopped that
        if recorded and resume:
            self._run.check(recorded, self.path)
            self._model = recorded["model"]
            for start, size, tally in self._journal.entries():
                if (file := self._file(start)).exists() and file.stat().st_size == size:
                    self.finished[start] = tally
            self.num_rows = sum(tally.rows for tally in self.finished.values())
            tell(f"note: Going on with {self.num_rows:,} rows already done.")
        elif recorded and not overwrite:
            raise half_finished(self.path)

    def add(self, shard: Written) -> None:
        if self._model is None:
            self._start(shard.model)
        elif not self._checked:
            check_model(self._model, shard.model, self.path, lambda: self._folder)
        elif shard.model != self._model:
            raise Failure(
                f"Two workers have different models, with the fingerprints {self._model} and {shard.model}. "
                "Give every node the same files and the same release."
            )
        self._checked = True
        if shard.tally.rows:
            (self._folder / SUCCESS).unlink(missing_ok=True)
            with (
                (self._folder / _UNFINISHED).open("wb") as file,
                zstd.open(io.BytesIO(shard.content)) as content,
            ):
                shutil.copyfileobj(content, file)
                size = file.tell()
                file.flush()
                os.fsync(file.fileno())
            self._journal.append([shard.start, size, *astuple(shard.tally)])
            os.replace(file.name, self._file(shard.start))
            self.finished[shard.start] = shard.tally
            self.num_rows += shard.tally.rows

    def finish(self) -> Tally:
        if self._folder != self.path:
            _clear(self.path)
            os.replace(self._journal.path, self._lock.path)
            self._move_shards_up()
        (self.path / SUCCESS).touch()
        total = Tally()
        for start in sorted(self.finished):
            total.add(self.finished[start])
        return total

    def kept(self, total: int) -> str:
        if not (self._checked and self.num_rows):
            return ""
        return f"{self.num_rows:,} of {total:,} rows were written. --resume does the rest."

    def close(self) -> None:
        self._journal.close()
        self._lock.close()

    def _start(self, model: str) -> None:
        """Only now, so that a run that never starts leaves an earlier result alone."""
        self._folder.mkdir(parents=True, exist_ok=True)
        self._journal.open()
        _clear(self._folder)
        self._journal.start(self._run.record(model))
        self._model = model

    def _move_shards_up(self) -> None:
        for file in _shards(self.path / _NEXT):
            os.replace(file, self.path / file.name)
        shutil.rmtree(self.path / _NEXT, ignore_errors=True)

    def _file(self, start: int) -> Path:
        return self._folder / f"part-{start:012d}{self._ending}"


def _shards(folder: Path) -> list[Path]:
    return [file for file in folder.glob("part-*") if _SHARD.fullmatch(file.name)]


def _clear(folder: Path) -> None:
    for file in (folder / SUCCESS, *_shards(folder)):
        file.unlink(missing_ok=True)

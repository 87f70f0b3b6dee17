"""Records what a run is and how far it has come, so that `--resume` can go on with it.

A journal is JSON Lines: the run, and then an entry for each piece of output. It is only ever appended to,
so a kill can spoil no more than its last line. A finished run leaves a receipt in the user's cache. By these
records, and by its columns, the readers also tell a run's output from input.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import re
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import IO, Any

from gpt2_serve.corpus.notices import Failure
from gpt2_serve.corpus.rows import Tally
from gpt2_serve.machine.home import cache_folder

VERSION = 1
_HOW_TO_START_AGAIN = "To start again, give --overwrite in place of --resume."


PARTIAL = ".partial"  # ends the name of the folder that a half-finished output has beside it
SHARD_JOURNAL, SUCCESS = "_journal", "_SUCCESS"  # readers of datasets pass over a leading underscore

# Each command's results have one of these fields, and then `error`.
_RESULT = re.compile(r"(finish_reason|perplexity|surprisal_bits|embedding)(_\d+)?")
_ERROR = re.compile(r"error(_\d+)?")


@dataclass(frozen=True)
class Run:
    """What decides a run's rows, but for the model, which is known only once it has answered."""

    inputs: list[list[str]]  # each file's name and digest
    options: dict[str, Any]

    def record(self, model: str) -> dict[str, Any]:
        return {"version": VERSION, "inputs": self.inputs, "options": self.options, "model": model}

    def check(self, recorded: Any, output: Path) -> None:
        """Refuses to go on with another run's output."""
        if difference := self._difference(recorded):
            raise cannot_resume(output, difference)

    def _difference(self, recorded: Any) -> str | None:
        if isinstance(recorded, dict) and recorded.get("version") != VERSION:
            return "another release of gpt2-serve began it"
        if not _is_record(recorded):
            return "the record of its run is damaged"
        ours, theirs = json.loads(json.dumps(self.options)), recorded["options"]
        for name in {**ours, **theirs}:
            if ours.get(name) != theirs.get(name):
                before, after = (
                    json.dumps(each[name])[:80] if name in each else "not given" for each in (theirs, ours)
                )
                return f"the options differ: {name} was {before}, and is now {after}"
        for now, was in zip_longest(self.inputs, recorded["inputs"], fillvalue=["", ""]):
            if now[1] != was[1]:
                if now[0] == was[0]:
                    return f"the input differs: {now[0]} has changed"
                return (
                    f"the input differs: it had {was[0] or 'no more'} where it now has {now[0] or 'no more'}"
                )
        return None


def _is_record(value: Any) -> bool:
    match value:
        case {"inputs": list(inputs), "options": dict(), "model": _}:
            return all(isinstance(each, list) and len(each) == 2 for each in inputs)
    return False


def check_model(recorded: str, model: str, output: Path, finished: Callable[[], Path | None]) -> None:
    """Refuses to go on with another model. `finished` then says where the rows so far can be read."""
    if model != recorded:
        kept = f". Its finished rows are in {path}, until it is started again" if (path := finished()) else ""
        raise cannot_resume(
            output,
            f"the model differs: its fingerprint was {recorded}, and is now {model}. That covers the "
            f"weights, the tokenizer, the model's defaults, the precision, the device and the release{kept}",
        )


def cannot_resume(output: Path, reason: str) -> Failure:
    return Failure(f"--resume cannot go on with {output}, since {reason}. {_HOW_TO_START_AGAIN}")


def half_finished(output: Path) -> Failure:
    return Failure(
        f"{output} is half finished. Give that run --resume to go on with it, or --overwrite to discard it."
    )


class Journal:
    """Holds a lock from `open` to `close`, so that two runs never write one output."""

    def __init__(self, path: Path, output: Path) -> None:
        self.path, self._output = path, output
        self._file: IO[bytes] | None = None

    def open(self) -> Any:
        """Makes the file if need be. Returns the run that it records, if any."""
        if self._file is None:
            self._file = self.path.open("a+b")
            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise Failure(f"Another run is writing {self._output}. Wait for it, or stop it.") from None
            except OSError:  # a file system with no locks
                pass
        return next((value for value, _ in self._lines()), None)

    def entries(self) -> Generator[tuple[int, int, Tally], None, None]:
        """Yields the entries. Then it truncates the file at the first that is damaged or not taken.

        An entry is two numbers that describe a piece of output, and its tally.
        """
        assert self._file
        lines = self._lines()
        _, kept = next(lines)
        try:
            for value, end in lines:
                match value:
                    case [first, second, *tally] if _are_counts(first, second) and _is_tally(tally):
                        yield first, second, Tally(*tally)
                    case _:
                        break
                kept = end
        finally:
            self._file.truncate(kept)

    def start(self, record: dict[str, Any]) -> None:
        self.open()
        assert self._file
        self._file.truncate(0)
        self.append(record)

    def append(self, entry: Any) -> None:
        assert self._file
        self._file.write(json.dumps(entry).encode() + b"\n")
        self._file.flush()

    def close(self) -> None:
        if self._file:
            with contextlib.suppress(OSError):  # all was flushed, so this could only repeat a write's error
                self._file.close()

    def _lines(self) -> Iterator[tuple[Any, int]]:
        """Yields each whole line's value, and where the line ends."""
        end = 0
        with self.path.open("rb") as file, contextlib.suppress(ValueError, RecursionError):
            for line in file:
                end += len(line)
                if line.endswith(b"\n"):
                    yield json.loads(line), end


def count_result_sets(columns: Iterable[str]) -> int:
    """Returns how many runs have added their results to a table with these columns."""
    runs, has_result = 0, False
    for column in columns:
        has_result |= bool(_RESULT.fullmatch(column))
        if has_result and _ERROR.fullmatch(column):
            runs, has_result = runs + 1, False
    return runs


def partial_folder(output: Path) -> Path:
    return Path(f"{output.resolve()}{PARTIAL}")


def receipt_path(output: Path) -> Path:
    """A finished run leaves nothing beside its output. Its record is here, so that --resume can say so."""
    return cache_folder() / "finished" / hashlib.sha256(os.fsencode(output.resolve())).hexdigest()[:32]


def read_receipt(output: Path) -> Any:
    """Returns None if there is none, or it is damaged."""
    with contextlib.suppress(OSError, ValueError, RecursionError):
        match receipt := json.loads(receipt_path(output).read_bytes()):
            case {"run": _, "file": _, "tally": list(tally)} if _is_tally(tally):
                return receipt
    return None


def _is_tally(values: list[Any]) -> bool:
    """The last count, of guarded cells, may be left out."""
    return len(values) in (3, 4) and isinstance(values[2], str) and _are_counts(*values[:2], *values[3:])


def _are_counts(*values: Any) -> bool:
    return all(type(value) is int and 0 <= value < 1 << 63 for value in values)


def stamp(output: Path) -> list[int]:
    status = output.stat()
    return [status.st_size, status.st_mtime_ns]


def unfinished_output(path: Path) -> Path | None:
    """Returns the half-finished output that this file is, or is a shard of."""
    if (path.parent / SHARD_JOURNAL).exists() and not (path.parent / SUCCESS).exists():
        return path.parent
    return path if os.path.isdir(partial_folder(path)) else None


def was_written_as(path: Path, output: Path) -> bool:
    """Returns whether an earlier run with this `--output` wrote the file."""
    if path.parent.resolve() == output.resolve():
        return (output / SHARD_JOURNAL).exists()
    if path.resolve() != output.resolve():
        return False
    receipt = read_receipt(path)
    return bool(unfinished_output(path) or (receipt and receipt["file"] == stamp(path)))

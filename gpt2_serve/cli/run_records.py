"""Where a run keeps its records, and the other signs by which readers tell a run's output from input."""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from gpt2_serve.models.model_files import cache_folder

PARTIAL = ".partial"  # ends the name of the folder that a half-finished output has beside it
SHARD_JOURNAL, SUCCESS = "_journal", "_SUCCESS"  # readers of datasets pass over a leading underscore

# Each command's results have one of these fields, and then `error`.
_RESULT = re.compile(r"(finish_reason|perplexity|surprisal_bits|embedding)(_\d+)?")
_ERROR = re.compile(r"error(_\d+)?")


def runs_behind(columns: Iterable[str]) -> int:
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
    """A finished run leaves nothing beside its output. Its record is kept here, for a --resume too many."""
    return cache_folder() / "finished" / hashlib.sha256(os.fsencode(output.resolve())).hexdigest()[:32]


def read_receipt(output: Path) -> Any:
    """Returns None if there is none, or it is damaged."""
    with contextlib.suppress(OSError, ValueError, RecursionError):
        match receipt := json.loads(receipt_path(output).read_bytes()):
            case {"run": _, "file": _, "tally": list(tally)} if is_tally(tally):
                return receipt
    return None


def is_tally(values: list[Any]) -> bool:
    """The last count, of guarded cells, may be left out."""
    return len(values) in (3, 4) and isinstance(values[2], str) and are_counts(*values[:2], *values[3:])


def are_counts(*values: Any) -> bool:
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

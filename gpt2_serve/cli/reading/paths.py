"""Finds the files that `--file` names: by path, in a folder, or by a glob."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from gpt2_serve.cli.compression import endings
from gpt2_serve.cli.errors import Failure
from gpt2_serve.cli.options import FORMAT_BY_ENDING
from gpt2_serve.cli.terminal import Notes

PARTIAL = ".partial"  # ends the name of the folder that a half-finished output has beside it
_NOT_DATA = (".", "_", "~$")  # hidden files, markers such as _SUCCESS, and Excel's lock files


class Found(NamedTuple):
    path: Path
    constants: dict[str, str]  # columns that the path gives to every row


def find_files(patterns: Sequence[Path], file_column: str | None, notes: Notes) -> list[Found]:
    """Returns the files in the order of the patterns, and each pattern's by name. None comes twice."""
    found: dict[str, Found] = {}
    for pattern in patterns:
        for path, constants in _expand(pattern, notes):
            if file_column:
                constants = {file_column: str(path)} | constants
            real = os.path.realpath(path)
            if real in found:
                notes.once("twice", f"{path} is named twice, and is read once.")
            found.setdefault(real, Found(path, constants))
    return list(found.values())


def _expand(pattern: Path, notes: Notes) -> Iterator[Found]:
    name = str(pattern)
    if re.match(r"(s3|gs|gcs|abfs|hdfs|hf|https?):/", name):
        raise Failure("--file reads files on this machine, and no URL. Copy or mount them first.")
    if name == "-" or os.path.lexists(name) or not re.search(r"[*?[]", name):
        matches = [name]
    elif not (matches := sorted(glob.glob(os.path.expanduser(name), recursive=True), key=_natural)):
        raise Failure(f"No file matches {name}.")
    for path in map(Path, matches):
        if str(path) == name:
            yield from _in_folder(path, notes) if name != "-" and path.is_dir() else [Found(path, {})]
        elif not any(part.endswith(PARTIAL) for part in path.parts) and not path.name.startswith("~$"):
            if not path.is_dir():
                yield Found(path, {})
            elif not name.endswith("**"):  # which matches a folder's files too
                yield from _in_folder(path, notes)


def _in_folder(folder: Path, notes: Notes) -> Iterator[Found]:
    paths = sorted(_walk(folder, set()), key=lambda path: _natural(str(path)))
    known = [path for path in paths if _is_known(path.name)]
    if not known:
        raise Failure(
            f"{folder} has no file whose name ends in {', '.join(FORMAT_BY_ENDING)}. "
            f"A glob, such as '{folder}/*', takes files of any name."
        )
    if others := [path for path in paths if not _is_known(path.name)]:
        more = f" and {len(others) - 1:,} more" if len(others) > 1 else ""
        notes.once(f"skipped {folder}", f"Skipping {others[0]}{more}, of no known format. A glob takes any.")
    for path in known:
        # A partitioned Parquet dataset keeps some of its columns in the names of folders, as in lang=en.
        parts = path.relative_to(folder).parts[:-1] if endings(path.name)[0] == ".parquet" else ()
        pairs = (part.partition("=") for part in parts)
        yield Found(path, {unquote(key): unquote(value) for key, equals, value in pairs if key and equals})


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Follows links, as a download cache has them, but to no folder twice."""
    seen.add(folder.resolve())
    for path in sorted(folder.iterdir()):
        if path.name.startswith(_NOT_DATA) or path.name.endswith(PARTIAL):
            continue
        if not path.is_dir():
            yield path
        elif path.resolve() not in seen:
            yield from _walk(path, seen)


def _is_known(name: str) -> bool:
    form, compression = endings(name)
    return form in FORMAT_BY_ENDING or bool(compression and not form)


def _natural(name: str) -> tuple[list[str | int], str]:
    """Sorts part-2 before part-10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", name))], name

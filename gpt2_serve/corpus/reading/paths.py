"""Finds the files that `--file` names: by path, in a folder, or by a glob.

A folder that the `datasets` library saved, or that was published for it, gives the files that it would load.
"""

import glob
import json
import os
import re
from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import yaml

from gpt2_serve.corpus.files import FORMAT_BY_ENDING, InputFormat, endings
from gpt2_serve.corpus.journal import PARTIAL, SHARD_JOURNAL, SUCCESS, unfinished_output, was_written_as
from gpt2_serve.corpus.notices import Failure, Notes
from gpt2_serve.corpus.rows import listing

_NOT_DATA = (".", "_", "~$")  # hidden files, markers such as _SUCCESS, and Excel's lock files
_ABOUT_THE_DATA = re.compile(
    r"(?i)(readme|licen[cs]e|copying|notice|citation|changelog)(\.(txt|md|rst|cff))?"
)
_WILDCARD = re.compile(r"[*?[]")
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_METADATA = (
    "dataset_info.json",
    "dataset_infos.json",
    "dataset_dict.json",
    "dataset-metadata.json",
    "datapackage.json",
)
_DIGITS = "[0-9]" * 5
_FRONT_MATTER = re.compile(r"\s*---\s*\n(.*?)\n---", re.DOTALL)


class InputPath(NamedTuple):
    path: Path
    constants: dict[str, str | None]  # columns that the path gives to every row
    pattern: str | None = None  # the folder or glob, if it was not named itself


def find_files(
    patterns: Sequence[Path], file_column: str | None, output: Path | None, notes: Notes
) -> list[InputPath]:
    """Returns the files in the order of the patterns, and each pattern's by name. None comes twice."""
    found: dict[str, InputPath] = {}
    for pattern in patterns:
        for path, constants, among in _expand(pattern, output, notes):
            if file_column:
                constants = {file_column: str(path), **constants}
            real = os.path.realpath(path)
            if real in found:
                notes.once("twice", f"{path} is named twice, and is read once.")
            found.setdefault(real, InputPath(path, constants, among))
    return list(found.values())


def _expand(pattern: Path, output: Path | None, notes: Notes) -> list[InputPath]:
    name = str(pattern)
    if re.match(r"(s3|gs|gcs|abfs|hdfs|hf|https?):/", name):
        raise Failure("--file reads files on this machine, and no URL. Copy or mount them first.")
    if name != "-" and pattern.is_dir():
        root, paths = pattern, _in_folder(pattern, notes)
    elif os.path.lexists(name) or not _WILDCARD.search(name):
        return [InputPath(pattern, {})]
    else:
        name = os.path.expanduser(name)
        root = Path(*takewhile(lambda part: not _WILDCARD.search(part), Path(name).parts))
        paths = list(_matches(name, notes))
    paths = [path for path in paths if not (output and was_written_as(path, output))]
    if not paths:
        raise Failure(f"No file matches {name}.")
    if unfinished := next(filter(None, map(unfinished_output, paths)), None):
        raise Failure(
            f"{unfinished} is the half-finished output of another run. Finish it with --resume, or remove it."
        )
    _refuse_two_forms(paths)
    return [InputPath(path, _partitions(path.relative_to(root)), name) for path in paths]


def _matches(pattern: str, notes: Notes) -> Iterator[Path]:
    for path in map(Path, sorted(glob.glob(pattern, recursive=True), key=_natural)):
        if any(part.endswith(PARTIAL) for part in path.parts) or path.name.startswith("~$"):
            continue
        if path.name in (SHARD_JOURNAL, SUCCESS) or _is_metadata(path) or _is_left_over(path):
            continue
        if pattern.endswith("*") and _ABOUT_THE_DATA.fullmatch(path.name):
            notes.once(
                f"skipped {path}", f"Skipping {path}, not named as data. A --file of its own reads it."
            )
        elif not path.is_dir():
            yield path
        elif not pattern.endswith("**"):  # which matches a folder's files too
            yield from _in_folder(path, notes)


def _in_folder(folder: Path, notes: Notes) -> list[Path]:
    paths = sorted(_walk(folder, set()), key=lambda path: _natural(str(path)))
    known = [path for path in paths if _is_data(path.name)]
    if not known:
        raise Failure(
            f"{folder} has no file whose name ends in {', '.join(FORMAT_BY_ENDING)}. "
            f"A glob, such as '{folder}/*', takes files of any name."
        )
    # Any notes or checksums would pass as lines of text.
    by_format = {FORMAT_BY_ENDING.get(endings(path.name)[0]): path for path in reversed(known)}
    text = by_format.pop(InputFormat.text, None)
    if text and (table := next((path for form, path in by_format.items() if form), None)):
        raise Failure(
            f"{folder} has both {table.name} and {text.name}, which may not be data. Give --file a glob of "
            f"the files to read, such as '{folder}/**/*{''.join(endings(table.name))}'."
        )
    if others := [path for path in paths if not _is_data(path.name)]:
        more = f" and {len(others) - 1:,} more" if len(others) > 1 else ""
        notes.once(f"skipped {folder}", f"Skipping {others[0]}{more}, not named as data. A glob takes any.")
    return known


def _refuse_two_forms(paths: list[Path]) -> None:
    """a.jsonl beside a.jsonl.gz or a.parquet is most likely the same rows."""
    stems: dict[Path, Path] = {}
    for path in paths:
        form, compression = endings(path.name)
        stem = path.with_suffix("") if compression else path
        stem = stem.with_suffix("") if form in FORMAT_BY_ENDING else stem
        if (other := stems.setdefault(stem, path)) != path:
            raise may_be_copies(other, path)


def may_be_copies(first: Path | str, second: Path | str) -> Failure:
    return Failure(
        f"{first} and {second} may hold the same rows. Give --file a glob that takes one of them, "
        "or to read both, give each a --file of its own."
    )


def _partitions(path: Path) -> dict[str, str | None]:
    """A partitioned Parquet dataset keeps some of its columns in the names of folders, as in lang=en."""
    pairs = (part.partition("=") for part in path.parts[:-1] if endings(path.name)[0] == ".parquet")
    return {
        unquote(key): None if value == _NULL_PARTITION else unquote(value)
        for key, equals, value in pairs
        if key and equals
    }


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Follows links, as a download cache has them, but to no folder twice."""
    seen.add(folder.resolve())
    for path in _declared_files(folder) or sorted(folder.iterdir()):
        if path.name.startswith(_NOT_DATA) or path.name.endswith(PARTIAL) or _is_metadata(path):
            continue
        if not path.is_dir():
            yield path
        elif path.resolve() not in seen:
            yield from _walk(path, seen)


def _is_data(name: str) -> bool:
    form, compression = endings(name)
    return not _ABOUT_THE_DATA.fullmatch(name) and (
        form in FORMAT_BY_ENDING or bool(compression and not form)
    )


def _natural(name: str) -> tuple[list[str | int], str]:
    """Sorts part-2 before part-10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", name))], name


def _is_metadata(path: Path) -> bool:
    """`map` and `filter` leave their own copies of the rows beside a dataset's, as cache files."""
    if path.name == "state.json" or re.fullmatch(r"cache-\w+\.arrow", path.name):
        return (path.parent / "dataset_info.json").exists()
    return path.name in _METADATA


def _is_left_over(path: Path) -> bool:
    """A second save leaves those of the first one's shards and splits that it has no name for."""
    if path.suffix == ".arrow" and _is_metadata(record := path.with_name("state.json")):
        return path not in (_declared_files(record.parent) or ()) or _is_left_over(record.parent)
    is_split = (path / "state.json").is_file() and (path.parent / "dataset_dict.json").is_file()
    return is_split and path not in (_declared_files(path.parent) or ())


def _declared_files(folder: Path) -> list[Path] | None:
    """Returns the files or the splits that the folder says are its rows, if it says so."""
    record = folder / "state.json"
    try:
        if record.exists() and _is_metadata(record):
            return [folder / each["filename"] for each in json.loads(record.read_bytes())["_data_files"]]
        if (record := folder / "dataset_dict.json").exists():
            return sorted(folder / name for name in json.loads(record.read_bytes())["splits"])
        record = folder / "README.md"
        found = record.is_file() and _FRONT_MATTER.match(record.read_text("utf-8-sig", "replace"))
        if found and re.search(r"(?ms)^configs:.*data_(files|dir)", found[1]):
            return _of_the_default_config(folder, yaml.safe_load(found[1])["configs"])
    except (LookupError, TypeError, ValueError, AttributeError, yaml.YAMLError):
        raise Failure(
            f"{record} does not say which files hold the rows. Give --file a glob of them."
        ) from None
    # With no configuration, the library takes files of this form and no others.
    return sorted(folder.glob(f"data/*-{_DIGITS}-of-{_DIGITS}*.*")) if found else None


def _of_the_default_config(folder: Path, configs: list[dict[str, Any]]) -> list[Path]:
    """Configurations often share rows, so `load_dataset` too takes only one."""
    default = [each for each in configs if each.get("default") or each["config_name"] == "default"] or configs
    if len(default) > 1:
        names = [str(each["config_name"]) for each in default]
        raise Failure(
            f"{folder} has several configurations: {listing(names)}. "
            "Give --file the folder of one, or a glob of its files."
        )
    base = folder / default[0].get("data_dir", "")
    patterns = _patterns(default[0].get("data_files", "**"))
    # As in the library, a wildcard matches nothing hidden.
    matched = [[base / name for name in glob.glob(each, root_dir=base, recursive=True)] for each in patterns]
    if missing := [pattern for pattern, paths in zip(patterns, matched, strict=True) if not paths]:
        raise Failure(
            f"{folder / 'README.md'} lists {listing(missing)}, which no file matches. "
            "Fetch the rest of the dataset, or give --file a glob of what is there."
        )
    return [path for paths in matched for path in paths if path.is_file()]


def _patterns(data_files: Any) -> list[str]:
    """The files are a pattern, a split with its `path`, or a list of either."""
    if isinstance(data_files, str):
        return [data_files]
    if isinstance(data_files, dict):
        return _patterns(data_files["path"])
    return [pattern for each in data_files for pattern in _patterns(each)]

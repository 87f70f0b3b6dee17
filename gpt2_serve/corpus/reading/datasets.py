"""Finds the files of rows in a folder that the `datasets` library saved, or that was published for it."""

import glob
import json
import re
from pathlib import Path
from typing import Any

import yaml

from gpt2_serve.cli.errors import Failure
from gpt2_serve.corpus.reading.rows import listing

_METADATA = (
    "dataset_info.json",
    "dataset_infos.json",
    "dataset_dict.json",
    "dataset-metadata.json",
    "datapackage.json",
)
_DIGITS = "[0-9]" * 5
_FRONT_MATTER = re.compile(r"\s*---\s*\n(.*?)\n---", re.DOTALL)


def is_metadata(path: Path) -> bool:
    """`map` and `filter` leave their own copies of the rows beside a dataset's, as cache files."""
    if path.name == "state.json" or re.fullmatch(r"cache-\w+\.arrow", path.name):
        return (path.parent / "dataset_info.json").exists()
    return path.name in _METADATA


def is_left_over(path: Path) -> bool:
    """A second save leaves those of the first one's shards and splits that it has no name for."""
    if path.suffix == ".arrow" and is_metadata(record := path.with_name("state.json")):
        return path not in (declared_files(record.parent) or ()) or is_left_over(record.parent)
    is_split = (path / "state.json").is_file() and (path.parent / "dataset_dict.json").is_file()
    return is_split and path not in (declared_files(path.parent) or ())


def declared_files(folder: Path) -> list[Path] | None:
    """Returns the files or the splits that the folder says are its rows, if it says so."""
    record = folder / "state.json"
    try:
        if record.exists() and is_metadata(record):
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

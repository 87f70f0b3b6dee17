"""Looks at one folder or file in `model_dir`: whether it holds a model, its version and its age."""

import os
import stat
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gpt2_serve.errors import StartupError
from gpt2_serve.models.file_versions import version_of
from gpt2_serve.models.fingerprint import fingerprint
from gpt2_serve.models.saved_model import ADAPTER_CONFIG, TRAINER_STATE, WEIGHT_SUFFIXES
from gpt2_serve.models.stamps import DESCRIPTIONS, named_base

QUIET_S = 0.75
WRITING_S = 2.0  # how long a load waits for files that are being written


class Seen(NamedTuple):
    """A folder or a file, at one look."""

    stamp: str = ""  # none if it is gone
    age_s: float = 0  # since it was last written, by the volume's clock
    has_weights: bool = False
    has_checkpoints: bool = False  # in folders of their own, as a Trainer saves them
    base: str | None = None


def wait_until_written(path: str) -> None:
    """Returns when the files of a model in `model_dir` are quiet, so that they belong together."""
    deadline, last = time.monotonic() + WRITING_S, None
    with suppress(OSError):  # loading it says what is wrong
        while (seen := look_at(path)).age_s < QUIET_S and seen.stamp != last:
            if time.monotonic() > deadline:
                raise StartupError(f"{path} is still being written")
            last = seen.stamp
            time.sleep(QUIET_S - max(seen.age_s, 0))


def look_at(path: str, beside: Iterable[str] | None = None) -> Seen:
    """Stamps a model with any local base that it names, so that all replicas give it the same base."""
    seen = _look_alone(path, beside)
    if seen.base and os.path.isabs(seen.base):
        with suppress(OSError):  # loading it says what is wrong
            base = _look_alone(seen.base, None)
            age_s = min(seen.age_s, base.age_s) if base.stamp else seen.age_s
            return seen._replace(stamp=seen.stamp + base.stamp, age_s=age_s)
    return seen


def _look_alone(path: str, beside: Iterable[str] | None) -> Seen:
    """Stamps a folder's files, or a file with the configs and tokenizers among the names `beside` it."""
    if not (own := _state(path)):
        return Seen()
    if stat.S_ISDIR(own.st_mode):
        folder, written = path, own.st_mtime  # which shows that a file has just been deleted
        try:
            names = os.listdir(path)
        except FileNotFoundError:
            return Seen()
        # With the part of a file that is arriving, such as rsync's .model.safetensors.Xy12ab.
        weights = [name for name in names if any(suffix in name.lower() for suffix in WEIGHT_SUFFIXES)]
    else:
        (folder, name), written = os.path.split(path), own.st_ctime
        weights = [name]
        names = list(beside or os.listdir(folder)) if _holds_weights(name) else []
    files = sorted({*weights, *(name for name in names if name.endswith(DESCRIPTIONS))})
    states = {name: state for name in files if (state := _state(os.path.join(folder, name)))}
    versions = [(name, *version_of(state)) for name, state in states.items()]
    age_s = time.time() - max([written, *(state.st_ctime for state in states.values())])
    has_checkpoints = folder == path and any(name.startswith("checkpoint-") for name in names)
    base = named_base(Path(folder)) if ADAPTER_CONFIG in states else None
    base = base if base and base.isprintable() else None
    return Seen(fingerprint(versions, ()), age_s, any(map(_holds_weights, weights)), has_checkpoints, base)


def _state(path: str) -> os.stat_result | None:
    """Opens the file, since only that makes an NFS client ask its server. None is a file that is gone."""
    try:
        handle = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except PermissionError:  # loading it says so
        return os.stat(path)
    try:
        return os.fstat(handle)
    finally:
        os.close(handle)


def _holds_weights(name: str) -> bool:
    return name.lower().endswith(WEIGHT_SUFFIXES) and name[0] != "." and not TRAINER_STATE.match(name)

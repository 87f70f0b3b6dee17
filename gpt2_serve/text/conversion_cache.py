"""Converts each tokenizer once, and keeps the result on disk. Later loads need no transformers."""

import contextlib
import hashlib
import json
import os
import pickle
import subprocess
import sys
import uuid
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any

from gpt2_serve.models.model_files import cache_folder
from gpt2_serve.text import conversion

CHILD_ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def converted(files: dict[str, bytes]) -> dict[str, Any]:
    """Returns what `conversion.convert` gives for these files, parsed. Raises ValueError for its error."""
    entry = _entry(files)
    cached = _read(entry)
    line = cached or (conversion.convert if "transformers" in sys.modules else _convert_in_child)(files)
    result: dict[str, Any] = json.loads(line)
    if "error" in result:
        raise ValueError(result["error"])
    if not cached:
        _write(entry, line)
    return result


def _entry(files: dict[str, bytes]) -> Path:
    """Returns the entry's path, named by a digest of all that can change the result."""
    names = repr([*files, version("transformers"), version("tokenizers")]).encode()
    key = digest([names, Path(conversion.__file__).read_bytes(), *files.values()])
    return cache_folder() / "tokenizers" / key


def digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()


def _read(entry: Path) -> bytes | None:
    """Returns the entry's content, unless it is missing or fails the checksum on its first line."""
    try:
        checksum, _, line = entry.read_bytes().partition(b"\n")
    except OSError:
        return None
    return line if checksum == digest([line]).encode() else None


def _write(entry: Path, line: bytes) -> None:
    """Writes the entry atomically, if the folder allows. Several replicas may start at once."""
    partial = entry.with_suffix(f".{uuid.uuid4().hex}")
    with contextlib.suppress(OSError):
        entry.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(digest([line]).encode() + b"\n" + line)
            partial.replace(entry)
        finally:
            partial.unlink(missing_ok=True)


def _convert_in_child(files: dict[str, bytes]) -> bytes:
    """Converts in another process, so that this one is spared the memory of transformers and torch."""
    # The child finds libraries where this process does, but for the current folder and the main script's,
    # where a user's tokenize.py or transformers.py would hide one. -P leaves out its own script's folder.
    users = {os.path.realpath(folder) for folder in (".", os.path.dirname(sys.argv[0]) if sys.argv else ".")}
    path = [folder for folder in map(os.path.realpath, sys.path) if folder not in users]
    child = subprocess.run(
        [sys.executable, "-P", conversion.__file__],
        input=pickle.dumps(files),
        capture_output=True,
        env=os.environ | CHILD_ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(path)},
    )
    if child.returncode:
        cause = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ValueError(f"the process that converts it ended with status {child.returncode}: {cause}")
    return child.stdout.rpartition(b"\n")[2]  # a library may have printed before it

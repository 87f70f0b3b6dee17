"""Finds a model's files, in a folder or on the Hugging Face hub."""

import contextlib
import errno
import glob
import hashlib
import json
import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from gpt2_serve.errors import StartupError
from gpt2_serve.machine.home import xdg_folder

CONFIG_FILES = ["config.json", "generation_config.json", "adapter_config.json"]
WEIGHT_FORMATS = (("model", ".safetensors"), ("pytorch_model", ".bin"))  # transformers' names, the best first
# In the adapter's own folder, the adapter would be applied again.
MERGE_FIRST = (
    "merge the adapter with merge_and_unload(), and save that in a new folder with save_pretrained()"
)
LARGE_FILE_BYTES = 16 << 20  # from this size, a file's digest is kept on disk
SETTLED_S = 2  # a file that changed this recently could change again and keep its timestamps
OUTAGE_S = 300  # how long a server that is starting waits for the hub
CANNOT_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS)
FIRST_PAUSE_S, LONGEST_PAUSE_S = 2, 30

logger = logging.getLogger("ray.serve")

T = TypeVar("T")


class HubStartupError(StartupError):
    """The hub could not be reached, was failing, or limited the rate of requests.

    `gpt2-serve start` finds an error in a replica's traceback by the end of this name.
    """


def fetch(source: str, revision: str | None, patterns: list[str], role: str = "model") -> Path:
    """Returns a folder with those of the named files that `source` has, downloading them if need be."""
    if Path(source).is_dir():
        return Path(source)
    if Path(source).is_file():
        raise StartupError(f"{role} {source!r} is a file: name the folder that holds it")
    if not is_on_hub(source):
        raise StartupError(f"{role} {source!r} does not exist")

    from gpt2_serve.models.hub import download  # folders do not need it

    with hub_errors(source, revision, role):
        return download(source, revision, patterns)


def file_names(source: str, commit: str | None) -> list[str]:
    """Lists the files at the top of a folder, or of a hub model at a commit."""
    if commit is None:
        return sorted(path.name for path in Path(source).glob("*") if path.is_file())

    from gpt2_serve.models import hub

    with hub_errors(source, commit, "model"):
        return sorted(name for name in hub.file_names(source, commit) if "/" not in name)


def waiting_for_hub(load: Callable[[], T]) -> T:
    """Calls `load` again for as long as a short outage of the hub may last. Any other failure is raised.

    It is for a server's start, which Serve soon gives up for good. No person or request should wait so long.
    """
    import tenacity  # `scripts/check-gpu` runs this module without

    def warn(state: tenacity.RetryCallState) -> None:
        error = state.outcome and state.outcome.exception()
        logger.warning(f"Asking the hub again in {state.upcoming_sleep:.0f} s: {error}")

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(is_outage),
        wait=tenacity.wait_exponential(FIRST_PAUSE_S, LONGEST_PAUSE_S)
        + tenacity.wait_random(0, FIRST_PAUSE_S),
        stop=tenacity.stop_after_delay(OUTAGE_S),
        before_sleep=warn,
        reraise=True,
    )(load)


def is_outage(error: BaseException | None) -> bool:
    """Says whether an error, or its cause, is a failure of the hub that may pass."""
    return error is not None and (isinstance(error, HubStartupError) or is_outage(error.__cause__))


def is_on_hub(source: str) -> bool:
    """Says whether a source is taken for a hub id."""
    return not source.startswith(("/", ".", "~")) and not os.path.exists(source)


@contextlib.contextmanager
def hub_errors(source: str, revision: str | None, role: str) -> Iterator[None]:
    from huggingface_hub import constants

    from gpt2_serve.models.hub import may_pass

    try:
        yield
    except Exception as error:  # the hub client lets many libraries' errors through
        if isinstance(error, OSError) and error.errno in CANNOT_WRITE:
            raise StartupError(
                f"{role} {source!r} cannot be saved in {constants.HF_HUB_CACHE}: {error.strerror}. "
                "HF_HUB_CACHE moves that folder"
            ) from error
        at = f" at revision {revision!r}" if revision else ""
        cause = str(error).strip().partition("\n")[0]
        raise (HubStartupError if may_pass(error) else StartupError)(
            f"{role} {source!r} is not a folder, and could not be fetched from the Hugging Face hub{at}: "
            f"{type(error).__name__}: {cause}"
        ) from error


def commit_of(source: str, folder: Path) -> str | None:
    """Returns the hub commit that `fetch` gave as `folder`, or None for a local model.

    Files fetched at that commit belong together, and the hub need not be asked which commit is the newest.
    """
    return None if Path(source).is_dir() else folder.name


def read_json(path: Path) -> dict[str, Any]:
    """Reads a JSON object in any Unicode encoding. A missing file is an empty object."""
    if not path.is_file():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise StartupError(f"{path} cannot be read as JSON: {error}") from error
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object")
    return content


def find_config(source: str, revision: str | None) -> Path:
    """Returns the folder of the model's config.json, or says what to serve instead."""
    folder = fetch(source, revision, CONFIG_FILES)
    if (folder / "adapter_config.json").is_file():  # transformers would apply it only where PEFT is installed
        raise StartupError(f"model {source!r} has an adapter_config.json: {MERGE_FIRST}")
    if not (folder / "config.json").is_file():
        raise no_config(source, folder)
    return folder


def no_config(source: str, folder: Path) -> StartupError:
    return in_subfolder(source, folder) or StartupError(
        f"model {source!r} has no config.json: save the model with save_pretrained()"
    )


def in_subfolder(source: str, folder: Path) -> StartupError | None:
    """Names the subfolder to serve, where a Trainer or PEFT has saved a model one level down."""
    checkpoints = sorted(folder.glob("checkpoint-*"), key=lambda path: (len(path.name), path.name))
    if checkpoints:
        return StartupError(
            f"model {source!r} holds only training checkpoints: "
            f"set the model to one of them, such as {checkpoints[-1]}"
        )
    if adapters := sorted(folder.glob("*/adapter_config.json")):
        return StartupError(
            f"model {source!r} holds only named adapters: "
            f"set the model to one of them, such as {adapters[0].parent}"
        )
    return None


def find_weights(source: str, revision: str | None) -> tuple[Path, ...]:
    """Returns the weight files that `save_pretrained` writes, or says what to serve instead."""
    if files := pretrained_weights(source, revision):
        return files
    raise StartupError(f"model {source!r} has no model.safetensors or pytorch_model.bin, whole or in shards")


def pretrained_weights(source: str, revision: str | None) -> tuple[Path, ...]:
    """Returns the weight files under transformers' names, in one format: a repository often holds several."""
    for stem, suffix in WEIGHT_FORMATS:
        whole, index = stem + suffix, f"{stem}{suffix}.index.json"
        folder = fetch(source, revision, [whole, index, f"{stem}-*{suffix}"])
        if (folder / whole).is_file():
            return (folder / whole,)
        if files := shards(folder / index):
            if missing := [glob.escape(path.name) for path in files if not os.path.isfile(path)]:
                fetch(source, revision, missing)  # they may have any names
            return files
    return ()


def shards(index: Path) -> tuple[Path, ...]:
    """Returns the files that an index names. A missing index names none."""
    names = read_json(index).get("weight_map") or {}
    if not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
        raise StartupError(f"{index} must map each weight to a file, in its weight_map")
    return tuple(index.parent / name for name in sorted(set(names.values())))


def cache_folder(root: str | None = None) -> Path:
    """Returns the folder for what can be computed again, under `root` or else in the user's cache."""
    return Path(root or xdg_folder("XDG_CACHE_HOME"), "gpt2-serve")


def digest(paths: Iterable[Path]) -> str:
    """Hashes the contents of files, in order."""
    total = hashlib.blake2b(digest_size=16)
    for path in paths:
        total.update(_file_digest(path))
    return total.hexdigest()


def _file_digest(path: Path) -> bytes:
    """Hashes one file. A large one takes seconds, so its digest is kept until the file changes, as in Git."""
    with path.open("rb") as file:
        stat = os.fstat(file.fileno())
        if stat.st_size < LARGE_FILE_BYTES or time.time() - stat.st_ctime < SETTLED_S:
            return hashlib.file_digest(file, "blake2b").digest()
        version = repr((stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
        note = cache_folder() / "digests" / hashlib.sha256(os.fsencode(path.resolve())).hexdigest()
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError):  # missing, damaged or outdated
            return bytes.fromhex(json.loads(note.read_bytes())[version])
        found = hashlib.file_digest(file, "blake2b").digest()
    with contextlib.suppress(OSError):  # a cache that cannot be written only costs time
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(json.dumps({version: found.hex()}))
    return found

"""Downloads files from the Hugging Face hub, quietly and so that Ctrl-C stops it. It is slow to import."""

import logging
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import tenacity
from huggingface_hub import (
    ModelInfo,
    constants,
    get_hf_file_metadata,
    get_session,
    hf_hub_url,
    model_info,
    snapshot_download,
)
from huggingface_hub.errors import (
    HfHubHTTPError,
    OfflineModeIsEnabled,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.file_download import REGEX_COMMIT_HASH, repo_folder_name
from huggingface_hub.utils import hf_raise_for_status, parse_ratelimit_headers  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import tqdm

BAR_DELAY_S = 1  # files that are here already show no bar
ATTEMPTS = 5
FIRST_WAIT_S = 0.5  # doubled after each attempt
RETRY_FOR_S = 10
LONGEST_PAUSE_S = 10  # that the hub may ask a download for
USER_AGENT = "gpt2-serve"  # tells these downloads from those of a program that uses `LLM`
# By name, since the hub's client uses httpx or httpx2, depending on its version.
_CONNECTION_ERRORS = {
    "NetworkError",
    "TimeoutException",
    "RemoteProtocolError",
    "ConnectionError",
    "TimeoutError",
}

T = TypeVar("T")
# Given a branch's name and how to resolve it, gives the commit that all replicas are to use.
SharedResolver = Callable[[str, Callable[[], str]], str]

_shared_resolver: SharedResolver | None = None

# Optional files are asked for by name, so it is no news that one is missing.
logging.getLogger(snapshot_download.__module__).addFilter(
    lambda record: not record.getMessage().startswith("No files matched")
)


def is_commit(revision: str | None) -> bool:
    return bool(revision and REGEX_COMMIT_HASH.fullmatch(revision))


def resolve_branches_with(resolver: SharedResolver) -> None:
    """Lets a replica's process take the commits that the other replicas have."""
    global _shared_resolver
    _shared_resolver = resolver


def branch_name(repository: str, revision: str | None) -> str:
    return f"{repository}@{revision or constants.DEFAULT_REVISION}"


def resolve(repository: str, revision: str | None, retry: bool = True) -> str:
    """Returns the commit that a revision names. If the hub fails, it is the one that it last named.

    The client's own `resolve_revision` has no time limit, does not use the cache after a 429, and takes a
    mirror's word for a commit whose files it may lack.
    """
    revision = revision or constants.DEFAULT_REVISION
    if is_commit(revision):
        return revision
    newest = partial(_newest_commit, repository, revision, retry)
    return _shared_resolver(branch_name(repository, revision), newest) if _shared_resolver else newest()


def _newest_commit(repository: str, revision: str, retry: bool) -> str:
    ref = _cache(repository) / "refs" / revision  # where the hub's client keeps it too
    known = ref.read_text().strip() if ref.is_file() else ""
    cached = is_commit(known) and snapshot(repository, known).is_dir()
    try:
        commit = _retrying(lambda: _ask_for_commit(repository, revision), retry and not cached)
    except Exception as error:
        if not cached or isinstance(error, RevisionNotFoundError):
            raise
        return known
    if commit != known:
        with suppress(OSError):  # a cache may be read-only
            ref.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=_cache(repository)) as scratch:  # others may be reading it
                Path(scratch, "ref").write_text(commit)
                Path(scratch, "ref").replace(ref)
    return commit


def snapshot(repository: str, commit: str) -> Path:
    """Returns the folder of a commit in the cache, which holds only what has been downloaded."""
    return _cache(repository) / "snapshots" / commit


def file_names(repository: str, commit: str) -> list[str]:
    """Lists a commit's files. If the hub fails, it lists those that have been downloaded."""
    cached = [path.name for path in snapshot(repository, commit).glob("*")]
    has_weights = any(not name.endswith((".json", ".txt", ".jinja", ".model", ".pkl")) for name in cached)
    try:
        info = _retrying(lambda: _info(repository, commit), not has_weights)
    except Exception:
        if not has_weights:
            raise
        return cached
    return [file.rfilename for file in info.siblings or ()]


def download(repository: str, revision: str | None, patterns: list[str]) -> Path:
    """Returns the folder of a snapshot, with the files that match. Only a pattern with a / enters folders."""
    abandoned = threading.Event()

    class Bar(tqdm):
        monitor_interval = 0  # tqdm's monitor is a thread that never ends

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"delay": BAR_DELAY_S})

        def update(self, n: float | None = 1) -> Any:
            """Counts what has arrived. This is the only place where a download can be stopped."""
            if abandoned.is_set():
                raise CancelledError
            return super().update(n)

    Bar.set_lock(threading.RLock())  # tqdm's own lock would fix multiprocessing's start method
    commit = resolve(repository, revision)

    def attempt() -> Path:
        # If it were interrupted, snapshot_download would wait for its files to end. So a thread calls it.
        thread = ThreadPoolExecutor(1, "download")
        _bound_waits()
        folder = thread.submit(
            snapshot_download,
            repository,
            revision=commit,
            allow_patterns=patterns,
            ignore_patterns=None if any("/" in pattern for pattern in patterns) else "*/*",
            tqdm_class=Bar,
            user_agent=USER_AGENT,
        )
        try:
            while not wait([folder], timeout=0.25).done:
                _bound_waits()  # the client makes a new session when it fails to connect
            return Path(str(folder.result()))
        finally:
            thread.shutdown(wait=folder.done())

    try:
        return _retrying(attempt)
    finally:
        abandoned.set()


def _bound_waits() -> None:
    """The hub's client lists files with no time limit, and pauses for as long as the hub asks."""
    hooks = get_session().event_hooks
    for event, hook in (("request", _limit_time), ("response", _refuse_long_pause)):
        if hook not in hooks[event]:
            hooks[event].append(hook)


def _limit_time(request: Any) -> None:
    if USER_AGENT in request.headers.get("User-Agent", ""):
        limits = request.extensions["timeout"]
        request.extensions["timeout"] = {
            step: limit or constants.HF_HUB_DOWNLOAD_TIMEOUT for step, limit in limits.items()
        }


def _refuse_long_pause(response: Any) -> None:
    if response.is_error and USER_AGENT in response.request.headers.get("User-Agent", ""):
        asked, quota = (
            response.headers.get("Retry-After", "").strip(),
            parse_ratelimit_headers(response.headers),
        )
        reset_s = quota.reset_in_seconds if quota and not quota.remaining else 0
        if max(int(asked) if asked.isdecimal() else 0, reset_s) > LONGEST_PAUSE_S:
            response.read()
            hf_raise_for_status(response)


def _cache(repository: str) -> Path:
    return Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repository, repo_type="model"))


def _ask_for_commit(repository: str, revision: str) -> str:
    """Takes the commit that the config comes from, as transformers does.

    A mirror of the hub can name a branch's newest commit while it holds only the files of an older one.
    """
    for name in ("config.json", "adapter_config.json"):
        try:
            commit = get_hf_file_metadata(hf_hub_url(repository, name, revision=revision)).commit_hash
        except HfHubHTTPError as error:
            if error.response.status_code != 404 or isinstance(
                error, RepositoryNotFoundError | RevisionNotFoundError
            ):
                raise
            commit = error.response.headers.get(constants.HUGGINGFACE_HEADER_X_REPO_COMMIT)
        if commit:
            break
    else:
        commit = _info(repository, revision).sha
    if commit is None or not is_commit(commit):
        raise ValueError(f"{constants.ENDPOINT} named no commit")
    return commit


def _info(repository: str, revision: str) -> ModelInfo:
    return model_info(repository, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)


def _retrying(call: Callable[[], T], retry: bool = True) -> T:
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(lambda error: retry and is_transient(error)),
        wait=tenacity.wait_exponential(FIRST_WAIT_S),
        stop=tenacity.stop_after_attempt(ATTEMPTS) | tenacity.stop_before_delay(RETRY_FOR_S),
        reraise=True,
    )(call)


def is_transient(error: BaseException | None) -> bool:
    """Says whether an error, or its cause, is a rate limit, a server's fault or a dropped connection."""
    if error is None or isinstance(error, OfflineModeIsEnabled):
        return False
    if isinstance(error, HfHubHTTPError):
        return error.response.status_code in (408, 429) or error.response.status_code >= 500
    kinds = {kind.__name__ for kind in type(error).__mro__}
    if "ProxyError" in kinds:  # its message is the proxy's status line
        return str(error).startswith(("429", "5"))
    return bool(kinds & _CONNECTION_ERRORS) or is_transient(error.__cause__)

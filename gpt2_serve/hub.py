"""Downloads files from the Hugging Face hub, quietly and so that Ctrl-C stops it. It is slow to import."""

import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import EntryNotFoundError
from huggingface_hub.utils.tqdm import tqdm

BAR_DELAY_S = 1  # files that are here already show no bar


def download(repository: str, revision: str | None, patterns: list[str]) -> Path:
    """Returns the folder of a snapshot, with the files that match the patterns."""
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
    # If it were interrupted, snapshot_download would wait for its files to end. So another thread calls it.
    thread = ThreadPoolExecutor(1, "download")
    folder = thread.submit(_snapshot, repository, revision, patterns, Bar)
    try:
        return folder.result()
    finally:
        abandoned.set()
        thread.shutdown(wait=folder.done())


def _snapshot(repository: str, revision: str | None, patterns: list[str], bar: type[tqdm]) -> Path:
    """Takes the files from the commit that config.json comes from, as transformers does.

    A mirror of the hub can name a branch's newest commit while it holds only the files of an older one.
    """
    with suppress(EntryNotFoundError):  # a tokenizer or an adapter needs no config.json
        revision = Path(
            hf_hub_download(repository, "config.json", revision=revision, tqdm_class=bar)
        ).parent.name
    return Path(snapshot_download(repository, revision=revision, allow_patterns=patterns, tqdm_class=bar))

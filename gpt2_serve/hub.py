"""Downloads files from the Hugging Face hub, quietly and so that Ctrl-C stops it. It is slow to import."""

import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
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
    folder = thread.submit(
        snapshot_download, repository, revision=revision, allow_patterns=patterns, tqdm_class=Bar
    )
    try:
        return Path(str(folder.result()))
    finally:
        abandoned.set()
        thread.shutdown(wait=folder.done())

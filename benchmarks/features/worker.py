"""Runs a library in a process of its own, so that its start can be timed and its checkout chosen."""

import contextlib
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.features.jobs import Answers, Job

Run = Callable[[Job], Answers]

_run: Run  # in the worker


@contextlib.contextmanager
def in_own_process(load: Callable[[], Run], checkout: Path | None = None) -> Iterator[Run]:
    """Calls `load` in a new process. Yields a function that passes a job to what it returned."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        process.submit(_load, load, checkout).result()
        yield partial(_ask, process)


def _ask(process: ProcessPoolExecutor, job: Job) -> Answers:
    return process.submit(_answer, job).result()


def _load(load: Callable[[], Run], checkout: Path | None) -> None:
    global _run
    if checkout:
        os.chdir(checkout)
        os.environ["PYTHONPATH"] = str(checkout)  # for Ray's workers
        sys.path.insert(0, str(checkout))
        import gpt2_serve

        if Path(gpt2_serve.__file__).parent.parent != checkout:
            raise RuntimeError(f"{gpt2_serve.__file__} was imported, and not the package in {checkout}")
    _run = load()


def _answer(job: Job) -> Answers:
    return _run(job)

"""Runs `driver.py` in a child process, and ends all that it leaves.

Ray's C++ core can abort its driver, block it for minutes, and write pages to its terminal. So the process
that the user started holds no Ray, and can always answer a signal, name a failure in one line, and clean up.
"""

import contextlib
import ctypes
import multiprocessing
import os
import signal
import subprocess
import sys
from collections.abc import Container, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from gpt2_serve.machine.shortage import with_limit

PR_SET_CHILD_SUBREAPER = 36
KILL_ROUNDS, KILL_WAIT_S = 3, 5


@dataclass(frozen=True)
class Ready:
    running: str  # on what
    warnings: list[str]
    logs: Path


@dataclass(frozen=True)
class Stopped:
    """The graph has drained, and its replicas have stopped."""


@dataclass(frozen=True)
class Failed:
    message: str
    in_ray: bool  # and not in the settings or the model, so another try may do better


class Driver:
    def __init__(self, connection: Connection, logs: Path) -> None:
        self._connection = connection
        self._logs = logs

    def fileno(self) -> int:
        """Becomes readable when `report` would not wait."""
        return self._connection.fileno()

    def report(self) -> Ready | Stopped | Failed:
        try:
            report: Ready | Stopped | Failed = self._connection.recv()
        except (EOFError, OSError):
            return Failed(with_limit(f"Ray's driver has died (logs: {self._logs})"), in_ray=True)
        if isinstance(report, Ready):
            self._logs = report.logs.parent
        return report

    def stop(self, drain_s: float) -> None:
        with contextlib.suppress(OSError):
            self._connection.send(drain_s)


@contextlib.contextmanager
def running_driver(config: dict[str, Any], application: str) -> Iterator[Driver]:
    """On leaving, kills every process that it has started. `private_home.isolate` must have run."""
    if sys.platform == "linux":  # so that a process whose parent has died is still found
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    inherited = set(psutil.Process().children(recursive=True))  # such as a shell's `tee`, from before `exec`
    ours, theirs = multiprocessing.Pipe()
    first_log = Path.home() / "start.log"  # until Ray has a folder for its logs
    with theirs, first_log.open("wb") as output:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "gpt2_serve.cluster.driver", str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[theirs.fileno()],
            start_new_session=True,  # Ctrl-C must not reach Ray, which has streams to finish
        )
    on_child_exit = signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that orphans leave no zombies
    with ours, process:
        try:
            with contextlib.suppress(OSError):
                ours.send((config, application))
            yield Driver(ours, first_log)
        finally:
            kill_descendants(spared=inherited)
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            signal.signal(signal.SIGCHLD, on_child_exit)


def kill_descendants(spared: Container[psutil.Process] = ()) -> None:
    """Kills Ray's processes, and any that they start meanwhile. Some are in sessions of their own."""
    for _ in range(KILL_ROUNDS):
        processes = [child for child in psutil.Process().children() if child not in spared]
        for child in list(processes):
            with contextlib.suppress(psutil.Error):
                processes += child.children(recursive=True)
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(processes, timeout=KILL_WAIT_S)

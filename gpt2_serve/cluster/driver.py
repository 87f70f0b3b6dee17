"""Runs Ray and the graph for `gpt2-serve start` in a child process, the driver, and ends all that it leaves.

Ray's C++ core can abort its driver, block it for minutes, and write pages to its terminal. So the process
that the user started holds no Ray, and can always answer a signal, name a failure in one line, and clean up.

The parent sends a Serve config, and later the seconds in which to drain. The driver reports that it is
`Ready`, that it has `Stopped`, or that it has `StartFailed`. It never writes to the terminal.
"""

import contextlib
import ctypes
import multiprocessing
import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Container, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from gpt2_serve.errors import StartupError
from gpt2_serve.machine.shortage import shortage, with_limit

PR_SET_CHILD_SUBREAPER = 36
KILL_ROUNDS, KILL_WAIT_S = 3, 5
WATCH_PERIOD_S = 0.5
CORE_PROCESSES = {"gcs_server": "GCS", "raylet": "raylet"}  # by the name of the program


@dataclass(frozen=True)
class Ready:
    running: str  # on what
    warnings: list[str]
    logs: Path


@dataclass(frozen=True)
class Stopped:
    """The graph has drained, and its replicas have stopped."""


@dataclass(frozen=True)
class StartFailed:
    message: str
    in_ray: bool  # and not in the settings or the model, so another try may do better


# In the parent


class Driver:
    def __init__(self, connection: Connection, logs: Path) -> None:
        self._connection = connection
        self._logs = logs

    def fileno(self) -> int:
        """Becomes readable when `report` would not wait."""
        return self._connection.fileno()

    def report(self) -> Ready | Stopped | StartFailed:
        try:
            report: Ready | Stopped | StartFailed = self._connection.recv()
        except (EOFError, OSError):
            return StartFailed(with_limit(f"Ray's driver has died (logs: {self._logs})"), in_ray=True)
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
            [sys.executable, "-P", "-c", f"from {__name__} import main; main()", str(theirs.fileno())],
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
            _kill_descendants(spared=inherited)
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            signal.signal(signal.SIGCHLD, on_child_exit)


def _kill_descendants(spared: Container[psutil.Process] = ()) -> None:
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


# In the driver


def main() -> None:
    descriptor = int(sys.argv[1])
    os.set_inheritable(descriptor, False)
    parent = Connection(descriptor)
    config, application = parent.recv()
    stops: queue.Queue[float] = queue.Queue()
    threading.Thread(target=_listen, args=(parent, stops), daemon=True).start()
    try:
        _serve(config, application, parent, stops)
    except Exception as error:
        parent.send(_failure(error))
        raise


def _serve(config: dict[str, Any], application: str, parent: Connection, stops: "queue.Queue[float]") -> None:
    from gpt2_serve.cluster import local  # which takes seconds, so the parent is being watched by now

    local.check_config(config)
    with local.local_cluster() as logs, contextlib.ExitStack() as watching:
        stopping = threading.Event()
        watching.callback(stopping.set)
        _write_output_to(logs / "start.log")
        threading.Thread(target=_watch_ray, args=(parent, logs, stopping), daemon=True).start()
        try:
            local.deploy(config, logs)
            info = local.describe_generator(application)
        except Exception as error:
            parent.send(_failure(error))  # now, since a graph that did not start can be slow to stop
            raise
        running = f"Running on {info.device}, with {info.kernels} kernels in {info.precision}"
        parent.send(Ready(running, list(info.warnings), logs / "serve"))
        with contextlib.suppress(SystemExit):  # Ray's answer to a SIGTERM that every process was sent
            local.drain(application, stops.get())
    parent.send(Stopped())


def _failure(error: Exception) -> StartFailed:
    if isinstance(error, StartupError):
        return StartFailed(error.message, in_ray=error.__cause__ is not None)  # which Serve raised
    return StartFailed(
        f"Ray did not start: {shortage(error) or str(error) or type(error).__name__}", in_ray=True
    )


def _write_output_to(path: Path) -> None:
    with path.open("ab") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)


def _core_processes() -> dict[psutil.Process, str]:
    """Returns the processes that Ray cannot go on without, and their names. They are this one's children."""
    found = {}
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            if name := CORE_PROCESSES.get(child.name()):
                found[child] = name
    return found


def _watch_ray(parent: Connection, logs: Path, stopping: threading.Event) -> None:
    watched = _core_processes()
    while not stopping.wait(WATCH_PERIOD_S):
        for process, name in watched.items():
            if _has_died(process):
                return parent.send(StartFailed(f"Ray's {name} has died (logs: {logs})", in_ray=True))


def _has_died(process: psutil.Process) -> bool:
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def _listen(parent: Connection, stops: "queue.Queue[float]") -> None:
    """Passes on the order to stop. If the parent is killed, nothing may keep its port."""
    with contextlib.suppress(EOFError, OSError):
        while True:
            stops.put(parent.recv())
    _kill_descendants()
    os.killpg(0, signal.SIGKILL)

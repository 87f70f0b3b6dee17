"""The process that runs Ray and the graph for `gpt2-serve start`. `supervisor.py` starts it, and outlives it.

It is sent a Serve config, and later the seconds in which to drain. It reports that it is `Ready`, that it has
`Stopped`, or that it has `Failed`. It never writes to the terminal.
"""

import contextlib
import os
import queue
import signal
import sys
import threading
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from gpt2_serve.cluster import ray_compat
from gpt2_serve.cluster.supervisor import Failed, Ready, Stopped, kill_descendants
from gpt2_serve.errors import StartupError
from gpt2_serve.machine.shortage import shortage

WATCH_PERIOD_S = 0.5


def serve(config: dict[str, Any], application: str, parent: Connection, stops: "queue.Queue[float]") -> None:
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


def _failure(error: Exception) -> Failed:
    if isinstance(error, StartupError):
        return Failed(error.message, in_ray=error.__cause__ is not None)  # which Serve raised
    return Failed(f"Ray did not start: {shortage(error) or str(error) or type(error).__name__}", in_ray=True)


def _write_output_to(path: Path) -> None:
    with path.open("ab") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)


def _watch_ray(parent: Connection, logs: Path, stopping: threading.Event) -> None:
    while not stopping.wait(WATCH_PERIOD_S):
        if name := ray_compat.dead_core_process():
            return parent.send(Failed(f"Ray's {name} has died (logs: {logs})", in_ray=True))


def _listen(parent: Connection, stops: "queue.Queue[float]") -> None:
    """Passes on the order to stop. If the parent is killed, nothing may keep its port."""
    with contextlib.suppress(EOFError, OSError):
        while True:
            stops.put(parent.recv())
    kill_descendants()
    os.killpg(0, signal.SIGKILL)


def _main(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    parent = Connection(descriptor)
    config, application = parent.recv()
    stops: queue.Queue[float] = queue.Queue()
    threading.Thread(target=_listen, args=(parent, stops), daemon=True).start()
    try:
        serve(config, application, parent, stops)
    except Exception as error:
        parent.send(_failure(error))
        raise


if __name__ == "__main__":
    _main(int(sys.argv[1]))

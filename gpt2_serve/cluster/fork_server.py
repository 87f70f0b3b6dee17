"""Starts a local cluster's workers by forking them from a process that has imported Serve's libraries.

Each of the graph's eight workers would otherwise spend seconds on the same imports. They now also share
those pages. The server imports nothing of Ray's or of this package's, so each worker still reads Ray's
switches from its own environment.

This file is run as a script in two roles, and so imports only the standard library:

- the server, which `running` starts;
- the launcher, which the raylet starts in place of Ray's own. It hands its arguments, environment and
  standard streams to the server, and exits. If that cannot be done, it becomes Ray's launcher.
"""

import argparse
import contextlib
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

SOCKET_VARIABLE, FALLBACK_VARIABLE = "FORK_SERVER_SOCKET", "FORK_SERVER_FALLBACK"
PRELOADED = ("fastapi", "numpy", "pandas", "requests", "uvicorn", "yaml")  # Serve imports those installed
# Variables that neither the interpreter nor those libraries read as they load.
LATE_VARIABLES = ("RAY_", "HF_", "TOKENIZERS_", "GPT2_SERVE_")
STREAMS = [0, 1, 2]


@contextlib.contextmanager
def running(rays_launcher: str) -> Iterator[dict[str, str]]:
    """Runs the server, and yields the launchers' variables. It and its workers end if this process dies."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:  # this user's alone
        path = os.path.join(folder, "socket")
        with socket.create_server(path, family=socket.AF_UNIX) as listener:
            server = subprocess.Popen(
                [sys.executable, "-P", __file__, "--serve", str(listener.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[listener.fileno()],
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # as in Ray's own workers
                start_new_session=True,
            )
        stack.enter_context(server)
        stack.callback(server.kill)
        yield {SOCKET_VARIABLE: path, FALLBACK_VARIABLE: rays_launcher}


def _serve(listener: socket.socket) -> dict[str, Any] | None:
    """Forks a child for each launcher, and returns its request in that child. Returns None at the end."""
    gc.disable()
    for name in PRELOADED:
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    gc.freeze()  # a collection in a child would write to every shared page
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that children leave no zombies
    workers = set()
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        with listener.accept()[0] as connection:
            if not (worker := os.fork()):
                listener.close()
                return _take_over(connection)
            workers.add(worker)
    # The driver has died, and Ray's head with it. Workers would wait a minute for the head to come back.
    for worker in workers:
        with contextlib.suppress(OSError):
            os.waitpid(worker, os.WNOHANG)  # raises unless that is still our child's id
            os.killpg(worker, signal.SIGKILL)
    return None


def _take_over(connection: socket.socket) -> dict[str, Any]:
    """Makes a new child what the launcher's process would have been."""
    os.setsid()  # the raylet ends a worker's whole process group
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for stream, descriptor in zip(STREAMS, socket.recv_fds(connection, 1, len(STREAMS))[1], strict=True):
        os.dup2(descriptor, stream)
        os.close(descriptor)
    with connection.makefile("rb") as lines:
        request: dict[str, Any] = json.loads(lines.readline())
    os.chdir(request["folder"])
    for name in os.environ.keys() - request["environment"].keys():
        del os.environ[name]
    os.environ.update(request["environment"])
    sys.modules["numpy"].random.seed()  # Python reseeds its own generator
    connection.sendall(b"!")
    return request


def _launch(arguments: list[str]) -> bool:
    """Asks the server for a worker. Returns False if Ray must start this one."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--serialized-runtime-env-context", dest="context", default="{}")
    parser.add_argument("--language")
    known, command = parser.parse_known_args(arguments)
    context = json.loads(known.context)
    variables = context.pop("env_vars", {})
    if context.get("py_executable") == sys.executable:
        del context["py_executable"]
    if (
        known.language != "PYTHON"
        or not command[0].endswith(".py")  # the interpreter is given a flag
        or any(context.values())  # such as a virtual environment, or a working folder
        or not all(name.startswith(LATE_VARIABLES) and "$" not in text for name, text in variables.items())
    ):
        return False
    request = {"command": command, "environment": os.environ | variables, "folder": os.getcwd()}
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
        connection.connect(os.environ[SOCKET_VARIABLE])
        socket.send_fds(connection, [b"!"], STREAMS)
        connection.sendall(json.dumps(request).encode() + b"\n")
        return bool(connection.recv(1))
    return False


def _main(arguments: list[str]) -> None:
    if arguments[0] != "--serve":
        if not _launch(arguments):
            os.execv(sys.executable, [sys.executable, os.environ[FALLBACK_VARIABLE], *arguments])
    elif request := _serve(socket.socket(fileno=int(arguments[1]))):
        sys.argv = request["command"]
        sys.path.insert(0, os.path.dirname(sys.argv[0]))
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    _main(sys.argv[1:])

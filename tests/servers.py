"""Starts a server for a benchmark, on loopback, with its caches off and a queue of its own."""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

from tests.loopback import free_port

OURS = [str(Path(sys.executable).with_name("gpt2-serve")), "start", "--device", "cpu"]


@contextlib.contextmanager
def running(
    model: str,
    command: list[str] = OURS,
    folder: Path | None = None,
    variables: dict[str, str] | None = None,
    /,
    **settings: object,
) -> Iterator[tuple[str, int]]:
    """Yields the server's URL and process id. A setting of None has its default.

    `folder` is where it starts, and `variables` are added to its environment.
    """
    port = free_port()
    command = [*command, "--model", model, "--port", str(port)]
    settings = {"cache_bytes": 0, "prefix_cache_bytes": 0} | settings
    given = {
        f"GPT2_SERVE_{name.upper()}": str(value) for name, value in settings.items() if value is not None
    }
    with tempfile.TemporaryDirectory() as data:
        environment = os.environ | (variables or {}) | given | {"XDG_DATA_HOME": data}
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, text=True, env=environment, cwd=folder
        ) as server:
            try:
                if not any(line.startswith("Ready at") for line in server.stdout or ()):
                    raise SystemExit(f"{command[0]} did not start")
                yield f"http://127.0.0.1:{port}", server.pid
            finally:
                server.terminate()
                server.communicate()


def memory_gb(pid: int) -> tuple[float, float]:
    """Of a process and all below it: shared pages counted once (PSS), and for each process (RSS)."""
    root = psutil.Process(pid)
    usage = [process.memory_full_info() for process in (root, *root.children(recursive=True))]
    return sum(part.pss for part in usage) / 1e9, sum(part.rss for part in usage) / 1e9

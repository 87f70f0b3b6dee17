"""Helpers for tests of real servers. scripts/check-k8s runs them without the project's dependencies."""

import atexit
import contextlib
import json
import socket
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
_reservations = contextlib.ExitStack()
atexit.register(_reservations.close)


def free_port() -> int:
    """Keeps the port reserved, or one of Ray's many servers might take it before the test's own does."""
    holder = _reservations.enter_context(socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    port: int = holder.getsockname()[1]
    if sys.platform != "linux":  # only Linux lets a server listen on a port that is held
        holder.close()
    return port


def wait_for(condition: Callable[[], Any], seconds: float = 60) -> Any:
    """Asks less often as time passes, since asking takes the processor from what is being waited for."""
    began = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - began
        assert waited < seconds, f"it did not happen within {seconds} s"
        time.sleep(min(0.02 + waited / 20, 0.25))
    return result


def open_request(
    port: int,
    body: object,
    length: int | None = None,
    receive_buffer: int | None = None,
    path: str = "/v1/completions",
) -> socket.socket:
    """Sends a request on a bare socket, which the caller reads, or not, and closes."""
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    connection = socket.socket()
    connection.settimeout(60)
    if receive_buffer:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
    connection.connect(("127.0.0.1", port))
    head = b"POST %s HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
    connection.sendall(head % (path.encode(), length or len(data)) + data)
    return connection


def files_with(secret: str, folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file() and secret.encode() in path.read_bytes()]

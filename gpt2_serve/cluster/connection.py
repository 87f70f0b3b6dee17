"""Connects a bulk run to Ray: to a new cluster on this machine, or to one that is running.

Importing it does not import Ray, which reads its switches from the environment as it loads.
"""

import contextlib
import logging
import os
import re
import socket
import warnings
from collections.abc import Iterator

from gpt2_serve.cluster import ray_compat
from gpt2_serve.cluster.private_home import NO_USAGE_REPORTS, isolate
from gpt2_serve.errors import StartupError, quote

CONNECT_TIMEOUT_S = 5
# A gRPC server, such as Ray's head, answers the first with a frame of the second type.
HTTP2_PREFACE, SETTINGS_FRAME = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", b"\x04"


@contextlib.contextmanager
def connected(address: str | None) -> Iterator[None]:
    """Joins the cluster at `address`, "auto" or "host:port". With None, starts one, and changes HOME.

    Enter it on the main thread, before anything has imported Ray.
    """
    os.environ.update(NO_USAGE_REPORTS)
    if address is None:
        isolate()
        from gpt2_serve.cluster.local_node import local_node

        cluster: contextlib.AbstractContextManager[object] = local_node(include_dashboard=False)
    else:
        cluster = _joined(_reachable(address))
    with ray_compat.quiet_driver(), _without_logs(), cluster:
        yield


@contextlib.contextmanager
def _without_logs() -> Iterator[None]:
    """Keeps Ray Data's logs and warnings off the terminal. Its log file still gets them."""
    import ray.data  # noqa: F401  (which sets up its logger)

    logger = logging.getLogger("ray.data")
    consoles = [each for each in logger.handlers if each.name == "console"]
    for console in consoles:
        logger.removeHandler(console)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"ray\.")
            yield
    finally:
        for console in consoles:
            logger.addHandler(console)


def _reachable(address: str) -> str:
    """Returns the address as host:port, if a gRPC server listens there. Ray would try it for many minutes."""
    if address == "auto":
        address = os.environ.get("RAY_ADDRESS") or ray_compat.running_cluster_address()
        if address == "auto":  # this Ray does not tell, and finds the cluster itself
            return address
    parts = re.fullmatch(r"\[?([^/\s]+?)\]?:([0-9]{1,5})", address)
    if not parts or int(parts[2]) > 65535:
        raise StartupError(
            f"the Ray address {quote(address)} should be auto, or the head's host:port, as in 10.0.0.1:6379. "
            "Run the command on a node of the cluster: Ray Client and the dashboard's address do not work"
        )
    try:
        with socket.create_connection((parts[1], int(parts[2])), CONNECT_TIMEOUT_S) as connection:
            if os.environ.get("RAY_USE_TLS", "0").lower() not in ("1", "true"):
                connection.sendall(HTTP2_PREFACE)
                if connection.recv(4, socket.MSG_WAITALL)[3:] != SETTINGS_FRAME:
                    raise ConnectionError("something else listens there. The head's port is usually 6379")
    except (OSError, UnicodeError) as error:
        raise StartupError(f"no Ray cluster answers at {address}: {error}") from None
    return address


@contextlib.contextmanager
def _joined(address: str) -> Iterator[None]:
    import ray

    try:
        try:
            ray_compat.check_cluster(address, CONNECT_TIMEOUT_S)
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        except ray.exceptions.AuthenticationError:
            raise StartupError(
                f"the token for the Ray cluster at {address} is missing or wrong: put the cluster's in "
                "~/.ray/auth_token or RAY_AUTH_TOKEN, or set RAY_AUTH_MODE=disabled if it has none"
            ) from None
        except (ConnectionError, RuntimeError, ray.exceptions.RayError) as error:
            raise StartupError(f"cannot join the Ray cluster at {address}: {error}") from None
        yield
    finally:
        ray.shutdown()

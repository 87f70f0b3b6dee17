"""Starts Ray on this machine, and ends it. `private_home.isolate` must have run before Ray was imported."""

import contextlib
import logging
import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ray

from gpt2_serve.cluster import fork_server, ray_compat

OBJECT_STORE_BYTES = 256 << 20  # it holds only what is in flight; the default is 30% of memory


@contextlib.contextmanager
def local_node(fork_workers: bool = sys.platform == "linux", **options: Any) -> Iterator[Path]:
    """Yields the folder of Ray's logs. `options` are those of `ray.init`."""
    for name, value in (ray_compat.LOCAL_TUNING | ray_compat.STARTING_PATIENCE).items():
        os.environ.setdefault(name, value)
    with contextlib.ExitStack() as cluster:
        with contextlib.ExitStack() as starting:
            if fork_workers:
                variables = cluster.enter_context(fork_server.running(ray_compat.worker_launcher()))
                starting.enter_context(ray_compat.launching_workers_with(fork_server.__file__, variables))
            ports = [cluster.enter_context(_reserved_port()) for _ in ray_compat.AGENT_PORTS]
            starting.enter_context(ray_compat.giving_agents(ports))
            cluster.callback(ray.shutdown)
            context = ray.init(
                address="local",
                object_store_memory=OBJECT_STORE_BYTES,
                job_config=ray_compat.job_importing_from([*sys.path, os.curdir]),
                log_to_driver=False,
                logging_level=logging.ERROR,
                **options,
            )
        cluster.enter_context(_killed_if_we_die(ray_compat.agent_pids()))
        yield ray_compat.logs_folder(context)


@contextlib.contextmanager
def _reserved_port() -> Iterator[int]:
    """Linux gives a bound port to nobody who asks for a free one, but lets a server that names it listen."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        port: int = holder.getsockname()[1]
        if sys.platform != "linux":
            holder.close()
        yield port


@contextlib.contextmanager
def _killed_if_we_die(pids: list[int]) -> Iterator[None]:
    """Ray's head dies with this process, but its agents would spend a minute trying to report that."""
    command = ["/bin/sh", "-c", 'read -r _; kill -KILL "$@"', "reaper", *map(str, pids)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True
    ) as reaper:
        try:
            yield
        finally:
            reaper.kill()

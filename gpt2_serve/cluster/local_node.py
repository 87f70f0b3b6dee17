"""Starts Ray on this machine, and ends it. `private_home.isolate` must have run before Ray was imported."""

import contextlib
import logging
import os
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
    for name, value in ray_compat.LOCAL_TUNING.items():
        os.environ.setdefault(name, value)
    with contextlib.ExitStack() as cluster:
        with contextlib.ExitStack() as starting:
            if fork_workers:
                variables = cluster.enter_context(fork_server.running(ray_compat.worker_launcher()))
                starting.enter_context(ray_compat.launching_workers_with(fork_server.__file__, variables))
            cluster.callback(ray.shutdown)
            context = ray.init(
                address="local",
                object_store_memory=OBJECT_STORE_BYTES,
                log_to_driver=False,
                logging_level=logging.ERROR,
                **options,
            )
        cluster.enter_context(_killed_if_we_die(ray_compat.agent_pids()))
        yield ray_compat.logs_folder(context)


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

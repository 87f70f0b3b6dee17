"""Starts Ray on this machine, and ends it. `private_home.isolate` must have run before Ray was imported."""

import contextlib
import ipaddress
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ray

from gpt2_serve.cluster import ray_compat
from gpt2_serve.errors import StartupError

OBJECT_STORE_BYTES = 256 << 20  # it holds only what is in flight; the default is 30% of memory

# On a local cluster, Ray's housekeeping takes its time from the generator's cores, so it looks less often.
LOCAL_TUNING = {
    "RAY_LOG_MONITOR_MANY_FILES_THRESHOLD": "0",
    "LOG_NAME_UPDATE_INTERVAL_S": "30",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_task_events_report_interval_ms": "0",
    "REPORTER_UPDATE_INTERVAL_MS": "15000",
    "RAY_worker_niceness": "0",  # at its default of 15, any other program would starve the replicas
}

# On a busy machine, Ray's processes take longer to import their modules than it waits for them by default.
START_TIMEOUT_S = 300  # for each step
LONG_START_TIMEOUTS = {
    "RAY_gcs_server_port_wait_time_s": str(START_TIMEOUT_S),
    "RAY_DASHBOARD_STARTUP_TIMEOUT_S": str(START_TIMEOUT_S),
    "RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT": str(START_TIMEOUT_S),
    "RAY_agent_register_timeout_ms": str(START_TIMEOUT_S * 1000),
    "RAY_worker_register_timeout_seconds": str(START_TIMEOUT_S),
}


@contextlib.contextmanager
def local_node(fork_workers: bool = sys.platform == "linux", **options: Any) -> Iterator[Path]:
    """Yields the folder of Ray's logs. `options` are those of `ray.init`."""
    _require_loopback()
    for name, value in (LOCAL_TUNING | LONG_START_TIMEOUTS).items():
        os.environ.setdefault(name, value)
    with contextlib.ExitStack() as node:
        with contextlib.ExitStack() as starting:
            if fork_workers:
                starting.enter_context(ray_compat.forking_workers(node))
            starting.enter_context(ray_compat.not_waiting_for_agents(node))
            node.callback(ray.shutdown)
            context: Any = ray.init(
                address="local",
                object_store_memory=OBJECT_STORE_BYTES,
                job_config=ray_compat.job_importing_from([*sys.path, os.curdir]),
                log_to_driver=False,
                logging_level=logging.ERROR,
                **options,
            )
        yield Path(context.address_info["session_dir"], "logs")


def _require_loopback() -> None:
    """Refuses a Ray that ignores the switch that `isolate` sets, as a later release might."""
    address = ray.util.get_node_ip_address()
    if not ipaddress.ip_address(address).is_loopback:
        raise StartupError(
            f"Ray {ray.__version__} would listen on {address}, and not on loopback alone: "
            f"install Ray {ray_compat.TESTED_RAY}"
        )

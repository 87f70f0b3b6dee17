"""Counts the cores and the memory that this process may use, and says what batch suits them."""

import os
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")

LEAST_ROWS, MOST_ROWS = 64, 256  # the bounds of a generator's default batch, on any device
ROWS_PER_THREAD = 32


def cpu_rows(threads: int) -> int:
    """Returns the default running sequences. Each thread's share of a full step stays the same."""
    return min(max(ROWS_PER_THREAD * threads, LEAST_ROWS), MOST_ROWS)


def usable_cores() -> int:
    """Returns the cores of the affinity mask, or the whole cores of a CPU quota if those are fewer."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    quotas = _cgroup_limits("cpu", v2=["cpu.max"], v1=["cpu.cfs_quota_us", "cpu.cfs_period_us"])
    return max(min(limits + [quota // period for quota, period in quotas]), 1)


def usable_memory() -> int:
    """Returns the machine's bytes, or the container's."""
    limits = _cgroup_limits("memory", v2=["memory.max"], v1=["memory.limit_in_bytes"])
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *(limit for (limit,) in limits)])


def address_space() -> int | None:
    """Returns the bytes that `ulimit -v` allows, which counts what is only reserved too."""
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return None if limit == resource.RLIM_INFINITY else limit


def _cgroup_limits(controller: str, v2: list[str], v1: list[str]) -> Iterator[list[int]]:
    """Yields the numbers in these files, for this process's cgroup and each above it that sets a limit."""
    groups = {"": "/", controller: "/"}  # version 2 has one hierarchy, which names no controller
    with suppress(OSError, ValueError):
        for line in OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            groups |= dict.fromkeys(controllers.split(","), path)
    for hierarchy, files in (("", v2), (controller, v1)):
        own = Path(groups[hierarchy].lstrip("/"))
        for group in (own, *own.parents):  # a container may see only its own, as the root
            with suppress(OSError, ValueError):  # missing, or "max"
                words = " ".join((CGROUPS / hierarchy / group / file).read_text() for file in files).split()
                if min(numbers := list(map(int, words))) > 0:  # version 1 writes -1 for no quota
                    yield numbers

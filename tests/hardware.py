"""Names the processor, for the first line of a report that has times in it."""

import contextlib
import os
import platform
import re
from pathlib import Path

import torch


def describe() -> str:
    name = platform.processor() or platform.machine()
    with contextlib.suppress(OSError, IndexError):
        name = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    return f"{name}, {os.cpu_count()} logical cores, {torch.backends.cpu.get_cpu_capability()}"

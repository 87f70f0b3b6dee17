"""Describes the installed build of PyTorch: what it needs to find a GPU, and what decides its last bits."""

import platform
import re
from pathlib import Path

OLDEST_DRIVERS = {"11": 450, "12": 525, "13": 580}  # for each major version of CUDA


def torch_finds(devices: str) -> str:
    """Returns a clause that says which devices PyTorch finds and, if it finds none, what it needs."""
    import torch

    clause = f"PyTorch {torch.__version__} finds {devices}"
    if torch.cuda.is_available() or torch.version.hip:
        return clause
    if not (cuda := torch.version.cuda):
        return f"{clause}: it is built without CUDA. Install a CUDA build"
    driver = OLDEST_DRIVERS.get(cuda.partition(".")[0])
    needed = f"NVIDIA's driver {driver} or later" if driver else "an NVIDIA driver that supports it"
    return f"{clause}: it is built for CUDA {cuda}, which needs {needed}"


def torch_platform(device: str) -> str:
    """Names what PyTorch picks its algorithms by: its build, and the card or the kind of processor."""
    import torch

    if device.startswith("cuda"):
        return f"PyTorch {torch.__version__} on {torch.cuda.get_device_name(device)}"
    return f"PyTorch {torch.__version__} on {_processor_maker()} {torch.backends.cpu.get_cpu_capability()}"


def _processor_maker() -> str:
    """MKL has other routines for AMD's processors than for Intel's with the same instructions."""
    try:
        described = Path("/proc/cpuinfo").read_text()
    except OSError:  # macOS
        described = ""
    maker = re.search(r"^(?:vendor_id|CPU implementer)\s*: (.+)", described, re.MULTILINE)
    return maker[1] if maker else platform.machine()

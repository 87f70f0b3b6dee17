"""The GPU path. These tests need only the packages that CONTRIBUTING.md names, and no network.

With no GPU the kernels run in Triton's interpreter, which must be chosen before Triton is imported.
"""

import os

import torch

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
if DEVICE.type == "cpu":
    os.environ.setdefault("TRITON_INTERPRET", "1")

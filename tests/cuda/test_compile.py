"""Every kernel compiles for each card, at the shapes of GPT-2 small to XL."""

import json
import os
import subprocess
import sys

import pytest

from tests.loopback import ROOT

pytestmark = pytest.mark.triton

SHARED_KIB = {"75": 64, "80": 163, "89": 99, "90": 227}  # the most that one block may have
KERNELS = {
    "embed",
    "layer_norm",
    "head_norm",
    "matmul",
    "write_cache",
    "attend",
    "sample",
    "log_sum_exp",
    "details",
}


@pytest.fixture(scope="module")
def compiled():
    """Triton keeps what it compiles on disk, so only a kernel that has changed takes long."""
    command = [sys.executable, "-m", "tests.cuda.compile_kernels", *SHARED_KIB]
    return json.loads(subprocess.check_output(command, cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "0"}))


@pytest.mark.parametrize("arch", SHARED_KIB)
def test_each_fits_the_shared_memory_and_spills_nothing(compiled, arch):
    assert {found["kernel"] for found in compiled[arch]} == KERNELS
    assert [found for found in compiled[arch] if found["shared"] > SHARED_KIB[arch] * 1024] == []
    assert [found for found in compiled[arch] if found["spilled"]] == []


@pytest.mark.parametrize("arch", ["80", "89", "90"])
def test_every_tile_of_a_matmul_sums_with_the_same_instruction(compiled, arch):
    used = {
        tuple(found["instructions"]) for found in compiled[arch] if found["kernel"] in ("matmul", "attend")
    }
    assert used == {("mma.sync.aligned.m16n8k16",)}

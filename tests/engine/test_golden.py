"""The CPU kernels give these very bits on every processor. scripts/check-arm runs this on Arm.

A change to them changes users' seeded texts and scores, and so needs a new version, which is part of the
fingerprint.
"""

import os
import subprocess
import sys

import pytest

from gpt2_serve.engine.kernels.cpu.host import ARM, TARGET
from tests.engine.golden import ALIBI, digests
from tests.engine.targets import runnable_targets

GOLDEN = {
    "float32": ["0e25c19d10e394bd", "dddb69eee7f7e8d4", "c6b410b938adff31", "21005317c7c0e106"],
    "float16": ["1d8a957138bdb957", "0936c6b7804b5ad2", "9c91e9f42550a613", "ef1ec4313f8b8ce8"],
    "int16": ["fd28b265cdaacc0c", "18f10291e9ad000a", "3cb3f57f579f627e", "6c2851cfaa50e5de"],
    "int8": ["f432637ec467b828", "cb165f2373da2694", "b2d7f0d859e55d4d", "c60d6678773615e0"],
}
# With exact GELU.
GOLDEN_ALIBI = ["d8d6f0aeb7b3d0ef", "3830199317e5a0f1", "0a14f4b86e279bf5", "59815ebf2d5688a7"]
AVX2 = "+avx2,+fma,+f16c"
LOAD = """
from gpt2_serve.engine.load import load_engine
from gpt2_serve.engine.sizing import EngineOptions
from tests.engine.golden import checkpoint
print(load_engine(checkpoint(), EngineOptions("cpu")).kernels.name)
"""


def run_as(processor, features, *arguments):
    environment = os.environ | {"NUMBA_CPU_NAME": processor, "NUMBA_CPU_FEATURES": features}
    return subprocess.check_output([sys.executable, *arguments], env=environment, text=True).split()


@pytest.mark.parametrize("precision", GOLDEN)
def test_this_host_gives_the_golden_digests(precision):
    assert digests(precision) == GOLDEN[precision]


@pytest.mark.parametrize("threads", [1, 9])  # whole panels, and strips
@pytest.mark.parametrize("target", runnable_targets())
@pytest.mark.parametrize("precision", ["int16", "int8"])
def test_so_does_each_integer_instruction_that_it_has(precision, target, threads):
    assert digests(precision, threads, target) == GOLDEN[precision]


def test_this_host_gives_the_golden_digests_of_alibi_and_exact_gelu():
    assert digests("float32", **ALIBI) == GOLDEN_ALIBI


@pytest.mark.parametrize(
    ("processor", "features", "lanes"),
    [("haswell", AVX2, 8), ("skylake-avx512", f"{AVX2},+avx512f,+avx512bw", 16)],
)
def test_so_do_the_kernels_of_older_processors(processor, features, lanes):
    if ARM or TARGET.lanes < lanes:
        pytest.skip(f"this host cannot run code for {processor}")
    expected = [digest for each in GOLDEN.values() for digest in each] + GOLDEN_ALIBI
    assert run_as(processor, features, "-m", "tests.engine.golden") == expected


@pytest.mark.skipif(ARM, reason="it compiles for x86")
def test_a_processor_without_fused_multiply_add_gets_the_reference_kernels():
    assert run_as("nehalem", "+sse4.2", "-c", LOAD) == ["reference"]

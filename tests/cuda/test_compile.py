"""Every kernel compiles for each card, at the shapes of GPT-2 small to XL, and with ALiBi and exact GELU."""

import json
import os
import subprocess
import sys

import pytest

from gpt2_serve.engine.kernels.cuda.cards import TENSOR_CORE_TILES
from tests.loopback import ROOT

pytestmark = pytest.mark.triton

SHARED_KIB = {"75": 64, "80": 163, "89": 99, "90": 227, "gfx942": 64}  # the most that one block may have
MMA = "mma.sync.aligned.m16n8k16"
KERNELS = {"embed", "layer_norm", "attend", "low_rank", "sample", "log_sum_exp", "details"}
FUSED = {"matmul_float16", "matmul_float32", "head_norm"}
BESIDE_CUBLAS = {"write_cache"}  # on a T4


@pytest.fixture(scope="module")
def compiled():
    """Triton keeps what it compiles on disk, so only a kernel that has changed takes long."""
    command = [sys.executable, "-m", "tests.cuda.compile_kernels", *SHARED_KIB]
    return json.loads(subprocess.check_output(command, cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "0"}))


@pytest.mark.parametrize("arch", SHARED_KIB)
def test_each_fits_the_shared_memory_and_spills_nothing(compiled, arch):
    assert {found["kernel"] for found in compiled[arch]} == KERNELS | (
        BESIDE_CUBLAS if arch == "75" else FUSED
    )
    assert [found for found in compiled[arch] if found["shared"] > SHARED_KIB[arch] * 1024] == []
    assert [found for found in compiled[arch] if found["spilled"]] == []


@pytest.mark.parametrize("arch", ["80", "89", "90"])
def test_every_tile_sums_with_one_instruction_but_for_the_largest_on_hopper(compiled, arch):
    assert [f["instructions"] for f in compiled[arch] if f["kernel"] == "attend"] == [
        [MMA]
    ] * 2  # one has ALiBi
    for tile in TENSOR_CORE_TILES:
        sizes = {"ROWS": tile.rows, "COLUMNS": tile.columns, "K_TILE": tile.depth}
        instruction = "wgmma" if (arch, tile) == ("90", TENSOR_CORE_TILES[-1]) else MMA
        # One binary for each type of result serves every matmul of every model, but for exact GELU's.
        found = [f for f in compiled[arch] if f["constants"] in (sizes, sizes | {"EXACT_GELU": False})]
        assert [f["instructions"] for f in found] == [[instruction]] * 2
    assert [f["instructions"] for f in compiled[arch] if f["constants"].get("EXACT_GELU")] == [[MMA]]


def test_every_tile_sums_with_one_instruction_on_an_amd_card(compiled):
    instructions = {tuple(f["instructions"]) for f in compiled["gfx942"] if "ROWS" in f["constants"]}
    assert instructions == {("v_mfma_f32_16x16x16_f16",)}


@pytest.mark.parametrize("arch", SHARED_KIB)
def test_the_sampler_loads_16_bytes_at_a_time(compiled, arch):
    assert {f["vector_loads"] for f in compiled[arch] if f["kernel"] == "sample"} == {True}


@pytest.mark.parametrize("arch", ["80", "89", "90"])
def test_no_matmul_stores_one_float16_at_a_time(compiled, arch):
    assert {f["scalar_stores"] for f in compiled[arch] if "ROWS" in f["constants"]} == {False}


def test_an_h100_has_registers_for_two_of_the_largest_projections_or_four_programs_of_attention(compiled):
    largest = [f for f in compiled["90"] if f["kernel"] == "matmul_float16" and f["constants"]["ROWS"] == 128]
    assert max(f["registers"] for f in largest) <= 128
    assert max(f["registers"] for f in compiled["90"] if f["kernel"] == "attend") <= 128


@pytest.mark.parametrize("arch", ["75", "80", "89", "90"])
def test_attention_counts_its_arrival_between_barriers_and_then_loads_past_its_own_cache(compiled, arch):
    for found in (f["ordering"] for f in compiled[arch] if f["kernel"] == "attend"):
        assert "bar.sync atom.global.gpu.acq_rel bar.sync st.global ld.global.cg" in found

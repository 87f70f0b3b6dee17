"""The AMX tile, on a model of its instructions, so that a processor without them tests it too."""

import functools
import re

import numpy as np
import pytest

from gpt2_serve.engine.kernels.cpu import amx, kernels, matrix
from gpt2_serve.engine.kernels.cpu.formats import WeightFormat
from gpt2_serve.engine.kernels.cpu.host import ARM, FEATURES, TARGET, CpuTarget
from gpt2_serve.engine.kernels.cpu.kernels import CpuKernels
from gpt2_serve.engine.model import Model
from gpt2_serve.engine.sizing import EngineOptions, build_engine
from tests.engine import amx_model
from tests.engine.golden import checkpoint, digests
from tests.engine.test_golden import GOLDEN, run_as
from tests.engine.test_quantize import buffer_of, multiply, normal

XEON = "+avx2,+fma,+f16c,+avx512f,+avx512bw,+avx512vnni,+amx-tile,+amx-int8"
WITH_AMX = CpuTarget.x86(XEON.split(","))
ASSEMBLY = f"""
from gpt2_serve.engine.kernels.cpu import amx, formats, host
from gpt2_serve.engine.kernels.cpu.host import CpuTarget
for precision in "int16", "int8":
    kernel = amx.amx_multiplier(formats.WeightFormat(precision, {WITH_AMX!r}))
    function = host.compiled(kernel.function)
    function.compile(kernel.parameters)
    print(function.inspect_asm(kernel.parameters))
"""

pytestmark = pytest.mark.skipif(ARM, reason="it compiles for x86")
needs_vnni = pytest.mark.skipif("+avx512vnni" not in FEATURES, reason="the tile beside AMX's needs VNNI")
each_precision = pytest.mark.parametrize("precision", ["int16", "int8"])


@functools.cache
def modelled_multiplier(format):
    kernel = amx.amx_multiplier.__wrapped__(format)
    kernel.function.__qualname__ += "_modelled"  # which keeps it apart from the real one on disk
    return kernel


@pytest.fixture(autouse=True)
def modelled(monkeypatch):
    monkeypatch.setattr(amx, "PREFIX", amx_model.PREFIX)
    monkeypatch.setattr(matrix, "amx_multiplier", modelled_multiplier)
    monkeypatch.setattr(amx_model, "faults", [])
    yield
    assert amx_model.faults == []
    assert not hasattr(amx_model.state, "tiles")  # they have been released


@each_precision
@pytest.mark.parametrize(
    ("rows", "depth", "width"), [(4, 1, 1), (16, 256, 64), (17, 700, 70), (150, 330, 130)]
)
def test_it_gives_the_bits_of_this_processors_own_tile(precision, rows, depth, width):
    x, weight, bias = normal((rows, depth), (depth, width), width)
    own = CpuKernels(precision, threads=2)
    layer = matrix.Matrix(own.commands, WeightFormat(precision, WITH_AMX), weight, bias, amx=True)
    found = own.read(layer(buffer_of(own, x)))[:, :width]
    own.amx = False
    np.testing.assert_array_equal(found, multiply(own, x, weight, bias))


@needs_vnni
@each_precision
def test_it_passes_its_check_at_start_and_gives_the_golden_digests(precision):
    checked = CpuKernels(precision, target=WITH_AMX)
    assert (checked.amx, checked.warnings) == (True, ())
    assert digests(precision, 1, WITH_AMX) == GOLDEN[precision]


@needs_vnni
@each_precision
def test_one_that_fails_its_check_is_left_out_with_a_warning(precision, monkeypatch):
    monkeypatch.setattr(amx_model, "flaws", [1])
    engine = build_engine(Model(checkpoint(), CpuKernels(precision, target=WITH_AMX)), EngineOptions())
    assert engine.warnings == ("AMX is not used, since it failed its check at start. Batches will be slower",)
    assert digests(precision, 2, WITH_AMX) == GOLDEN[precision]


@pytest.mark.skipif(TARGET.amx, reason="this system allows it")
def test_a_system_that_refuses_it_gets_a_warning_where_it_would_be_used(monkeypatch):
    code = "from gpt2_serve.engine.kernels.cpu.host import *; print(AMX_REFUSED, TARGET.amx)"
    assert run_as("sapphirerapids", XEON, "-c", code) == ["True", "False"]
    monkeypatch.setattr(kernels, "AMX_REFUSED", True)
    assert "the system does not allow it" in CpuKernels("int16").warnings[0]
    assert CpuKernels("float16").warnings == ()


def test_it_compiles_to_the_real_instructions():
    assembly = " ".join(run_as("sapphirerapids", XEON, "-c", ASSEMBLY))
    # This syntax puts the sums last, and the unsigned operand first.
    products = {"".join(found) for found in re.findall(r"tdpbsud %tmm(.), %tmm(.), %tmm(.)", assembly)}
    assert products == {"640", "741", "651", "752", "642", "743"}
    assert all(
        name in assembly for name in ("ldtilecfg", "tilezero", "tileloadd", "tilestored", "tilerelease")
    )

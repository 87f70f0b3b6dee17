"""The tile's inner loops, compiled for processors that this host need not be."""

import re

import llvmlite.binding as llvm
import numba
import pytest
from llvmlite import ir

from gpt2_serve.engine.kernels.cpu import microkernel
from gpt2_serve.engine.kernels.cpu.draft import BITS, formats_for
from gpt2_serve.engine.kernels.cpu.formats import WeightFormat
from gpt2_serve.engine.kernels.cpu.host import LANES, TARGET, compiled
from gpt2_serve.engine.kernels.cpu.linear import multiplier
from gpt2_serve.engine.kernels.cpu.microkernel import LOW_BIT_ROWS, MAX_ROWS, define_tile, pass_width
from gpt2_serve.engine.kernels.cpu.tile_pass import RegisterTile
from tests.engine.assembly import PROCESSORS, Processor, assemble, assemble_once, hot_loops, spills

KINDS = [
    *((precision, {}) for precision in ("float32", "float16", "int16", "int8")),
    *((precision, {"width": LANES}) for precision in ("float16", "int16", "int8")),
    *((precision, {"packed": False}) for precision in ("float32", "float16")),  # attention's
]
# For int16 and for int8.
INSTRUCTIONS = {
    "haswell": ("vpmaddwd", "vpmaddwd"),
    "znver3": ("vpmaddwd", "vpmaddwd"),
    "alderlake": ("vpdpwssd", "vpdpbusd"),
    "skylake-avx512": ("vpmaddwd", "vpmaddwd"),
    "icelake-server": ("vpdpwssd", "vpdpbusd"),
    "sapphirerapids": ("vpdpbusd", "vpdpbusd"),  # on the bytes that AMX reads
    "znver4": ("vpdpwssd", "vpdpbusd"),
    "znver5": ("vpdpwssd", "vpdpbusd"),
    "generic": ("smlal", "smlal"),
    "neoverse-n1": ("sdot", "sdot"),
    "neoverse-v1": ("smmla", "smmla"),
    "apple-m1": ("sdot", "sdot"),
}
INTEGER_PRODUCT = re.compile("vpmaddwd|vpdpwssd|vpdpbusd|smlal|smull|sdot|smmla")
VECTOR_COPY = re.compile(r"vmov\w+\s+%[xyz]mm\d+, %|mov\s+v\d+\.16b")


def loops_of(processor, tile):
    module = ir.Module()
    define_tile(module, tile)
    return hot_loops(assemble_once(str(module), processor))


@pytest.mark.parametrize(("precision", "shape"), KINDS, ids=str)
@pytest.mark.parametrize("processor", PROCESSORS, ids=lambda processor: processor.name)
def test_no_inner_loop_spills_or_copies_a_vector(processor, precision, shape):
    format = WeightFormat(precision, processor.target)
    loops = loops_of(processor, tile := RegisterTile(format, **shape))
    passes = sum(tile.width // pass_width(tile, rows) for rows in range(1, MAX_ROWS + 1))
    assert len(loops) == passes * (2 if format.winograd else max(format.planes, 1) ** 2)
    instructions = [line for loop in loops for line in loop]
    assert spills(instructions) == []
    assert list(filter(VECTOR_COPY.match, instructions)) == []
    if format.integer:
        used = set(INTEGER_PRODUCT.findall("\n".join(instructions)))
        assert used == {INSTRUCTIONS[processor.name][precision == "int8"]}


@pytest.mark.parametrize("precision", BITS)
@pytest.mark.parametrize("processor", PROCESSORS, ids=lambda processor: processor.name)
def test_nor_does_a_drafts_loop_spill(processor, precision):
    formats = formats_for(WeightFormat(precision, processor.target))
    assert (formats is None) == (processor.name == "generic")
    for format in formats or ():
        loops = loops_of(processor, RegisterTile(format))
        assert len(loops) >= LOW_BIT_ROWS
        # With 16 registers, some of the constants that unpack are read from the stack. No sum goes there.
        assert [line for loop in loops for line in spills(loop) if "Reload" not in line] == []


@pytest.mark.parametrize(
    "processor", [PROCESSORS[i] for i in (0, 3, -1)], ids=lambda processor: processor.name
)
def test_a_tile_too_tall_for_the_registers_would_be_found(processor, monkeypatch):
    width = pass_width(tile := RegisterTile(WeightFormat("float16", processor.target)), MAX_ROWS)
    monkeypatch.setattr(microkernel, "pass_width", lambda tile, rows: width)
    monkeypatch.setattr(microkernel, "MAX_ROWS", MAX_ROWS + 2)
    assert any(map(spills, loops_of(processor, tile)))


@pytest.mark.parametrize("precision", ["float32", "float16", "int16", "int8"])
def test_numba_keeps_the_tile_apart_and_as_clean(precision):
    """Inlined in a caller, the same loops have spilled where alone they did not."""
    kernel = multiplier(WeightFormat(precision, TARGET), 4 * LANES)
    fresh = compiled(kernel.function)
    fresh.compile(kernel.parameters)
    name = numba.config.CPU_NAME or llvm.get_host_cpu_name()
    assembly = assemble(fresh.inspect_llvm(kernel.parameters), Processor(name, TARGET))
    (tile,) = re.findall(r"^tile_\w+:.*?End function", assembly, re.M | re.S)
    assert hot_loops(tile)
    assert not any(map(spills, hot_loops(tile)))

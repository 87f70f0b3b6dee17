"""The tile's inner loops, compiled for processors that this host need not be."""

import re

import llvmlite.binding as llvm
import numba
import pytest
from llvmlite import ir

from gpt2_serve.engine.kernels.cpu import microkernel
from gpt2_serve.engine.kernels.cpu.arrays import PANEL
from gpt2_serve.engine.kernels.cpu.host import TARGET, compiled
from gpt2_serve.engine.kernels.cpu.linear import linear
from gpt2_serve.engine.kernels.cpu.microkernel import MAX_ROWS, Weights, define_tile, registers_per_row
from tests.engine.assembly import PROCESSORS, Processor, assemble, assemble_once, hot_loops, spills

KINDS = {
    "float32": Weights(4, packed=True),
    "float16": Weights(2, packed=True),
    "int8": Weights(1, packed=True),
    "float32 attention": Weights(4, packed=False),
    "float16 attention": Weights(2, packed=False),
}
VECTOR_COPY = re.compile(r"vmov\w+\s+%[xyz]mm\d+, %|mov\s+v\d+\.16b")


def loops_of(processor, weights):
    module = ir.Module()
    define_tile(module, processor.target, weights)
    return hot_loops(assemble_once(str(module), processor))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("processor", PROCESSORS, ids=lambda processor: processor.name)
def test_no_inner_loop_spills_or_copies_a_vector(processor, kind):
    target, loops = processor.target, loops_of(processor, KINDS[kind])
    passes = sum(PANEL // target.lanes // registers_per_row(target, n) for n in range(1, MAX_ROWS + 1))
    assert len(loops) == passes * (2 if kind == "int8" and target.multiplies_bytes else 1)
    instructions = [line for loop in loops for line in loop]
    assert spills(instructions) == []
    assert list(filter(VECTOR_COPY.match, instructions)) == []
    if kind == "int8" and target.dot_product:
        assert not any(line.startswith(("vpmaddwd", "smlal")) for line in instructions)


@pytest.mark.parametrize(
    "processor", [PROCESSORS[i] for i in (0, 3, -1)], ids=lambda processor: processor.name
)
def test_a_tile_too_tall_for_the_registers_would_be_found(processor, monkeypatch):
    width = registers_per_row(processor.target, MAX_ROWS)
    monkeypatch.setattr(microkernel, "registers_per_row", lambda target, rows: width)
    monkeypatch.setattr(microkernel, "MAX_ROWS", MAX_ROWS + 2)
    assert any(map(spills, loops_of(processor, KINDS["float16"])))


def test_numba_keeps_the_tiles_apart_and_as_clean():
    """Inlined in a caller, the same loops have spilled where alone they did not."""
    words, counter = (numba.types.CPointer(kind) for kind in (numba.int64, numba.int32))
    signature, fresh = (words, numba.int64, counter), compiled(linear.py_func)
    fresh.compile(signature)
    name = numba.config.CPU_NAME or llvm.get_host_cpu_name()
    assembly = assemble(fresh.inspect_llvm(signature), Processor(name, TARGET))
    tiles = re.findall(r"^tile_\w+:.*?End function", assembly, re.M | re.S)
    assert len(tiles) == 3
    assert all(hot_loops(tile) and not any(map(spills, hot_loops(tile))) for tile in tiles)

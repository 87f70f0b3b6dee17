"""Compiles LLVM's IR for any processor, as Numba would there, and finds its loops' vector spills."""

import re
from pathlib import Path
from typing import NamedTuple

import llvmlite
import llvmlite.binding as llvm
import numba
from numba.core.llvm_bindings import create_pass_builder

from gpt2_serve.engine.kernels.cpu.host import CpuTarget
from tests.engine.disk_cache import cached

AVX512 = "+avx2", "+avx512f", "+avx512bw"


class Processor(NamedTuple):
    name: str  # LLVM's
    target: CpuTarget


PROCESSORS = [
    Processor("haswell", CpuTarget.x86(["+avx2"])),
    Processor("znver3", CpuTarget.x86(["+avx2"])),
    Processor("alderlake", CpuTarget.x86(["+avx2", "+avxvnni"])),
    Processor("skylake-avx512", CpuTarget.x86(AVX512)),
    Processor("icelake-server", CpuTarget.x86([*AVX512, "+avx512vnni"])),
    Processor("sapphirerapids", CpuTarget.x86([*AVX512, "+avx512vnni", "+amx-int8"])),
    Processor("znver4", CpuTarget.x86([*AVX512, "+avx512vnni", "+sse4a"])),
    Processor("znver5", CpuTarget.x86([*AVX512, "+avx512vnni", "+sse4a", "+avx512vp2intersect"])),
    Processor("generic", CpuTarget.aarch64("plain")),
    Processor("neoverse-n1", CpuTarget.aarch64("sdot")),
    Processor("neoverse-v1", CpuTarget.aarch64("smmla")),
    Processor("apple-m1", CpuTarget.aarch64("sdot")),
]

MULTIPLY = re.compile(r"(vfmadd\d+ps|vpdpwssd|vpdpbusd|vpmaddwd|fmla|sdot|smmla|smlal2?)\s")
VECTOR = re.compile(r"%[xyz]mm|\s[qdsv]\d")


def assemble_once(source, processor):
    """Returns `assemble`'s result from disk, if this LLVM has already compiled this very source."""
    key = source, processor, llvmlite.__version__, numba.__version__, Path(__file__).read_text()
    return cached(key, lambda: assemble(source, processor).encode()).decode()


def assemble(source, processor):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    triple = f"{'aarch64' if processor.target.arm else 'x86_64'}-unknown-linux-gnu"
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu=processor.name, opt=3)
    machine.set_asm_verbosity(True)  # which marks spills and reloads, and names the loops
    parsed = llvm.parse_assembly(source.replace("linkonce_odr", ""))  # or a lone function would be dropped
    parsed.triple, parsed.data_layout = triple, str(machine.target_data)
    parsed.verify()
    # Numba optimizes a function again with each caller that it is linked into, which can reorder it.
    for _ in range(2):
        passes = create_pass_builder(machine, opt=3, loop_vectorize=True, slp_vectorize=False)
        passes.getModulePassManager().run(parsed, passes)
    return machine.emit_assembly(parsed)


def hot_loops(assembly):
    """The instructions of each loop that is one basic block and multiplies vectors."""
    loops = []
    for label, body in re.findall(r"^(\.LBB\w+):(.*?)(?=^\.LBB|\Z)", assembly, re.M | re.S):
        lines = [line.strip() for line in body.splitlines()]
        instructions = [line for line in lines if line and not line.startswith(("#", "//", "."))]
        back = [i for i, line in enumerate(instructions) if line.endswith(label)]
        if back and any(map(MULTIPLY.search, loop := instructions[: back[0] + 1])):
            loops.append(loop)
    return loops


def spills(loop):
    return [line for line in loop if VECTOR.search(line) and re.search("Spill|Reload", line)]

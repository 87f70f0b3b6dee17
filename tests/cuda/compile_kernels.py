"""Compiles, with no driver, every launch of GPT-2 small to XL, and of ALiBi, on the given cards. Prints JSON.

It runs in a process of its own, since the interpreter replaces the compiler: python -m ... 80 90 gfx942
"""

import dataclasses
import itertools
import json
import re
import subprocess
import sys
import tempfile

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend

from gpt2_serve.engine.batch import Batch
from gpt2_serve.engine.kernels.cuda.cards import card_for
from gpt2_serve.engine.kernels.folded_head import FoldedHead
from gpt2_serve.engine.model import Layer
from gpt2_serve.engine.sampler import Sampler
from gpt2_serve.engine.sequence import Sequence
from gpt2_serve.models.config import ModelConfig
from tests.cuda.stand_ins import DryKernels

CONFIGS = [ModelConfig(n_embd=64 * heads, n_head=heads) for heads in (12, 16, 20, 25)]
CONFIGS.append(ModelConfig(activation_function="gelu", alibi_slopes=(0.5,) * 12))
POINTERS = {torch.float16: "*fp16", torch.float32: "*fp32", torch.int32: "*i32", torch.int64: "*i64"}


@dataclasses.dataclass
class Zeros:
    config: ModelConfig

    def tensor(self, name, *shape):
        return np.zeros(shape, np.float32)

    view = tensor


def launches(card):
    kernels = DryKernels(card)
    for config in CONFIGS:
        zeros, width = Zeros(config), config.n_embd
        vocab, block = config.vocab_size, Layer(zeros, kernels, 0)
        table = zeros.tensor("", 16, width)
        embed = kernels.embedding(table, None if config.alibi_slopes else table)
        weight, bias, shift = (zeros.tensor("", *shape) for shape in ((vocab, width), (vocab,), (width,)))
        head = kernels.head(FoldedHead(weight.T, bias, shift), 1e-5)
        final_norm = kernels.layer_norm(shift, shift, 1e-5)
        # Exact GELU has matmuls of its own. They are compiled for the tile that needs the most registers.
        tiles = card.tiles[-2:-1] if config.activation_function == "gelu" else card.tiles
        for rows, tile in itertools.product((1, 256), tiles or [None]):
            kernels.tiles = (tile,)
            numbers = np.arange(rows + 1, dtype=np.int32)
            step = kernels.prepare(Batch(numbers[1:], numbers[1:], numbers, np.zeros((rows, 64), np.int32)))
            hidden = block(embed(step), step, kernels.cache(config, 64))
            block(hidden, step._replace(handles=step.tokens.long()), kernels.cache(config, 64))
            final_norm(hidden)
            logits = head(hidden, head(hidden), step.tokens)  # as an eager step calls it, and as a graph does
            sampling = Sampler(vocab).pack([Sequence([0], 1)] * rows)
            kernels.sample_on_device(logits, [kernels._put(array) for array in sampling], vocab, step.tokens)
            kernels.log_sum_exp(logits, vocab)
            kernels.details_on_device(logits, step.tokens, torch.empty(vocab, device="meta"), vocab)
    return kernels.launches


def specialized(kernel, arguments, constants):
    """What the launcher tells the compiler: types, and which pointers and integers are multiples of 16."""
    options = {name: value for name, value in constants.items() if name not in kernel.arg_names}
    constexprs = {name: value for name, value in constants.items() if name not in options}
    signature, aligned = {}, []
    for i, (parameter, value) in enumerate(zip(kernel.params, arguments, strict=False)):
        if value is None:
            signature[parameter.name], constexprs[parameter.name] = "constexpr", None
            continue
        is_pointer = isinstance(value, torch.Tensor)
        signature[parameter.name] = (
            POINTERS[value.dtype] if is_pointer else {int: "i32", float: "fp32"}[type(value)]
        )
        if is_pointer or (type(value) is int and value % 16 == 0 and not parameter.do_not_specialize):
            aligned.append(i)
    return signature | dict.fromkeys(constexprs, "constexpr"), constexprs, aligned, options


def measure(kernel, signature, constexprs, aligned, options, target):
    # A launch refuses an option that its backend lacks, though `compile` would ignore it.
    if unknown := options.keys() - vars(make_backend(target).parse_options({})).keys():
        raise KeyError(f"{target.arch} has no option {unknown}")
    source = ASTSource(kernel, signature, constexprs, {(i,): [["tt.divisibility", 16]] for i in aligned})
    compiled = triton.compile(source, target, options | {"enable_fp_fusion": False})
    described = {"kernel": kernel.fn.__name__, "constants": constexprs, "shared": compiled.metadata.shared}
    return described | (on_amd(compiled.asm["amdgcn"]) if target.backend == "hip" else on_nvidia(compiled))


def on_amd(code):
    return {
        "spilled": int(re.search(r"private_segment_fixed_size:\s*(\d+)", code)[1]),
        "instructions": sorted(set(re.findall(r"\bv_mfma\w+", code))),
        "vector_loads": "load_dwordx4" in code,
    }


def on_nvidia(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    ptx = compiled.asm["ptx"]
    return {
        "spilled": sum(int(re.search(rf"{kind}:(\d+)", usage)[1]) for kind in ("STACK", "LOCAL")),
        "instructions": sorted(set(re.findall(r"\bmma\.\w+\.aligned\.m\w+|\bwgmma\b", ptx))),
        "vector_loads": "ld.global.v4" in ptx,
        "scalar_stores": "st.global.b16" in ptx,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "ordering": " ".join(
            re.findall(r"bar\.sync|atom\.\w+\.\w+\.\w+|st\.global|ld\.global(?:\.cg)?", ptx)
        ),
    }


def main(arch):
    if arch.startswith("gfx"):
        card, target = card_for((int(arch[3]), int(arch[4])), amd=True), GPUTarget("hip", arch, 64)
    else:
        card, target = card_for(divmod(int(arch), 10)), GPUTarget("cuda", int(arch), 32)
    every = launches(card)
    distinct = {repr(variant := (kernel, *specialized(kernel, *rest))): variant for kernel, *rest in every}
    return [measure(*variant, target) for variant in distinct.values()]


if __name__ == "__main__":
    print(json.dumps({arch: main(arch) for arch in sys.argv[1:]}))

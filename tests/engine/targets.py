"""The processors whose integer tiles this one can run."""

import pytest

from gpt2_serve.engine.kernels.cpu.host import ARM, FEATURES, TARGET, CpuTarget

AVX512 = {"+avx2", "+avx512bw"}
X86 = {
    "AVX2": {"+avx2"},
    "AVX-VNNI": {"+avx2", "+avxvnni"},
    "AVX-512": AVX512,
    "AVX-512 VNNI": AVX512 | {"+avx512vnni"},
}
ARM_INSTRUCTIONS = ["plain", "sdot", "smmla"]  # each processor has those before its own


def runnable_targets():
    if ARM:
        names = ARM_INSTRUCTIONS[: ARM_INSTRUCTIONS.index(TARGET.dot_product) + 1]
        return [pytest.param(CpuTarget.aarch64(name), id=name) for name in names]
    targets = {name: CpuTarget.x86(features) for name, features in X86.items() if features <= FEATURES}
    if "AVX-512 VNNI" in targets:
        targets["Zen 4"] = CpuTarget.x86(X86["AVX-512 VNNI"] | {"+sse4a"})
        targets["Zen 5"] = CpuTarget.x86(X86["AVX-512 VNNI"] | {"+sse4a", "+avx512vp2intersect"})
    if TARGET.amx:
        targets["AMX"] = TARGET
    return [pytest.param(target, id=name) for name, target in targets.items()]

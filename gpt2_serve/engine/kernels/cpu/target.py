"""The traits of a processor that decide which instructions and tile shapes the kernels use."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

# The instructions that multiply integers and accumulate them. "plain" has only products of 16 bits.
DotProduct = Literal["plain", "vnni", "sdot", "smmla"]


@dataclass(frozen=True)
class Target:
    arm: bool
    lanes: int  # float32 values in one register
    registers: int
    dot_product: DotProduct
    # For which tiles weights bypass the outer caches. It is measured on Zen 4 and Zen 5, and off elsewhere.
    non_temporal: Literal["none", "one row", "all"] = "none"
    amx: bool = False
    winograd: bool = False  # it adds vectors on ports that cannot multiply. It is measured on Zen 5

    @classmethod
    def x86(cls, features: Collection[str]) -> "Target":
        """Takes LLVM's names for the features, such as "+avx2"."""
        if "+avx512bw" not in features:
            return cls(
                False, 8 if "+avx2" in features else 4, 16, "vnni" if "+avxvnni" in features else "plain"
            )
        if "+avx512vnni" not in features:
            return cls(False, 16, 32, "plain")
        if "+sse4a" in features:  # which only AMD has
            zen5 = "+avx512vp2intersect" in features
            return cls(False, 16, 32, "vnni", "all" if zen5 else "one row", winograd=zen5)
        return cls(False, 16, 32, "vnni", amx="+amx-int8" in features)

    @classmethod
    def aarch64(cls, dot_product: DotProduct) -> "Target":
        return cls(True, 4, 32, dot_product)

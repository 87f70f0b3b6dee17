"""The traits of a processor that decide which instructions and tile shapes the kernels use."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Target:
    arm: bool
    lanes: int  # float32 values in one register
    registers: int
    dot_product: bool  # one instruction multiplies integers and accumulates them: vpdpwssd, or sdot
    # For which tiles weights bypass the outer caches. It is measured on Zen 4 and Zen 5, and off elsewhere.
    non_temporal: Literal["none", "one float row", "all"] = "none"

    @classmethod
    def x86(cls, features: Collection[str]) -> "Target":
        """Takes LLVM's names for the features, such as "+avx2"."""
        if "+avx512bw" in features:
            if "+sse4a" in features:  # which only AMD has
                zen5 = "+avx512vp2intersect" in features
                return cls(False, 16, 32, "+avx512vnni" in features, "all" if zen5 else "one float row")
            return cls(False, 16, 32, "+avx512vnni" in features)
        return cls(False, 8 if "+avx2" in features else 4, 16, "+avxvnni" in features)

    @classmethod
    def aarch64(cls, dot_product: bool) -> "Target":
        return cls(True, 4, 32, dot_product)

    @property
    def multiplies_bytes(self) -> bool:
        """Whether an integer matmul takes each 16-bit input as two bytes."""
        return self.arm and self.dot_product

    @property
    def terms_per_step(self) -> int:
        """How many terms of an integer sum one lane of a multiplication covers."""
        return 4 if self.multiplies_bytes else 1 if self.arm else 2

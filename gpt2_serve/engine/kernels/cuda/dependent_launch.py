"""Programmatic dependent launch: from Hopper on, a kernel starts while the one before it still runs.

A small step is a chain of kernels of a few microseconds, each of which would first wait for its launch and
then for its weights. A kernel that starts early may read only the weights and the step's own arrays, and may
write nothing, until it has called `wait_for_inputs`.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

LINE = tl.constexpr(64)  # float16 values in a line of the cache
LINES = tl.constexpr(128)  # fetched together


@triton.jit
def wait_for_inputs(EARLY: tl.constexpr) -> None:
    """Waits for the kernel before to end, and lets the next one start."""
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def prefetch(weights: tl.tensor, count: tl.tensor, EARLY: tl.constexpr) -> None:
    """Asks for so many float16 values to be brought into the second-level cache."""
    if EARLY:
        for start in range(0, count, LINE * LINES):
            lines = weights + tl.minimum(start + LINE * tl.arange(0, LINES), count - 1)
            tl.inline_asm_elementwise(
                "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [lines], tl.int32, is_pure=False, pack=1
            )

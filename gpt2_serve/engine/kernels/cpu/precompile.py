"""Compiles the kernels that a request may need though the warm-up has not run them.

At a first start a child process compiles those that follow the head, on another core, while this one compiles
the layers' kernels.
"""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from gpt2_serve.engine.kernels.cpu import adapters, draft, linear, logprobs, sampling
from gpt2_serve.engine.kernels.cpu.arrays import PANEL
from gpt2_serve.engine.kernels.cpu.formats import WeightFormat
from gpt2_serve.engine.kernels.cpu.host import TARGET, Kernel, compile_all

KERNELS = (
    *(sampling.sample, sampling.logprobs, sampling.details, sampling.top_tokens),
    *(logprobs.summarize_sums, logprobs.subtract_log_sum, linear.round_sums),
)


@contextmanager
def precompiling(precision: str, threads: int, drafts: bool = False) -> Iterator[None]:
    """They are all ready when the block ends. Whatever the child has not left on disk is compiled here."""
    format = WeightFormat(precision, TARGET)
    # A draft's are only left on disk. They are loaded when it is made.
    missing = [kernel for kernel in _of_precision(precision, drafts) if not kernel.is_ready]
    with ExitStack() as stack:
        if threads > 1 and sys.executable and (missing or not sampling.sample.is_ready):
            with suppress(OSError):
                command = [sys.executable, "-P", "-m", __name__, precision, str(drafts)]
                child = stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL))
                stack.callback(child.kill)
        yield
        # With many threads, a small model's warm-up multiplies only strips.
        compile_all(*KERNELS, linear.multiplier(format, PANEL), *reversed(missing))
        compile_all(*adapters.kernels_for(precision))


def _of_precision(precision: str, drafts: bool) -> list[Kernel]:
    for_drafts = draft.kernels_for(WeightFormat(precision, TARGET)) if drafts else []
    return [*adapters.kernels_for(precision), *for_drafts]


if __name__ == "__main__":
    compile_all(*KERNELS, *_of_precision(sys.argv[1], sys.argv[2] == "True"))

"""Compiles the kernels that follow the head, which a request may need though no warm-up has run them.

At a first start a child process does it on another core, while this one compiles the layers' kernels.
"""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from gpt2_serve.engine.kernels.cpu import linear, logprobs, sampling

KERNELS = (
    *(sampling.sample, sampling.logprobs, sampling.details, sampling.top_tokens),
    *(logprobs.summarize_sums, logprobs.subtract_log_sum, linear.round_sums),
)


@contextmanager
def precompiling(threads: int) -> Iterator[None]:
    """They are all ready when the block ends. Whatever the child has not left on disk is compiled here."""
    with ExitStack() as stack:
        if threads > 1 and not sampling.sample.is_ready:
            command = [sys.executable, "-P", "-m", __name__]
            child = stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL))
            stack.callback(child.kill)
        yield
        _compile()


def _compile() -> list[int]:
    return [kernel.address for kernel in KERNELS]


if __name__ == "__main__":
    _compile()

"""The output head on the CPU. It gives logits, or scores tokens without storing any."""

import numpy as np

from gpt2_serve.engine.batch import (
    Floats,
    Ints,
)
from gpt2_serve.engine.head import FoldedHead
from gpt2_serve.engine.kernels.cpu import logprobs, rowwise
from gpt2_serve.engine.kernels.cpu.command_buffer import Buffer, CommandBuffer
from gpt2_serve.engine.kernels.cpu.matrix import Matrix
from gpt2_serve.engine.kernels.interface import Unary


class Head:
    def __init__(
        self, commands: CommandBuffer, normalize: Unary[Buffer], matrix: Matrix, head: FoldedHead
    ) -> None:
        self._commands, self._normalize, self._matrix = commands, normalize, matrix
        self._shift, self._vocab_size = commands.keep(head.shift), len(head.bias)

    def __call__(self, x: Buffer) -> Buffer:
        normal, shifts = self._normalized(x)
        return self._matrix(normal, shifts=shifts.address)

    def logprobs(self, x: Buffer, tokens: Ints) -> Floats:
        commands, (normal, shifts), found = self._commands, self._normalized(x), np.empty(x.rows, np.float32)
        summaries, chosen = (
            commands.buffer(x.rows, 2 * -(-self._vocab_size // logprobs.SPAN)),
            commands.hold(found),
        )
        kept = summaries.address, summaries.width
        rest = shifts.address, commands.hold(tokens), chosen, self._vocab_size
        self._matrix.queue(normal, logprobs.SPAN, logprobs.summarize_sums, *kept, *rest)
        commands.add(logprobs.subtract_log_sum, x.rows, *kept, chosen)
        commands.run()
        return found

    def _normalized(self, x: Buffer) -> tuple[Buffer, Buffer]:
        """Returns the normalized rows, and the shift of each one's logits."""
        normal, shifts = self._normalize(x), self._commands.buffer(x.rows, 1)
        self._commands.add(rowwise.dot, x.rows, normal.address, x.width, self._shift, shifts.address)
        return normal, shifts

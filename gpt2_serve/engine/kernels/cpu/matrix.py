"""A linear layer on the CPU: it packs its weights once, and then queues each matmul as tasks."""

from typing import NamedTuple, SupportsIndex

import numpy as np

from gpt2_serve.engine.batch import Floats
from gpt2_serve.engine.kernels.cpu import linear, quantize
from gpt2_serve.engine.kernels.cpu.activations import LINEAR, activation_kernel
from gpt2_serve.engine.kernels.cpu.adapters import CpuDelta, Shrunk, queue_shrink
from gpt2_serve.engine.kernels.cpu.amx import AMX_ROWS, LEAST_AMX_ROWS, amx_multiplier
from gpt2_serve.engine.kernels.cpu.arrays import CACHE_LINE, PANEL, padded_width
from gpt2_serve.engine.kernels.cpu.balance import balance
from gpt2_serve.engine.kernels.cpu.command_buffer import Buffer, CommandBuffer
from gpt2_serve.engine.kernels.cpu.formats import GROUP, WeightFormat
from gpt2_serve.engine.kernels.cpu.host import LANES, Kernel
from gpt2_serve.engine.kernels.cpu.microkernel import MAX_ROWS
from gpt2_serve.engine.kernels.cpu.packing import pack_floats, pack_integers
from gpt2_serve.engine.kernels.cpu.rowwise import NO_NORM, NormWords
from gpt2_serve.engine.kernels.cpu.source import Centring, Source
from gpt2_serve.engine.kernels.cpu.thread_pool import SCRATCH_WORDS
from gpt2_serve.engine.kernels.interface import LayerNorm
from gpt2_serve.models.config import ACTIVATIONS

TASKS_PER_THREAD = 4  # at least, where the work allows, so that the threads end together


class Rounded(NamedTuple):
    """Rows that have been rounded as one matrix's inputs."""

    rows: int
    records: Buffer


class Packed(NamedTuple):
    """A matrix's weights in one format."""

    format: WeightFormat
    address: SupportsIndex
    rounding: quantize.Rounding  # of its inputs
    amx: bool = False


class Matrix:
    def __init__(
        self,
        commands: CommandBuffer,
        format: WeightFormat,
        weight: Floats,
        bias: Floats,
        activation: str = "linear",
        norm: LayerNorm | None = None,
        amx: bool = False,
        centring: Centring | None = None,
    ) -> None:
        """An integer matrix may fold in the layer norm before it."""
        self._commands = commands
        self.inputs, self.width = len(weight), padded_width(weight.shape[1])
        self.depth = format.depth(self.inputs)
        self._groups, kind = -(-self.inputs // GROUP), ACTIVATIONS.index(activation)
        by_columns = weight.flags.f_contiguous and not norm  # a norm's bias is multiplied in row by row
        source = Source(weight if by_columns else np.ascontiguousarray(weight), by_columns, centring)
        self._norm = NormWords.keep(commands, norm) if norm else NO_NORM  # unfolded, for adapters
        if format.integer:
            input_factors, factors = balance(commands, source, norm.gain if norm else 1.0, format.precision)
            epsilon = self._norm.epsilon
            rounding = quantize.Rounding.of_inputs(format, self.inputs, commands.keep(input_factors), epsilon)
            address, product = pack_integers(commands, format, source, factors, norm.bias if norm else None)
            bias = bias + product if norm else bias
        else:
            rounding = quantize.Rounding._make([0] * quantize.ROUNDING_WORDS)
            address = pack_floats(commands, format, source)
        self.exact = self.draft = Packed(format, address, rounding, amx)
        self.bias = commands.keep(bias)
        self._activation = 0 if kind == LINEAR else activation_kernel(kind).address, kind

    @property
    def _packed(self) -> Packed:
        return self.draft if self._commands.drafting else self.exact

    def __call__(
        self,
        x: Buffer | Rounded,
        residual: Buffer | None = None,
        delta: CpuDelta | None = None,
        shifts: int = 0,
    ) -> Buffer:
        """Returns activation(x @ weight + bias + delta), plus the residual or the float32 `shifts` [rows].

        With a delta, x must not have been rounded.
        """
        shrunk, x = self._shrunk(x, delta), self._prepared(x)
        out = self._commands.buffer(x.rows, self.width)
        arguments = out.address, out.width, residual.address if residual else 0, shifts
        self.queue(x, PANEL, linear.store_sums, *arguments, shrunk=shrunk)
        return out

    def rounded_for(self, following: "Matrix", x: Buffer, delta: CpuDelta | None) -> Buffer | Rounded:
        """Returns the result for another integer matrix. Given tasks enough, they round it themselves."""
        blocks = -(-x.rows // linear.BLOCK_ROWS)
        if following._groups * blocks < TASKS_PER_THREAD * self._commands.pool.threads:
            return self(x, delta=delta)
        format, _, rounding, _ = following._packed
        shrunk = self._shrunk(x, delta)
        inputs, out = self._prepared(x), following._records(x.rows, format)
        arguments = out.records.address, x.rows * format.record_bytes, format.record_bytes, *rounding
        self.queue(inputs, GROUP, linear.round_sums, *arguments, shrunk=shrunk)
        return out

    def queue(
        self,
        x: Buffer | Rounded,
        columns: int,
        epilogue: Kernel,
        *arguments: SupportsIndex,
        shrunk: Shrunk | None = None,
    ) -> None:
        """Queues the matmul in tasks of PANEL or GROUP columns. Many threads share a PANEL in strips."""
        format, weights, rounding, amx = self._packed
        x, threads, record = self._prepared(x), self._commands.pool.threads, format.record_bytes
        spans, multiply = -(-self.width // columns), linear.multiplier(format, PANEL)
        wanted = min(-(-TASKS_PER_THREAD * threads // spans), x.rows // (AMX_ROWS if amx else 2 * MAX_ROWS))
        blocks = max(-(-x.rows // linear.BLOCK_ROWS), wanted)
        if amx and x.rows >= LEAST_AMX_ROWS:
            multiply = amx_multiplier(format)
        elif columns == PANEL and 2 * spans * blocks <= threads:  # a strip may be read only half as fast
            spans, columns, multiply = self.width // LANES, LANES, linear.multiplier(format, LANES)
        if isinstance(x, Rounded):
            inputs = x.records.address, record, x.rows * record, 0
        elif format.integer:
            inputs = 0, record, record, x.address
        else:
            inputs = x.address, 4 * x.width, 4 * x.width, 0
        shape = multiply.address, columns, x.rows, blocks
        matrix = weights, format.panel_bytes(self.inputs), self.depth, self.width, self.bias
        delta = (shrunk.expand.address, shrunk.records.address, shrunk.records.width) if shrunk else (0, 0, 0)
        words = *matrix, *self._activation, *shape, *inputs, *delta, *rounding, epilogue.address, *arguments
        self._commands.add(linear.linear, spans * blocks, *words, repeatable=True)

    def rounded(self, x: Buffer, packed: Packed) -> Rounded:
        out, record = self._records(x.rows, packed.format), packed.format.record_bytes
        tasks = min(-(-x.rows // quantize.AT_ONCE), TASKS_PER_THREAD * self._commands.pool.threads)
        arguments = x.address, x.width, self.depth, x.rows, tasks, out.records.address, record
        self._commands.add(quantize.round_inputs, tasks, *arguments, *packed.rounding)
        return out

    def _shrunk(self, x: Buffer | Rounded, delta: CpuDelta | None) -> Shrunk | None:
        if not delta:
            return None
        assert isinstance(x, Buffer)
        return queue_shrink(self._commands, delta, x, self.inputs, self._norm)

    def _prepared(self, x: Buffer | Rounded) -> Buffer | Rounded:
        """Rounds an integer matrix's inputs. One row is left to the matmul, where no thread waits."""
        format = self._packed.format
        if isinstance(x, Rounded) or not format.integer:
            return x
        if x.rows == 1 and CACHE_LINE + self._groups * format.record_bytes <= 8 * SCRATCH_WORDS:
            return x
        return self.rounded(x, self._packed)

    def _records(self, rows: int, format: WeightFormat) -> Rounded:
        return Rounded(rows, self._commands.buffer(rows * self._groups + AMX_ROWS, format.record_bytes // 4))

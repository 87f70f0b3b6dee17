"""The kernel interface on the CPU: each layer packs its weights once, and then queues operations."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from itertools import chain
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from gpt2_serve.engine.adapter import StoredAdapter
from gpt2_serve.engine.batch import (
    BANNED,
    BLOCK_SIZE,
    Batch,
    Details,
    Floats,
    Ints,
    RowLogprobs,
    SamplingBatch,
    TopTokens,
)
from gpt2_serve.engine.kernels.cpu import adapters, attention, draft, logprobs, rowwise, sampling
from gpt2_serve.engine.kernels.cpu.adapters import CpuDelta
from gpt2_serve.engine.kernels.cpu.amx import AMX_ROWS
from gpt2_serve.engine.kernels.cpu.arrays import PANEL, aligned, padded, padded_width
from gpt2_serve.engine.kernels.cpu.command_buffer import Buffer, CommandBuffer, Pinned, Recording, Workspace
from gpt2_serve.engine.kernels.cpu.formats import GROUP, WeightFormat
from gpt2_serve.engine.kernels.cpu.host import AMX_REFUSED, LANES, TARGET, CpuTarget
from gpt2_serve.engine.kernels.cpu.matrix import TASKS_PER_THREAD, Matrix
from gpt2_serve.engine.kernels.cpu.microkernel import MAX_ROWS
from gpt2_serve.engine.kernels.cpu.packing import pack_table
from gpt2_serve.engine.kernels.cpu.sampling import EDIT, PICK, WEIGH
from gpt2_serve.engine.kernels.cpu.source import Centring, fold_lazily
from gpt2_serve.engine.kernels.cpu.weights import Address
from gpt2_serve.engine.kernels.folded_head import FoldedHead
from gpt2_serve.engine.kernels.interface import (
    Attention,
    Kernels,
    LayerNorm,
    Linear,
    Mlp,
    NormedLinear,
    Unary,
    check_weights,
)
from gpt2_serve.engine.kernels.low_rank import factor_type
from gpt2_serve.models.config import ModelConfig
from gpt2_serve.models.formats.lora import MATRICES, AdapterWeights

KeysAndValues = tuple[Pinned, Pinned]

MAX_REPLAYED_ROWS = 32  # past this, Python is under a fiftieth of a step
MAX_RECORDINGS = 8 * MAX_REPLAYED_ROWS  # since each mix of adapted matrices and ranks has its own
LEAST_SAMPLING_PARTS = 8  # of a row. A filter reads them all on one core, which would undo the gain of fewer
_SPAN, _HANDLES = 6, 7  # among the words of a step


class CpuStep(NamedTuple):
    """What decides the operations of a step. The rest of it is in an array at a fixed address."""

    rows: int
    matrices: int = 0  # that its adapters change, as in `Adapter`
    rank: int = 0  # no adapter's is higher


class Head:
    """The output head. It gives logits, or scores tokens without storing any."""

    def __init__(
        self, commands: CommandBuffer, normalize: Unary[Buffer], matrix: Matrix, head: FoldedHead
    ) -> None:
        self._commands, self._normalize, self._matrix = commands, normalize, matrix
        self._shift, self._vocab_size = commands.keep(head.shift), len(head.bias)

    def __call__(self, x: Buffer) -> Buffer:
        normal, shifts = self._normalized(x)
        logits = self._matrix(normal, shifts=shifts.address)
        if self._commands.drafting:
            draft.refine(self._commands, self._matrix, normal, shifts, logits, self._vocab_size)
        return logits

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


class CpuKernels(Kernels[Buffer, CpuStep, KeysAndValues]):
    """Runs the model on Numba kernels and a thread pool.

    The precision is that of the stored matrices. An integer one rounds their inputs too. All other arithmetic
    is in float32. Unless the precision is `float32`, the KV cache is in float16: reading it is most of
    attention.
    """

    name = "numba"
    device = "cpu"
    batch_invariant = True

    def __init__(
        self, precision: str, threads: int = 1, shared: Workspace | None = None, target: CpuTarget = TARGET
    ) -> None:
        """Starts `threads` of its own, unless it is one of several models that share a workspace."""
        self.precision = precision
        self._shares, self._owns_workspace = shared is not None, shared is None
        self._workspace = shared or Workspace(threads)
        self.commands = CommandBuffer(self._workspace)
        self._step = Pinned(np.zeros(8, np.int64))  # as `prepare` fills it, and the operations unpack it
        self._batch: list[Pinned] = []
        self._format = WeightFormat(precision, target)
        self._matrices: list[Matrix] = []  # of the layers
        self._head: Matrix | None = None
        self._context = 0
        self.amx = False
        if self._format.integer and (target.amx or AMX_REFUSED):
            self.amx = target.amx and self._amx_is_right()
            cause = "it failed its check at start" if target.amx else "the system does not allow it"
            self.warnings = () if self.amx else (f"AMX is not used, since {cause}. Batches will be slower",)

    def embedding(self, tokens: Floats, positions: Floats | None) -> Callable[[CpuStep], Buffer]:
        tables = self._keep_table(tokens), 0 if positions is None else self._keep_table(positions)
        width = padded_width(tokens.shape[1])

        def layer(step: CpuStep) -> Buffer:
            out = self.commands.buffer(step.rows, width)
            self.commands.add(rowwise.embed, step.rows, *tables, self._step.address, width, out.address)
            return out

        return layer

    def layer_norm(self, gain: Floats, bias: Floats, epsilon: float) -> Unary[Buffer]:
        norm = rowwise.NormWords.keep(self.commands, LayerNorm(gain, bias, epsilon))

        def layer(x: Buffer) -> Buffer:
            out = self.commands.buffer(x.rows, x.width)
            self.commands.add(rowwise.layer_norm, x.rows, x.address, x.width, out.address, *norm)
            return out

        return layer

    def linear(self, weight: ArrayLike, bias: ArrayLike, activation: str) -> Matrix:
        operands = np.asarray(weight, np.float32), np.asarray(bias, np.float32)
        self._matrices.append(Matrix(self.commands, self._format, *operands, activation, amx=self.amx))
        return self._matrices[-1]

    def normed_linear(
        self, norm: LayerNorm, weight: Floats, bias: Floats, activation: str
    ) -> NormedLinear[Buffer]:
        if not self._format.integer:
            return super().normed_linear(norm, weight, bias, activation)
        self._matrices.append(Matrix(self.commands, self._format, weight, bias, activation, norm, self.amx))
        return self._matrices[-1]

    def mlp(self, up: NormedLinear[Buffer], down: Linear[Buffer]) -> Mlp[Buffer]:
        if not (isinstance(up, Matrix) and isinstance(down, Matrix)):
            return super().mlp(up, down)

        def layer(x: Buffer, up_delta: CpuDelta | None = None, down_delta: CpuDelta | None = None) -> Buffer:
            inner = up(x, delta=up_delta) if down_delta else up.rounded_for(down, x, up_delta)
            return down(inner, x, down_delta)

        return layer

    def attention(self, config: ModelConfig, scale: float) -> Attention[Buffer, CpuStep, KeysAndValues]:
        heads, d, span = config.n_head, config.head_dim, attention.scores_span(config.n_positions)
        self._context = config.n_positions
        scaling, commands = self.commands.keep([scale, *(config.alibi_slopes or [0] * heads)]), self.commands

        def layer(qkv: Buffer, step: CpuStep, cache: KeysAndValues, outputs: Ints | None = None) -> Buffer:
            threads, d_padded = commands.pool.threads, padded_width(d)
            lone_row = qkv.rows == 1 and threads > heads and outputs is None
            splits = -(-d // LANES) if lone_row else min(qkv.rows, -(-TASKS_PER_THREAD * threads // heads))
            out = commands.buffer(qkv.rows, padded_width(heads * d))
            # A replay may need room for a whole context, but a step touches only as much as its own span.
            scratch = commands.buffer(heads * splits, attention.scratch_width(span, d_padded))
            shape = cache[0].address, cache[1].address, heads, d, d_padded, splits
            rest = qkv.address, qkv.width, scaling, scratch.address, out.address, out.width
            first, second = attention.operations(cache[0].array.itemsize, lone_row)
            commands.add(first, heads * splits, *shape, self._step.address, *rest)
            attending = self._step.address if outputs is None else self._step_with_only(outputs)
            commands.add(second, heads * splits, *shape, attending, *rest)
            return out

        return layer

    def head(self, head: FoldedHead, epsilon: float, centring: Centring | None = None) -> Head:
        normalize = self.layer_norm(np.ones_like(head.shift), np.zeros_like(head.shift), epsilon)
        self._head = Matrix(
            self.commands, self._format, head.weight, head.bias, amx=self.amx, centring=centring
        )
        return Head(self.commands, normalize, self._head, head)

    def normed_head(self, norm: LayerNorm, weight: Floats) -> Head:
        head, centring = fold_lazily(self.commands, weight, norm.gain, norm.bias)
        return self.head(head, norm.epsilon, centring)

    def store_adapter(self, weights: AdapterWeights) -> StoredAdapter:
        return adapters.pack_adapter(weights, self.precision)

    def delta(self, step: CpuStep, target: int, rows: Ints | None = None) -> CpuDelta | None:
        if not step.matrices >> target % len(MATRICES) & 1:
            return None
        taken = 0 if rows is None else self.commands.hold(rows)
        handles = self._step.address + 8 * _HANDLES
        return CpuDelta(handles, taken, target, step.rank, factor_type(self.precision))

    def low_bit_copy(self) -> draft.CpuCopy | None:
        if self._head and (formats := draft.formats_for(self._format)):
            return draft.CpuCopy(self.commands, self._matrices, self._head, formats, self._record_picks)
        return None

    def twin(self) -> Self:
        """The twin packs on the same threads. A step steals the tasks of any that is busy with that."""
        twin = copy.copy(self)
        twin.commands = CommandBuffer(self._workspace, self.commands.weights.twin())
        twin._matrices, twin._owns_workspace = [], False
        return twin

    def take_weights(self, twin: Self) -> None:
        self.commands.weights.take(twin.commands.weights)

    def block_bytes(self, config: ModelConfig) -> int:
        return sum(part.array.nbytes for part in self.cache(config, 1))

    def cache(self, config: ModelConfig, num_blocks: int) -> KeysAndValues:
        """Allocates one layer's KV cache. The system gives it memory only as blocks come into use."""
        heads, d = config.n_head, config.head_dim
        dtype = np.float32 if self.precision == "float32" else np.float16
        keys = aligned(num_blocks, heads, d, BLOCK_SIZE, dtype=dtype)
        return Pinned(keys), Pinned(aligned(num_blocks, heads, BLOCK_SIZE, padded_width(d), dtype=dtype))

    def copy_blocks(
        self, old: list[KeysAndValues], sources: list[int], new: list[KeysAndValues], targets: list[int]
    ) -> None:
        for source, target in zip(chain(*old), chain(*new), strict=True):
            target.array[targets] = source.array[sources]

    def prepare(self, batch: Batch) -> CpuStep:
        self.commands.clear()  # of whatever a step that failed had queued
        tiles = batch.tiles(MAX_ROWS)
        arrays = batch.tokens, batch.positions, tiles, batch.block_tables
        self._batch = [Pinned(array) for array in arrays]  # alive until the next, since a step may pause
        sizes = (
            len(tiles),
            batch.block_tables.shape[1],
            attention.scores_span(max(batch.positions.tolist(), default=0) + 1),
        )
        self._step.array[:_HANDLES] = *(part.address for part in self._batch), *sizes
        if not batch.adapters:
            return CpuStep(len(batch.tokens))
        self._batch.append(Pinned(batch.handles()))
        self._step.array[_HANDLES], matrices, rank = self._batch[-1].address, 0, 0
        for adapter in filter(None, batch.adapters):
            matrices, rank = matrices | adapter.matrices, max(rank, adapter.rank)
        # The rank is rounded up, so that there are few recordings.
        return CpuStep(len(batch.tokens), matrices, max(1 << (rank - 1).bit_length(), LANES))

    def replayed(self, forward: Callable[[CpuStep], Buffer]) -> Callable[[CpuStep], Buffer]:
        """Records the command buffer of each small batch size, and replays it, as a CUDA graph would.

        A forward pass starts a step, so no other buffer is in use that a recording might overwrite.
        """
        recordings: dict[tuple[CpuStep, bool], tuple[Recording, Buffer]] = {}
        version = self.commands.weights.version

        def replay(step: CpuStep) -> Buffer:
            nonlocal version
            if version != self.commands.weights.version:
                recordings.clear()
                version = self.commands.weights.version
            if (key := (step, self.commands.drafting)) in recordings:
                recording, hidden = recordings[key]
                self.commands.restore(recording)
                return hidden
            hidden = forward(step)
            if step.rows <= MAX_REPLAYED_ROWS:
                if len(recordings) == MAX_RECORDINGS:
                    del recordings[next(iter(recordings))]
                recordings[key] = self.commands.recording(), hidden
            return hidden

        return replay

    def take(self, x: Buffer, rows: Ints) -> Buffer:
        out = self.commands.buffer(len(rows), x.width)
        self.commands.add(rowwise.take, out.rows, x.address, self.commands.hold(rows), x.width, out.address)
        return out

    def sample(self, logits: Buffer, rows: SamplingBatch, vocab_size: int) -> Ints:
        tokens, _ = self._queue_picks(logits, rows, vocab_size)
        self.finish()
        return tokens

    def _record_picks(self, logits: Buffer, rows: SamplingBatch, vocab_size: int) -> draft.Replay:
        """Returns a function that runs all that is queued, and picks. Its caller keeps `rows` alive."""
        picks = self._queue_picks(logits, rows, vocab_size)
        recording, batch, step = self.commands.recording(), self._batch, self._step.array.copy()
        step[_SPAN] = attention.scores_span(self._context)  # since the positions move on

        def replay() -> tuple[Ints, Floats]:
            self._batch, self._step.array[:] = batch, step
            self.commands.restore(recording)
            self.commands.run()
            return picks

        return replay

    def _queue_picks(self, logits: Buffer, rows: SamplingBatch, vocab_size: int) -> tuple[Ints, Floats]:
        """Returns the arrays that will hold the picks and their margins."""
        (tokens, margins), _scratch, arguments = self._sampler_arguments(logits, rows, vocab_size)
        parts = min(self.commands.pool.threads // max(logits.rows, 1), vocab_size // LANES)
        if parts < LEAST_SAMPLING_PARTS:
            self.commands.add(sampling.sample, logits.rows, EDIT | WEIGH | PICK, 1, *arguments)
        else:
            for phase, tasks in ((EDIT, parts), (WEIGH, parts), (PICK, 1)):
                self.commands.add(sampling.sample, logits.rows * tasks, phase, parts, *arguments)
        return tokens, margins

    def _sampler_arguments(
        self, logits: Buffer, rows: SamplingBatch, vocab_size: int
    ) -> tuple[tuple[Ints, Floats], Buffer, tuple[int, ...]]:
        """Returns the arrays for the picks and their margins, the scratch, and the arguments of `sample`."""
        picks = np.empty(logits.rows, np.int32), np.empty(logits.rows, np.float32)
        scratch = self.commands.buffer(logits.rows, 2 * padded_width(logits.width + logits.width // LANES))
        arrays = map(self.commands.hold, (*picks, *rows))
        return (
            picks,
            scratch,
            (logits.address, logits.width, vocab_size, scratch.address, scratch.width, *arrays),
        )

    def processed(self, logits: Buffer, rows: SamplingBatch, picks: Ints, vocab_size: int) -> Buffer:
        def scratch_after(phases: int) -> Floats:
            _, scratch, arguments = self._sampler_arguments(logits, rows, vocab_size)
            self.commands.add(sampling.sample, logits.rows, phases, 1, *arguments)
            self.finish()
            return scratch.view()[:, :vocab_size]

        out, filtered = self.commands.buffer(logits.rows, logits.width), rows.filtered()
        edited, values = scratch_after(EDIT), out.view()[:, :vocab_size]
        with np.errstate(all="ignore"):  # a row that is not finite stays so
            for row, given, factor in zip(values, edited, rows.column("inverse_temperature"), strict=True):
                np.maximum(given if factor in (0, 1) else (given - given.max()) * factor, BANNED, out=row)
        if filtered.any():
            weights = scratch_after(EDIT | WEIGH | PICK)
            for r in filtered.nonzero()[0]:
                np.putmask(values[r], weights[r] == 0, BANNED)
        out.view()[:, vocab_size:] = BANNED
        return out

    def top_tokens(
        self, logits: Buffer, rows: SamplingBatch, num_top: int, vocab_size: int, width: int
    ) -> TopTokens:
        shape, scratch = (logits.rows, num_top), self.commands.buffer(logits.rows, logits.width)
        found = TopTokens(np.empty(shape, np.int32), *np.empty((2, *shape), np.float32))
        inputs = logits.address, logits.width, vocab_size, width, scratch.address, num_top
        arrays = map(self.commands.hold, (*found, *rows))
        self.commands.add(sampling.top_tokens, logits.rows, *inputs, *arrays)
        self.finish()
        return found

    def logprobs(self, logits: Buffer, tokens: Ints, num_top: int, vocab_size: int) -> RowLogprobs:
        shape, scratch = (logits.rows, num_top), self.commands.buffer(logits.rows, logits.width)
        found = RowLogprobs(
            np.empty(tokens.shape, np.float32), np.empty(shape, np.int32), np.empty(shape, np.float32)
        )
        inputs = (
            logits.address,
            logits.width,
            vocab_size,
            scratch.address,
            self.commands.hold(tokens),
            tokens.size // max(logits.rows, 1),
            num_top,
        )
        self.commands.add(sampling.logprobs, logits.rows, *inputs, *map(self.commands.hold, found))
        self.finish()
        return found

    def details(self, logits: Buffer, tokens: Ints, marks: Floats, vocab_size: int) -> Details:
        found = Details(np.empty(logits.rows, np.int32), *np.empty((3, logits.rows), np.float32))
        scratch, arrays = self.commands.buffer(logits.rows, logits.width), (tokens, padded(marks), *found)
        inputs = logits.address, logits.width, vocab_size, scratch.address
        self.commands.add(sampling.details, logits.rows, *inputs, *map(self.commands.hold, arrays))
        self.finish()
        return found

    def read(self, x: Buffer) -> Floats:
        self.finish()
        return x.view().copy()

    def from_host(self, logits: Floats) -> Buffer:
        self.finish()  # since a queued operation may still use the memory that is lent
        out = self.commands.buffer(len(logits), padded_width(logits.shape[1]))
        out.view()[:, : logits.shape[1]] = logits
        return out

    def finish(self) -> None:
        self.commands.run()

    def scope(self) -> AbstractContextManager[object]:
        return nullcontext()

    def close(self) -> None:
        if self._owns_workspace:
            self._workspace.close()
        self.commands.close()

    def _step_with_only(self, rows: Ints) -> int:
        """Returns the address of a copy of the step that keeps just the tiles with these rows in them."""
        tiles, step = self._batch[2].array, self._step.array.copy()
        kept = Pinned(tiles[np.unique(np.searchsorted(tiles[:, 1], rows, "right") - 1)])
        step[2], step[4] = kept.address, len(kept.array)
        self._batch += kept, Pinned(step)
        return self._batch[-1].address

    def _amx_is_right(self) -> bool:
        """Returns whether AMX gives the register tile's bits, for whole and partial tiles and groups."""
        random, commands, results = np.random.default_rng(0), CommandBuffer(Workspace(1)), []
        x = commands.buffer(2 * AMX_ROWS + 3, GROUP + PANEL)
        x.view()[:] = random.standard_normal((x.rows, x.width))
        weight = random.standard_normal((x.width, 2 * PANEL), np.float32)
        for amx in (False, True):
            results.append(Matrix(commands, self._format, weight, weight[0], amx=amx)(x))
            commands.run()
        return np.array_equal(results[0].view(), results[1].view())

    def _keep_table(self, table: Floats) -> Address:
        """Stores an embedding table. Among several models it lies on disk: it is over a third of GPT-2."""
        if self._shares:
            check_weights(table)
            with suppress(OSError):
                rows = table if table.shape[1] % PANEL == 0 else padded(table)
                return self.commands.weights.address_of(self.commands.weights.map_from_disk(rows))
        return pack_table(self.commands, table)

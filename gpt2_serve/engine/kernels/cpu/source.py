"""A float32 matrix that is being packed. It is the caller's memory, so it is only read, and not past its end.

The head is a third of GPT-2, and a folded copy of it would take longer to write than to compute twice. So
one pass takes the sums that folding needs, and each later pass folds the columns as it reads them.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpt2_serve.engine.batch import Floats, Ints
from gpt2_serve.engine.kernels.cpu.command_buffer import CommandBuffer
from gpt2_serve.engine.kernels.cpu.host import FLOATS, INTEGER, LANES, WORDS, kernel, operation
from gpt2_serve.engine.kernels.cpu.memory import at, doubles, floats, ints, prefetch, unpack
from gpt2_serve.engine.kernels.cpu.packing_vector import add_wide, centred, load_first, wide_dot
from gpt2_serve.engine.kernels.cpu.vector import store
from gpt2_serve.engine.kernels.folded_head import FoldedHead
from gpt2_serve.engine.kernels.interface import check_range

SOURCE_WORDS = 7
_PART_WEIGHTS = 1 << 17
_COLUMNS_AHEAD = 2  # that are prefetched


class Centring(NamedTuple):
    """A head's weight w, of input k and token n, is read as (w - mean[k]) * gain[k] - centres[n]."""

    mean: NDArray[np.float64]
    gain: NDArray[np.float64]
    centres: NDArray[np.float64]


class Source(NamedTuple):
    weight: Floats  # [K, N]
    by_columns: bool  # whether each column is contiguous, as a head's are, or each row
    centring: Centring | None = None

    def parts(self) -> Ints:
        """Returns the bounds of runs of columns. Each is summed alone, so they decide the last bits."""
        count = -(-self.weight.size // _PART_WEIGHTS)
        least, longer = divmod(self.weight.shape[1], count)
        return np.array([least * part + min(part, longer) for part in range(count + 1)], np.int32)

    def words(self, commands: CommandBuffer) -> tuple[int, ...]:
        """Returns the SOURCE_WORDS of an operation. The first reads a column, or is 0 if it lies by rows."""
        if not self.by_columns:
            return 0, commands.hold(self.weight), *self.weight.shape, 0, 0, 0
        centring = [_hold_doubles(commands, each) for each in self.centring] if self.centring else [0] * 3
        return _read_column.address, commands.hold(self.weight.T), *self.weight.shape, *centring


def fold_lazily(
    commands: CommandBuffer, head: Floats, gain: Floats, bias: Floats
) -> tuple[FoldedHead, Centring]:
    """As `fold_head`, but the weight is the plain head [V, D], to be read through the centring."""
    source, (tokens, width) = Source(np.ascontiguousarray(head).T, by_columns=True), head.shape
    bounds, (wide_gain, wide_bias) = source.parts(), np.zeros((2, width + LANES))
    wide_gain[:width], wide_bias[:width] = gain, bias
    sums, (gained, biased) = np.zeros((len(bounds) - 1, width + LANES)), np.empty((2, tokens))
    arrays = [_hold_doubles(commands, each) for each in (wide_gain, wide_bias, sums, gained, biased)]
    commands.add(_sum_head, len(sums), commands.hold(source.weight.T), width, commands.hold(bounds), *arrays)
    commands.run()
    check_range(np.abs(gained).max())
    # NumPy's own reductions, and no BLAS: the bits must not depend on the processor.
    mean = sums.sum(axis=0) / tokens
    shift = (mean * wide_gain)[:width]
    folded = FoldedHead(source.weight, biased.astype(np.float32), shift.astype(np.float32))
    return folded, Centring(mean, wide_gain, (gained - shift.sum()) / width)


def _hold_doubles(commands: CommandBuffer, array: NDArray[np.float64]) -> int:
    return commands.hold(array.view(np.int32))


@operation
def _sum_head(arguments: Any, part: int) -> None:
    """Adds up one part's rows, and multiplies each by the gain and by the bias, all in float64."""
    head, width, bounds, gain, bias, sums, gained, biased = unpack(arguments, 8)
    own = at(doubles(sums), part * (width + LANES))
    for token in range(ints(bounds)[part], ints(bounds)[part + 1]):
        row = at(floats(head), token * width)
        for i in range(0, width, LANES):
            prefetch(at(row, _COLUMNS_AHEAD * width + i), LANES)
            add_wide(at(own, i), load_first(row, i, width))
        doubles(gained)[token] = wide_dot(row, doubles(gain), width)
        doubles(biased)[token] = wide_dot(row, doubles(bias), width)


@kernel(WORDS, INTEGER, INTEGER, INTEGER, FLOATS)
def _read_column(source: Any, column: int, first: int, count: int, out: Any) -> None:
    """Copies `count` weights of a column from row `first` on, in whole vectors."""
    _, weight, depth, _, mean, gain, centres = unpack(source, SOURCE_WORDS)
    start, centre = at(floats(weight), column * depth), doubles(centres)[column] if centres else 0.0
    for k in range(first, first + count, LANES):
        prefetch(at(start, _COLUMNS_AHEAD * depth + k), LANES)
        values = load_first(start, k, depth)
        if centres:
            values = centred(values, at(doubles(mean), k), at(doubles(gain), k), centre)
        store(out, k - first, values)

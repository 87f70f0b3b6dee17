"""Holds what one step hands to the kernels: plain arrays, with the tokens of all sequences packed flat."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpt2_serve.sampling_params import FILTERS

BLOCK_SIZE = 16  # positions in one block of the paged KV cache

Ints = NDArray[np.int32]
Floats = NDArray[np.float32]

# The index of each column of SamplingBatch.params. Kernels look theirs up by name.
SAMPLING_COLUMNS = {name: i for i, name in enumerate(("inverse_temperature", "uniform", *FILTERS))}


def blocks_for(num_tokens: int) -> int:
    return -(-num_tokens // BLOCK_SIZE)


@dataclass(frozen=True)
class Batch:
    """The T tokens of a step, from S sequences. Each token is one row of the model's matrices."""

    tokens: Ints  # [T]
    positions: Ints  # [T], consecutive within a sequence
    starts: Ints  # [S + 1]: sequence s owns rows starts[s] to starts[s + 1]
    block_tables: Ints  # [S, B]: position p of sequence s lives in block [s, p // BLOCK_SIZE]

    def slots(self) -> Ints:
        """Returns the cache slot [T] of each row's key and value, as block * BLOCK_SIZE + offset."""
        sequences = np.arange(len(self.block_tables)).repeat(self.starts[1:] - self.starts[:-1])
        columns, offsets = np.divmod(self.positions, BLOCK_SIZE)
        slots: Ints = self.block_tables[sequences, columns] * BLOCK_SIZE + offsets
        return slots

    def tiles(self, max_rows: int) -> Ints:
        """Cuts each sequence into tiles of rows that attend together: [N, (sequence, first row, rows)]."""
        starts, ends = self.starts[:-1], self.starts[1:]
        if len(self.tokens) == len(starts):  # the commonest step, with one row from each sequence
            tiles = np.ones((len(starts), 3), np.int32)
            tiles[:, 0] = tiles[:, 1] = starts
            return tiles
        counts = (ends - starts + (max_rows - 1)) // max_rows
        sequences = np.arange(len(counts)).repeat(counts)
        tiles = np.empty((len(sequences), 3), np.int32)
        tiles[:, 0] = sequences
        tiles[:, 1] = (starts - (counts.cumsum() - counts) * max_rows)[sequences]
        tiles[:, 1] += np.arange(0, len(sequences) * max_rows, max_rows, dtype=np.int32)
        tiles[:, 2] = np.minimum(ends[sequences] - tiles[:, 1], max_rows)
        return tiles


class SamplingBatch(NamedTuple):
    """Tells each of R rows of logits how to pick its token.

    The logit edits apply first, then the temperature, and then the filters in the order of FILTERS. A filter
    keeps the tokens that tie with the last one that it keeps. The other two columns of `params` are:

    - inverse_temperature: 0 picks the largest logit, and the lowest id among equals;
    - uniform: a point in [0, 1) of the cumulative distribution, in the order of ids.
    """

    # Row r's edits are edit_starts[r] to edit_starts[r + 1], at most one for each token.
    edit_starts: Ints  # [R + 1]
    edit_tokens: Ints  # [E]
    edit_values: Floats  # [E, 3]: add a bias, apply a repetition penalty, subtract a penalty
    params: Floats  # [R, len(SAMPLING_COLUMNS)]

    def column(self, name: str) -> Floats:
        """Returns a view [R] of one column of `params`."""
        return self.params[:, SAMPLING_COLUMNS[name]]


class Logprobs(NamedTuple):
    """The log-probability of each row's token, and its top K log-probabilities."""

    chosen: Floats  # [R]
    top_ids: Ints  # [R, K], most likely first
    top: Floats  # [R, K]


class Details(NamedTuple):
    """What a detailed score adds to a log-probability."""

    rank: Ints  # [R]: one more than the number of tokens that are likelier than the row's
    entropy: Floats  # [R]
    marked: Floats  # [R]: the log-probability of all the marked tokens together

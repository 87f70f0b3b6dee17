"""What one step hands to the kernels: plain arrays, with the tokens of all sequences packed flat."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

BLOCK_SIZE = 16  # positions in one block of the key-value cache

Ints = NDArray[np.int32]
Floats = NDArray[np.float32]


def blocks_for(num_tokens: int) -> int:
    return -(-num_tokens // BLOCK_SIZE)


@dataclass(frozen=True)
class Batch:
    tokens: Ints  # [T]
    positions: Ints  # [T], consecutive within a sequence
    starts: Ints  # [S + 1]: sequence s owns rows starts[s] to starts[s + 1]
    block_tables: Ints  # [S, B]: position p of sequence s lives in block [s, p // BLOCK_SIZE]

    def owners(self) -> NDArray[np.intp]:
        """[T]: the sequence of each row."""
        return np.repeat(np.arange(len(self.starts) - 1), np.diff(self.starts))

    def slots(self) -> Ints:
        """[T]: where each token's key and value go, as block * BLOCK_SIZE + offset."""
        blocks = self.block_tables[self.owners(), self.positions // BLOCK_SIZE]
        return (blocks * BLOCK_SIZE + self.positions % BLOCK_SIZE).astype(np.int32)

    def tiles(self, most_rows: int) -> Ints:
        """[N, 3]: (sequence, first row, rows) for runs of one sequence's rows, which attend together."""
        starts = self.starts.tolist()
        return np.array(
            [
                (sequence, row, min(most_rows, starts[sequence + 1] - row))
                for sequence in range(len(starts) - 1)
                for row in range(starts[sequence], starts[sequence + 1], most_rows)
            ],
            np.int32,
        )


class SamplingBatch(NamedTuple):
    """How each of R rows picks its token. The steps apply in the order of the fields."""

    # Row r's edits are edit_starts[r] to edit_starts[r + 1], at most one for each token.
    edit_starts: Ints  # [R + 1]
    edit_tokens: Ints  # [E]
    edit_values: Floats  # [E, 3]: add a bias, apply a repetition penalty, subtract a penalty
    inverse_temperature: Floats  # [R]; 0 picks the largest logit, and the lowest id among equals
    top_k: Ints  # [R]; 0 is off. Tokens that tie with the last one kept are kept, for top_p too
    top_p: Floats  # [R]
    min_p: Floats  # [R]
    uniform: Floats  # [R] in [0, 1): picks from the cumulative distribution, in the order of ids


class Logprobs(NamedTuple):
    chosen: Floats  # [R]
    top_ids: Ints  # [R, K], most likely first
    top: Floats  # [R, K]


class Details(NamedTuple):
    rank: Ints  # [R]: one more than the number of tokens that are likelier than the row's
    entropy: Floats  # [R]
    marked: Floats  # [R]: the log-probability of all the marked tokens together

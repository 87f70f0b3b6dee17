"""Holds what one step hands to the kernels: plain arrays, with the tokens of all sequences packed flat."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpt2_serve.engine.adapter import Adapter
from gpt2_serve.sampling_params import FILTERS, OPTIONS

BLOCK_SIZE = 16  # positions in one block of the paged KV cache

Ints = NDArray[np.int32]
Floats = NDArray[np.float32]

# The index of each column of SamplingBatch.params. Kernels look theirs up by name.
SAMPLING_COLUMNS = {
    name: i for i, name in enumerate(("inverse_temperature", "key_low", "key_high", "mask", *FILTERS))
}
NOISE_GROUP = 256  # consecutive ids, which a pick first chooses among as one
BANNED = -1e30  # stands for a logit of -inf. The kernels take any that is not finite for a model's failure


def noise_bits(counter: Any, key_low: Any, key_high: Any) -> Any:
    """Returns 23 random bits. It takes int64 values or arrays, and uses MurmurHash3's finalizer twice."""
    x = counter * 0x9E3779B1
    for key in (key_low, key_high):
        x = (x ^ key) & 0xFFFFFFFF
        x = (x ^ x >> 16) * 0x85EBCA6B & 0xFFFFFFFF
        x = (x ^ x >> 13) * 0xC2B2AE35 & 0xFFFFFFFF
        x = x ^ x >> 16
    return x >> 9


def inverse_of(temperature: float) -> float:
    """It is bounded, so that its product with any difference of logits is a number."""
    return 1 / min(max(temperature, 1e-20), 1e20)


def blocks_for(num_tokens: int) -> int:
    return -(-num_tokens // BLOCK_SIZE)


def mask_words(vocab_size: int) -> int:
    """Returns the length of a bitmask of tokens. Token t is bit t % 32 of word t // 32."""
    return -(-vocab_size // 32)


@dataclass(frozen=True)
class Batch:
    """The T tokens of a step, from S sequences. Each token is one row of the model's matrices."""

    tokens: Ints  # [T]
    positions: Ints  # [T], consecutive within a sequence
    starts: Ints  # [S + 1]: sequence s owns rows starts[s] to starts[s + 1]
    block_tables: Ints  # [S, B]: position p of sequence s lives in block [s, p // BLOCK_SIZE]
    adapters: tuple[Adapter | None, ...] = ()  # [S], or empty if no sequence has one

    @cached_property
    def _sequences(self) -> NDArray[np.intp]:
        """The sequence [T] that each row belongs to."""
        return np.arange(len(self.block_tables)).repeat(self.starts[1:] - self.starts[:-1])

    def slots(self) -> Ints:
        """Returns the cache slot [T] of each row's key and value, as block * BLOCK_SIZE + offset."""
        columns, offsets = np.divmod(self.positions, BLOCK_SIZE)
        slots: Ints = self.block_tables[self._sequences, columns] * BLOCK_SIZE + offsets
        return slots

    def handles(self) -> NDArray[np.int64]:
        """Returns the handle [T] of each row's adapter, or 0. Some sequence must have one."""
        own = [adapter.stored.handle if adapter else 0 for adapter in self.adapters]
        return np.array(own, np.int64)[self._sequences]

    def tiles(self, max_rows: int) -> Ints:
        """Cuts each sequence into tiles of rows that attend together: [N, (sequence, first row, rows)]."""
        if len(self.tokens) == len(self.block_tables):  # the commonest step, with one row from each sequence
            tiles = np.ones((len(self.tokens), 3), np.int32)
            tiles[:, 0] = tiles[:, 1] = self.starts[:-1]
            return tiles
        if len(self.block_tables) == 1 and len(self.tokens) <= max_rows:  # a lone sequence, with its draft
            return np.array([[0, 0, len(self.tokens)]], np.int32)
        (firsts,) = ((np.arange(len(self.tokens)) - self.starts[self._sequences]) % max_rows == 0).nonzero()
        tiles = np.empty((len(firsts), 3), np.int32)
        tiles[:, 0], tiles[:, 1] = self._sequences[firsts], firsts
        tiles[:-1, 2], tiles[-1, 2] = firsts[1:] - firsts[:-1], len(self.tokens) - firsts[-1]
        return tiles


class SamplingBatch(NamedTuple):
    """Tells each of R rows of logits how to pick its token.

    The logit edits and the mask apply first, then the temperature, and then the filters in the order of
    FILTERS. A filter keeps the tokens that tie with the last one that it keeps. The other columns are:

    - inverse_temperature: 0 picks the largest logit, and the lowest id among equals;
    - key_low, key_high: two integers of 24 bits, which decide the row's noise;
    - mask: which of `masks` has the tokens that the row may pick, counting from 1. 0 allows all.

    A pick is Gumbel-max, so a small change in the logits seldom changes it. Each candidate draws
    `-log((noise_bits + 0.5) / 2**23)`, and the largest weight divided by its draw wins. Groups of ids compete
    first, by their total weights, and then the ids in the winning group. That is exact, and needs few draws.
    Group g's counter is 2g + 1, and id i's is 2i.
    """

    # Row r's edits are edit_starts[r] to edit_starts[r + 1], at most one for each token.
    edit_starts: Ints  # [R + 1]
    edit_tokens: Ints  # [E]
    edit_values: Floats  # [E, 3]: add a bias, apply a repetition penalty, subtract a penalty
    masks: Ints  # [M, mask_words(V)]
    params: Floats  # [R, len(SAMPLING_COLUMNS)]

    @classmethod
    def unedited(cls, params: Floats) -> "SamplingBatch":
        """Returns rows with these options, and no edit or mask."""
        edits = np.zeros(len(params) + 1, np.int32), np.empty(0, np.int32), np.empty((0, 3), np.float32)
        rows = cls(*edits, np.empty((0, 1), np.int32), params.copy())
        rows.column("mask")[:] = 0
        return rows

    @classmethod
    def at_temperature(cls, temperature: float, count: int) -> "SamplingBatch":
        """Returns rows with no edit, mask or filter."""
        values = {name: OPTIONS[name].default for name in FILTERS}
        values["inverse_temperature"] = inverse_of(temperature)
        row = np.array([values.get(name, 0) for name in SAMPLING_COLUMNS], np.float32)
        return cls.unedited(np.tile(row, (count, 1)))

    def filtered(self) -> NDArray[np.bool_]:
        """Says of each row whether it samples through a filter."""
        is_on = [self.column(name) != OPTIONS[name].default for name in FILTERS]
        found: NDArray[np.bool_] = np.any(is_on, axis=0) & (self.column("inverse_temperature") > 0)
        return found

    def column(self, name: str) -> Floats:
        """Returns a view [R] of one column of `params`."""
        return self.params[:, SAMPLING_COLUMNS[name]]

    def take(self, rows: Ints) -> "SamplingBatch":
        """Returns the batch of some rows, which are in rising order."""
        counts = np.diff(self.edit_starts)
        edits = np.isin(np.arange(len(counts)), rows).repeat(counts)
        starts = np.cumsum([0, *counts[rows]], dtype=np.int32)
        return SamplingBatch(
            starts, self.edit_tokens[edits], self.edit_values[edits], self.masks, self.params[rows]
        )


class RowLogprobs(NamedTuple):
    """The log-probability of each row's token, and its top K log-probabilities."""

    chosen: Floats  # [R], or [R, N] for N tokens in each row
    top_ids: Ints  # [R, K], most likely first, and the lowest id among equal logits
    top: Floats  # [R, K]


class TopTokens(NamedTuple):
    """Each row's best K tokens, the best first. Where fewer are allowed, the other scores are -inf."""

    ids: Ints  # [R, K]
    scores: Floats  # [R, K]
    logprobs: Floats  # [R, K]: the model's own, before any edit


class Details(NamedTuple):
    """What a detailed score adds to a log-probability."""

    rank: Ints  # [R]: one more than the number of tokens that are likelier than the row's
    entropy: Floats  # [R]
    marked: Floats  # [R]: the log-probability of all the marked tokens together
    variance: Floats  # [R]: of the log-probability, whose mean is minus the entropy

"""Turns sequences' options and histories into the arrays that the sampling kernels read."""

import copy
import functools
import hashlib
import logging
import math
from array import array

import numpy as np
from numpy.typing import NDArray

from gpt2_serve.engine.batch import SAMPLING_COLUMNS, Floats, Ints, SamplingBatch, inverse_of, mask_words
from gpt2_serve.engine.masker import Masker
from gpt2_serve.engine.sequence import Sequence
from gpt2_serve.engine.step import RowTable
from gpt2_serve.errors import InvalidRequest
from gpt2_serve.sampling_params import FILTERS

logger = logging.getLogger(__name__)

_KEY = slice(SAMPLING_COLUMNS["key_low"], SAMPLING_COLUMNS["key_high"] + 1)
_digits = functools.cache(b"%d".__mod__)  # of a position: formatting costs as much as hashing
_NO_EDITS = np.empty(0, np.int32), np.empty((0, 3), np.float32)


class LogitEdits:
    """Applies one sequence's logit bias, penalties and `min_tokens`, as sparse edits of its logits.

    It keeps the edits from step to step, so each new token costs one update.
    """

    def __init__(self, sequence: Sequence) -> None:
        self._sampling = sampling = sequence.sampling
        self._num_read = sequence.num_prompt
        self._counts: dict[int, int] = {}  # of the generated tokens
        self._index: dict[int, int] = {}  # of each edited token, in the two arrays
        self.tokens, self.values = array("i"), array("f")  # as in a SamplingBatch
        self.has_penalties = _has_penalties(sequence)
        self._is_counted = bool(sampling.presence_penalty or sampling.frequency_penalty)
        self._repeated = array("f", (0, sampling.repetition_penalty, 0))  # the values of a token once seen
        if sampling.repetition_penalty != 1:
            # As in transformers, the repetition penalty counts the prompt. As at OpenAI, the others do not.
            self.tokens.extend(set(sequence.tokens[: sequence.num_prompt]))
            self.values = self._repeated * len(self.tokens)
            self._index = dict(zip(self.tokens, range(0, len(self.values), 3), strict=True))
        for token, bias in sampling.logit_bias:
            self.values[self._find(token)] = bias
        self._may_stop_at = sequence.num_prompt + sequence.min_tokens
        self._banned = sequence.stop_ids if sequence.min_tokens else frozenset()
        for token in self._banned:
            self.values[self._find(token) + 2] = math.inf

    def update(self, tokens: list[int], position: int) -> None:
        """Brings the edits up to date for the token at `position`. Penalties need every earlier token."""
        while self.has_penalties and self._num_read < len(tokens):
            token = tokens[self._num_read]
            self._num_read += 1
            if token in self._index:
                self.values[self._index[token] + 1] = self._repeated[1]
            else:
                self._index[token] = len(self.values)
                self.tokens.append(token)
                self.values += self._repeated
            if self._is_counted:
                self._counts[token] = self._counts.get(token, 0) + 1
                if token not in self._banned:
                    self._subtract_penalties(token)
        if self._banned and position >= self._may_stop_at:
            for token in self._banned:
                self._subtract_penalties(token)
            self._banned = frozenset()

    def fork(self) -> "LogitEdits":
        fork = copy.copy(self)
        fork._counts, fork._index = self._counts.copy(), self._index.copy()
        fork.tokens, fork.values = self.tokens[:], self.values[:]
        return fork

    def _subtract_penalties(self, token: int) -> None:
        count, sampling = self._counts.get(token, 0), self._sampling
        penalty = sampling.presence_penalty + count * sampling.frequency_penalty if count else 0
        self.values[self._index[token] + 2] = penalty

    def _find(self, token: int) -> int:
        """Returns where a token's three values begin. A new token gets values that change nothing."""
        i = self._index.get(token)
        if i is None:
            i = self._index[token] = len(self.values)
            self.tokens.append(token)
            self.values.extend((0.0, 1.0, 0.0))
        return i


def _has_penalties(sequence: Sequence) -> bool:
    sampling = sequence.sampling
    return bool(sampling.repetition_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty)


class Sampler:
    """Packs a `SamplingBatch` for each step. It keeps each sequence's state until `forget` is called."""

    def __init__(self, vocab_size: int) -> None:
        self.vocab_size = vocab_size
        self.masker = Masker(vocab_size)
        self._no_masks = np.empty((0, mask_words(vocab_size)), np.int32)
        self._params = RowTable(len(SAMPLING_COLUMNS), np.float32, self._join)
        self._noise: dict[Sequence, hashlib.blake2b] = {}  # hashes that lack only a position
        self._edits: dict[Sequence, LogitEdits] = {}
        self._masked: set[Sequence] = set()
        self._reading: set[Sequence] = set()  # their edits or masks depend on every earlier token
        self.failures: dict[Sequence, Exception] = {}  # why a sequence's row was allowed no token

    def needs_last_tokens(self, sequences: list[Sequence]) -> bool:
        """Returns whether a penalty or a processor must read a token that is still on the device."""
        reading = self._reading
        return bool(reading) and any(s in reading and s.num_computed >= len(s.tokens) for s in sequences)

    def pack(self, sequences: list[Sequence], positions: list[int] | None = None) -> SamplingBatch:
        """Gives each sequence a row for its next token, and one more for each token of its draft.

        `positions` are those of the tokens to pick. They are needed if a sequence has a token in flight.
        """
        if positions is None:
            positions = [len(sequence.tokens) + i for sequence in sequences for i in _ahead(sequence)]
        if len(positions) > len(sequences):
            sequences = [sequence for sequence in sequences for _ in _ahead(sequence)]
        params = self._params.gather(sequences)
        if self._noise:
            params[:, _KEY] = self._keys(sequences, positions)
        masks = self._pack_masks(sequences, positions, params) if self._masked else self._no_masks
        if not self._edits:
            return SamplingBatch(np.zeros(len(sequences) + 1, np.int32), *_NO_EDITS, masks, params)
        return SamplingBatch(*self._pack_edits(sequences, positions), masks, params)

    def move(self, rows: SamplingBatch, sequences: list[Sequence], positions: list[int]) -> bool:
        """Gives the rows that `pack` made the noise of other positions. False if more than that differs."""
        if len(rows.edit_tokens) or len(rows.masks) or not self._reading.isdisjoint(sequences):
            return False
        rows.params[:, _KEY] = self._keys(sequences, positions)
        return True

    def forget(self, sequence: Sequence) -> None:
        self._params.remove(sequence)
        self._noise.pop(sequence, None)
        self._edits.pop(sequence, None)
        self._masked.discard(sequence)
        self._reading.discard(sequence)
        self.failures.pop(sequence, None)

    def _join(self, sequence: Sequence) -> list[float]:
        """Sets up a new sequence, and returns its row of `SamplingBatch.params`, with no noise or mask."""
        sampling = sequence.sampling
        values = {name: getattr(sampling, name) for name in FILTERS}
        if not sampling.greedy:
            values["inverse_temperature"] = inverse_of(sampling.temperature)
            self._noise[sequence] = hashlib.blake2b(
                b"%d %d " % (sequence.seed, sequence.choice), digest_size=8
            )
        penalized = _has_penalties(sequence)
        if sampling.logit_bias or sequence.min_tokens or penalized:
            self._edits[sequence] = LogitEdits(sequence)
        if sequence.processors or len(sequence.stop_ids) == self.vocab_size:
            self._masked.add(sequence)
        if penalized or (sequence.processors and any(each.reads_tokens for each in sequence.processors)):
            self._reading.add(sequence)
        return [values.get(name, 0) for name in SAMPLING_COLUMNS]

    def _pack_edits(self, sequences: list[Sequence], positions: list[int]) -> tuple[Ints, Ints, Floats]:
        starts, tokens, values = [0], [], []
        count, find = 0, self._edits.get
        for sequence, position in zip(sequences, positions, strict=True):
            if edits := find(sequence):
                known = sequence.tokens
                if sequence.draft and (drafted := sequence.draft[: position - len(known)]):
                    edits, known = edits.fork(), known + drafted
                edits.update(known, position)
                tokens.append(edits.tokens)
                values.append(edits.values)
                count += len(edits.tokens)
            starts.append(count)
        return (
            np.array(starts, np.int32),
            np.frombuffer(bytearray().join(tokens), np.int32),
            np.frombuffer(bytearray().join(values), np.float32).reshape(count, 3),
        )

    def _pack_masks(self, sequences: list[Sequence], positions: list[int], params: Floats) -> Ints:
        """Runs the logits processors. If one fails, its row is allowed no token, and so picks -1."""
        rows = [row for row, s in enumerate(sequences) if s in self._masked and not s.done]
        params[rows, SAMPLING_COLUMNS["mask"]] = range(1, len(rows) + 1)
        masks = np.zeros((len(rows), mask_words(self.vocab_size)), np.int32)
        for row, mask in zip(rows, masks, strict=True):
            sequence, position = sequences[row], positions[row]
            drafted = sequence.draft[: position - len(sequence.tokens)]
            leader = sequence.leader
            leader.holds_engine = True
            try:
                mask[:] = self.masker.mask(sequence, drafted, position)
            except Exception as error:
                if not drafted:  # a draft may be rejected. If not, its row is run again with no draft
                    self.failures[sequence] = error
                    if not isinstance(error, InvalidRequest):
                        logger.exception("A logits processor failed")
            leader.holds_engine = False
        return masks

    def _keys(self, sequences: list[Sequence], positions: list[int]) -> NDArray[np.uint32]:
        """Returns the key [R, 2] of each token's noise: a hash of the seed, the choice and the position."""
        digests, find = [], self._noise.get
        for sequence, position in zip(sequences, positions, strict=True):
            if begun := find(sequence):
                noise = begun.copy()
                noise.update(_digits(position))
                digests.append(noise.digest())
            else:
                digests.append(bytes(8))
        keys: NDArray[np.uint32] = np.frombuffer(b"".join(digests), "<u4").reshape(-1, 2) >> 8
        return keys


def _ahead(sequence: Sequence) -> range:
    return range(1 + len(sequence.draft))

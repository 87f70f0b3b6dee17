"""Turns sequences' options and histories into the arrays that the sampling kernels read."""

import copy
import functools
import hashlib
import math
from array import array

import numpy as np

from gpt2_serve.engine.batch import SAMPLING_COLUMNS, Floats, SamplingBatch
from gpt2_serve.engine.row_table import RowTable
from gpt2_serve.engine.sequence import Sequence
from gpt2_serve.sampling_params import FILTERS

_BYTE_WEIGHTS = np.array([2**-24, 2**-16, 2**-8], np.float32)  # three bytes, as a little-endian fraction
_digits = functools.cache(b"%d".__mod__)  # of a position: formatting costs as much as hashing
_NO_EDITS = np.empty(0, np.int32), np.empty((0, 3), np.float32)


class _LogitsProcessor:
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

    def fork(self) -> "_LogitsProcessor":
        fork = copy.copy(self)
        fork._counts, fork._index = self._counts.copy(), self._index.copy()
        fork.tokens, fork.values = self.tokens[:], self.values[:]
        return fork

    def _subtract_penalties(self, token: int) -> None:
        count, sampling = self._counts.get(token, 0), self._sampling
        penalty = sampling.presence_penalty + count * sampling.frequency_penalty if count else 0
        self.values[self._index[token] + 2] = penalty

    def _find(self, token: int) -> int:
        """Returns where a token's three values begin. A new token gets ones that change nothing."""
        i = self._index.get(token)
        if i is None:
            i = self._index[token] = len(self.values)
            self.tokens.append(token)
            self.values.extend((0.0, 1.0, 0.0))
        return i


class Sampler:
    """Keeps what it has worked out about a sequence until it is told to `forget` it."""

    def __init__(self) -> None:
        self._params = RowTable(len(SAMPLING_COLUMNS), np.float32, self._join)
        self._noise: dict[Sequence, hashlib.blake2b] = {}  # hashes that lack only a position
        self._processors: dict[Sequence, _LogitsProcessor] = {}

    def needs_last_tokens(self, sequences: list[Sequence]) -> bool:
        """Returns whether a penalty must count a token that is still on the device."""
        find = self._processors.get
        return bool(self._processors) and any(
            (processor := find(s)) and processor.has_penalties and s.num_computed >= len(s.tokens)
            for s in sequences
        )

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
            params[:, SAMPLING_COLUMNS["uniform"]] = self._uniforms(sequences, positions)
        if not self._processors:
            return SamplingBatch(np.zeros(len(sequences) + 1, np.int32), *_NO_EDITS, params)

        starts, tokens, values = [0], [], []
        count, find = 0, self._processors.get
        for sequence, position in zip(sequences, positions, strict=True):
            if processor := find(sequence):
                known = sequence.tokens
                if sequence.draft and (drafted := sequence.draft[: position - len(known)]):
                    processor, known = processor.fork(), known + drafted
                processor.update(known, position)
                tokens.append(processor.tokens)
                values.append(processor.values)
                count += len(processor.tokens)
            starts.append(count)
        return SamplingBatch(
            np.array(starts, np.int32),
            np.frombuffer(bytearray().join(tokens), np.int32),
            np.frombuffer(bytearray().join(values), np.float32).reshape(count, 3),
            params,
        )

    def forget(self, sequence: Sequence) -> None:
        self._params.remove(sequence)
        self._noise.pop(sequence, None)
        self._processors.pop(sequence, None)

    def _join(self, sequence: Sequence) -> list[float]:
        """Sets up a new sequence, and returns its row of `SamplingBatch.params`, with no noise."""
        sampling = sequence.sampling
        values = {name: getattr(sampling, name) for name in FILTERS}
        if not sampling.greedy:
            # Bounded, so that its product with any difference of logits is a number.
            values["inverse_temperature"] = 1 / min(max(sampling.temperature, 1e-20), 1e20)
            self._noise[sequence] = hashlib.blake2b(
                b"%d %d " % (sequence.seed, sequence.choice), digest_size=3
            )
        if sampling.logit_bias or sequence.min_tokens or _has_penalties(sequence):
            self._processors[sequence] = _LogitsProcessor(sequence)
        return [values.get(name, 0) for name in SAMPLING_COLUMNS]

    def _uniforms(self, sequences: list[Sequence], positions: list[int]) -> Floats:
        """Returns each token's noise: a multiple of 2**-24 in [0, 1), or 0 for a greedy sequence.

        It is a hash of the seed, the choice and the position. People publish seeds, so it never changes.
        """
        digests, find = [], self._noise.get
        for sequence, position in zip(sequences, positions, strict=True):
            if begun := find(sequence):
                noise = begun.copy()
                noise.update(_digits(position))
                digests.append(noise.digest())
            else:
                digests.append(b"\0\0\0")
        uniforms: Floats = np.frombuffer(b"".join(digests), np.uint8).reshape(-1, 3).dot(_BYTE_WEIGHTS)
        return uniforms


def _ahead(sequence: Sequence) -> range:
    return range(1 + len(sequence.draft))


def _has_penalties(sequence: Sequence) -> bool:
    sampling = sequence.sampling
    return bool(sampling.repetition_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty)

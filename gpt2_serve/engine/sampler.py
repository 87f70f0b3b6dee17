"""Turns sequences' options and histories into the arrays that the sampling kernels read."""

import copy
import hashlib
import math
from collections import Counter
from collections.abc import Iterator
from weakref import WeakKeyDictionary

import numpy as np

from gpt2_serve.engine.batch import SAMPLING_COLUMNS, SamplingBatch
from gpt2_serve.engine.sequence import Sequence
from gpt2_serve.sampling_params import FILTERS


def uniform(seed: int, choice: int, position: int) -> float:
    """Returns one token's noise: a multiple of 2**-24 in [0, 1), and a function of these three alone."""
    digest = hashlib.blake2b(b"%d %d %d" % (seed, choice, position), digest_size=3).digest()
    return int.from_bytes(digest, "little") / (1 << 24)


class _LogitsProcessor:
    """Applies one sequence's logit bias, penalties and `min_tokens`, as sparse edits of its logits.

    It keeps the edits from step to step, so each new token costs one update.
    """

    def __init__(self, sequence: Sequence) -> None:
        self._bias = dict(sequence.sampling.logit_bias)
        self._prompt = set(sequence.tokens[: sequence.num_prompt])
        self._counts: Counter[int] = Counter()
        self._num_read = 0
        self._index: dict[int, int] = {}  # of each edited token, in the two arrays
        size = sequence.max_length + len(self._bias) + len(sequence.stop_ids)
        self._tokens = np.empty(size, np.int32)
        self._values = np.empty((size, 3), np.float32)
        penalized = self._prompt if sequence.sampling.repetition_penalty != 1 else ()
        for token in (*self._bias, *penalized):
            self._write(sequence, token)

    def current(self, sequence: Sequence) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields the edits for the next token, and then for the one after each token of the draft."""
        yield self._read(sequence, sequence.tokens[sequence.num_prompt + self._num_read :])
        ahead = self
        for token in sequence.draft:
            ahead = ahead._fork()
            yield ahead._read(sequence, [token])

    def _read(self, sequence: Sequence, new: list[int]) -> tuple[np.ndarray, np.ndarray]:
        self._num_read += len(new)
        self._counts.update(new)
        for token in (*new, *sequence.stop_ids):
            self._write(sequence, token)
        return self._tokens[: len(self._index)], self._values[: len(self._index)]

    def _fork(self) -> "_LogitsProcessor":
        fork = copy.copy(self)
        fork._counts, fork._index = self._counts.copy(), self._index.copy()
        fork._tokens, fork._values = self._tokens.copy(), self._values.copy()
        return fork

    def _write(self, sequence: Sequence, token: int) -> None:
        sampling, count = sequence.sampling, self._counts[token]
        # As in transformers, the repetition penalty counts the prompt. As at OpenAI, the others do not.
        repetition = sampling.repetition_penalty if count or token in self._prompt else 1.0
        penalty = sampling.presence_penalty + count * sampling.frequency_penalty if count else 0.0
        if token in sequence.stop_ids and self._num_read < sequence.min_tokens:
            penalty = math.inf
        i = self._index.setdefault(token, len(self._index))
        self._tokens[i] = token
        self._values[i] = self._bias.get(token, 0.0), repetition, penalty


class Sampler:
    def __init__(self) -> None:
        self._processors: WeakKeyDictionary[Sequence, _LogitsProcessor] = WeakKeyDictionary()

    def pack(self, sequences: list[Sequence]) -> SamplingBatch:
        """Gives each sequence a row for its next token, and one more for each token of its draft."""
        starts, tokens, values = [0], [np.empty(0, np.int32)], [np.empty((0, 3), np.float32)]
        for sequence in sequences:
            if not _needs_processor(sequence):
                starts += starts[-1:] * (1 + len(sequence.draft))
                continue
            if sequence not in self._processors:
                self._processors[sequence] = _LogitsProcessor(sequence)
            for edited, edit_values in self._processors[sequence].current(sequence):
                tokens.append(edited)
                values.append(edit_values)
                starts.append(starts[-1] + len(edited))
        rows = [_columns(s, len(s.tokens) + i) for s in sequences for i in range(1 + len(s.draft))]
        params = np.array(rows, np.float32).reshape(len(rows), len(SAMPLING_COLUMNS))
        return SamplingBatch(
            np.array(starts, np.int32), np.concatenate(tokens), np.concatenate(values), params
        )


def _columns(sequence: Sequence, position: int) -> list[float]:
    """Returns the row of `SamplingBatch.params` that picks the token at `position`."""
    sampling = sequence.sampling
    values = {name: getattr(sampling, name) for name in FILTERS} | {"inverse_temperature": 0, "uniform": 0}
    if not sampling.greedy:
        # Bounded, so that its product with any difference of logits is a number.
        values["inverse_temperature"] = 1 / min(max(sampling.temperature, 1e-20), 1e20)
        values["uniform"] = uniform(sequence.seed, sequence.choice, position)
    return [values[name] for name in SAMPLING_COLUMNS]


def _needs_processor(sequence: Sequence) -> bool:
    sampling = sequence.sampling
    return bool(
        sampling.logit_bias
        or sampling.repetition_penalty != 1
        or sampling.presence_penalty
        or sampling.frequency_penalty
        or sequence.num_generated < sequence.min_tokens
    )

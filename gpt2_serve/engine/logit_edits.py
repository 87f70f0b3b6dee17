"""Turns a sequence's biases and penalties into sparse edits of its logits."""

import copy
import math
from array import array

from gpt2_serve.engine.sequence import Sequence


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
        self.has_penalties = has_penalties(sequence)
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
        """Returns where a token's three values begin. A new token gets ones that change nothing."""
        i = self._index.get(token)
        if i is None:
            i = self._index[token] = len(self.values)
            self.tokens.append(token)
            self.values.extend((0.0, 1.0, 0.0))
        return i


def has_penalties(sequence: Sequence) -> bool:
    sampling = sequence.sampling
    return bool(sampling.repetition_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty)

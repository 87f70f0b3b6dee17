"""Records the log-probabilities that sequences ask for, of their prompts and of the tokens they pick."""

from typing import Any, NamedTuple

import numpy as np

from gpt2_serve.engine.batch import Batch, Ints
from gpt2_serve.engine.model import Model
from gpt2_serve.engine.scheduler import Plan
from gpt2_serve.engine.sequence import Sequence, TokenLogprobs

SCORE_SLICE = 96  # prompt rows whose logits exist at once: 19 MB, where a whole context's take 206 MB
NOT_FINITE = "the model's logits are not finite; if its activations overflow float16, use precision float32"

Targets = list[tuple[Sequence, int]]  # whose token each row of logits predicts, and at which position


class ScoreRows(NamedTuple):
    """The tokens to score in a step, with the rows that predict them."""

    rows: list[int]
    tokens: list[int]
    targets: Targets


def prompt_rows_to_score(plan: Plan, batch: Batch) -> ScoreRows:
    """Finds the prompt tokens whose log-probabilities this step computes."""
    wanted = ScoreRows([], [], [])
    for (sequence, count), start in zip(plan, batch.starts.tolist(), strict=False):
        if sequence.score_prompt and sequence.num_computed < sequence.num_prompt:
            # The row at position p predicts the token at p + 1.
            known = sequence.tokens[: sequence.num_prompt] + sequence.following
            first = sequence.num_computed + 1
            positions = range(max(first, sequence.first_scored), min(first + count, len(known)))
            wanted.rows.extend(start + position - first for position in positions)
            wanted.tokens.extend(known[position] for position in positions)
            wanted.targets.extend((sequence, position) for position in positions)
    return wanted


class Scorer:
    def __init__(self, model: Model[Any, Any, Any], vocab_size: int) -> None:
        self._model = model
        self._vocab_size = vocab_size
        self.word_starts = np.ones(model.config.vocab_size, np.float32)  # 1 for tokens that begin a word

    def score_picked(self, sequences: list[Sequence], picks: list[list[int]], logits: Any) -> None:
        """Scores the tokens that each sequence is about to gain. `logits` has rows for the drafts too."""
        wanted, row = ScoreRows([], [], []), 0
        for sequence, tokens in zip(sequences, picks, strict=True):
            for i, token in enumerate(tokens if sequence.logprobs is not None else ()):
                wanted.rows.append(row + i)
                wanted.tokens.append(max(token, 0))
                wanted.targets.append((sequence, len(sequence.tokens) + i))
            row += 1 + len(sequence.draft)
        if wanted.rows:
            taken = self._model.kernels.take(logits, np.array(wanted.rows, np.int32))
            self._score(taken, np.array(wanted.tokens, np.int32), wanted.targets)

    def score_prompts(self, wanted: ScoreRows, hidden: Any, outputs: Ints) -> None:
        """Scores prompt tokens, a slice at a time. `hidden` holds the rows `outputs` of the batch."""
        rows = np.searchsorted(outputs, wanted.rows).astype(np.int32)
        for start in range(0, len(rows), SCORE_SLICE):
            part = slice(start, start + SCORE_SLICE)
            logits = self._model.logits(hidden, rows[part])
            self._score(logits, np.array(wanted.tokens[part], np.int32), wanted.targets[part])

    def _score(self, logits: Any, tokens: Ints, targets: Targets) -> None:
        kernels, width = self._model.kernels, self._model.config.vocab_size
        num_top = min(max(sequence.logprobs or 0 for sequence, _ in targets), self._vocab_size)
        chosen, top_ids, top = (part.tolist() for part in kernels.logprobs(logits, tokens, num_top, width))
        details: list[Any] = []
        if any(sequence.detailed for sequence, _ in targets):
            found = kernels.details(logits, tokens, self.word_starts, width)
            details = list(zip(*(part.tolist() for part in found), strict=True))
        for i, (sequence, position) in enumerate(targets):
            top_logprobs = tuple(zip(top_ids[i], top[i], strict=True))[: sequence.logprobs or 0]
            sequence.scores[position] = TokenLogprobs(
                chosen[i], top_logprobs, *(details[i] if sequence.detailed else ())
            )
        for i in np.flatnonzero(~np.isfinite(chosen)).tolist():
            targets[i][0].error = NOT_FINITE

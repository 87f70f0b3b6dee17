"""Follows one window of a text that is being scored."""

import numpy as np

from gpt2_serve.engine.batch import Floats
from gpt2_serve.engine.scores import ENTROPY, LOGPROB, RANK, TOP, VARIANCE, WORD_START
from gpt2_serve.engine.sequence import Priority, Sequence
from gpt2_serve.messages import Chunk, Scores, Scoring


class ScoringWindow:
    reads_every_step = False

    def __init__(self, index: int, scoring: Scoring, word_starts: Floats) -> None:
        self._index = index
        self._window = window = scoring.windows[index]
        self._word_starts = word_starts
        self.scores = Scores(np.empty(0, np.float32))
        ids = window.ids.tolist()
        # The last token is only predicted. To look past it, it is read, and any token stands for the next.
        read, following = (ids, [0]) if window.look_past_end else (ids[:-1], ids[-1:])
        self.sequence = Sequence(
            read,
            max_tokens=0,
            priority=Priority.QUEUED if scoring.background else Priority.SCORING,
            cache_salt=scoring.cache_salt,
            logprobs=scoring.num_top,
            score_prompt=True,
            first_scored=window.first_scored,
            following=following,
            detailed=scoring.detailed,
        )

    def advance(self) -> bool:
        """Fills `scores` once the sequence has ended."""
        sequence, window = self.sequence, self._window
        if not sequence.done:
            return False
        scored, rows = window.ids[window.first_scored :], sequence.scores.rows
        own = rows[: len(scored)]
        self.scores = Scores(own[:, LOGPROB].copy())
        if sequence.detailed:
            moved = rows[:, WORD_START].copy()
            moved[: len(scored)] *= self._word_starts[scored]
            self.scores = Scores(
                self.scores.logprobs,
                ranks=own[:, RANK].astype(np.int32),
                entropies=own[:, ENTROPY].copy(),
                boundaries=moved,
                variances=own[:, VARIANCE].copy(),
                top_ids=own[:, TOP::2].astype(np.int32),
                top_logprobs=own[:, TOP + 1 :: 2].copy(),
            )
        sequence.scores.clear()
        return True

    def take(self) -> Chunk:
        """Returns a chunk that only says that `scores` is ready."""
        return Chunk(self._index, finish_reason="length")

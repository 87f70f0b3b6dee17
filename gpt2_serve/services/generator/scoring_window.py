"""Follows one window of a text that is being scored."""

import numpy as np

from gpt2_serve.engine.batch import Floats
from gpt2_serve.engine.sequence import Priority, Sequence
from gpt2_serve.messages import Chunk, Scores, Scoring


class ScoringWindow:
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
            score_prompt=True,
            first_scored=window.first_scored,
            following=following,
            detailed=scoring.detailed,
        )

    def advance(self) -> list[Chunk]:
        """Call after each step that held the sequence. The chunk only says that `scores` is ready."""
        sequence, window = self.sequence, self._window
        if not sequence.done:
            return []
        logprobs, _, ranks, entropies, boundaries = zip(*sequence.scores.values(), strict=True)
        sequence.scores.clear()
        scored = window.ids[window.first_scored :]
        self.scores = Scores(np.array(logprobs[: len(scored)], np.float32))
        if sequence.detailed:
            moved = np.array(boundaries, np.float32)
            moved[: len(scored)] *= self._word_starts[scored]
            self.scores = Scores(
                self.scores.logprobs,
                np.array(ranks[: len(scored)], np.int32),
                np.array(entropies[: len(scored)], np.float32),
                moved,
            )
        return [Chunk(self._index, finish_reason="length")]

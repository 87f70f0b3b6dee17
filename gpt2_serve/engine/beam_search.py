"""Beam search, with the rules of transformers' `generate`, inside the continuous batch.

The scheduler knows a search by its leader: a sequence that reads the prompt, and holds the blocks that the
beams may come to need. A beam is a sequence that lives for one token. When every beam has been computed, in
one step or in several, the best continuations become the next beams.

A beam's block table is its parent's, so beams share every full block of their common past. Only the block
that is being written is copied, and only when a parent has several children.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from gpt2_serve.engine.batch import BLOCK_SIZE, SamplingBatch, TopTokens, blocks_for
from gpt2_serve.engine.model import Model
from gpt2_serve.engine.sequence import LOGPROB, TOP, BeamGroup, Sequence
from gpt2_serve.engine.step import Step
from gpt2_serve.errors import DeadEnd
from gpt2_serve.results import FinishReason


class NextTokens(NamedTuple):
    best: list[tuple[int, float, float]]  # as in TopTokens: an id, its score and its log-probability
    reported: list[float]  # the top log-probabilities that the request asks for, as in a ScoreTable


class _Candidate(NamedTuple):
    score: float  # the sum of its tokens' log-probabilities, after the logits processors
    parent: Sequence
    token: int
    logprob: float  # the model's own, of that token


class _Hypothesis(NamedTuple):
    score: float  # after the length penalty
    generated: list[int]
    finish_reason: FinishReason
    scores: list[list[float]]


class BeamSearch(BeamGroup):
    def __init__(self, results: list[Sequence], has_stop: Callable[[list[int]], bool] | None = None) -> None:
        """`results` are new sequences of one prompt. At the end they get the best hypotheses, in order.

        `has_stop` says whether the last of some generated tokens completes a stop string.
        """
        super().__init__(results[0])
        self.results = results
        # The next tokens to take from each beam: enough that `width` of them are not stop tokens.
        self.num_top = self.width + max(self.width, len(self.leader.stop_ids))
        self._has_stop = has_stop
        self._offered: dict[Sequence, NextTokens] = {}
        self._finished: list[_Hypothesis] = []
        # If log-probabilities are wanted: each beam's rows of a ScoreTable so far.
        self._scores: dict[Sequence, list[list[float]]] = {self.leader: []}
        for sequence in results:
            sequence.search, sequence.may_draft = self, False

    @property
    def has_others(self) -> bool:
        """Whether it has more than one beam, or a finished hypothesis."""
        return len(self.beams) > 1 or bool(self._finished)

    def offer(self, beam: Sequence, tokens: NextTokens) -> bool:
        """Takes a beam's next tokens. Returns whether those of all the beams are in."""
        self._offered[beam] = tokens
        return len(self._offered) == len(self.beams)

    def advance(self, copies: list[tuple[int, int]]) -> None:
        """Chooses the next beams and adds their block copies to `copies`, or ends and fills the results."""
        leader, width = self.leader, self.width
        candidates = [
            _Candidate(so_far + score, beam, token, logprob)
            for beam, so_far in self.beams.items()
            for token, score, logprob in self._offered[beam].best
            if score > -math.inf
        ]
        candidates.sort(key=lambda candidate: -candidate.score)
        length = next(iter(self.beams)).num_generated + 1
        going: list[_Candidate] = []
        for rank, candidate in enumerate(candidates[: max(2, 1 + len(leader.stop_ids)) * width]):
            if len(going) == width:
                break
            if not (reason := self._ending(candidate, length)):
                going.append(candidate)
            elif rank < width:
                generated = [*candidate.parent.generated, candidate.token]
                score = self._penalized(candidate, length)
                self._finished.append(_Hypothesis(score, generated, reason, self._scores_of(candidate)))
        self._finished = sorted(self._finished, key=lambda hypothesis: -hypothesis.score)[:width]
        if going and self._may_improve(going[0], length):
            self.beams = self._children(going, copies)
            self._scores = dict(zip(self.beams, map(self._scores_of, going), strict=True))
        else:
            self._finish()
        self._offered = {}

    def _ending(self, candidate: _Candidate, length: int) -> FinishReason | None:
        leader = self.leader
        if candidate.token in leader.stop_ids or (
            self._has_stop
            and length > leader.min_tokens
            and self._has_stop([*candidate.parent.generated, candidate.token])
        ):
            return "stop"
        return "length" if length == leader.max_tokens else None

    def _scores_of(self, candidate: _Candidate) -> list[list[float]]:
        if self.leader.logprobs is None:
            return []
        row = [0.0] * TOP + self._offered[candidate.parent].reported
        row[LOGPROB] = candidate.logprob
        return [*self._scores[candidate.parent], row]

    def _penalized(self, candidate: _Candidate, length: int) -> float:
        return candidate.score / math.pow(length, self.leader.sampling.length_penalty)

    def _may_improve(self, best: _Candidate, length: int) -> bool:
        sampling = self.leader.sampling
        if len(self._finished) < self.width:
            return True
        if sampling.early_stopping is True:
            return False
        if sampling.early_stopping == "never" and sampling.length_penalty > 0:
            length = self.leader.max_tokens
        return self._penalized(best, length) > self._finished[-1].score

    def _children(self, going: list[_Candidate], copies: list[tuple[int, int]]) -> dict[Sequence, float]:
        leader, position = self.leader, len(going[0].parent.tokens)
        tables = {parent: parent.blocks[: blocks_for(position)] for _, parent, *_ in going}
        in_use = set().union(*tables.values())
        # The prompt's blocks are never reused, since the prefix cache may hold them.
        spare = (block for block in leader.blocks[blocks_for(leader.num_prompt) :] if block not in in_use)
        children, with_child = {}, set()
        for score, parent, token, _ in going:
            blocks = tables[parent]
            if position % BLOCK_SIZE == 0:
                blocks = [*blocks, next(spare)]
            elif parent in with_child:
                blocks = [*blocks[:-1], next(spare)]
                copies.append((tables[parent][-1], blocks[-1]))
            with_child.add(parent)
            children[self._child(parent, token, blocks)] = score
        return children

    def _child(self, parent: Sequence, token: int, blocks: list[int]) -> Sequence:
        child = Sequence(
            self.leader.tokens.copy(),
            parent.max_tokens,
            parent.sampling,
            stop_ids=parent.stop_ids,
            min_tokens=parent.min_tokens,
            processors=tuple(processor.fork() for processor in parent.processors),
            mask_work=parent.mask_work,
            callback=parent.callback,
            priority=parent.priority,
            adapter=parent.adapter,
            search=self,
            num_computed=len(parent.tokens),
            blocks=blocks,
            may_draft=False,
        )
        child.tokens += *parent.generated, token
        return child

    def _finish(self) -> None:
        self.beams = {}
        if len(self._finished) < len(self.results):
            self.leader.fail(
                DeadEnd(
                    f"The options allow beam search only {len(self._finished)} of the {len(self.results)} "
                    "texts that n asks for: every other beam reached a point where no token is allowed.",
                    "n",
                )
            )
            return
        prompt_scores = self.leader.scores.rows.tolist()
        for sequence, hypothesis in zip(self.results, self._finished, strict=False):
            if rows := prompt_scores + hypothesis.scores:
                sequence.scores.write(sequence.num_prompt - len(prompt_scores), np.array(rows, np.float32))
            sequence.tokens += hypothesis.generated
            sequence.finish_reason = hypothesis.finish_reason


def next_tokens(
    model: Model[Any, Any, Any], searches: list[BeamSearch], vocab_size: int, logits: Any, best: TopTokens
) -> Iterator[NextTokens]:
    """Describes the next tokens of beams, given the search, the logits and the best tokens of each."""
    likeliest = np.empty((len(searches), 0, 2), np.float32)
    if num_reported := min(max(search.leader.logprobs or 0 for search in searches), vocab_size):
        unused = np.zeros(len(searches), np.int32)
        _, ids, logprobs = model.kernels.logprobs(logits, unused, num_reported, model.config.vocab_size)
        likeliest = np.stack([ids, logprobs], axis=2, dtype=np.float32)
    for i, search in enumerate(searches):
        # Each takes no more than its own search asks for, whatever the others in the step want.
        tokens = zip(*(part[i, : search.num_top].tolist() for part in best), strict=True)
        yield NextTokens(list(tokens), likeliest[i, : search.leader.logprobs or 0].ravel().tolist())


def score_beams(
    model: Model[Any, Any, Any], vocab_size: int, step: Step, logits: Any, sampling: SamplingBatch
) -> Iterator[tuple[int, Sequence, NextTokens]]:
    """Finds the best next tokens of the beams in a step that wait for no callback, whatever their searches.

    Yields each beam's row among the step's picks, the beam, and its next tokens.
    """
    beams = [
        (row, beam, beam.search)
        for row, beam in step.first_picks()
        if isinstance(beam.search, BeamSearch) and not beam.search.leader.done and not beam.in_callback
    ]
    if not beams:
        return
    rows, searches = np.array([row for row, _, _ in beams], np.int32), [search for _, _, search in beams]
    logits = model.kernels.take(logits, rows)
    num_top = min(max(search.num_top for search in searches), vocab_size)
    best = model.kernels.top_tokens(logits, sampling.take(rows), num_top, vocab_size, model.config.vocab_size)
    for (row, beam, _), tokens in zip(
        beams, next_tokens(model, searches, vocab_size, logits, best), strict=True
    ):
        yield row, beam, tokens

"""Steps a batch of sequences through the model: schedule, run, record."""

import logging
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np

from gpt2_serve import heap
from gpt2_serve.engine.batch import Batch, Ints, SamplingBatch, blocks_for
from gpt2_serve.engine.model import Model
from gpt2_serve.engine.sampler import Sampler
from gpt2_serve.engine.scheduler import Plan, Scheduler
from gpt2_serve.engine.scoring import NOT_FINITE, Scorer, prompt_rows_to_score
from gpt2_serve.engine.sequence import Priority, Sequence
from gpt2_serve.engine.speculation import Speculator
from gpt2_serve.errors import device_failed
from gpt2_serve.sampling_params import SamplingParams

logger = logging.getLogger(__name__)

SHORT_STEP = 16  # a step of up to this many tokens is not worth interrupting


class _Interrupted(Exception):
    """A step was given up for more urgent work."""


@dataclass
class Counters:
    steps: int = 0
    tokens: int = 0  # computed and kept, in prompts or not
    generated: int = 0
    drafted: int = 0
    accepted: int = 0  # of those drafted
    prompt_tokens: int = 0  # of the sequences added
    most_rows: int = 0  # sequences in the fullest step


class Graphs(Protocol):
    def run(self, batch: Batch, sampling: SamplingBatch) -> tuple[Ints, Any] | None:
        """Does a step in which every row picks a token. Returns the tokens and logits, or declines."""


class Engine:
    """Runs sequences to their end, a step at a time.

    It is not thread-safe: one thread adds sequences and steps. To cancel a sequence, set its `error`.
    """

    def __init__(self, model: Model[Any, Any, Any], scheduler: Scheduler, vocab_size: int) -> None:
        """Allocates the KV cache. Only ids below `vocab_size` are generated, since a model may be padded."""
        self.model = model
        self.kernels = model.kernels
        self.scheduler = scheduler
        self.vocab_size = vocab_size
        self.block_bytes = len(model.layers) * self.kernels.block_bytes(model.config)
        self.counters = Counters()
        self.graphs: Graphs | None = None
        self.speculator: Speculator | None = None
        self.warnings: tuple[str, ...] = ()  # why a faster path is not in use
        self.scorer = Scorer(model, vocab_size)
        self._sampler = Sampler()
        self._arrived = Priority.QUEUED  # the most urgent priority with work that has not been added yet
        self.caches: list[Any] = []  # one for each layer
        self._closed = False
        self._allocate_caches()

    def add(self, sequences: list[Sequence]) -> None:
        """Queues the sequences of one request. One that would read or write out of bounds fails alone."""
        for sequence in sequences:
            ids = (
                *sequence.tokens,
                *sequence.following,
                *sequence.stop_ids,
                *dict(sequence.sampling.logit_bias),
            )
            if not sequence.tokens or sequence.max_length > self.model.config.n_positions:
                sequence.error = "the sequence is empty, or longer than the model's context"
            elif min(ids) < 0 or max(ids) >= self.vocab_size:
                sequence.error = "the sequence holds an id outside the vocabulary"
            self.counters.prompt_tokens += sequence.num_prompt
        self.scheduler.add(sequences)

    def interrupt_for(self, priority: Priority) -> None:
        """Gives up, at its next layer, a step that holds only less urgent work. Any thread may call it."""
        self._arrived = min(self._arrived, priority)

    def forget_interruptions(self) -> None:
        self._arrived = Priority.QUEUED

    def step(self) -> list[Sequence]:
        """Runs one forward pass, and returns the sequences that were in it. Raises if the device fails."""
        if self._closed:
            raise RuntimeError("the engine is closed")
        with self.kernels.scope():
            return self._step()

    def run(self, sequences: list[Sequence]) -> None:
        """Steps until the given sequences, each a request of its own, are done."""
        for sequence in sequences:
            self.add([sequence])
        while not self.scheduler.idle:
            self.step()

    def warm_up(self) -> None:
        """Runs every kernel once, so that none is compiled during a request. Raises if one fails."""
        length = min(4, self.model.config.n_positions - 1)
        sampling = SamplingParams(top_k=2, top_p=0.9, repetition_penalty=1.1)
        max_tokens = min(2, self.model.config.n_positions - length)
        sequence = Sequence([0] * length, max_tokens, sampling, logprobs=1, score_prompt=True, detailed=True)
        self.run([sequence])
        if sequence.error:
            raise RuntimeError(sequence.error)
        self.counters = Counters()

    def release_memory(self) -> None:
        """Frees the KV cache's pages that hold no cached prefix, if idle. A GPU keeps its memory."""
        if not self._closed and self.scheduler.idle and self.kernels.device == "cpu":
            kept, earlier = list(self.scheduler.pool.evictable), self.caches
            self._allocate_caches()
            self.kernels.copy_blocks(earlier, kept, self.caches, kept)

    def close(self) -> None:
        """Ends the kernels' threads, and frees the weights, the KV cache and the CUDA graphs.

        No step may be running, and none can run afterwards. The counters and the scheduler stay readable.
        """
        if not self._closed:
            self._closed = True
            self.graphs, self.caches = None, []
            del self._forward
            self.model.close()
            heap.trim()

    def _step(self) -> list[Sequence]:
        plan = self.scheduler.schedule()
        self._copy_blocks()
        if plan:
            if self.speculator and all(sequence.decoding for sequence, _ in plan):
                self.speculator.propose([sequence for sequence, _ in plan])
            try:
                self._run_isolating_failures(plan, interruptible=True)
            except _Interrupted:  # it has advanced nothing
                return []
            self.scheduler.release_done()
        return [sequence for sequence, _ in plan]

    def _copy_blocks(self) -> None:
        copies, self.scheduler.pool.copies = self.scheduler.pool.copies, []
        if copies:
            sources, targets = map(list, zip(*copies, strict=True))
            self.kernels.copy_blocks(self.caches, sources, self.caches, targets)

    def _allocate_caches(self) -> None:
        self.caches = [
            self.kernels.cache(self.model.config, self.scheduler.num_blocks) for _ in self.model.layers
        ]
        self._forward = self.kernels.replayed(partial(self.model.forward, caches=self.caches))

    def _run_isolating_failures(self, plan: Plan, interruptible: bool = False) -> None:
        """Runs a step. One that fails has advanced nothing, so it is bisected to find the bad sequence."""
        try:
            self._run(plan, interruptible)
            return
        except Exception as error:
            drafted = [sequence for sequence, _ in plan if sequence.draft]
            for sequence in drafted:
                sequence.draft = []
            if isinstance(error, _Interrupted) or device_failed(error):
                raise
            if len(plan) == 1 and not drafted:
                logger.exception("A sequence failed")
                plan[0][0].error = f"{type(error).__name__}: {error}"
                return
        # Out here, the traceback no longer holds the failed step's memory.
        for half in filter(None, (plan[: len(plan) // 2], plan[len(plan) // 2 :])):
            self._run_isolating_failures(half)

    def _run(self, plan: Plan, interruptible: bool) -> None:
        """Computes a planned step, samples for the sequences past their prefill, and records it."""
        batch = pack(plan)
        caught_up = [i for i, (s, count) in enumerate(plan) if s.num_computed + count == len(s.tokens)]
        picking = [i for i in caught_up if plan[i][0].max_tokens]
        sequences, ends = [plan[i][0] for i in picking], batch.starts[1:].tolist()
        rows = [row for i in picking for row in range(ends[i] - 1 - len(plan[i][0].draft), ends[i])]
        tokens, logits = self._compute(plan, batch, rows, self._sampler.pack(sequences), interruptible)
        picks = _verify_drafts(sequences, tokens.tolist())
        self.scorer.score_picked(sequences, picks, logits)

        self._record(plan, dict(zip(sequences, picks, strict=True)))
        for i in caught_up:
            if not plan[i][0].max_tokens:
                plan[i][0].finish_reason = "length"

    def _compute(
        self, plan: Plan, batch: Batch, rows: list[int], sampling: SamplingBatch, interruptible: bool
    ) -> tuple[Ints, Any]:
        """Runs the model and scores the prompts. Returns a token for each of `rows`, and their logits."""
        only_decoding = len(rows) == len(batch.tokens)
        if only_decoding and self.graphs and (picked := self.graphs.run(batch, sampling)):
            return picked
        wanted = prompt_rows_to_score(plan, batch)
        outputs = np.array(sorted({*rows, *wanted.rows}), np.int32)
        step, priority = self.kernels.prepare(batch), plan[0][0].priority  # the plan's most urgent
        may_interrupt = interruptible and priority is not Priority.LIVE and len(batch.tokens) > SHORT_STEP
        only = outputs if len(outputs) < len(batch.tokens) else None
        if only is None and not may_interrupt:
            hidden = self._forward(step)
        else:
            after_layer = partial(self._raise_if_interrupted, priority) if may_interrupt else None
            hidden = self.model.forward(step, self.caches, only, after_layer)
        if wanted.rows:
            self.scorer.score_prompts(wanted, hidden, outputs)
            hidden = self.kernels.take(hidden, np.searchsorted(outputs, rows).astype(np.int32))
        if not rows:
            self.kernels.finish()
            return np.empty(0, np.int32), None
        logits = self.model.head(hidden)
        return self.kernels.sample(logits, sampling, self.vocab_size), logits

    def _record(self, plan: Plan, picks: dict[Sequence, list[int]]) -> None:
        """Advances each sequence by its computed and its new tokens, and caches its prompt's blocks."""
        counters = self.counters
        for sequence, count in plan:
            tokens = picks.get(sequence, [])
            if sequence.draft:  # the keys and values of its rejected part are written over later
                counters.drafted += len(sequence.draft)
                counters.accepted += max(len(tokens) - 1, 0)
                count, sequence.draft = len(tokens), []
            in_prompt = sequence.num_computed < sequence.num_reusable
            sequence.num_computed += count
            if in_prompt:
                self.scheduler.pool.cache_blocks(sequence)
            for token in tokens:
                _append(sequence, token)
            counters.tokens += count
            counters.generated += len(tokens)
        counters.steps += 1
        counters.most_rows = max(counters.most_rows, len(plan))

    def _raise_if_interrupted(self, priority: Priority) -> None:
        self.kernels.finish()
        if self._arrived < priority:
            raise _Interrupted


def pack(plan: Plan) -> Batch:
    """Lays out a plan's tokens and drafts as the flat arrays that the kernels read."""
    tokens: list[int] = []
    positions: list[int] = []
    starts = [0]
    width = blocks_for(max(s.num_computed + count + len(s.draft) for s, count in plan))
    tables = np.zeros((len(plan), width), np.int32)
    for i, (sequence, count) in enumerate(plan):
        first = sequence.num_computed
        tokens += sequence.tokens[first : first + count] + sequence.draft
        positions += range(first, first + count + len(sequence.draft))
        starts.append(len(tokens))
        blocks = sequence.blocks[:width]
        tables[i, : len(blocks)] = blocks
    return Batch(
        np.array(tokens, np.int32), np.array(positions, np.int32), np.array(starts, np.int32), tables
    )


def _verify_drafts(sequences: list[Sequence], picked: list[int]) -> list[list[int]]:
    """Returns the tokens that each sequence gains: those picked, up to the first that its draft lacks."""
    picks, row = [], 0
    for sequence in sequences:
        draft, count = sequence.draft, 0
        while count < len(draft) and picked[row + count] == draft[count] not in sequence.stop_ids:
            count += 1
        # A draft's token may overflow, and spoil the rows before it. So a failure is tried again with none.
        spoiled = bool(draft) and picked[row + count] < 0
        if spoiled:
            sequence.may_draft = False
        picks.append(picked[row : row + count + (not spoiled)])
        row += 1 + len(draft)
    return picks


def _append(sequence: Sequence, token: int) -> None:
    if token < 0:
        sequence.error = NOT_FINITE
        return
    sequence.tokens.append(token)
    if token in sequence.stop_ids:
        sequence.finish_reason = "stop"
    elif sequence.num_generated == sequence.max_tokens:
        sequence.finish_reason = "length"

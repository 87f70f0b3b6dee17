"""Steps a batch of sequences through the model: schedule, launch, record.

On a CPU each step is recorded as soon as it has run. With `overlap`, one step stays in flight on the device
while the host delivers the step before and prepares the next. The next is planned as if every sequence will
go on, and reads its tokens on the device. A sequence that has stopped meanwhile wastes one row.
"""

import logging
import time
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, cast

import numpy as np

from gpt2_serve.engine.adapter import Adapter
from gpt2_serve.engine.batch import BLOCK_SIZE, Batch, Ints, SamplingBatch
from gpt2_serve.engine.beam_search import BeamSearch, NextTokens, score_beams
from gpt2_serve.engine.callbacks import Callbacks
from gpt2_serve.engine.kernels.interface import LowBitCopy
from gpt2_serve.engine.model import Model
from gpt2_serve.engine.sampler import Sampler
from gpt2_serve.engine.scheduler import Plan, Scheduler
from gpt2_serve.engine.scoring import NOT_FINITE, Scorer, Span
from gpt2_serve.engine.self_draft import DraftRunner, SelfDraft
from gpt2_serve.engine.sequence import Priority, Sequence
from gpt2_serve.engine.speculation import Speculator, verify_drafts
from gpt2_serve.engine.step import Computed, EagerRunner, Step, block_tables, pack
from gpt2_serve.errors import DeadEnd, LimitExceeded, StartupError, device_failed
from gpt2_serve.machine import heap
from gpt2_serve.machine.shortage import naming_shortages
from gpt2_serve.models.formats.lora import AdapterWeights, Sizes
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

    def __add__(self, other: "Counters") -> "Counters":
        sums = {name: count + getattr(other, name) for name, count in vars(self).items()}
        return Counters(**sums | {"most_rows": max(self.most_rows, other.most_rows)})


class Graphs(Protocol):
    def launch(self, batch: Batch, rows: Ints, sampling: SamplingBatch) -> Computed | None:
        """Starts a step in which `rows` pick tokens, and does not wait for it. Declines one too large.

        A token below zero stands for the pick `~token` of the launch before. That launch may still be
        running, but all earlier ones must have been waited for.
        """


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
        self.overlap = False  # leaves each graph in flight. Change it only while the engine is idle
        self.is_held = False  # its last step found only sequences that wait for masks or callbacks
        self.may_wait = True  # a moment for those, since no other engine needs the thread
        self.speculator: Speculator | None = None
        self.self_draft: SelfDraft | None = None  # one of the speculator's drafters
        self.warnings = self.kernels.warnings  # why a faster path is not in use
        self.device_lock: AbstractContextManager[object] = nullcontext()  # held for each step
        self.scorer = Scorer(model, vocab_size)
        self.caches: list[Any] = []  # one for each layer
        self._sampler = Sampler(vocab_size)
        self._callbacks = Callbacks(model, vocab_size, self.scorer, self._sampler.masker.submit)
        self._tables = block_tables(model.config.n_positions)
        self._in_flight: tuple[Step, Computed, SamplingBatch] | None = None
        self._last_picks = np.empty(0, np.int32)
        self._recorded: list[Sequence] = []  # for `step` to return
        self._arrived = Priority.QUEUED  # the most urgent priority with work that has not been added yet
        self._closed = False
        self._layout = self.kernels.name, self.kernels.device, self.kernels.precision, Sizes.of(model.config)
        scheduler.on_release = self._tables.remove, self._sampler.forget
        self._allocate_caches()

    @property
    def idle(self) -> bool:
        return not self._in_flight and self.scheduler.idle

    def add(self, sequences: list[Sequence]) -> None:
        """Queues the sequences of one request. One that would read or write out of bounds fails alone."""
        sequences = [sequence for sequence in sequences if sequence.is_scheduled]
        for sequence in sequences:
            ids = [
                *sequence.tokens,
                *sequence.following,
                *sequence.stop_ids,
                *dict(sequence.sampling.logit_bias),
            ]
            if not sequence.tokens or sequence.max_length > self.model.config.n_positions:
                sequence.error = "the sequence is empty, or longer than the model's context"
            elif min(ids) < 0 or max(ids) >= self.vocab_size:
                sequence.error = "the sequence holds an id outside the vocabulary"
            elif sequence.adapter and sequence.adapter.layout != self._layout:
                sequence.error = f"adapter {sequence.adapter.source!r} was loaded for another kind of engine"
            elif sequence.search and sequence.num_blocks > self.scheduler.num_common_blocks:
                sequence.fail(_too_wide(sequence, self.scheduler.num_common_blocks))
            self.counters.prompt_tokens += sequence.num_prompt
        self.scheduler.add(sequences)

    @naming_shortages()
    def load_adapter(self, weights: AdapterWeights) -> Adapter:
        """Stores an adapter for sequences to name. Any thread may call it, while the engine steps."""
        if weights.sizes != (own := Sizes.of(self.model.config)):
            raise StartupError(
                f"adapter {weights.source!r} was read for {weights.sizes}, but its base has {own}"
            )
        return Adapter(weights, self.kernels.store_adapter(weights), self._layout)

    def interrupt_for(self, priority: Priority) -> None:
        """Abandons an eager step at its next layer, if all its work is less urgent. Any thread may call."""
        self._arrived = min(self._arrived, priority)

    def forget_interruptions(self) -> None:
        self._arrived = Priority.QUEUED

    def step(self) -> list[Sequence]:
        """Starts one forward pass. Raises if the device fails.

        Returns the sequences of the pass that it recorded: this one, or with overlap the one before. They
        may include some that had already ended.
        """
        if self._closed:
            raise RuntimeError("the engine is closed")
        with self.device_lock, self.kernels.scope():
            self._step()
        recorded, self._recorded = self._recorded, []
        return recorded

    def run(self, sequences: list[Sequence]) -> None:
        """Steps until the given sequences, each a request of its own, are done."""
        for sequence in sequences:
            self.add([sequence])
        while not self.idle:
            self.step()

    def draft_with(self, copy: LowBitCopy[Any]) -> None:
        """Gives the speculator a copy of the model as a drafter."""
        assert self.speculator
        runner = DraftRunner(copy, lambda batch: self._eager.logits(batch), self._tables, self._sampler)
        self.scheduler.on_release += (runner.forget,)
        self.self_draft = SelfDraft(runner, self.speculator.seconds, self._must_yield)
        self.speculator.drafters.append(self.self_draft)

    def make_draft(self) -> None:
        """Makes the model's copy now, if it has one. Otherwise a long generation makes it."""
        if self.self_draft:
            with self.device_lock:
                self.self_draft.make()

    def warm_up(self) -> None:
        """Runs the model and the sampler, so that they are not compiled in a request. Raises if one fails."""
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
        if not self._closed and self.idle and self.kernels.device == "cpu" and not self.graphs:
            kept, earlier = list(self.scheduler.pool.evictable), self.caches
            self._allocate_caches()
            self.kernels.copy_blocks(earlier, kept, self.caches, kept)

    def close(self) -> None:
        """Ends the kernels' threads, and frees the weights, the KV cache and the CUDA graphs.

        No call of `step` may be running, and none can afterwards. The counters and scheduler stay readable.
        """
        if not self._closed:
            self._closed = True
            if self._in_flight:  # the device may still be using this memory
                with suppress(RuntimeError):
                    self._in_flight[1].wait()
            self.graphs, self.caches, self._in_flight = None, [], None
            if self.self_draft:
                self.self_draft.allow(False)
            self.speculator, self.self_draft, self.scheduler.on_release = None, None, ()
            del self._eager
            self._sampler.masker.close()
            self.model.close()
            heap.trim()

    def _step(self) -> None:
        speculator, self.is_held = self.speculator, False
        if self._in_flight:  # drafts, beams and callbacks need the results of the step in flight
            step = self._in_flight[0]
            is_needed = step.has_drafts or step.has_beams or step.has_callbacks
            if is_needed or (speculator and speculator.expects_drafts(step.picking)):
                self._record()
        if self._callbacks.returned:
            self._resume_callbacks()
        plan = self.scheduler.schedule()
        self._copy_blocks()
        if any(sequence.mask_work for sequence, _ in plan):
            plan = self._with_masks(plan)
        if speculator and not self._in_flight and all(sequence.decoding for sequence, _ in plan):
            speculator.propose([sequence for sequence, _ in plan])
        if plan:
            began, drafted = time.perf_counter(), self.counters.drafted
            with suppress(_Interrupted):  # an interrupted step has changed no sequence
                self._launch_isolating_failures(plan, interruptible=not self.scheduler.yields)
            if self.self_draft:
                self.self_draft.learn_cost(
                    len(plan), self.counters.drafted - drafted, time.perf_counter() - began
                )
        elif self._in_flight:
            self._record()
        elif not self._recorded:
            self.is_held = not self.scheduler.idle
            if self.may_wait:
                self._sampler.masker.wait_for_any()
        if not self._in_flight:  # otherwise the next step's `schedule` does this
            self.scheduler.release_done()

    def _with_masks(self, plan: Plan) -> Plan:
        """Starts the grammars' masks. Returns the plan without the requests whose masks are late."""
        self._record()
        plan = [(sequence, count) for sequence, count in plan if not sequence.done]
        picking = [s for s, count in plan if s.max_tokens and s.num_computed + count == len(s.tokens)]
        late = self._sampler.masker.prepare(picking)
        return [(sequence, count) for sequence, count in plan if sequence.mask_work not in late]

    def _copy_blocks(self) -> None:
        copies, self.scheduler.pool.copies = self.scheduler.pool.copies, []
        if copies:
            # A block that a cancelled search was to fill may have gone to another sequence since.
            sources = {target: source for source, target in copies}
            self.kernels.copy_blocks(self.caches, [*sources.values()], self.caches, [*sources])

    def _allocate_caches(self) -> None:
        self.caches = [
            self.kernels.cache(self.model.config, self.scheduler.num_blocks) for _ in self.model.layers
        ]
        self._eager = EagerRunner(self.model, self.caches, self.vocab_size)

    def _launch_isolating_failures(self, plan: Plan, interruptible: bool = False) -> None:
        """Launches a step. A failed step changes no sequence, so it is bisected to find the one at fault."""
        try:
            step = pack(plan, self._tables)
            computed, sampling, on_device = self._launch(step, interruptible)
        except Exception as error:
            drafted = [sequence for sequence, _ in plan if sequence.draft]
            for sequence in drafted:
                sequence.draft = []
            if isinstance(error, _Interrupted) or device_failed(error):
                raise
            if len(plan) == 1 and not drafted:
                logger.exception("A sequence failed")
                self._record()
                self._fail(plan[0][0], error)
                return
        else:
            self._advance(step)
            self._record()
            self._in_flight = step, computed, sampling
            if not (self.overlap and on_device):
                self._record()
            return
        # Out here, the traceback no longer holds the failed step's memory.
        for half in (plan[: len(plan) // 2], plan[len(plan) // 2 :]):
            self._record()
            if unfinished := [(sequence, count) for sequence, count in half if not sequence.done]:
                self._launch_isolating_failures(unfinished)

    def _launch(self, step: Step, interruptible: bool) -> tuple[Computed, SamplingBatch, bool]:
        """Starts a step as a graph, or else runs it eagerly. Also returns whether it is a graph."""
        if self._in_flight and (
            _reads_logits(self._in_flight[0]) or self._sampler.needs_last_tokens(step.picking)
        ):
            self._record()
        sampling = self._sampler.pack(step.picking, (step.batch.positions.take(step.rows) + 1).tolist())
        # A graph keeps no layer's hidden states.
        if (
            self.graphs
            and not (step.taps or step.lenses)
            and (computed := self.graphs.launch(step.batch, step.rows, sampling))
        ):
            return computed, sampling, True

        self._record()
        tokens = step.batch.tokens
        if self.overlap and (fed := tokens < 0).any():
            tokens[fed] = self._last_picks[~tokens[fed]].clip(min=0)
        priority = step.sequences[0].priority  # the plan's most urgent
        may_interrupt = interruptible and priority is not Priority.LIVE and len(tokens) > SHORT_STEP
        after_layer = partial(self._raise_if_interrupted, priority) if may_interrupt else None
        return self._eager.run(step, sampling, after_layer), sampling, False

    def _advance(self, step: Step) -> None:
        """Counts a launched step's tokens as computed, as later steps run after it. Caches its prompts."""
        for sequence, count in step.plan:
            sequence.num_computed += count
            if sequence.num_computed - count < sequence.num_reusable:
                self.scheduler.pool.cache_blocks(sequence)
        for pick, sequence in enumerate(step.picking):
            sequence.pick = pick
        counters = self.counters
        counters.steps += 1
        counters.tokens += len(step.batch.tokens) - (len(step.rows) - len(step.picking))
        counters.most_rows = max(counters.most_rows, len(step.plan))

    def _record(self) -> None:
        """Waits for the step in flight, if there is one, and gives its sequences their scores and tokens."""
        if not self._in_flight:
            return
        (step, computed, sampling), self._in_flight = self._in_flight, None
        self._recorded += step.sequences
        try:
            if scored := [span for span in step.scored if not span.sequence.done]:
                self.scorer.score_prompts(
                    scored, {None: computed.logits_of, **computed.lenses}, computed.logprobs_of
                )
            self._last_picks = computed.wait()
            if step.has_callbacks:
                self._callbacks.start(step, computed.logits, sampling, self._last_picks)
            if step.has_beams:
                self._advance_searches(step, computed, sampling)
            self._append(self._gains(step, computed, sampling))
        except Exception as error:
            if device_failed(error):
                raise
            logger.exception("A step's results were lost")
            for sequence in step.sequences:
                self._fail(sequence, error)
        for sequence in step.ending:
            sequence.finish_reason = "length"

    def _gains(
        self, step: Step, computed: Computed, sampling: SamplingBatch
    ) -> Iterable[tuple[Sequence, int]]:
        """Returns each new token with its sequence. Also scores tokens, and verifies the drafts."""
        picked = self._last_picks.tolist()
        if not step.has_drafts and not step.scores_picks:
            return zip(step.picking, picked, strict=True)
        spans, row = [], 0
        for sequence, tokens in zip(step.picking, verify_drafts(step.picking, picked), strict=True):
            if tokens and not (sequence.done or sequence.search or sequence.in_callback):
                spans.append(Span(sequence, len(sequence.tokens), row, tokens))
            row += 1 + len(sequence.draft)
            if sequence.draft and not sequence.done:  # its rejected keys and values are written over later
                sequence.num_computed += len(tokens) - 1
                self.counters.tokens += len(tokens) - 1
                self.counters.drafted += len(sequence.draft)
                self.counters.accepted += max(len(tokens) - 1, 0)
                sequence.num_drafted += len(sequence.draft)
                sequence.num_accepted += max(len(tokens) - 1, 0)
            sequence.draft = []
        if step.scores_picks:
            self.scorer.score_picks(spans, computed.logits, sampling, self._last_picks)
        return [(span.sequence, token) for span in spans for token in span.tokens]

    def _append(self, gains: Iterable[tuple[Sequence, int]]) -> None:
        generated = 0
        for sequence, token in gains:
            if sequence.finish_reason or sequence.error:
                continue
            if token < 0:
                self._fail(sequence, self._sampler.failures.get(sequence))
                continue
            generated += 1
            sequence.tokens.append(token)
            if token in sequence.stop_ids:
                sequence.finish_reason = "stop"
            elif len(sequence.tokens) == sequence.max_length:
                sequence.finish_reason = "length"
        self.counters.generated += generated

    def _resume_callbacks(self) -> None:
        """Gives tokens to the sequences whose callbacks have returned."""
        returned = self._callbacks.take()
        try:
            for held in returned:
                if held.error:
                    self._fail(held.sequence, held.error)
                    held.sequence.leader.refusal = held.error
            self._append(picks := self._callbacks.picks(returned))
            self._recorded += [sequence for sequence, _ in picks]
            for beam, tokens in self._callbacks.next_tokens(returned):
                self._offer(beam, tokens)
        except Exception as error:
            if device_failed(error):
                raise
            logger.exception("The logits of callbacks were lost")
            for held in returned:
                self._fail(held.sequence, error)

    def _advance_searches(self, step: Step, computed: Computed, sampling: SamplingBatch) -> None:
        for row, beam, tokens in score_beams(self.model, self.vocab_size, step, computed.logits, sampling):
            failure = self._sampler.failures.get(beam)
            # A dead end ends only its own beam, unless the search has no other beam or hypothesis.
            goes_on = isinstance(failure, DeadEnd) and cast(BeamSearch, beam.search).has_others
            if self._last_picks[row] < 0 and not goes_on:
                self._fail(beam, failure)
            else:
                self._offer(beam, tokens)

    def _offer(self, beam: Sequence, tokens: NextTokens) -> None:
        """Gives a beam its best next tokens. Its search moves on once all its beams have them."""
        search, leader = cast(BeamSearch, beam.search), beam.leader
        if leader.done or not search.offer(beam, tokens):
            return
        self.scheduler.notify_released(search.beams)
        leader.holds_engine = True
        try:
            search.advance(self.scheduler.pool.copies)
        except Exception as error:
            logger.exception("A beam search failed")
            self._fail(leader, error)
            return
        finally:
            leader.holds_engine = False
        if leader.done:
            self.counters.generated += sum(result.num_generated for result in search.results)
            self._recorded += search.results

    def _fail(self, sequence: Sequence, error: Exception | None) -> None:
        """Fails a sequence, or the search of a beam. With no error, its logits were not finite."""
        sequence = sequence.leader
        if error:
            sequence.fail(error)
        else:
            sequence.error = NOT_FINITE
        self._recorded.append(sequence)

    def _must_yield(self) -> bool:
        return self._arrived < Priority.QUEUED or self.scheduler.yields

    def _raise_if_interrupted(self, priority: Priority) -> None:
        self.kernels.finish()
        if self._arrived < priority:
            raise _Interrupted


def _too_wide(leader: Sequence, num_blocks: int) -> LimitExceeded:
    return LimitExceeded(
        f"These beams need room for {leader.num_blocks * BLOCK_SIZE} tokens in the KV cache, which gives "
        f"a request {num_blocks * BLOCK_SIZE}. Lower num_beams or max_tokens, or raise the settings "
        "kv_cache_bytes and max_running_rows.",
        "num_beams",
    )


def _reads_logits(step: Step) -> bool:
    """Returns whether recording a step reads what the next one would overwrite on the device."""
    return bool(step.scored) or step.scores_picks

"""Decides which tokens each step computes. Holds no tensors.

One rule covers prefill and decode: a step spends its token budget closing the gap between the tokens
that a sequence has and those computed. A decoding sequence has a gap of one. A sequence is admitted only
while budget is left, so the newest alone can be part-way through its prompt, and it is served last: a
long prompt cannot stall the running streams.

The rule runs once a priority. Beside live completions, scoring has a quarter of the budget. Queued work
has all of it when nothing else runs, a few rows that cost next to nothing beside streams, and else none.

A sequence reserves blocks for its whole answer when it is admitted, so none is ever preempted. Requests
take turns to admit a sequence, and none may hold more than a share of the rows or the blocks. One that is
waiting for blocks keeps its turn, and is passed only by sequences that will end before it could start.
One whose prompt starts as a running one's does waits for that prefix, so `n` choices read their prompt once.
"""

from collections import deque
from dataclasses import dataclass

from gpt2_serve.engine.batch import blocks_for
from gpt2_serve.engine.blocks import BlockPool
from gpt2_serve.engine.sequence import Priority, Sequence

REQUEST_SHARE = 0.75
QUEUED_SHARE = 0.5  # of the blocks, for all queued work together
SCORING_PART, QUEUED_PART = 4, 64  # each has one part in this many of a step that it shares

Plan = list[tuple[Sequence, int]]  # each sequence of a step, and how many of its tokens to compute


@dataclass(eq=False)
class _Request:
    priority: Priority
    waiting: deque[Sequence]
    rows: int = 0  # running
    blocks: int = 0


class Scheduler:
    def __init__(self, num_blocks: int, max_rows: int, max_step_tokens: int, most_retained: int = 0) -> None:
        self.num_blocks = num_blocks
        self.max_rows = max_rows  # of each priority
        self.max_step_tokens = max_step_tokens
        self.pool = BlockPool(num_blocks, most_retained)
        self._turns: deque[_Request] = deque()
        self._queued_turns: deque[_Request] = deque()
        self._running: dict[Priority, dict[Sequence, _Request]] = {
            priority: {} for priority in Priority
        }  # oldest first

    @property
    def num_free_blocks(self) -> int:
        return self.pool.num_free

    @property
    def num_running(self) -> int:
        return sum(map(len, self._running.values()))

    @property
    def idle(self) -> bool:
        return not self.num_running and not self._turns and not self._queued_turns

    def add(self, sequences: list[Sequence]) -> None:
        """Queues the sequences of one request, which share a priority."""
        if sequences:
            priority = sequences[0].priority
            self._turns_of(priority).append(_Request(priority, deque(sequences)))

    def schedule(self) -> Plan:
        self.release_done()
        budget = self.max_step_tokens
        scores = self._running[Priority.SCORING] or any(r.priority is Priority.SCORING for r in self._turns)
        part = max(budget // SCORING_PART, 1) if scores else 0
        plan = self._fill(Priority.LIVE, max(budget - part, 1))
        plan += self._fill(Priority.SCORING, part if plan else budget)
        if not plan:
            return self._fill(Priority.QUEUED, budget)
        if all(sequence.num_generated for sequence, _ in plan):
            room = min(budget // QUEUED_PART, budget - sum(n for _, n in plan), self.max_rows - len(plan))
            plan += self._fill(Priority.QUEUED, room)
        return plan

    def release_done(self) -> None:
        for running in self._running.values():
            for sequence in [sequence for sequence in running if sequence.done]:
                request = running.pop(sequence)
                request.rows -= 1
                request.blocks -= len(sequence.blocks)
                self.pool.release(sequence)

    def _turns_of(self, priority: Priority) -> deque[_Request]:
        return self._queued_turns if priority is Priority.QUEUED else self._turns

    def _fill(self, priority: Priority, budget: int) -> Plan:
        plan: Plan = []
        running = iter(list(self._running[priority]))
        while budget > 0 and (sequence := next(running, None) or self._admit(priority)):
            count = min(len(sequence.tokens) - sequence.num_computed, budget)
            plan.append((sequence, count))
            budget -= count
        return plan

    def _admit(self, priority: Priority) -> Sequence | None:
        if len(self._running[priority]) >= self.max_rows or (priority is Priority.QUEUED and self._turns):
            return None
        turns = self._turns_of(priority)
        most_steps: int | None = None
        kept = 0  # blocks, for a window whose turn comes first but whose priority is filled next
        for request in list(turns):
            while request.waiting and request.waiting[0].done:  # cancelled before its turn
                request.waiting.popleft()
            if not request.waiting:
                turns.remove(request)
                continue
            sequence = request.waiting[0]
            needed = blocks_for(sequence.max_length)
            if self._over_share(request, needed):
                continue
            if priority is Priority.QUEUED and self._queue_is_full(needed):
                return None
            if needed + kept > self.pool.num_free:
                most_steps = self._steps_until_free(needed + kept) if most_steps is None else most_steps
                continue
            if request.priority > priority:
                kept = kept or needed
            may_pass = most_steps is None or sequence.max_tokens <= most_steps
            if request.priority is priority and may_pass and not self._prefix_is_coming(sequence):
                self._start(request, needed)
                return sequence
        return None

    def _prefix_is_coming(self, sequence: Sequence) -> bool:
        """Whether a running sequence is about to compute the next block that this one lacks."""
        known = self.pool.known(sequence)
        lacking = sequence.block_names[known : known + 1]
        return bool(lacking) and any(
            other.num_computed < other.num_reusable and other.block_names[known : known + 1] == lacking
            for other in self._running[sequence.priority]
        )

    def _start(self, request: _Request, needed: int) -> None:
        sequence = request.waiting.popleft()
        self.pool.allocate(sequence)
        request.rows += 1
        request.blocks += needed
        self._running[request.priority][sequence] = request
        turns = self._turns_of(request.priority)
        turns.remove(request)
        if request.waiting:
            turns.append(request)

    def _steps_until_free(self, needed: int) -> int:
        """At the latest: a sequence may also stop early. Queued ones do not run at every step."""
        free, steps = self.pool.num_free, 0
        running = (*self._running[Priority.LIVE], *self._running[Priority.SCORING])
        for remaining, blocks in sorted((s.max_tokens - s.num_generated, len(s.blocks)) for s in running):
            if free < needed:
                free, steps = free + blocks, remaining
        return steps

    def _over_share(self, request: _Request, needed: int) -> bool:
        return request.rows > 0 and (
            request.rows + 1 > REQUEST_SHARE * self.max_rows
            or request.blocks + needed > REQUEST_SHARE * self.num_blocks
        )

    def _queue_is_full(self, needed: int) -> bool:
        held = sum(len(sequence.blocks) for sequence in self._running[Priority.QUEUED])
        return held > 0 and held + needed > QUEUED_SHARE * self.num_blocks

"""Decides when a waiting sequence starts, and counts the rows and blocks that running sequences hold.

A sequence takes blocks for its whole answer when it starts, so none is ever preempted.

Most rows and blocks are common to all requests. Requests take turns at them, round robin, and no request may
hold more than a share. A request that lacks room keeps its place in the queue. Only sequences that will end
before it could start may pass it, so it is never starved. While a live request lacks room, each scoring
window that starts sends the later scoring requests to the back of the queue.

The other rows and blocks form three reserves: for short completions, for other small completions, and for
small scoring requests. A small request that finds no common room starts in its reserve, so it waits only for
earlier requests of its own kind.

Sequences with callbacks keep their room for as long as a caller's code takes. So they have no reserve, and
together they leave a quarter of the common room to the rest.

If a running sequence is computing a waiting sequence's prefix, the second waits for the first, so `n` choices
share one prefill. A beam search starts as one sequence, with rows and blocks for all of its beams. However
wide it is, it counts as no more than one request's share of the batch.
"""

import itertools
import math
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from gpt2_serve.engine.batch import blocks_for
from gpt2_serve.engine.blocks import BlockPool
from gpt2_serve.engine.sequence import Priority, Sequence

REQUEST_SHARE = 0.75  # of the common rows and blocks, for one request
QUEUED_SHARE = 0.5  # of the common blocks, for all queued work together
CALL_SHARE = 0.5  # of the common rows and blocks, for the sequences with callbacks of one Python call
SCORING_BUDGET_DIVISOR = 4  # beside live completions, scoring has the token budget divided by this
NARROW_SHARE = 0.25  # of the batch: a request with more rows is wide
# The answers' tokens for which a wide request may take blocks in one step. A CPU's huge pages are cleared
# when a sequence first writes to them, and doing that for a whole batch would hold one step for a second.
RAMP_TOKENS, RAMP_BUDGETS = 2048, 8  # the larger of these tokens, and this many steps' budgets

SMALL_TOKENS = 2048  # a request is small if all its sequences fit in this much of the KV cache
SHORT_TOKENS, SHORT_ANSWER = 512, 64  # a short request's limits: its KV cache, and each answer's tokens
NUM_RESERVES = 3
RESERVE_ROWS_DIVISOR, RESERVE_BLOCKS_DIVISOR = 8, 16  # of the common rows and blocks, for each reserve


@dataclass(eq=False)
class ScheduledRequest:
    """One request's place in the queues, and the rows and blocks that it holds."""

    priority: Priority
    sequences: deque[Sequence]  # those still waiting
    wide: bool  # it has many rows, or has several and is not small
    long: bool  # its prompts exceed one step's token budget
    reserve: "Lane | None"  # where it may start if the common rows are full
    ticket: int = 0  # its order in the queue. It takes a new, higher one each time it goes to the back
    num_rows: int = 0  # held by its running sequences
    num_blocks: int = 0

    @property
    def large(self) -> bool:
        return self.wide or self.long

    def next_sequence(self) -> Sequence | None:
        while self.sequences and self.sequences[0].done:  # cancelled while it waited
            self.sequences.popleft()
        return self.sequences[0] if self.sequences else None


@dataclass(eq=False)
class Lane:
    """The running sequences of one priority, or of one reserve."""

    running: dict[Sequence, ScheduledRequest] = field(default_factory=dict)  # the oldest first
    num_rows: int = 0
    num_blocks: int = 0
    # Only a reserve has these. They wait in the common queue too.
    waiting: deque[ScheduledRequest] = field(default_factory=deque)


def reserve_blocks(num_blocks: int, max_rows: int, context_blocks: int) -> int:
    """Returns the blocks for each reserve. At least one full context is left for the common lanes."""
    spare = (num_blocks - context_blocks) // NUM_RESERVES
    most = min(blocks_for(SMALL_TOKENS), reserve_rows(max_rows) * context_blocks)
    return min(most, num_blocks // RESERVE_BLOCKS_DIVISOR, spare)


def reserve_rows(max_rows: int) -> int:
    return max(max_rows // RESERVE_ROWS_DIVISOR, 1)


def most_live_rows(max_rows: int) -> int:
    """Returns the common rows, and those of the two reserves for completions."""
    return max_rows + 2 * reserve_rows(max_rows)


def is_small(sequences: list[Sequence]) -> bool:
    """Returns whether one request's sequences together fit in SMALL_TOKENS of the KV cache."""
    return sum(s.num_blocks for s in sequences if s.is_scheduled) <= blocks_for(SMALL_TOKENS)


def leading(sequence: Sequence) -> Sequence:
    """Returns the sequence that shows this one's progress: itself, or the first beam of its search."""
    return next(iter(sequence.search.beams)) if sequence.search else sequence


class Admission:
    def __init__(
        self, pool: BlockPool, max_rows: int, max_step_tokens: int, blocks_per_reserve: int = 0
    ) -> None:
        self._pool, self._max_rows, self._max_step_tokens = pool, max_rows, max_step_tokens
        self._blocks_per_reserve = blocks_per_reserve
        self.common = {priority: Lane() for priority in Priority}
        self.reserves = {Priority.LIVE: (Lane(), Lane()), Priority.SCORING: (Lane(),), Priority.QUEUED: ()}
        self._reserves = [reserve for reserves in self.reserves.values() for reserve in reserves]
        self.lanes = [*self.common.values(), *self._reserves]
        self.waiting: deque[ScheduledRequest] = deque()  # live and scoring requests
        self.waiting_queued: deque[ScheduledRequest] = deque()  # admitted only while the other queue is empty
        self._with_callbacks = Lane()  # only counts, as do those of each call
        self._of_call: dict[object, Lane] = {}
        self._tickets = itertools.count()
        self._prefilling: dict[Sequence, ScheduledRequest] = {}  # their prompts are not yet cached
        # These four are reset for each step.
        self._budget = max_step_tokens
        self._ramp: Counter[ScheduledRequest] = Counter()  # see RAMP_TOKENS
        self._live_is_held = False  # a live request lacks room
        self.lacks_blocks = False  # a live or scoring request lacks blocks

    @property
    def num_common_blocks(self) -> int:
        return self._pool.num_blocks - NUM_RESERVES * self._blocks_per_reserve

    def add(self, sequences: list[Sequence]) -> None:
        """Queues the sequences of one request, which share a priority."""
        priority, rows = sequences[0].priority, sum(sequence.num_rows for sequence in sequences)
        blocks, small = sum(sequence.num_blocks for sequence in sequences), is_small(sequences)
        wide = rows > max(NARROW_SHARE * self._max_rows, 1) or (rows > 1 and not small)
        long = sum(len(sequence.tokens) for sequence in sequences) > self._max_step_tokens
        reserve, reserves = None, self.reserves[priority]
        fits = max(s.num_blocks for s in sequences) <= self._blocks_per_reserve
        if small and reserves and fits and not sequences[0].callback:
            is_brief = max(sequence.max_tokens for sequence in sequences) <= SHORT_ANSWER
            reserve = reserves[0 if is_brief and blocks <= blocks_for(SHORT_TOKENS) else -1]
        self._enqueue(request := ScheduledRequest(priority, deque(sequences), wide, long, reserve))
        if reserve:
            reserve.waiting.append(request)

    def begin_step(self, budget: int) -> None:
        if self._prefilling:
            self._prefilling = {
                s: r for s, r in self._prefilling.items() if s.num_computed < s.num_reusable and not s.done
            }
        self._budget, self._live_is_held, self.lacks_blocks = budget, False, False
        self._ramp.clear()

    def release_done(self) -> Iterator[Sequence]:
        """Removes the sequences that have finished or been cancelled, frees their blocks, and yields them."""
        for lane in self.lanes:
            for sequence in [s for s in lane.running if s.finish_reason or s.error] if lane.running else ():
                self._count(lane, lane.running.pop(sequence), sequence, -1)
                self._pool.free(sequence)
                yield sequence

    def admit(self, priority: Priority, large_may_grow: bool = True) -> Sequence | None:
        """Starts and returns the first waiting sequence of this priority that fits in the common lane."""
        lane, waiting = self.common[priority], self._queue_of(priority)
        if not waiting or lane.num_rows >= self._max_rows or (priority is Priority.QUEUED and self.waiting):
            return None
        free = self._num_common_free()
        # For each priority, the steps that its first blocked request must wait for room.
        blocked: dict[Priority, int] = {}
        # Live requests are admitted first, so these blocks are kept for a scoring request ahead of them.
        promised = 0
        for request in list(waiting):
            if not (sequence := request.next_sequence()):
                self._dequeue(request)
                continue
            rows, needed = self._rows_of(sequence), sequence.num_blocks
            if self._over_share(request, rows, needed) or (
                sequence.callback and self._callbacks_over_share(sequence.callback.call, rows, needed)
            ):
                continue
            if priority is Priority.QUEUED and self._queued_over_share(needed):
                return None
            lacking_blocks = needed + promised - free
            lacking_rows = lane.num_rows + rows - self._max_rows if request.priority is priority else 0
            if lacking_blocks > 0 or lacking_rows > 0:
                if request.priority not in blocked:
                    blocked[request.priority] = self._steps_until_room(request, lacking_blocks, lacking_rows)
                self.lacks_blocks |= lacking_blocks > 0 and priority is not Priority.QUEUED
                continue
            if request.priority > priority:
                promised = promised or needed
            if request.priority is not priority or (
                blocked and self._steps_left(sequence) > min(blocked.values())
            ):
                continue
            if request.large and request.num_rows and not large_may_grow:
                continue
            if request.wide and self._ramp[request] >= max(RAMP_TOKENS, RAMP_BUDGETS * self._max_step_tokens):
                continue
            if not any(self._computing_prefix(sequence)):
                self._start(lane, request)
                self._take_turn(request)
                return sequence
        if blocked and priority is Priority.LIVE:
            self._live_is_held = any(request.priority is priority for request in waiting)
        return None

    def fill_reserve(self, reserve: Lane) -> None:
        """Starts the sequences that are waiting for a reserve, in order, as far as they fit."""
        while reserve.waiting:
            request = reserve.waiting[0]
            if not (sequence := request.next_sequence()):
                self._dequeue(request)
                continue
            if reserve.running and (
                reserve.num_rows + sequence.num_rows > reserve_rows(self._max_rows)
                or reserve.num_blocks + sequence.num_blocks > self._blocks_per_reserve
            ):
                return
            # It waits for a shared prefix only within its reserve: another request's may be slow to come.
            if any(other.reserve is reserve for other in self._computing_prefix(sequence)):
                return
            self._start(reserve, request)

    def _queue_of(self, priority: Priority) -> deque[ScheduledRequest]:
        return self.waiting_queued if priority is Priority.QUEUED else self.waiting

    def _enqueue(self, request: ScheduledRequest) -> None:
        request.ticket = next(self._tickets)
        self._queue_of(request.priority).append(request)

    def _dequeue(self, request: ScheduledRequest) -> None:
        self._queue_of(request.priority).remove(request)
        if request.reserve:
            request.reserve.waiting.remove(request)

    def _rows_of(self, sequence: Sequence) -> int:
        return min(sequence.num_rows, max(int(REQUEST_SHARE * self._max_rows), 1))

    def _num_common_free(self) -> int:
        """Returns the free common blocks. A block that a reserve shares with a common lane is common."""
        tables = [sequence.blocks for reserve in self._reserves for sequence in reserve.running]
        in_reserves = self._pool.held_only_by(tables) if tables else 0
        return self._pool.num_free + in_reserves - NUM_RESERVES * self._blocks_per_reserve

    def _computing_prefix(self, sequence: Sequence) -> Iterator[ScheduledRequest]:
        """Yields the requests that are about to compute the next block that this sequence lacks."""
        matched = self._pool.match_prefix(sequence)
        if lacking := sequence.block_hashes[matched : matched + 1]:
            for other, request in self._prefilling.items():
                if (
                    other.priority is sequence.priority
                    and other.block_hashes[matched : matched + 1] == lacking
                ):
                    yield request

    def _start(self, lane: Lane, request: ScheduledRequest) -> None:
        sequence = request.sequences.popleft()
        sequence.ticket = request.ticket
        self._ramp[request] += sequence.max_tokens
        self._pool.allocate(sequence)
        if sequence.num_computed < sequence.num_reusable:
            self._prefilling[sequence] = request
        lane.running[sequence] = request
        self._count(lane, request, sequence, 1)

    def _count(self, lane: Lane, request: ScheduledRequest, sequence: Sequence, sign: int) -> None:
        rows, blocks = sign * self._rows_of(sequence), sign * len(sequence.blocks)
        holders: list[Lane | ScheduledRequest] = [lane, request]
        if sequence.callback:
            holders += self._with_callbacks, self._of_call.setdefault(sequence.callback.call, Lane())
        for holder in holders:
            holder.num_rows += rows
            holder.num_blocks += blocks
        if sequence.callback and not holders[-1].num_rows:
            del self._of_call[sequence.callback.call]

    def _take_turn(self, request: ScheduledRequest) -> None:
        """Sends a request that has started a sequence to the back of its queue, if it has more."""
        ticket = request.ticket
        if request.sequences:
            self._queue_of(request.priority).remove(request)
        else:
            self._dequeue(request)
        if request.priority is Priority.SCORING and self._live_is_held:
            self._send_scoring_back(ticket)
        if request.sequences:
            self._enqueue(request)

    def _send_scoring_back(self, ticket: int) -> None:
        """Moves the scoring requests that came after this ticket behind every live one."""
        behind = []
        while self.waiting and self.waiting[-1].ticket > ticket:
            behind.append(self.waiting.pop())
        self.waiting += [request for request in reversed(behind) if request.priority is Priority.LIVE]
        for request in reversed(behind):
            if request.priority is Priority.SCORING:
                self._enqueue(request)

    def _steps_until_room(self, request: ScheduledRequest, blocks: int, rows: int) -> int:
        """Estimates the steps before a request has the blocks and the rows that it lacks.

        Sequences that overtook it count as ended. Otherwise each would lengthen the estimate, and so let the
        next overtake too. Queued sequences are left out, since they do not run at every step.
        """
        running = (*self.common[Priority.LIVE].running, *self.common[Priority.SCORING].running)
        ends = {s: self._steps_left(s) if s.ticket < request.ticket else 0 for s in running}
        steps = 0
        for sequence in sorted(ends, key=ends.__getitem__):
            if blocks <= 0 and rows <= 0:
                break
            steps, blocks = ends[sequence], blocks - len(sequence.blocks)
            rows -= self._rows_of(sequence) if sequence.priority is request.priority else 0
        return steps

    def _steps_left(self, sequence: Sequence) -> int:
        """Estimates the steps left for a sequence's prefill and decode, while live completions run."""
        sequence = leading(sequence)
        steps = sequence.max_length - len(sequence.tokens)
        if (unread := len(sequence.tokens) - sequence.num_computed) <= 1:
            return max(steps, 1)
        share = 1 if sequence.priority is Priority.LIVE else SCORING_BUDGET_DIVISOR
        return math.ceil(unread * share / self._budget) + max(steps - 1, 0)

    def _over_share(
        self, holder: Lane | ScheduledRequest, rows: int, needed: int, share: float = REQUEST_SHARE
    ) -> bool:
        return holder.num_rows > 0 and (
            holder.num_rows + rows > share * self._max_rows
            or holder.num_blocks + needed > share * self.num_common_blocks
        )

    def _callbacks_over_share(self, call: object, rows: int, needed: int) -> bool:
        own = self._of_call.get(call)
        return self._over_share(self._with_callbacks, rows, needed) or bool(
            own and self._over_share(own, rows, needed, CALL_SHARE)
        )

    def _queued_over_share(self, needed: int) -> bool:
        held = self.common[Priority.QUEUED].num_blocks
        return held > 0 and held + needed > QUEUED_SHARE * self.num_common_blocks

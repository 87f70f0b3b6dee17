"""Continuous batching with chunked prefill: decides which tokens each step computes. Holds no tensors.

One rule covers prefill and decode. A step has a token budget, and gives each running sequence, oldest
first, as many of its uncomputed tokens as fit: one when it decodes, or a chunk of its prompt. A waiting
sequence is admitted only while budget is left, so only the newest can be part-way through its prefill, and
it is served last: a long prompt cannot stall the running streams. `admission.py` says which one is next.

The rule runs once for each priority, on that priority's part of the budget:

- Live completions come first.
- Scoring has a quarter beside live completions, and the whole budget without them.
- Queued work has the whole budget when nothing else runs, a few tokens beside streams that only decode, a
  quarter while it holds blocks that more urgent work needs, and otherwise none.

Within a priority, each reserve has the first claim on a quarter, and also gets what the common lane leaves.

A live request is *large* if it is *wide* (it has many rows) or *long* (its prompts exceed a step's budget).
Any other is a *newcomer* until it has generated FIRST_TOKENS, unless it has a callback, which may be slow.
Newcomers are served first, and to keep their steps short the large requests then share an eighth of the
budget. If all of those are wide they share a sixteenth, because each row reads its own keys and values.
"""

from collections.abc import Callable, Iterable

from gpt2_serve.engine.admission import SCORING_BUDGET_DIVISOR, Admission, Lane, ScheduledRequest, leading
from gpt2_serve.engine.blocks import BlockPool
from gpt2_serve.engine.sequence import Priority, Sequence

# The token budget is divided by these.
QUEUED_BUDGET_DIVISOR = 64  # for queued work, beside streams that only decode
LARGE_BUDGET_DIVISOR = 8  # for large live requests, beside a newcomer
WIDE_BUDGET_DIVISOR = 16  # for large live requests that are all wide, beside a newcomer
RESERVE_BUDGET_DIVISOR = 4  # for each reserve's first claim
FIRST_TOKENS = 16

Plan = list[tuple[Sequence, int]]  # each sequence of a step, and how many of its tokens to compute


class Scheduler:
    def __init__(
        self,
        num_blocks: int,
        max_rows: int,
        max_step_tokens: int,
        max_evictable: int = 0,
        blocks_per_reserve: int = 0,
    ) -> None:
        self.max_rows = max_rows  # the most running sequences of each priority, not counting reserves
        self.max_step_tokens = max_step_tokens
        self.pool = BlockPool(num_blocks, max_evictable)
        self._admission = Admission(self.pool, max_rows, max_step_tokens, blocks_per_reserve)
        self.yields = False  # another model has more urgent work or a newcomer, so steps are kept short
        self.draining = False  # another model waits for this one's memory, so even queued work is urgent
        self.on_release: tuple[Callable[[Sequence], None], ...] = ()  # called as each sequence leaves

    @property
    def num_blocks(self) -> int:
        return self.pool.num_blocks

    @property
    def num_common_blocks(self) -> int:
        """The blocks outside the reserves, which are the most that one sequence can hold."""
        return self._admission.num_common_blocks

    @property
    def num_free_blocks(self) -> int:
        return self.pool.num_free

    @property
    def num_running(self) -> int:
        return sum([lane.num_rows for lane in self._admission.lanes])

    @property
    def idle(self) -> bool:
        return not self.num_running and not self._admission.waiting and not self._admission.waiting_queued

    @property
    def urgency(self) -> Priority:
        """The priority of the most urgent work here."""
        if self._has_work(Priority.LIVE):
            return Priority.LIVE
        return Priority.SCORING if self.draining or self._has_work(Priority.SCORING) else Priority.QUEUED

    def add(self, sequences: list[Sequence]) -> None:
        """Queues the sequences of one request, which share a priority."""
        if sequences:
            self._admission.add(sequences)

    def schedule(self) -> Plan:
        """Plans the next step, and admits the waiting sequences that fit in it."""
        self.release_done()
        admission, queued = self._admission, self._admission.common[Priority.QUEUED].running
        budget = max(self.max_step_tokens // (SCORING_BUDGET_DIVISOR if self.yields else 1), 1)
        quarter = max(budget // SCORING_BUDGET_DIVISOR, 1)
        # Queued work that holds blocks which more urgent work needs gets budget, so that it finishes.
        lent = quarter if queued and admission.lacks_blocks else 0
        admission.begin_step(budget)
        scores = self._has_work(Priority.SCORING)
        plan = self._serve(Priority.LIVE, max(budget - lent - (quarter if scores else 0), 1))
        if scores:
            plan += self._serve(Priority.SCORING, quarter if plan else max(budget - lent, 1))
        if not plan:
            return self._fill(Priority.QUEUED, budget)
        if lent:
            plan += self._fill(Priority.QUEUED, min(lent, budget - _tokens(plan)))
        elif (queued or admission.waiting_queued) and all(sequence.num_generated for sequence, _ in plan):
            room = min(budget // QUEUED_BUDGET_DIVISOR, budget - _tokens(plan), self.max_rows - len(plan))
            plan += self._fill(Priority.QUEUED, room)
        return plan

    def release_done(self) -> None:
        """Removes the sequences that have finished or been cancelled, and frees their blocks."""
        for sequence in self._admission.release_done():
            self.notify_released((sequence, *sequence.search.beams) if sequence.search else (sequence,))

    def notify_released(self, sequences: Iterable[Sequence]) -> None:
        for sequence in sequences:
            for notify in self.on_release:
                notify(sequence)

    def has_newcomer(self) -> bool:
        """Returns whether a live request that is not large is running, and in its first tokens."""
        return any(
            not request.large and not sequence.callback and leading(sequence).num_generated < FIRST_TOKENS
            for lane in self._lanes(Priority.LIVE)
            for sequence, request in lane.running.items()
        )

    def is_all_large(self) -> bool:
        """Returns whether live requests are running, and all of them are large."""
        requests = [request for lane in self._lanes(Priority.LIVE) for request in lane.running.values()]
        return bool(requests) and all(request.large for request in requests)

    def _lanes(self, priority: Priority) -> tuple[Lane, ...]:
        return self._admission.common[priority], *self._admission.reserves[priority]

    def _has_work(self, priority: Priority) -> bool:
        running = any(lane.running for lane in self._lanes(priority))
        return running or any(request.priority is priority for request in self._admission.waiting)

    def _serve(self, priority: Priority, budget: int) -> Plan:
        """Spends a token budget on a priority's common sequences and on its reserves."""
        share = max(budget // RESERVE_BUDGET_DIVISOR, 1)
        claims = {
            reserve: _tokens(_continue(reserve.running, share)[0])
            for reserve in self._admission.reserves[priority]
            if reserve.running or reserve.waiting
        }
        common = max(budget - sum(claims.values()), 1)
        plan = self._fill_live(common) if priority is Priority.LIVE else self._fill(priority, common)
        left = common - _tokens(plan) if claims else 0
        for reserve, claim in claims.items():
            self._admission.fill_reserve(reserve)
            if any(map(_is_heavy, reserve.running, reserve.running.values())) and self.has_newcomer():
                left = 0
            more, left = _continue(reserve.running, claim + left)
            plan += more
        return plan

    def _fill_live(self, budget: int) -> Plan:
        """Spends a token budget on the common live rows. Beside a newcomer, large requests get a share."""
        admission, running = self._admission, self._admission.common[Priority.LIVE].running
        waiting = [request for request in admission.waiting if request.priority is Priority.LIVE]
        large = [request for request in (*waiting, *running.values()) if request.large]
        all_wide = all(request.wide for request in large)
        share = budget // (WIDE_BUDGET_DIVISOR if all_wide else LARGE_BUDGET_DIVISOR)
        if not (share and large and (any(not request.large for request in waiting) or self.has_newcomer())):
            return self._fill(Priority.LIVE, budget)

        light = [sequence for sequence, request in running.items() if not _is_heavy(sequence, request)]
        plan, left = _continue(light, budget - share)
        while left > 0 and (admitted := admission.admit(Priority.LIVE, large_may_grow=False)):
            if not running[admitted].large:  # a large request is admitted here, but served below
                more, left = _continue([admitted], left)
                plan += more
        planned = {*light, *(sequence for sequence, _ in plan)}
        heavy = [sequence for sequence in running if sequence not in planned]
        return plan + self._fill(Priority.LIVE, share if self.has_newcomer() else share + left, heavy)

    def _fill(self, priority: Priority, budget: int, running: Iterable[Sequence] | None = None) -> Plan:
        """Spends a token budget on one priority's common rows: running sequences first, then new ones."""
        admission = self._admission
        plan, budget = _continue(admission.common[priority].running if running is None else running, budget)
        while budget > 0 and (admitted := admission.admit(priority)):
            more, budget = _continue([admitted], budget)
            plan += more
        return plan


def _continue(running: Iterable[Sequence], budget: int) -> tuple[Plan, int]:
    """Spends a token budget on running sequences. Also returns what is left of it."""
    plan: Plan = []
    for sequence in running:
        if budget <= 0:
            break
        if sequence.in_callback or (sequence.mask_work and sequence.mask_work.is_pending):
            continue
        length = len(sequence.tokens)
        count = length - sequence.num_computed
        if count > 1:
            count = min(count, budget)
        elif not count and sequence.search:  # the leader has read the prompt, so its beams run
            beams = sequence.search.uncomputed()[:budget]
            plan += [(beam, 1) for beam in beams]
            budget -= len(beams)
            continue
        elif not count:  # its next token is still on the device. It is computed unless it ends the text
            if length + 1 >= sequence.max_length:
                continue
            count = 1
        plan.append((sequence, count))
        budget -= count
    return plan, budget


def _is_heavy(sequence: Sequence, request: ScheduledRequest) -> bool:
    """Returns whether a sequence makes a step long. A lone stream that is decoding does not."""
    return request.wide or (request.long and sequence.num_computed < sequence.num_prompt)


def _tokens(plan: Plan) -> int:
    return sum([count for _, count in plan])

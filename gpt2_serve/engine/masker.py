"""Makes sequences' masks of the vocabulary. A grammar's may be slow, so they are made on other threads.

A step waits a moment for them, and then goes on without the requests whose masks are late. So the clock
decides which step a sequence is in, and never its tokens.
"""

import time
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from gpt2_serve.engine.batch import Ints
from gpt2_serve.engine.processors import MaskWork, ban, mask_of
from gpt2_serve.engine.sequence import Sequence
from gpt2_serve.errors import DeadEnd

MASK_WAIT_S = 0.02  # the longest that a step waits for its masks
SLOW_S = 0.01  # of processor time. A request whose last masks took longer is not waited for
IDLE_WAIT_S = 0.005  # the wait for a late mask when nothing else can run. It delays new requests
# Requests that are known to be slow take turns on threads of their own, and so leave the model its cores.
# Any other request gets a thread at once, so it never queues behind one that turns out to be slow.
THREADS, SLOW_THREADS = 1024, 1


class Masker:
    def __init__(self, vocab_size: int) -> None:
        self._all_tokens = mask_of(range(vocab_size), vocab_size)
        self._threads = ThreadPoolExecutor(THREADS, "masks")
        self._slow_threads = ThreadPoolExecutor(SLOW_THREADS, "slow-masks")
        self._tasks: list[Future[None]] = []  # that may be unfinished

    def mask(self, sequence: Sequence, drafted: list[int], position: int) -> Ints:
        """Returns the tokens that may stand at a position. Raises if there is none."""
        made = sequence.next_mask
        if made and made[0] == position and not drafted:
            if isinstance(made[1], Exception):
                raise made[1]
            return made[1]
        mask = self._all_tokens.copy()
        for processor in sequence.processors:
            if drafted:
                processor.fork().apply(sequence.tokens + drafted, mask)
            else:
                processor.apply(sequence.tokens, mask)
        generated = position - sequence.num_prompt
        too_short = generated < sequence.min_tokens
        if too_short:  # the edits ban these too, but only the mask shows whether any token is left
            ban(mask, sequence.stop_ids)
        if not mask.any():
            options = [*dict.fromkeys(processor.option for processor in sequence.processors)]
            if too_short:
                options.append("min_tokens")
            raise DeadEnd(
                f"After {generated} generated tokens, every token is banned, by {' and '.join(options)}.",
                options[0],
            )
        return mask

    def prepare(self, sequences: Iterable[Sequence]) -> set[MaskWork]:
        """Starts the masks for these sequences' next tokens, and waits briefly. Returns the late requests."""
        lacking: dict[MaskWork, list[Sequence]] = {}
        for sequence in sequences:
            if sequence.mask_work and not (
                sequence.next_mask and sequence.next_mask[0] == len(sequence.tokens)
            ):
                lacking.setdefault(sequence.mask_work, []).append(sequence)
        quick = []
        self._tasks = [task for task in self._tasks if not task.done()]
        for work, own in lacking.items():
            work.is_pending = True
            if work.last_seconds > SLOW_S:
                self._tasks.append(self._slow_threads.submit(self._make, work, own))
            else:
                quick.append(self._threads.submit(self._make, work, own))
        self._tasks += wait(quick, MASK_WAIT_S).not_done
        return {work for work in lacking if work.is_pending}

    def submit(self, work: Callable[[], None]) -> None:
        """Starts other work that sequences wait for, on a thread of its own."""
        self._tasks = [*(task for task in self._tasks if not task.done()), self._threads.submit(work)]

    def wait_for_any(self) -> None:
        """Waits a moment for a late request's masks or callbacks, if there are any."""
        self._tasks = [*wait(self._tasks, IDLE_WAIT_S, FIRST_COMPLETED).not_done]

    def close(self) -> None:
        for threads in (self._threads, self._slow_threads):
            threads.shutdown(wait=False, cancel_futures=True)

    def _make(self, work: MaskWork, sequences: list[Sequence]) -> None:
        before = work.seconds
        for sequence in sequences:
            if sequence.leader.done:  # it was cancelled
                continue
            position, began = len(sequence.tokens), time.thread_time()
            try:
                work.check()
                sequence.next_mask = position, self.mask(sequence, [], position)
            except Exception as error:
                sequence.next_mask = position, error
            work.seconds += time.thread_time() - began
            work.num_masks += 1
        work.last_seconds, work.is_pending = work.seconds - before, False

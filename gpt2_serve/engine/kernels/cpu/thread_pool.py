"""Runs a command buffer on a work-stealing thread pool, in one call and with no Python between them.

An operation is cut into tasks that write different outputs. Each thread takes its own share, then whatever
others have not begun, and moves on when all are done. Ray's processes take a core from a thread many times
a step, and at a barrier all would wait for it. Here nobody waits for a thread that is between tasks, and
a matmul's task that is overdue is computed again by whoever is free, with the same bits.

Why that is safe, on Arm's weaker memory model too:

- A task's outputs are stored before the count of tasks done is raised, with release order. Every thread
  reads that count with acquire order before it starts the next operation.
- A late thread may read inputs that a later operation is overwriting. It writes only to its stack, and then
  loses the compare-and-swap that would let it publish its result.
- Counters are new for each run, and a late thread keeps the weights mapped. No buffer may be freed until
  `close` has joined the threads. Weights that have been swapped out read as zeros.
"""

import contextlib
import ctypes
import os
import queue
import sys
import threading
import weakref
from typing import Any

import numpy as np

from gpt2_serve.engine.kernels.cpu.arrays import CACHE_LINE, aligned
from gpt2_serve.engine.kernels.cpu.host import compiled, entry_point
from gpt2_serve.engine.kernels.cpu.memory import (
    at,
    atomic_increment,
    atomic_read,
    call,
    compare_and_swap,
    monotonic_ns,
    pause,
    sleep_briefly,
    stack_longs,
    unpack,
)

# Before an operation's arguments: its kernel's address, its tasks, whether they are repeatable, the counters
# for each thread, and the number of arguments.
HEADER = 5
FREE, CLAIMED, FINISHED = range(3)  # a task's states
SCRATCH_WORDS = 8192  # that a thread keeps from task to task of a repeatable operation. The first starts at 0
LINE = CACHE_LINE // 4  # counters in a cache line
GRACE_NS = 15_000  # a task is overdue when none has ended for this much longer than one usually takes
SPIN_NS = 250_000  # after that long a waiting thread sleeps, so that its core can run the one it waits for

_current_core = ctypes.PyDLL(None).sched_getcpu if sys.platform == "linux" else None


@entry_point
def _work(commands: Any, counters: Any, thread: int, threads: int) -> None:
    """Runs one thread's part of a command buffer.

    `commands` holds one operation after another, each a HEADER and then its arguments, and ends with one
    that has no tasks. `counters` starts at zero, and is laid out so that threads seldom share a cache line:

        one line            how many tasks were begun twice
        for each operation:
            one line        `done`: how many of its tasks are finished
            for each thread, `share` counters: the state of each of its tasks, FREE, CLAIMED or FINISHED

    For each operation, a thread:

    1. claims FREE tasks by compare-and-swap and runs them: its own share first, then the others' shares;
    2. if they are repeatable, as a matmul's are, spins while `done` rises. If it stops for longer than a task
       takes, some thread has lost its core, so this one also runs every task that is still CLAIMED. The first
       to finish each one wins;
    3. waits until `done` reaches the number of tasks: spinning at first, and then sleeping.
    """
    operation, done = at(commands, 0), at(counters, LINE)
    scratch = stack_longs(SCRATCH_WORDS)
    while operation[1]:
        kernel, tasks, repeatable, share, length = unpack(operation, HEADER)
        arguments, began, own, scratch[0] = at(operation, HEADER), monotonic_ns(), 0, 0
        wanted = FREE  # and on a second round, the tasks that are overdue
        while True:
            for offset in range(threads):
                if offset and atomic_read(done) == tasks:
                    break
                owner = (thread + offset) % threads
                first, end = owner * tasks // threads, (owner + 1) * tasks // threads
                for i in range(end - first):
                    index = end - first - 1 - i if offset else i  # it steals from a share's far end
                    state = at(done, LINE + owner * share + index)
                    if atomic_read(state) != wanted:
                        continue
                    if wanted == CLAIMED:
                        atomic_increment(at(counters, 0))
                    elif not compare_and_swap(state, FREE, CLAIMED):
                        continue
                    own += 1
                    if repeatable:  # whoever finishes it first counts it
                        call(kernel, (arguments, first + index, state, done, scratch))
                    else:
                        call(kernel, (arguments, first + index))
                        atomic_increment(done)
            spin_limit = GRACE_NS + (monotonic_ns() - began) // max(own, 1)
            if wanted == CLAIMED or not repeatable or not _stalled(done, tasks, spin_limit):
                break
            wanted = CLAIMED
        if _stalled(done, tasks, SPIN_NS + spin_limit):
            while atomic_read(done) < tasks:
                sleep_briefly()
        operation, done = at(arguments, length), at(done, LINE + threads * share)


@compiled
def _stalled(done: Any, goal: int, spin_limit_ns: int) -> bool:
    """Spins until `done` reaches the goal, or returns True once it has not risen for `spin_limit_ns`."""
    seen, deadline = np.int32(-1), 0
    while atomic_read(done) < goal:
        if atomic_read(done) > seen:
            seen, deadline = atomic_read(done), monotonic_ns() + spin_limit_ns
        elif monotonic_ns() > deadline:
            return True
        pause()
    return False


class ThreadPool:
    """The caller's thread and `threads - 1` helpers, which sleep between command buffers."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.repeated_tasks = 0  # that were overdue, and so begun by a second thread
        self._inboxes: list[queue.SimpleQueue[Any]] = [queue.SimpleQueue() for _ in range(threads - 1)]
        self._helpers = [
            threading.Thread(target=_help, args=[inbox], name="kernels", daemon=True)
            for inbox in self._inboxes
        ]
        weakref.finalize(self, _dismiss, self._inboxes)
        self._closed = False
        for helper in self._helpers:
            helper.start()

    def close(self) -> None:
        """Ends the helpers, and waits for any that is still in a task."""
        self._closed = True
        _dismiss(self._inboxes)
        for helper in self._helpers:
            helper.join()

    def run(self, words: np.ndarray, num_counters: int, memory: object) -> None:
        """Runs every task of a command buffer. A helper left behind holds `memory` until it catches up."""
        if self._closed:  # the addresses in `words` may have been freed
            raise RuntimeError("the kernels are closed")
        counters = aligned(LINE + num_counters, dtype=np.int32)
        counters[:] = 0
        core = _current_core() if _current_core else None
        for helper, inbox in enumerate(self._inboxes, 1):
            inbox.put(((words, counters, helper, self.threads), core, memory))
        _work(words, counters, 0, self.threads)
        self.repeated_tasks += int(counters[0])


def _dismiss(inboxes: list[queue.SimpleQueue[Any]]) -> None:
    for inbox in inboxes:
        inbox.put(None)


def _help(inbox: queue.SimpleQueue[Any]) -> None:
    while job := inbox.get():
        arguments, callers_core = job[:2]
        if _current_core and _current_core() == callers_core:
            _leave(callers_core)
        _work(*arguments)
        del job


def _leave(core: int) -> None:
    """Moves this helper off its caller's core, where Linux can keep waking it beside an idle one."""
    cores = os.sched_getaffinity(0)
    with contextlib.suppress(OSError):  # there is no other
        os.sched_setaffinity(0, cores - {core})
        os.sched_setaffinity(0, cores)

"""Owns the one thread that steps the engine, and lets requests join and leave between its steps."""

import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING

from gpt2_serve import heap
from gpt2_serve.engine.sequence import Priority
from gpt2_serve.errors import Overloaded, ReplicaBroken, ReplicaLost
from gpt2_serve.messages import Generation, Scoring
from gpt2_serve.sampling_params import Constraint
from gpt2_serve.services.generator.delivery import Delivery
from gpt2_serve.services.generator.flush_clock import FlushClock
from gpt2_serve.services.generator.load import load
from gpt2_serve.services.generator.request import GrammarFor, choices_of
from gpt2_serve.services.generator.scoring_window import ScoringWindow
from gpt2_serve.services.generator.stream import Stream

if TYPE_CHECKING:  # they need pydantic and llguidance, and `scripts/check-gpu` runs this without
    from gpt2_serve.services.generator.grammars import Grammars
    from gpt2_serve.settings import Settings

logger = logging.getLogger(__name__)

RELEASE_MEMORY_AFTER_S = 10


class EngineThread:
    """The public methods belong to one event loop. All that the engine holds is changed on its thread."""

    def __init__(self, settings: "Settings", serving: bool = True) -> None:
        """Returns when the model is loaded and warm.

        Unless `serving`, the readers are in this process and may want the GPU too. Streams then get every
        step's text, and the KV cache takes no more than the batch can fill.
        """
        self._settings = settings
        self._open: set[Stream] = set()
        self._may_wait: set[Stream] = set()  # the open streams, but for those seen to have started whole
        self._most_waiting = dict.fromkeys(Priority, (0, 0))  # rows and tokens, of which some have started
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._step_began: float | None = None
        self.step_rows: deque[int] = deque(maxlen=10_000)  # the sizes of steps, for metrics to take
        self.failure: str | None = None
        self.engine, self.info, self.vocabulary, self._tokens = load(settings, fill_device=serving)
        self._delivery = Delivery(FlushClock(shares_cores=self.info.device == "cpu") if serving else None)
        self._grammars: Grammars | None = None
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    async def compile(self, constraint: Constraint, owner: str) -> GrammarFor:
        """Compiles a grammar on another thread, for `open`. Raises if it is bad."""
        from gpt2_serve.services.generator.grammars import Grammars

        if not self._grammars:
            self._grammars = Grammars(self._tokens, self.info, self._settings.grammar_timeout_s)
        return await self._grammars.compile(constraint, owner)

    def open(self, generation: Generation, incremental: bool, grammar: GrammarFor | None = None) -> Stream:
        """Makes a request's stream. Nothing runs until it is admitted, and it must always be closed."""
        choices = choices_of(generation, self.info, self._tokens, grammar)
        return Stream(choices, incremental, accepted=bool(generation.delivered))

    def open_scoring(self, scoring: Scoring) -> tuple[Stream, list[ScoringWindow]]:
        """As `open`. When the stream has ended, the windows hold their scores."""
        windows = [
            ScoringWindow(i, scoring, self.engine.scorer.word_starts) for i in range(len(scoring.windows))
        ]
        return Stream(windows, incremental=False, accepted=scoring.accepted), windows

    def admit(self, streams: list[Stream]) -> None:
        """Hands requests to the engine together, so that they share a step. Those with no room fail."""
        admitted = []
        for stream in streams:
            self._open.add(stream)  # before `failure` is read, so that a dying thread cannot miss it
            if self.failure:
                stream.fail(ReplicaBroken(self.failure))
            elif refusal := self._reserve_room(stream):
                self._open.remove(stream)
                stream.fail(refusal)
            else:
                admitted.append(stream)
        self._inbox.put(partial(self._add, admitted))
        for stream in admitted:
            self.engine.interrupt_for(stream.priority)

    def waiting(self, priorities: Iterable[Priority] = Priority) -> tuple[int, int]:
        """The rows that have not started, and the tokens that they may come to hold."""
        rows = tokens = 0
        for stream in [s for priority in priorities for s in self._may_wait if s.priority is priority]:
            more_rows, more_tokens = stream.waiting()
            rows, tokens = rows + more_rows, tokens + more_tokens
            if not more_rows:
                self._may_wait.remove(stream)
        return rows, tokens

    def close(self, stream: Stream) -> None:
        """Frees, at the next step, whatever the request still holds."""
        self._open.discard(stream)
        self._may_wait.discard(stream)
        if not stream.finished:
            self._inbox.put(partial(self._delivery.cancel, stream))

    def check(self) -> None:
        """Raises if the engine has stopped or is stuck. Its requests are then let go, to resume elsewhere."""
        began, limit = self._step_began, self._settings.stuck_after_s
        if not self.failure and began and time.monotonic() - began > limit:
            self._fail(f"The engine is stuck: a step has taken over {limit:g} seconds.")
        if self.failure:
            raise RuntimeError(self.failure)

    def stop(self) -> None:
        """Returns once the current step has ended, and the engine's threads and memory are free."""
        self._inbox.put(None)
        self._thread.join()
        self.engine.close()
        if self._grammars:
            self._grammars.close()

    def _reserve_room(self, stream: Stream) -> Overloaded | None:
        """Counts a request as waiting, or returns its refusal. Only near a limit are the others recounted."""
        max_rows, max_tokens = self._settings.max_waiting_rows, self._settings.max_waiting_tokens
        more_rows, more_tokens = stream.waiting()
        rows, tokens = self._most_waiting[stream.priority]
        if rows + more_rows > max_rows or tokens + more_tokens > max_tokens:
            rows, tokens = self._most_waiting[stream.priority] = self.waiting([stream.priority])
            full = rows and (rows + more_rows > max_rows or tokens + more_tokens > max_tokens)
            if full and not stream.accepted:
                return Overloaded(
                    f"The server is busy: {rows} rows with {tokens} tokens are waiting, and the limits "
                    f"are {max_rows} and {max_tokens}. Try again shortly."
                )
        self._most_waiting[stream.priority] = rows + more_rows, tokens + more_tokens
        self._may_wait.add(stream)
        return None

    def _run(self) -> None:
        try:
            while True:
                self.engine.forget_interruptions()  # before the inbox is read, so that none is lost
                while self.engine.idle or not self._inbox.empty():
                    task = self._next_task()
                    if task is None:
                        return
                    task()
                self._step_began = time.monotonic()
                stepped = self.engine.step()
                self._delivery.after_step(stepped)
                self._step_began = None
                if stepped:
                    self.step_rows.append(len(stepped))
        except Exception as error:
            logger.exception("The engine stopped")
            self._fail(f"The engine stopped: {type(error).__name__}: {error}")

    def _fail(self, reason: str) -> None:
        self.failure = reason
        for stream in list(self._open):
            stream.fail(ReplicaLost(reason))

    def _next_task(self) -> Callable[[], None] | None:
        try:
            return self._inbox.get(timeout=RELEASE_MEMORY_AFTER_S)
        except queue.Empty:
            self.engine.release_memory()
            heap.collect_if_frozen()
            heap.trim()
            return self._inbox.get()

    def _add(self, streams: list[Stream]) -> None:
        for stream in streams:
            self.engine.add([output.sequence for output in stream.outputs])
        self._delivery.add(streams)

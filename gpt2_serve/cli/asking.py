"""Asks a backend about passages, several requests at a time, and gives the results in the input's order."""

import threading
from collections import deque
from collections.abc import Generator, Iterable
from contextlib import ExitStack
from multiprocessing.pool import AsyncResult, ThreadPool
from typing import Any

from more_itertools import constrained_batches, map_reduce

from gpt2_serve.cli.backend import Backend
from gpt2_serve.cli.errors import Failure, Refusal
from gpt2_serve.cli.options import LEAST_CONCURRENCY, MOST_CONCURRENCY
from gpt2_serve.cli.tasks import ROWS_PER_REQUEST, Cloze, Fields, Item, Task
from gpt2_serve.corpus.reading.groups import words_of
from gpt2_serve.corpus.reading.rows import Passage
from gpt2_serve.corpus.writing.layout import Results

PATIENCE_S = 120  # long enough for a server to restart
CHARACTERS_PER_REQUEST = 16_000
BATCHES_PER_THREAD = 3  # those behind a slow one go on, up to this bound on memory


class Asker:
    def __init__(self, backend: Backend, task: Task, concurrency: int | None) -> None:
        self._backend, self._task, self._concurrency = backend, task, concurrency
        self._model: str | None = None
        self._noting_model = threading.Lock()

    def results(self, passages: Iterable[Passage]) -> Generator[Results, None, None]:
        """Yields each request's results."""
        batches = constrained_batches(
            passages, CHARACTERS_PER_REQUEST, self._task.texts_per_request, characters, strict=False
        )
        waiting: deque[AsyncResult[Results]] = deque()
        threads = self._concurrency or LEAST_CONCURRENCY
        with ExitStack() as pools:
            # Unlike an executor, this pool does not wait for requests in flight after Ctrl-C.
            pool = pools.enter_context(ThreadPool(threads))
            for batch in batches:
                if not self._concurrency and len(waiting) >= threads and (wanted := self._wanted()) > threads:
                    pool.close()  # it cannot grow, so it finishes what it has beside a larger one
                    threads, pool = wanted, pools.enter_context(ThreadPool(wanted))
                waiting.append(pool.apply_async(self._run_batch, (batch,)))
                while waiting and (len(waiting) >= threads * BATCHES_PER_THREAD or waiting[0].ready()):
                    yield waiting.popleft().get()
            while waiting:
                yield waiting.popleft().get()

    def model(self) -> str:
        """Returns the fingerprint of the model that answers."""
        if self._model is None:
            options = self._task.options
            embeds = self._task.path == "/embed" and "layer" not in options
            self._note_model(self._backend.fingerprint(options.get("model"), embeds, PATIENCE_S))
        return str(self._model)

    def _note_model(self, fingerprint: str) -> None:
        with self._noting_model:
            self._model = self._model or fingerprint
        if fingerprint != self._model:
            raise Failure(
                f"The server's model changed during the run: its fingerprint was {self._model}, and is now "
                f"{fingerprint}. Bring the first one back, or start again."
            )

    def _wanted(self) -> int:
        """Returns the requests for two batches. One runs, and the one that waits makes a server scale up."""
        if self._task.path == "/embed":  # its replies can be huge, and it may use no generator
            return LEAST_CONCURRENCY
        rows = max(self._task.texts_per_request * self._task.rows_per_text, ROWS_PER_REQUEST)
        return min(2 * self._backend.batch_rows() // rows, MOST_CONCURRENCY)

    def _run_batch(self, batch: tuple[Passage, ...]) -> Results:
        items = list(map(self._item, batch))
        answers = iter(self._ask([item for item in items if item]))
        results: Results = []
        for passage, item in zip(batch, items, strict=True):
            answer = next(answers) if item else []
            if isinstance(answer, Refusal):
                results.extend((row, {"error": row.error or str(answer)}) for row in passage)
                continue
            by_word = (
                map_reduce(answer, lambda fields: fields["word_index"])
                if self._task.takes_words
                else {0: answer}
            )
            for row in passage:
                found: list[Fields] = [{"error": row.error}] if row.error else by_word[row.word_index] or [{}]
                results.extend((row, fields) for fields in found)
        return results

    def _item(self, passage: Passage) -> Item | None:
        if self._task.takes_words:
            return words_of(passage)
        (row,) = passage
        if row.error:
            return None
        return Cloze(row.context, row.text) if self._task.cloze else row.text

    def _ask(self, items: list[Item]) -> list[list[Fields] | Refusal]:
        """The server refuses a request whole, so a refused one is halved until the text at fault is alone."""
        task = self._task

        def read(reply: Any) -> list[list[Fields] | Refusal]:
            answers = task.read(reply)
            for item, answer in zip(items, answers, strict=True):
                if isinstance(item, list) and len({fields["word_index"] for fields in answer}) != len(item):
                    raise ValueError("a word has no entry")
            self._note_model(str(reply.get("system_fingerprint")))
            return list(answers)

        try:
            return self._backend.post(task.path, task.body(items), read, PATIENCE_S) if items else []
        except Refusal as refusal:
            if len(items) > 1:
                half = len(items) // 2
                return self._ask(items[:half]) + self._ask(items[half:])
            if task.blames_an_option(refusal):
                raise
            return [refusal]


def characters(passage: Passage) -> int:
    return sum(len(row.text) + len(row.context) for row in passage)

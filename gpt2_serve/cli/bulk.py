"""Sends a table's texts, several requests at a time, and writes the results in the input's order."""

import contextlib
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.pool import AsyncResult, ThreadPool
from typing import Any

from more_itertools import constrained_batches

from gpt2_serve.cli.backend import Backend
from gpt2_serve.cli.errors import Failure, Refusal
from gpt2_serve.cli.output import Output
from gpt2_serve.cli.rows import Row
from gpt2_serve.cli.table import Passage, Table
from gpt2_serve.cli.tasks import Fields, Task
from gpt2_serve.cli.terminal import tell

PATIENCE_S = 120  # long enough for a server to restart
CHARACTERS_PER_REQUEST = 16_000
BATCHES_PER_THREAD = 3  # those behind a slow one go on, up to this bound on memory

Results = list[tuple[Row, Fields]]


def run_table(
    backend: Backend, task: Task, table: Table, output: Output, concurrency: int, bar: bool
) -> bool:
    """Returns whether every row succeeded."""
    done = failed = 0
    first_error = ""
    try:
        # Unlike an executor, this pool does not wait for requests in flight after Ctrl-C.
        with ThreadPool(concurrency) as pool, _progress(table.num_rows, bar) as show:
            sent = (
                pool.apply_async(_run_batch, (backend, task, batch))
                for batch in _batches(table.passages(), task.texts_per_request)
            )
            for results in _in_order(sent, concurrency * BATCHES_PER_THREAD):
                output.write(results)
                done += len({id(row) for row, _ in results})
                for row, fields in results:
                    if "error" in fields:
                        failed += 1
                        first_error = first_error or f"line {row.line}: {fields['error']}"
                show(done)
    except (Failure, OSError, KeyboardInterrupt) as error:
        if done:
            error.add_note(f"The first {done:,} of {table.num_rows:,} rows were written.")
        raise
    if failed:
        tell(f"error: {failed:,} of {done:,} rows failed, and are marked in the output. First, {first_error}")
    return not failed


def _batches(passages: Iterable[Passage], most: int) -> Iterator[tuple[Passage, ...]]:
    return constrained_batches(
        passages, CHARACTERS_PER_REQUEST, most, lambda rows: sum(len(row.text) for row in rows), strict=False
    )


def _in_order(sent: Iterable["AsyncResult[Results]"], ahead: int) -> Iterator[Results]:
    waiting: deque[AsyncResult[Results]] = deque()
    for result in sent:
        waiting.append(result)
        if len(waiting) >= ahead:
            yield waiting.popleft().get()
    while waiting:
        yield waiting.popleft().get()


def _run_batch(backend: Backend, task: Task, batch: tuple[Passage, ...]) -> Results:
    texts = [[row.text for row in passage if not row.error] for passage in batch]
    answers = iter(_ask(backend, task, [text if task.takes_words else text[0] for text in texts if text]))
    results: Results = []
    for passage, text in zip(batch, texts, strict=True):
        answer = next(answers) if text else []
        for row in passage:
            if row.error or isinstance(answer, Refusal):
                results.append((row, {"error": row.error or str(answer)}))
            elif task.takes_words:
                results.append((row, answer.pop(0)))
            else:
                results.extend((row, fields) for fields in answer or [{}])
    return results


def _ask(backend: Backend, task: Task, texts: list[str | list[str]]) -> list[list[Fields] | Refusal]:
    """The server refuses a request whole, so a refused one is halved until the text at fault is alone."""

    def read(reply: Any) -> list[list[Fields] | Refusal]:
        answers = task.read(reply)
        for text, answer in zip(texts, answers, strict=True):
            if isinstance(text, list) and len(answer) != len(text):
                raise ValueError("a word has no entry")
        return list(answers)

    try:
        return backend.post(task.path, task.body(texts), read, PATIENCE_S) if texts else []
    except Refusal as refusal:
        if len(texts) > 1:
            half = len(texts) // 2
            return _ask(backend, task, texts[:half]) + _ask(backend, task, texts[half:])
        if task.blames_an_option(refusal):
            raise
        return [refusal]


@contextlib.contextmanager
def _progress(total: int, wanted: bool) -> Iterator[Callable[[int], None]]:
    if not (wanted and sys.stderr.isatty()):
        yield lambda done: None
        return
    from rich import console, progress

    with progress.Progress(
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        "rows, time left:",
        progress.TimeRemainingColumn(),
        console=console.Console(stderr=True),
        redirect_stdout=False,
        refresh_per_second=4,
        speed_estimate_period=300,  # rows arrive in bursts
    ) as bar:
        rows = bar.add_task("", total=total)
        yield lambda done: bar.update(rows, completed=done)

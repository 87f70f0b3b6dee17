"""Runs a task over a corpus: passages go to a backend, and their rows of results to one output."""

import contextlib
import json
import os
import sqlite3
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from itertools import groupby
from typing import Any

from more_itertools import chunked, constrained_batches, map_reduce

from gpt2_serve.corpus.files import MOST_CONCURRENCY, FileOptions
from gpt2_serve.corpus.journal import Run
from gpt2_serve.corpus.notices import Failure, Misuse, RowsFailed, tell
from gpt2_serve.corpus.reading.corpus import Corpus
from gpt2_serve.corpus.reading.groups import grouped
from gpt2_serve.corpus.rows import Fields, InputRow, Passage, Results, Tally, size_of
from gpt2_serve.corpus.runner import run_rows
from gpt2_serve.corpus.tasks import SEQUENCES_PER_REQUEST, Backend, EmbedTask, Task, given
from gpt2_serve.corpus.writing.formats import Format, writer_for
from gpt2_serve.corpus.writing.output import OutputFile, ResumableFile, can_resume
from gpt2_serve.corpus.writing.writer import Writer
from gpt2_serve.errors import ServeError
from gpt2_serve.results import Answer

# Takes the number of rows and the number done, and gives a function that is told each later number.
Progress = Callable[[int, int], contextlib.AbstractContextManager[Callable[[int], None]]]

CHARACTERS_PER_REQUEST = 16_000
LEAST_CONCURRENCY = 8  # by default
# Batches held for each request in flight. Those behind a slow one go on, up to this bound on memory.
BATCHES_PER_REQUEST = 3
ROWS_PER_WRITE = 1000  # of scattered words

# A word that failed is null, unless another row has it.
_ADD_WORD = (
    "INSERT INTO words VALUES (?, ?, ?, ?, ?) "
    "ON CONFLICT (name, position) DO UPDATE SET word = excluded.word WHERE word IS NULL"
)


class TaskRunner:
    """Sends passages to a backend, several requests at a time, and holds all the answers to one model."""

    def __init__(self, backend: Backend, task: Task, concurrency: int | None) -> None:
        self.task, self._backend = task, backend
        self._in_flight = concurrency or LEAST_CONCURRENCY
        # The replies of embeddings can be huge, and they may use no generator.
        self._follows_batch = not concurrency and not isinstance(task, EmbedTask)
        self._num_sent = 0
        self._fingerprint: str | None = None

    def results(self, passages: Iterable[Passage]) -> Generator[Results, None, None]:
        """Yields the results of each batch of passages, in the input's order."""
        batches = constrained_batches(
            passages, CHARACTERS_PER_REQUEST, self.task.texts_per_request, characters, strict=False
        )
        return run_rows(
            self._submit, batches, self._answered, self._refused, self._concurrency, BATCHES_PER_REQUEST
        )

    def fingerprint(self) -> str:
        """Returns that of the model which answers."""
        if self._fingerprint is None:
            embeds = isinstance(self.task, EmbedTask) and "layer" not in self.task.options
            self._fingerprint = self._backend.fingerprint(self.task.options.get("model"), embeds)
        return self._fingerprint

    def _concurrency(self) -> int:
        """By default, keeps two engine batches in flight. The second makes a server scale up."""
        if self._follows_batch and self._num_sent >= self._in_flight:
            sequences = max(self.task.texts_per_request * self.task.sequences_per_text, SEQUENCES_PER_REQUEST)
            wanted = min(2 * self._backend.batch_rows() // sequences, MOST_CONCURRENCY)
            self._in_flight = max(self._in_flight, wanted)
        return self._in_flight

    def _submit(self, passages: Sequence[Passage]) -> Future[Any]:
        if texts := list(filter(_has_text, passages)):
            self._num_sent += 1
            return self.task.submit(self._backend, texts)
        nothing: Future[None] = Future()
        nothing.set_result(None)
        return nothing

    def _answered(self, passages: Sequence[Passage], answer: Answer[Any] | None) -> Results:
        if answer:
            self._check_model(answer.fingerprint)
        answers = iter(self.task.rows(answer.results) if answer else ())
        results: Results = []
        for passage in passages:
            found = next(answers) if _has_text(passage) else []
            by_word = (
                map_reduce(found, lambda each: each["word_index"]) if self.task.takes_words else {0: found}
            )
            for row in passage:
                own: list[Fields] = [{"error": row.error}] if row.error else by_word[row.word_index] or [{}]
                results.extend((row, fields) for fields in own)
        return results

    def _refused(self, passage: Passage, refusal: ServeError) -> Results:
        if self.task.blames_an_option(refusal):
            raise refusal
        return [(row, {"error": row.error or str(refusal)}) for row in passage]

    def _check_model(self, fingerprint: str) -> None:
        self._fingerprint = self._fingerprint or fingerprint
        if fingerprint != self._fingerprint:
            raise Failure(
                f"The server's model changed during the run: its fingerprint was {self._fingerprint}, and is "
                f"now {fingerprint}. Bring the first one back, or start again."
            )


def characters(passage: Passage) -> int:
    return sum(size_of(row.text) + size_of(row.context) for row in passage)


def _has_text(passage: Passage) -> bool:
    return not all(row.error for row in passage)


def check_destination(files: FileOptions) -> None:
    """Finds now what would otherwise stop a run only when its rows are written."""
    if path := files.destination:
        if path.is_dir():
            raise Failure(f"{path} is a folder. --output names a file, unless the run is on --ray.")
        if not path.parent.is_dir():
            raise Failure(f"{path}: No such file or directory.")
        if not os.access(path if path.exists() else path.parent, os.W_OK):
            raise Failure(f"{path}: Permission denied.")
    if files.resume and not (path and can_resume(path)):
        raise Misuse("--resume needs an --output that is a plain file, in a folder that can be written.")


def run_to_file(
    runner: TaskRunner,
    corpus: Corpus,
    files: FileOptions,
    form: Format,
    settings: dict[str, Any],
    progress: Progress,
) -> None:
    """Writes the corpus's rows with their results. `settings` are those that the flags gave the model."""
    path, writer = files.destination, writer_for(form, corpus, runner.task)
    if path and can_resume(path):
        run = describe_run(runner.task, corpus, files, form, settings)
        output: OutputFile = ResumableFile(writer, path, run, runner.fingerprint)
    else:
        output = OutputFile(writer, path)
    with contextlib.closing(output):
        if isinstance(output, ResumableFile):
            output.begin(files.resume, files.overwrite)
        with saying_what_is_kept(lambda: output.kept(corpus.num_rows)):
            if output.tally.rows < corpus.num_rows:
                _write_the_rest(runner, corpus, output, progress)
            check_count(output.tally.rows, corpus)
            output.finish()
    report(output.tally, writer)


def _write_the_rest(runner: TaskRunner, corpus: Corpus, output: OutputFile, progress: Progress) -> None:
    with progress(corpus.num_rows, output.tally.rows) as show:
        if corpus.scattered:
            found = _scattered_results(runner, corpus, output.tally.rows, output.store(), show)
        else:
            found = runner.results(corpus.passages(output.tally.rows))
        with contextlib.closing(found):
            for results in found:
                output.write(results)
                show(output.tally.rows)


def describe_run(
    task: Task, corpus: Corpus, files: FileOptions, form: Format, settings: dict[str, Any]
) -> Run:
    """Leaves out what changes no row, such as the server's address, or which name the model goes by."""
    options = {"route": task.route, "format": str(form), **files.reading, **task.options}
    options["fields"] = list(task.fields)
    options |= task.cloze._asdict() if task.cloze else {}
    options |= {"generation_config": settings.get("generation_config"), "model": None}
    return Run(corpus.digests(), given(options))


@contextlib.contextmanager
def saying_what_is_kept(kept: Callable[[], str]) -> Iterator[None]:
    try:
        yield
    except (ServeError, OSError, KeyboardInterrupt) as error:
        if note := kept():
            error.add_note(note)
        raise


def check_count(rows: int, corpus: Corpus) -> None:
    if rows != corpus.num_rows:
        raise Failure(f"The input had {corpus.num_rows:,} rows when the run began, and gave {rows:,}.")


def report(tally: Tally, writer: Writer) -> None:
    """Says how a finished run went."""
    if guarded := tally.guarded + writer.guarded_names:
        cells = "cells" if guarded > 1 else "cell"
        tell(
            f"note: A leading apostrophe keeps {guarded:,} {cells} from running as a formula. "
            "gpt2-serve takes it off as it reads, and JSON, Parquet and xlsx need none."
        )
    if tally.failed:
        raise RowsFailed(
            f"{tally.failed:,} of {tally.rows:,} rows failed, and are marked in the output. "
            f"First, {tally.first_error}"
        )


def _scattered_results(
    runner: TaskRunner, corpus: Corpus, skip: int, store: str, show: Callable[[int], None]
) -> Generator[Results, None, None]:
    """Yields the results of the rows after the first `skip`, where a text's words lie all over the input.

    That is so in a corpus sorted by spelling. The texts are gathered and scored first, and each row then
    looks up its word. Both wait on disk. Texts that `store` has already are not scored again.
    """
    with contextlib.closing(sqlite3.connect(store)) as database:
        database.executescript(
            "CREATE TABLE IF NOT EXISTS scores (name, position, fields, PRIMARY KEY (name, position));"
            "CREATE TEMP TABLE words (name, position, word, line, file, PRIMARY KEY (name, position))"
            " WITHOUT ROWID"
        )
        with database:
            database.executemany(_ADD_WORD, (_stored(row) for row in corpus.rows() if row.group))
            (total,) = database.execute("SELECT count(*) FROM words").fetchone()
            done = database.execute("DELETE FROM words WHERE name IN (SELECT name FROM scores)").rowcount
        # A cursor that is left open keeps the file locked, even after its connection is closed.
        with (
            contextlib.closing(database.execute("SELECT * FROM words ORDER BY name")) as words,
            contextlib.closing(runner.results(grouped(map(_word, words), ordered=True))) as found,
        ):
            for results in found:
                by_word = groupby(results, lambda each: _key(each[0]))
                scores = [(*key, json.dumps([fields for _, fields in each])) for key, each in by_word]
                with database:
                    done += database.executemany("INSERT INTO scores VALUES (?, ?, ?)", scores).rowcount
                show(corpus.num_rows * done // total)
        for rows in chunked(corpus.rows(skip), ROWS_PER_WRITE):
            yield [(row, fields) for row in rows for fields in _scores(database, row)]


def _key(row: InputRow) -> tuple[str, str]:
    return json.dumps(row.group), json.dumps(row.position)


def _stored(row: InputRow) -> tuple[Any, ...]:
    return *_key(row), None if row.error else json.dumps(row.text), row.line, json.dumps(row.file)


def _word(stored: tuple[Any, ...]) -> InputRow:
    group, position, word, line, file = stored
    row = InputRow(
        line, {}, "It failed." if word is None else None, text=json.loads(word or '""'), file=json.loads(file)
    )
    row.group, row.position = tuple(json.loads(group)), tuple(json.loads(position))
    return row


def _scores(database: sqlite3.Connection, row: InputRow) -> list[Fields]:
    if row.error:
        return [{"error": row.error}]
    (stored,) = database.execute(
        "SELECT fields FROM scores WHERE (name, position) = (?, ?)", _key(row)
    ).fetchone()
    return list(json.loads(stored))

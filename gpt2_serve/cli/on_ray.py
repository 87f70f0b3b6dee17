"""`--ray`: cuts a corpus into shards, and runs them on Ray Data with an engine in each actor.

This machine reads the input and writes the output, so the other nodes need neither.
"""

import contextlib
import io
from bisect import bisect_left
from collections.abc import Callable, Container, Generator, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from more_itertools import constrained_batches, consume

from gpt2_serve.cli.asking import Asker, characters
from gpt2_serve.cli.backend import Target
from gpt2_serve.cli.bulk import check_count, report, saying_what_is_kept
from gpt2_serve.cli.compression import BY_ENDING
from gpt2_serve.cli.errors import Failure, Misuse, as_failures
from gpt2_serve.cli.options import Files
from gpt2_serve.cli.tasks import Task
from gpt2_serve.cli.terminal import progress_bar, tell
from gpt2_serve.cluster.placement import MOST_THREADS
from gpt2_serve.cluster.shards import connected, map_shards
from gpt2_serve.corpus.reading.corpus import Corpus, open_corpus
from gpt2_serve.corpus.reading.rows import Passage
from gpt2_serve.corpus.writing.folder import OutputFolder, Written
from gpt2_serve.corpus.writing.formats import choose_format, writer_for
from gpt2_serve.corpus.writing.journal import describe_run
from gpt2_serve.corpus.writing.layout import LONGEST_REPEATED, Tally, Writer, encoded
from gpt2_serve.settings import SECRETS, load_settings

# A shard's size depends on the input alone, so that another cluster can resume the run.
SHARDS = 64  # at the least, if there are rows enough
MOST_ROWS, MOST_CHARACTERS = 4096, 2_000_000
NOTED_ROWS = 10_000  # read here too, since the notes of Ray's readers reach no terminal


class Shard(NamedTuple):
    start: int  # the index of its first row in the input
    passages: tuple[Passage, ...]


Reader = Callable[[], Iterator[Shard]]
Weigh = Callable[[Passage], int]
MakeWorker = Callable[[dict[str, Any]], Callable[[Shard], Written]]


def run_on_ray(target: Target, task: Task, files: Files) -> None:
    target.check()
    path = files.destination
    if not (files.paths and path):
        raise Misuse("--ray needs --file, and a folder as --output.")
    if path.exists() and not path.is_dir():
        raise Failure(f"{path} is a file. With --ray, --output names a folder.")
    form = choose_format(path, files.output_format)
    form = form._replace(ending=form.ending or (".jsonl" if form.compression else ".parquet"))
    with as_failures():
        settings = _settings(target.settings)
    with open_corpus(files, path) as corpus:
        if any(table.source.path.is_relative_to(path.resolve()) for table in corpus.tables):
            raise Failure(f"{path} holds some of the input. Write to another folder.")
        if corpus.scattered:
            raise Failure("--ray needs each text's rows together, in one file. Sort them, or use --local.")
        writer = writer_for(form, corpus, task)
        folder = OutputFolder(path, str(form), describe_run(target, task, corpus, files, str(form)))
        with contextlib.closing(folder), saying_what_is_kept(lambda: folder.kept(corpus.num_rows)):
            folder.begin(files.resume, files.overwrite)
            consume(corpus.rows(), NOTED_ROWS)
            weigh = partial(_weight, task, form.ending == ".parquet")
            readers = list(_readers(corpus, task, weigh, folder.finished)) or [_no_rows]
            make_worker = partial(Worker, task, writer, files.concurrency)
            shards = _run_shards(
                None if target.ray == "local" else target.ray, readers, make_worker, settings
            )
            with (
                progress_bar(corpus.num_rows, folder.num_rows, True) as show,
                contextlib.closing(shards),
                as_failures(),
            ):
                for shard in shards:
                    folder.add(shard)
                    show(folder.num_rows)
            check_count(folder.num_rows, corpus)
            tally = folder.finish()
    report(tally, writer)


def _settings(flags: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings of the flags and of this machine's variables, which other nodes do not have."""
    return load_settings({}, flags).model_dump(exclude_unset=True, exclude=set(SECRETS))


def _run_shards(
    address: str | None, readers: list[Reader], make_worker: MakeWorker, settings: dict[str, Any]
) -> Generator[Written, None, None]:
    device, threads = settings.pop("device", "auto"), settings.pop("threads", None) or MOST_THREADS
    patience_s = load_settings({}, settings).actor_wait_s
    with connected(address):
        yield from map_shards(
            readers,
            lambda implied: make_worker(implied | settings),
            device,
            threads,
            patience_s,
            lambda waiting: tell(f"note: {waiting}"),
        )


def _readers(corpus: Corpus, task: Task, weigh: Weigh, finished: dict[int, Tally]) -> Iterator[Reader]:
    """Yields a reader for each file that has work left. Small files share one."""
    most = min(max(corpus.num_rows // SHARDS, 4 * task.texts_per_request), MOST_ROWS)
    starts, start = sorted(finished), 0
    for parts in constrained_batches(
        corpus.parts, most, get_len=lambda part: part.table.num_rows, strict=False
    ):
        end = start + sum(part.table.num_rows for part in parts)
        done = starts[bisect_left(starts, start) : bisect_left(starts, end)]
        if sum(finished[each].rows for each in done) < end - start:
            yield partial(_shards, replace(corpus, parts=parts), start, most, weigh, set(done))
        start = end


def _weight(task: Task, to_parquet: bool, passage: Passage) -> int:
    """Returns a passage's characters, or more if its results are large. A shard's are held in memory."""
    weight = 64 if task.options.get("pooling") == "none" else 1 + int(task.options.get("top", 0)) // 2
    if task.options.get("detail") and not to_parquet:  # the row of each word or token repeats its text
        weight += min(len(passage[0].text), LONGEST_REPEATED) // 256
    return weight * characters(passage)


def _shards(corpus: Corpus, start: int, most: int, weigh: Weigh, finished: Container[int]) -> Iterator[Shard]:
    def size(passage: Passage) -> int:
        return max(weigh(passage), len(passage) * MOST_CHARACTERS // most)

    for passages in constrained_batches(corpus.passages(), MOST_CHARACTERS, get_len=size, strict=False):
        if start not in finished:
            yield Shard(start, passages)
        start += sum(map(len, passages))


def _no_rows() -> Iterator[Shard]:
    """With nothing left to do, the model must still be the same."""
    yield Shard(0, ())


class Worker:
    """Turns shards into the content of their files, in one actor."""

    def __init__(self, task: Task, writer: Writer, concurrency: int | None, settings: dict[str, Any]) -> None:
        from gpt2_serve.cli.local import LocalBackend

        self.backend = LocalBackend(settings)
        self._asker, self._writer = Asker(self.backend, task, concurrency), writer

    def __call__(self, shard: Shard) -> Written:
        tally, content = Tally(), io.BytesIO()

        def chunks() -> Iterator[bytes]:
            for results in self._asker.results(shard.passages):
                tally.add(Tally.of(results))
                yield from encoded(self._writer, results, tally)

        with BY_ENDING[".zst"].write(content) as compressing:
            self._writer.assemble(chunks(), compressing)
        return Written(shard.start, content.getvalue(), tally, self._asker.model())

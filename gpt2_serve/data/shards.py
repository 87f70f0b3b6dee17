"""`--ray`: cuts a corpus into shards, and runs them on Ray Data with a `ShardStage` in each actor.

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

from gpt2_serve.cluster import ray_compat
from gpt2_serve.cluster.connection import connected
from gpt2_serve.cluster.placement import MOST_THREADS
from gpt2_serve.corpus.files import BY_ENDING, FileOptions
from gpt2_serve.corpus.local import LocalBackend
from gpt2_serve.corpus.notices import Failure, Misuse, tell
from gpt2_serve.corpus.reading.corpus import Corpus, open_corpus
from gpt2_serve.corpus.rows import Passage, Tally, size_of
from gpt2_serve.corpus.run import (
    Progress,
    TaskRunner,
    characters,
    check_count,
    describe_run,
    report,
    saying_what_is_kept,
)
from gpt2_serve.corpus.tasks import Task
from gpt2_serve.corpus.writing.folder import OutputFolder, Written
from gpt2_serve.corpus.writing.formats import choose_format, writer_for
from gpt2_serve.corpus.writing.writer import LONGEST_REPEATED, Writer, encoded
from gpt2_serve.settings import SECRETS, load_settings

# A shard's size depends on the input alone, so that another cluster can resume the run.
SHARDS = 64  # at the least, if there are rows enough
MOST_ROWS, MOST_CHARACTERS = 4096, 2_000_000
ALL_LAYERS = 13  # of GPT-2 small's states, since no model is loaded when shards are cut
NOTED_ROWS = 10_000  # read here too, since the notes of Ray's readers reach no terminal


class Shard(NamedTuple):
    start: int  # the index of its first row in the input
    passages: tuple[Passage, ...]


Reader = Callable[[], Iterator[Shard]]
Weigh = Callable[[Passage], int]


def run_on_ray(
    task: Task, files: FileOptions, flags: dict[str, Any], address: str | None, progress: Progress
) -> None:
    """`flags` are the settings that the command was given. With no `address`, Ray starts on this machine."""
    path = files.destination
    if not (files.paths and path):
        raise Misuse("--ray needs --file, and a folder as --output.")
    if path.exists() and not path.is_dir():
        raise Failure(f"{path} is a file. With --ray, --output names a folder.")
    form = choose_format(path, files.output_format)
    form = form._replace(ending=form.ending or (".jsonl" if form.compression else ".parquet"))
    # Other nodes do not have this machine's variables, so those go with the flags.
    settings = load_settings({}, flags).model_dump(exclude_unset=True, exclude=set(SECRETS))
    with open_corpus(files, path, form.is_typed) as corpus:
        if any(table.source.path.is_relative_to(path.resolve()) for table in corpus.tables):
            raise Failure(f"{path} holds some of the input. Write to another folder.")
        if corpus.scattered:
            raise Failure("--ray needs each text's rows together, in one file. Sort them, or use --local.")
        writer = writer_for(form, corpus, task)
        folder = OutputFolder(path, str(form), describe_run(task, corpus, files, form, flags))
        with contextlib.closing(folder), saying_what_is_kept(lambda: folder.kept(corpus.num_rows)):
            folder.begin(files.resume, files.overwrite)
            consume(corpus.rows(), NOTED_ROWS)
            weigh = partial(_weight, task, form.ending == ".parquet")
            readers = list(_readers(corpus, task, weigh, folder.finished)) or [_no_rows]
            shards = _on_cluster(
                address, readers, partial(ShardStage, task, writer, files.concurrency), settings
            )
            with progress(corpus.num_rows, folder.num_rows) as show, contextlib.closing(shards):
                for shard in shards:
                    folder.add(shard)
                    show(folder.num_rows)
            check_count(folder.num_rows, corpus)
            tally = folder.finish()
    report(tally, writer)


def _on_cluster(
    address: str | None,
    readers: list[Reader],
    make_stage: Callable[..., "ShardStage"],
    settings: dict[str, Any],
) -> Generator[Written, None, None]:
    device, threads = settings.pop("device", "auto"), settings.pop("threads", None) or MOST_THREADS
    wait_s = load_settings({}, settings).actor_wait_s
    if notice := ray_compat.off_notice():
        tell(f"warning: {notice}")
    with connected(address):
        from gpt2_serve.cluster.shards import map_shards  # only now, since Ray reads its switches as it loads

        yield from map_shards(
            readers,
            lambda implied: make_stage(implied | settings),
            device,
            threads,
            wait_s,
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
        weight += min(size_of(passage[0].text), LONGEST_REPEATED) // 256
    if isinstance(layers := task.options.get("layer"), list | str):  # even a short text has a vector of each
        count = len(layers) if isinstance(layers, list) else ALL_LAYERS
        return count * max(weight * characters(passage), MOST_CHARACTERS // MOST_ROWS)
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


class ShardStage:
    """Turns shards into the content of their files, in one actor."""

    def __init__(self, task: Task, writer: Writer, concurrency: int | None, settings: dict[str, Any]) -> None:
        self.backend = LocalBackend(settings)
        self._runner, self._writer = TaskRunner(self.backend, task, concurrency), writer

    def __call__(self, shard: Shard) -> Written:
        tally, content = Tally(), io.BytesIO()

        def chunks() -> Iterator[bytes]:
            for results in self._runner.results(shard.passages):
                tally.add(Tally.of(results))
                yield from encoded(self._writer, results, tally)

        with BY_ENDING[".zst"].write(content) as compressing:
            self._writer.assemble(chunks(), compressing)
        return Written(shard.start, content.getvalue(), tally, self._runner.fingerprint())

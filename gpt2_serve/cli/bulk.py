"""Runs a corpus into one output, and says how it went."""

import contextlib
from collections.abc import Callable, Iterator

from gpt2_serve.cli.asking import Asker
from gpt2_serve.cli.errors import Failure
from gpt2_serve.cli.scattered import scattered_results
from gpt2_serve.cli.terminal import ROWS_FAILED, progress_bar, tell
from gpt2_serve.corpus.reading.corpus import Corpus
from gpt2_serve.corpus.writing.layout import Tally, Writer
from gpt2_serve.corpus.writing.output import Output


def run_corpus(asker: Asker, corpus: Corpus, output: Output, bar: bool) -> None:
    tally = output.tally
    with saying_what_is_kept(lambda: output.kept(corpus.num_rows)):
        if tally.rows < corpus.num_rows:
            with progress_bar(corpus.num_rows, tally.rows, bar) as show:
                if corpus.scattered:
                    found = scattered_results(asker, corpus, tally.rows, output.store(), show)
                else:
                    found = asker.results(corpus.passages(tally.rows))
                with contextlib.closing(found):
                    for results in found:
                        output.write(results)
                        show(tally.rows)
        check_count(tally.rows, corpus)
        output.finish()
    report(tally, output.writer)


@contextlib.contextmanager
def saying_what_is_kept(kept: Callable[[], str]) -> Iterator[None]:
    try:
        yield
    except (Failure, OSError, KeyboardInterrupt) as error:
        if note := kept():
            error.add_note(note)
        raise


def check_count(rows: int, corpus: Corpus) -> None:
    if rows != corpus.num_rows:
        raise Failure(f"The input had {corpus.num_rows:,} rows when the run began, and gave {rows:,}.")


def report(tally: Tally, writer: Writer) -> None:
    if guarded := tally.guarded + writer.guarded_names:
        tell(
            f"note: A leading apostrophe keeps {guarded:,} cell{'s' * (guarded > 1)} from running as a "
            "formula. gpt2-serve takes it off as it reads, and JSON, Parquet and xlsx need none."
        )
    if tally.failed:
        tell(
            f"error: {tally.failed:,} of {tally.rows:,} rows failed, and are marked in the output. "
            f"First, {tally.first_error}"
        )
        raise SystemExit(ROWS_FAILED)

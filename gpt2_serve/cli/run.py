"""Finds a client command's input, and sends it the way that suits: as one text, or as rows."""

import contextlib
import os
import sys
from collections.abc import Callable
from pathlib import Path

from gpt2_serve.cli.asking import Asker
from gpt2_serve.cli.backend import Backend, Target
from gpt2_serve.cli.bulk import run_corpus
from gpt2_serve.cli.errors import Failure, Misuse
from gpt2_serve.cli.options import Files
from gpt2_serve.cli.tasks import Task
from gpt2_serve.cli.terminal import tell
from gpt2_serve.corpus.reading.corpus import Corpus, one_text, open_corpus
from gpt2_serve.corpus.reading.source import open_source
from gpt2_serve.corpus.writing.formats import Format, choose_format, writer_for
from gpt2_serve.corpus.writing.journal import describe_run
from gpt2_serve.corpus.writing.output import Output
from gpt2_serve.corpus.writing.resumable import ResumableOutput, can_resume


def run(
    target: Target,
    task: Task,
    text: str | None,
    files: Files,
    show: Callable[[Backend, Task, str], None],
    needs_text: bool = True,
) -> None:
    files.check(text)
    if target.ray is not None:
        from gpt2_serve.cli.on_ray import run_on_ray

        run_on_ray(target, task, files)
        return
    form = choose_format(files.destination, files.output_format)
    _check_destination(files)
    with target.open() as backend:
        asker = Asker(backend, task, files.concurrency)
        if files.paths:
            with open_corpus(files, files.destination) as corpus:
                _write_rows(asker, target, task, corpus, files, form)
            return
        if text is None:
            text = _piped_text(files.encoding, files.destination)
        elif os.path.isfile(text):
            tell(f"note: {text} is taken as the text itself. --file reads a file.")
        if needs_text and not text:
            raise Failure("There is no text. Give one, pipe one in, or name a --file.")
        if files.as_rows:
            _write_rows(asker, target, task, one_text(text), files, form)
        else:
            show(backend, task, text)


def _check_destination(files: Files) -> None:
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


def _piped_text(encoding: str | None, output: Path | None) -> str:
    if sys.stdin is None or sys.stdin.isatty():
        return ""
    with open_source(Path("-"), encoding, output) as source:
        if source.binary:
            raise Failure(
                "Standard input is not text. `--file -` reads Parquet, Arrow or a workbook as rows."
            )
        text = "".join(source.lines()).removesuffix("\n")
    if "\n" in text:
        tell("note: Standard input is taken as one text. `--file -` reads it as rows.")
    return text


def _write_rows(asker: Asker, target: Target, task: Task, corpus: Corpus, files: Files, form: Format) -> None:
    path, writer = files.destination, writer_for(form, corpus, task)
    if path and can_resume(path):
        output: Output = ResumableOutput(
            writer, path, describe_run(target, task, corpus, files, str(form)), asker.model
        )
    else:
        output = Output(writer, path)
    with contextlib.closing(output):
        if isinstance(output, ResumableOutput):
            output.begin(files.resume, files.overwrite)
        # Rows on the same screen would tear the progress bar.
        run_corpus(asker, corpus, output, bar=bool(path) or not sys.stdout.isatty())

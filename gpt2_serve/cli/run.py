"""Finds a client command's input, and sends it the way that suits: as one text, or as rows."""

import contextlib
import os
import sys
from collections.abc import Callable
from pathlib import Path

from gpt2_serve.cli.backend import Backend
from gpt2_serve.cli.bulk import run_table
from gpt2_serve.cli.errors import Failure
from gpt2_serve.cli.options import Files
from gpt2_serve.cli.output import Output
from gpt2_serve.cli.source import open_source
from gpt2_serve.cli.table import Table, one_text, read_table
from gpt2_serve.cli.tasks import Task
from gpt2_serve.cli.terminal import ROWS_FAILED, tell


def run(
    backend: Backend,
    task: Task,
    text: str | None,
    files: Files,
    show: Callable[[Backend, Task, str], None],
    needs_text: bool = True,
) -> None:
    files.check(text)
    output = None if str(files.output) == "-" else files.output
    if files.file:
        with open_source(files.file, files.encoding, output) as source:
            table = read_table(source, files.input_format, files.column, files.group_by)
            _write_rows(backend, task, table, files, output)
        return
    if text is None:
        text = _piped_text(files.encoding, output)
    elif os.path.isfile(text):
        tell(f"note: {text} is taken as the text itself. --file reads a file.")
    if needs_text and not text:
        raise Failure("There is no text. Give one, pipe one in, or name a --file.")
    if files.as_rows:
        _write_rows(backend, task, one_text(text), files, output)
    else:
        show(backend, task, text)


def _piped_text(encoding: str | None, output: Path | None) -> str:
    if sys.stdin is None or sys.stdin.isatty():
        return ""
    with open_source(Path("-"), encoding, output) as source:
        text = "".join(source.lines()).removesuffix("\n")
    if "\n" in text:
        tell("note: Standard input is taken as one text. `--file -` reads it as rows.")
    return text


def _write_rows(backend: Backend, task: Task, table: Table, files: Files, path: Path | None) -> None:
    with contextlib.closing(Output(table, task.fields, files.output_format, path)) as output:
        bar = bool(path) or not sys.stdout.isatty()  # rows on the same screen would tear it
        if not run_table(backend, task, table, output, files.concurrency, bar):
            raise SystemExit(ROWS_FAILED)

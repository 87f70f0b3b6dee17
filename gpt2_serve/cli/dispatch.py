"""Sends a command's input where its flags say: to a server, to a model in this process, or to Ray."""

import os
import sys
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

import typer

from gpt2_serve.cli.flags import BackendFlags, ServerFlags, flag_of
from gpt2_serve.cli.terminal import hide_download_bars, progress_bar
from gpt2_serve.corpus.files import FileOptions
from gpt2_serve.corpus.notices import Failure, Misuse, tell
from gpt2_serve.corpus.reading.corpus import one_text, open_corpus
from gpt2_serve.corpus.reading.source import open_source
from gpt2_serve.corpus.rows import Text, not_ids, written_ids
from gpt2_serve.corpus.run import TaskRunner, check_destination, run_to_file
from gpt2_serve.corpus.tasks import Backend, Options, Task
from gpt2_serve.corpus.writing.formats import choose_format

OUTAGE_WAIT_S = 120  # of a run of rows: long enough for a server to restart


class Dispatcher:
    def __init__(
        self, context: typer.Context, flags: BackendFlags, server: ServerFlags, settings: dict[str, Any]
    ) -> None:
        """Refuses flags that do not go together. `settings` are those that the flags give to a model."""
        self._flags, self._server = flags, server
        self._settings = settings | ({} if flags.model is None else {"model": flags.model})
        self.uses_server = not flags.local and flags.ray is None
        # What each request says of the model.
        self.options: Options = {"model": flags.model} if self.uses_server and flags.model is not None else {}
        if flags.local and flags.ray is not None:
            raise Misuse("--local runs in this process, and --ray on Ray. Choose one.")
        if self.uses_server:
            for name in settings:
                raise Misuse(f"{flag_of(name)} needs --local or --ray. A server has its own.")
            return
        for name in vars(server):  # their variables are ignored
            if (source := context.get_parameter_source(name)) is not None and source.name == "COMMANDLINE":
                mode = "--local" if flags.local else "--ray"
                raise Misuse(f"{flag_of(name)} is for a server, and does not go with {mode}.")
        hide_download_bars()
        warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"

    def choose_embedder(self, options: Options) -> Options:
        """Decides whether `embed` loads an embedding model or a GPT-2. Returns the request's options."""
        from gpt2_serve.models.spec import is_encoder

        model, device = self._flags.model, self._settings.get("device")
        choosing = [] if options["layer"] is None else ["--layer"]
        if options["pooling"] in ("last", "none"):
            choosing.append(f"--pooling {options['pooling']}")
        if not (is_encoder(model) if model else not choosing):
            return options | {"layer": -1 if options["layer"] is None else options["layer"]}
        if (
            for_gpt2 := [flag_of(name) for name in self._settings if name not in ("model", "device")]
            + choosing
        ):
            advice = f"{model} is an embedding model" if model else "neither --model nor --layer chooses one"
            raise Misuse(f"{for_gpt2[0]} is for a GPT-2, and {advice}.")
        self._settings = {"embedding_model": model, "device": device}
        if device:
            self._settings["gpus_per_embedder"] = device.strip().lower() not in ("auto", "cpu", "-1")
        return options

    def open_backend(self, outage_wait_s: float = 0) -> AbstractContextManager[Backend]:
        if self._flags.local:
            from gpt2_serve.corpus.local import LocalBackend

            return LocalBackend(self._settings)

        from gpt2_serve.cli.client import ServerBackend

        return ServerBackend(self._server.url, self._server.api_key, outage_wait_s)

    def run(
        self,
        task: Task,
        text: str | None,
        files: FileOptions,
        show: Callable[[Backend, Task, Text], None],
        needs_text: bool = True,
    ) -> None:
        """Writes rows if a file or a format is named. Otherwise `show` lays out the one text's result."""
        if (address := self._flags.ray) is not None:
            from gpt2_serve.data.shards import run_on_ray

            run_on_ray(task, files, self._settings, None if address == "local" else address, progress_bar)
            return
        form = choose_format(files.destination, files.output_format)
        check_destination(files)
        # Rows that go to the terminal would be mixed up with a bar there.
        progress = partial(progress_bar, wanted=bool(files.destination) or not sys.stdout.isatty())
        with self.open_backend(OUTAGE_WAIT_S if files.as_rows else 0) as backend:
            runner = TaskRunner(backend, task, files.concurrency)
            if files.paths:
                with open_corpus(files, files.destination, form.is_typed) as corpus:
                    run_to_file(runner, corpus, files, form, self._settings, progress)
                return
            if text is None:
                text = _piped_text(files.encoding, files.destination)
            elif os.path.isfile(text):
                tell(f"note: {text} is taken as the text itself. --file reads a file.")
            given: Text = written_ids(text) if files.ids and text else text
            if files.ids and given and isinstance(given, str):
                raise Failure(not_ids(text, "With --ids, the text"))
            if needs_text and not given:
                raise Failure("There is no text. Give one, pipe one in, or name a --file.")
            if files.as_rows:
                run_to_file(runner, one_text(given), files, form, self._settings, progress)
            else:
                show(backend, task, given)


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

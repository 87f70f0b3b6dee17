"""The flags that several commands share, each declared once in a group.

A group is a dataclass whose fields are flags. A command that has a parameter of that type gets all its flags.
"""

import dataclasses
import inspect
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from gpt2_serve.corpus.files import MOST_CONCURRENCY, FileOptions, InputFormat, Quotes
from gpt2_serve.corpus.notices import Failure, Misuse


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Returns a command for Typer, in which each group's flags stand where the group's parameter stood."""
    parameters = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: each.annotation
        for name, each in parameters.items()
        if dataclasses.is_dataclass(each.annotation)
    }

    def expanded(**flags: Any) -> None:
        for name, group in groups.items():
            flags[name] = group(**{field.name: flags.pop(field.name) for field in dataclasses.fields(group)})
        command(**flags)

    flags = [
        flag.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for name, own in parameters.items()
        for flag in (inspect.signature(groups[name]).parameters.values() if name in groups else [own])
    ]
    expanded.__name__, expanded.__doc__ = command.__name__, command.__doc__
    expanded.__signature__ = inspect.Signature(flags)  # type: ignore[attr-defined]
    return expanded


def given_flags(*groups: Any) -> dict[str, Any]:
    return {name: value for group in groups for name, value in vars(group).items() if value is not None}


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass
class FileFlags:
    """What is read, and what is written. Each is a field of `FileOptions`."""

    paths: Annotated[
        list[Path] | None,
        Option(
            "--file",
            "-f",
            readable=False,
            help="Many texts: a file, a folder, a quoted glob, or - for standard input. Repeatable.",
        ),
    ] = None
    column: Annotated[
        str | None,
        Option(help="The column of texts. doc.text is a nested field.", show_default="text or prompt"),
    ] = None
    sheet: Annotated[str | None, Option(help="A workbook's.", show_default="the one with the texts")] = None
    file_column: Annotated[str | None, Option(help="Add a column of this name, with each row's file.")] = None
    input_format: Annotated[
        InputFormat | None, Option(help="csv covers TSV too.", show_default="detected")
    ] = None
    encoding: Annotated[str | None, Option(help="The input's, such as cp1251.", show_default="detected")] = (
        None
    )
    quotes: Annotated[
        Quotes | None,
        Option(help="Whether a table's quotes enclose cells, or are text.", show_default="detected"),
    ] = None
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            readable=False,
            help="Where rows go. With --ray, a folder.",
            show_default="standard output",
        ),
    ] = None
    output_format: Annotated[
        str | None,
        Option(
            "--format",
            help="jsonl, json, csv, tsv, parquet, xlsx, or such as jsonl.gz or csv.zst.",
            show_default="by name, or as the input",
        ),
    ] = None
    resume: Annotated[bool, Option("--resume", help="Go on with an --output that is half finished.")] = False
    overwrite: Annotated[bool, Option("--overwrite", help="Discard an --output that is half finished.")] = (
        False
    )
    concurrency: Annotated[
        int | None,
        Option(min=1, max=MOST_CONCURRENCY, help="Requests in flight.", show_default="follows the batch"),
    ] = None

    def options(self, **more: Any) -> FileOptions:
        return FileOptions(**given_flags(self), **more)


@dataclass
class BackendFlags:
    """Where the work is done, and by which model."""

    local: Annotated[bool, Option("--local", help="Run in this process, with no server.")] = False
    ray: Annotated[
        str | None, Option(metavar="[ADDRESS]", help="Run on Ray Data: on this machine, or on a cluster.")
    ] = None
    model: Annotated[
        str | None, Option(help="One of the server's models. With --local or --ray, a hub id or a path.")
    ] = None


@dataclass
class ServerFlags:
    url: Annotated[str, Option(envvar="GPT2_SERVE_URL", help="The server's address.")] = (
        "http://127.0.0.1:8000"
    )
    api_key: Annotated[str | None, Option(envvar="GPT2_SERVE_API_KEY", help="If the server wants one.")] = (
        None
    )


@dataclass
class LoadingFlags:
    """How `start`, `--local` or `--ray` loads a model. Each is a setting."""

    tokenizer: Annotated[str | None, Option(help="A hub id, folder or file.", show_default="the model's")] = (
        None
    )
    base_model: Annotated[
        str | None, Option(help="What a LoRA adapter is merged into.", show_default="its config's")
    ] = None
    max_model_len: Annotated[
        int | None, Option(min=1, help="The context, in tokens.", show_default="the checkpoint's")
    ] = None
    device: Annotated[
        str | None,
        Option(
            help="auto, cpu, cuda or cuda:N.",
            show_default="auto; cpu for an embedding model, except with --ray",
        ),
    ] = None
    precision: Annotated[
        str | None,
        Option(
            help="Of the matmuls: int16, int8, float16 or float32. "
            "auto is int16 on a CPU, and float16 on a GPU.",
            show_default="auto",
        ),
    ] = None


@dataclass
class PromptingFlags:
    """The settings that only generating uses."""

    chat_template: Annotated[
        str | None, Option(help="A Jinja file, or dialogpt.", show_default="the tokenizer's")
    ] = None
    generation_config: Annotated[
        str | None, Option(help="model takes defaults from the checkpoint's file.", show_default="none")
    ] = None


@dataclass
class ConstraintFlags:
    choice: Annotated[list[str] | None, Option(help="The text is one of these. Repeatable.")] = None
    regex: Annotated[str | None, Option(help="The text matches this regular expression.")] = None
    json_schema: Annotated[
        str | None, Option(help="The text is JSON that fits this schema: a file, or the schema itself.")
    ] = None
    grammar: Annotated[
        Path | None, Option(readable=False, help="The text follows this file's Lark or GBNF grammar.")
    ] = None

    def options(self) -> dict[str, Any]:
        """Returns the request's field for the constraint, if there is one."""
        schema, grammar = self.json_schema, self.grammar
        given = {"choice": self.choice or None, "regex": self.regex, "json": schema, "grammar": grammar}
        constraint: dict[str, Any] = {kind: value for kind, value in given.items() if value is not None}
        if len(constraint) > 1:
            raise Misuse("Give just one of --choice, --regex, --json-schema and --grammar.")
        try:
            if schema is not None:
                is_inline = schema.lstrip().startswith("{")
                constraint["json"] = json.loads(schema if is_inline else Path(schema).read_bytes())
            if grammar:
                constraint["grammar"] = grammar.read_text("utf-8-sig")
        except ValueError as error:
            problem = "--grammar is not UTF-8" if grammar else "--json-schema is not valid JSON"
            raise Failure(f"{problem}: {error}.") from None
        return {"structured_outputs": constraint} if constraint else {}

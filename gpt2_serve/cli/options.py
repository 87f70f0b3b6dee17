"""The options that the commands share."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from gpt2_serve.cli.errors import Misuse

DEFAULT_URL = "http://127.0.0.1:8000"
LEAST_CONCURRENCY, MOST_CONCURRENCY = 8, 256  # the bounds of the default


class InputFormat(StrEnum):
    text = "text"
    csv = "csv"
    jsonl = "jsonl"
    parquet = "parquet"
    arrow = "arrow"
    xlsx = "xlsx"


FORMAT_BY_ENDING = {
    ".txt": InputFormat.text,
    **dict.fromkeys((".csv", ".tsv", ".tab"), InputFormat.csv),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), InputFormat.jsonl),
    **dict.fromkeys((".parquet", ".pq"), InputFormat.parquet),
    **dict.fromkeys((".arrow", ".arrows", ".feather"), InputFormat.arrow),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), InputFormat.xlsx),
}


class Pooling(StrEnum):
    pooler = "pooler"
    cls = "cls"
    mean = "mean"
    last = "last"
    none = "none"


class Direction(StrEnum):
    left = "left"
    right = "right"


Text = Annotated[str | None, typer.Argument(help="Read from standard input if it is left out.")]
File = Annotated[
    list[Path] | None,
    typer.Option(
        "--file",
        "-f",
        readable=False,
        help="Many texts: a file, a folder, a quoted glob, or - for standard input. Repeatable.",
    ),
]
Column = Annotated[
    str | None,
    typer.Option(help="The column of texts. doc.text is a nested field.", show_default="text or prompt"),
]
Sheet = Annotated[str | None, typer.Option(help="A workbook's.", show_default="the one with the texts")]
FileColumn = Annotated[str | None, typer.Option(help="Add a column of this name, with each row's file.")]
Form = Annotated[InputFormat | None, typer.Option(help="csv covers TSV too.", show_default="detected")]
Encoding = Annotated[str | None, typer.Option(help="The input's, such as cp1251.", show_default="detected")]
OutputPath = Annotated[
    Path | None,
    typer.Option(
        "--output",
        "-o",
        readable=False,
        help="Where rows go. With --ray, a folder.",
        show_default="standard output",
    ),
]
OutputForm = Annotated[
    str | None,
    typer.Option(
        "--format",
        help="jsonl, json, csv, tsv, parquet, xlsx, or such as jsonl.gz or csv.zst.",
        show_default="by name, or as the input",
    ),
]
Resume = Annotated[bool, typer.Option("--resume", help="Go on with an --output that is half finished.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Discard an --output that is half finished.")]
Concurrency = Annotated[
    int | None,
    typer.Option(min=1, max=MOST_CONCURRENCY, help="Requests in flight.", show_default="follows the batch"),
]
Url = Annotated[str, typer.Option(envvar="GPT2_SERVE_URL", help="The server's address.")]
ApiKey = Annotated[str | None, typer.Option(envvar="GPT2_SERVE_API_KEY", help="If the server wants one.")]
Local = Annotated[bool, typer.Option("--local", help="Run in this process, with no server.")]
Ray = Annotated[
    str | None, typer.Option(metavar="[ADDRESS]", help="Run on Ray Data: on this machine, or on a cluster.")
]
ModelName = Annotated[
    str | None, typer.Option(help="One of the server's models. With --local or --ray, a hub id or a path.")
]

# These choose how a model is loaded, by `start`, `--local` or `--ray`.
Tokenizer = Annotated[str | None, typer.Option(help="A hub id, folder or file.", show_default="the model's")]
BaseModel = Annotated[
    str | None, typer.Option(help="What a LoRA adapter is merged into.", show_default="its config's")
]
MaxModelLen = Annotated[
    int | None, typer.Option(min=1, help="The context, in tokens.", show_default="the checkpoint's")
]
Device = Annotated[str | None, typer.Option(help="auto, cpu, cuda or cuda:N.", show_default="auto")]
Precision = Annotated[
    str | None,
    typer.Option(
        help="Of the matmuls: int16, int8, float16 or float32. auto is int16 on a CPU, and float16 on a GPU.",
        show_default="auto",
    ),
]
ChatTemplate = Annotated[
    str | None, typer.Option(help="A Jinja file, or dialogpt.", show_default="the tokenizer's")
]
GenerationConfig = Annotated[
    str | None, typer.Option(help="model takes defaults from the checkpoint's file.", show_default="none")
]


@dataclass(frozen=True)
class Files:
    """The options that say what is read, and what is written."""

    paths: Sequence[Path] = ()
    column: str | None = None
    sheet: str | None = None
    file_column: str | None = None
    input_format: InputFormat | None = None
    encoding: str | None = None
    output: Path | None = None
    output_format: str | None = None
    resume: bool = False
    overwrite: bool = False
    concurrency: int | None = None
    group_by: Sequence[str] = ()
    order_by: Sequence[str] = ()
    context_column: str | None = None
    allow_gaps: bool = False

    @property
    def as_rows(self) -> bool:
        return bool(self.paths or self.output or self.output_format)

    @property
    def destination(self) -> Path | None:
        """None is standard output."""
        return None if str(self.output) == "-" else self.output

    @property
    def other_columns(self) -> list[str]:
        """Those that options name, beside the texts'."""
        return [*self.group_by, *self.order_by, *filter(None, [self.context_column])]

    @property
    def reading(self) -> dict[str, Any]:
        """The options that were given for reading files."""
        names = (
            "column",
            "sheet",
            "file_column",
            "input_format",
            "encoding",
            "group_by",
            "order_by",
            "context_column",
        )
        return {name: getattr(self, name) for name in names if getattr(self, name)}

    def check(self, text: str | None) -> None:
        """Every option is honoured, or refused by name."""
        if self.paths and text is not None:
            hint = " For several files, repeat --file, or put quotes round a glob." * os.path.isfile(text)
            raise Misuse(f"Give a text or --file, not both.{hint}")
        for name in [*self.reading, *["resume"] * self.resume]:
            if name != "encoding" and not self.paths:
                raise Misuse(f"--{name.replace('_', '-')} needs --file.")
        if self.order_by and not self.group_by:
            raise Misuse("--order-by orders the words of each text, and so needs --group-by.")
        if self.allow_gaps and not self.group_by:
            raise Misuse("--allow-gaps is about the words of each text, and so needs --group-by.")
        if self.overwrite and self.resume:
            raise Misuse(
                "--resume goes on with a half-finished run, and --overwrite discards it. Choose one."
            )
        if self.overwrite and not self.destination:
            raise Misuse("--overwrite needs an --output.")
        if self.encoding and text is not None:
            raise Misuse("--encoding is for a file or standard input.")

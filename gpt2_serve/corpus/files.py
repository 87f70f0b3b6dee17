"""The options that say what a run reads and writes, and the formats and compressions that files come in.

An input format has a name and its endings here, and a reader in reading/, which `table.read_table` chooses.
An output format has a writer in writing/, which `formats.writer_for` chooses.
"""

# ruff: noqa: SIM115  (the callers close what is opened here)

import bz2
import gzip
import io
import lzma
import os
import re
import sys
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path, PurePath
from typing import IO, Any, NamedTuple

from gpt2_serve.corpus.notices import Misuse

if sys.version_info >= (3, 14):
    from compression import zstd as zstd
else:
    from backports import zstd as zstd

MOST_CONCURRENCY = 256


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


class Quotes(StrEnum):
    """What the quotes in CSV or TSV mean."""

    enclose = "enclose"
    text = "text"


@dataclass(frozen=True)
class FileOptions:
    """The options that say what is read, and what is written."""

    paths: Sequence[Path] = ()
    column: str | None = None
    sheet: str | None = None
    file_column: str | None = None
    input_format: InputFormat | None = None
    encoding: str | None = None
    quotes: Quotes | None = None
    output: Path | None = None
    output_format: str | None = None
    resume: bool = False
    overwrite: bool = False
    concurrency: int | None = None
    group_by: Sequence[str] = ()
    order_by: Sequence[str] = ()
    context_column: str | None = None
    allow_gaps: bool = False
    ids: bool = False  # whether a string spells token ids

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
            "quotes",
            "group_by",
            "order_by",
            "context_column",
            "ids",
        )
        return {name: getattr(self, name) for name in names if getattr(self, name)}

    def check(self, text: str | None) -> None:
        """Refuses by name any option that cannot be honoured."""
        if self.paths and text is not None:
            hint = " For several files, repeat --file, or put quotes round a glob."
            raise Misuse("Give a text or --file, not both." + (hint if os.path.isfile(text) else ""))
        for name, value in (self.reading | {"resume": self.resume}).items():
            if value and name not in ("encoding", "ids") and not self.paths:
                raise Misuse(f"--{name.replace('_', '-')} needs --file.")
        if self.order_by and not self.group_by:
            raise Misuse("--order-by orders the words of each text, and so needs --group-by.")
        if self.allow_gaps and not self.group_by:
            raise Misuse("--allow-gaps is about the words of each text, and so needs --group-by.")
        if self.ids and self.group_by:
            raise Misuse("--group-by joins words into a text, and so does not go with --ids.")
        if self.overwrite and self.resume:
            raise Misuse(
                "--resume goes on with a half-finished run, and --overwrite discards it. Choose one."
            )
        if self.overwrite and not self.destination:
            raise Misuse("--overwrite needs an --output.")
        if self.encoding and text is not None:
            raise Misuse("--encoding is for a file or standard input.")


# What reading a file that is cut short or damaged raises.
DAMAGED = (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError)


class Compression(NamedTuple):
    signature: bytes  # a pattern for the file's start
    read: Callable[[IO[bytes]], Any]
    write: Callable[[IO[bytes]], Any]


_LONG_WINDOWS: Any = {zstd.DecompressionParameter.window_log_max: 31}  # as `zstd --long=31` writes

BY_ENDING = {
    # With no name or time in the header, the same rows give the same bytes.
    ".gz": Compression(rb"\x1f\x8b", gzip.open, lambda file: gzip.GzipFile("", "wb", 6, file, mtime=0)),
    ".zst": Compression(
        rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",  # pzstd starts with a frame to be skipped
        lambda file: zstd.open(file, options=_LONG_WINDOWS),
        lambda file: zstd.open(file, "wb"),
    ),
    ".bz2": Compression(rb"BZh[1-9]1AY&SY", bz2.open, lambda file: bz2.open(file, "wb")),
    ".xz": Compression(rb"\xfd7zXZ\0", lzma.open, lambda file: lzma.open(file, "wb")),
}
_SPELLINGS = {".gzip": ".gz", ".zstd": ".zst"}


def endings(name: str) -> tuple[str, str]:
    """Returns the endings that name a file's format and its compression. Either may be empty."""
    path = PurePath(name.lower())
    last = _SPELLINGS.get(path.suffix, path.suffix)
    return (PurePath(path.stem).suffix, last) if last in BY_ENDING else (last, "")


def decompressed(file: io.BufferedReader) -> IO[bytes]:
    """Reads a file through the compression that its first bytes show."""
    found = next((each for each in BY_ENDING.values() if re.match(each.signature, file.peek(10))), None)
    return found.read(file) if found else file

"""Defines what a format must do to write rows, names the output's columns, and turns cells into text."""

import base64
import datetime
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path
from typing import IO, Any, Protocol

from more_itertools import constrained_batches

from gpt2_serve.corpus.notices import Notes, tell
from gpt2_serve.corpus.rows import Fields, InputRow, Results, Tally, fold, size_of, unused_name

CHUNK_CHARACTERS = 4_000_000
CHARACTERS_PER_ROW = 100  # beside its text
LONGEST_REPEATED = 1000


@dataclass(frozen=True)
class Columns:
    inputs: list[str]
    results: dict[str, str]  # each result field's name in the output
    notes: Notes = field(default_factory=Notes)

    @property
    def names(self) -> list[str]:
        return [*self.inputs, *self.results.values()]

    def values(self, row: InputRow, fields: Fields) -> list[Any]:
        cells = [None if name in row.omitted else row.cells.get(name) for name in self.inputs]
        return [*cells, *map(fields.get, self.results)]


def output_columns(inputs: list[str], fields: Sequence[str]) -> Columns:
    """The input's columns keep their names, and a result that has one of them takes a number."""
    taken, fields = set(map(fold, inputs)), [*fields, "error"]
    renamed = {name: unused_name(name, inputs) for name in fields if name in taken}
    if renamed:
        changes = ", ".join(f"{old} is {new}" for old, new in renamed.items())
        tell(f"note: The input has columns named as results are. In the result, {changes}.")
    return Columns(inputs, {name: renamed.get(name, name) for name in fields})


class Writer(Protocol):
    """Writes one format. Rows are encoded a chunk at a time, and a file is made of the chunks."""

    header: bytes | None = None  # if the file is simply this and then the chunks; otherwise None
    is_text: bool = False
    longest_repeated: int = LONGEST_REPEATED  # a longer cell is on only a text's first word or token
    guarded_names: int = 0
    columns: Columns

    def encode(self, results: Results, tally: Tally) -> bytes: ...

    def assemble(self, chunks: Iterable[bytes], file: IO[bytes], scratch: Path | None = None) -> None:
        """`scratch` is a folder for temporary files."""


def encoded(writer: Writer, results: Results, tally: Tally) -> Iterator[bytes]:
    """Yields chunks of a bounded size."""

    def size(result: tuple[InputRow, Fields]) -> int:
        return CHARACTERS_PER_ROW + size_of(result[0].text) + size_of(result[0].context)

    rows = _without_long_repeats(results, writer.longest_repeated, writer.columns.notes)
    for part in constrained_batches(rows, CHUNK_CHARACTERS, get_len=size, strict=False):
        yield writer.encode(list(part), tally)


def _without_long_repeats(results: Results, longest: int, notes: Notes) -> Iterator[tuple[InputRow, Fields]]:
    """A book that was repeated for each of its words would take terabytes."""
    for _, run in groupby(results, lambda result: id(result[0])):
        (row, fields), *others = run
        yield row, fields
        if others and ("word_index" in fields or "token_index" in fields):
            long = frozenset(name for name, value in row.cells.items() if len(as_text(value)) > longest)
            if long:
                rule = f"A cell of over {longest:,} characters, as on {row.place}, is written only once"
                notes.once("long", f"{rule}: on the row of its text's first word or token.")
            text, context = (each if size_of(each) <= longest else "" for each in (row.text, row.context))
            row = replace(row, omitted=long, text=text, context=context)
        yield from ((row, fields) for _, fields in others)


def _plain(value: Any) -> str:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value)


as_json = json.JSONEncoder(ensure_ascii=False, default=_plain).encode
_as_strict_json = json.JSONEncoder(ensure_ascii=False, default=_plain, allow_nan=False).encode


def json_line(row: dict[str, Any]) -> str:
    """JSON has no NaN, which becomes null, and no infinity, which becomes its name."""
    try:
        return _as_strict_json(row)
    except ValueError:
        return as_json(json.loads(as_json(row), parse_constant=lambda name: None if name == "NaN" else name))


def as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    return as_json(value) if isinstance(value, int | float | list | tuple | dict) else _plain(value)


def utf8(text: str) -> bytes:
    """A lone surrogate, which JSON can hold and UTF-8 cannot, becomes its escape."""
    return text.encode(errors="backslashreplace")

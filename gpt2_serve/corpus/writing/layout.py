"""Names the output's columns, and defines what a format must do to write them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path
from typing import IO, Any, Protocol

from more_itertools import constrained_batches

from gpt2_serve.cli.tasks import Fields
from gpt2_serve.cli.terminal import Notes, tell
from gpt2_serve.corpus.reading.rows import Row, fold, unused_name
from gpt2_serve.corpus.writing.values import as_text

CHUNK_CHARACTERS = 4_000_000
CHARACTERS_PER_ROW = 100  # beside its text
LONGEST_REPEATED = 1000

Results = list[tuple[Row, Fields]]  # a row of input may come several times


@dataclass
class Tally:
    rows: int = 0  # of input
    failed: int = 0
    first_error: str = ""
    guarded: int = 0  # cells of CSV that were kept from running as formulas

    @classmethod
    def of(cls, results: Results) -> "Tally":
        errors = [f"{row.place}: {fields['error']}" for row, fields in results if "error" in fields]
        return cls(len({id(row) for row, _ in results}), len(errors), errors[0] if errors else "")

    def add(self, other: "Tally") -> None:
        self.rows += other.rows
        self.failed += other.failed
        self.first_error = self.first_error or other.first_error
        self.guarded += other.guarded


@dataclass(frozen=True)
class Columns:
    inputs: list[str]
    results: dict[str, str]  # each result field's name in the output
    notes: Notes = field(default_factory=Notes)

    @property
    def names(self) -> list[str]:
        return [*self.inputs, *self.results.values()]

    def values(self, row: Row, fields: Fields) -> list[Any]:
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

    def size(result: tuple[Row, Fields]) -> int:
        return CHARACTERS_PER_ROW + len(result[0].text) + len(result[0].context)

    rows = _without_long_repeats(results, writer.longest_repeated, writer.columns.notes)
    for part in constrained_batches(rows, CHUNK_CHARACTERS, get_len=size, strict=False):
        yield writer.encode(list(part), tally)


def _without_long_repeats(results: Results, longest: int, notes: Notes) -> Iterator[tuple[Row, Fields]]:
    """A book that was repeated for each of its words would take terabytes."""
    for _, run in groupby(results, lambda result: id(result[0])):
        (row, fields), *others = run
        yield row, fields
        if others and ("word_index" in fields or "token_index" in fields):
            long = frozenset(name for name, value in row.cells.items() if len(as_text(value)) > longest)
            if long:
                rule = f"A cell of over {longest:,} characters, as on {row.place}, is written only once"
                notes.once("long", f"{rule}: on the row of its text's first word or token.")
            text, context = (each if len(each) <= longest else "" for each in (row.text, row.context))
            row = replace(row, omitted=long, text=text, context=context)
        yield from ((row, fields) for _, fields in others)

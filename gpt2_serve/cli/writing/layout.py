"""Names the output's columns, and defines what a format must do to write them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any, Protocol

from more_itertools import constrained_batches

from gpt2_serve.cli.reading.rows import Row, fold, unused_name
from gpt2_serve.cli.tasks import Fields
from gpt2_serve.cli.terminal import tell

CHUNK_CHARACTERS = 4_000_000

Results = list[tuple[Row, Fields]]  # a row of input may come several times


@dataclass(frozen=True)
class Columns:
    inputs: list[str]
    results: dict[str, str]  # each result field's name in the output

    @property
    def names(self) -> list[str]:
        return [*self.inputs, *self.results.values()]

    def values(self, row: Row, fields: Fields) -> list[Any]:
        return [*map(row.cells.get, self.inputs), *map(fields.get, self.results)]


def output_columns(inputs: list[str], fields: Sequence[str]) -> Columns:
    """The input's columns keep their names, and a result that has one of them takes a number."""
    taken, fields = set(map(fold, inputs)), [*fields, "error"]
    renamed = {field: unused_name(field, inputs) for field in fields if field in taken}
    if renamed:
        changes = ", ".join(f"{field} is {name}" for field, name in renamed.items())
        tell(f"note: The input has columns named as results are. In the result, {changes}.")
    return Columns(inputs, {field: renamed.get(field, field) for field in fields})


class Writer(Protocol):
    """Writes one format. Rows are encoded a chunk at a time, and a file is made of the chunks."""

    header: bytes | None  # if the file is simply this and then the chunks; otherwise None

    def encode(self, results: Results) -> bytes: ...

    def assemble(self, chunks: Iterable[bytes], file: IO[bytes]) -> None: ...


def encoded(writer: Writer, results: Results) -> Iterator[bytes]:
    """Yields chunks of a bounded size. A long text, repeated for each of its words, can be gigabytes."""

    def size(result: tuple[Row, Fields]) -> int:
        return len(result[0].text) + len(result[0].context)

    for part in constrained_batches(results, CHUNK_CHARACTERS, get_len=size, strict=False):
        yield writer.encode(list(part))

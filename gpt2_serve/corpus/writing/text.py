"""Writes JSON Lines, a JSON array, CSV and TSV, plain or compressed."""

import contextlib
import csv
import io
import re
from collections.abc import Iterable, Iterator
from decimal import Decimal
from pathlib import Path
from typing import IO, Any

from gpt2_serve.corpus.files import BY_ENDING
from gpt2_serve.corpus.reading.delimited import needs_guard
from gpt2_serve.corpus.rows import Results, Tally
from gpt2_serve.corpus.writing.writer import Columns, Writer, as_text, json_line, utf8

SEPARATOR_BY_ENDING = {".jsonl": None, ".json": None, ".csv": ",", ".tsv": "\t"}
_LINE_BREAKS = re.compile("[\x85\u2028\u2029]")


class TextWriter(Writer):
    def __init__(self, columns: Columns, ending: str, compression: str) -> None:
        self.columns, self._compression = columns, compression
        self._separator, self._is_array = SEPARATOR_BY_ENDING[ending], ending == ".json"
        names = Tally()
        self._first_line = utf8(_csv_line(columns.names, self._separator, names)) if self._separator else b""
        self.guarded_names, self.is_text = names.guarded, not compression
        self.header = None if compression or self._is_array else self._first_line

    def encode(self, results: Results, tally: Tally) -> bytes:
        if separator := self._separator:
            return utf8("".join(_csv_line(self.columns.values(*each), separator, tally) for each in results))
        names = self.columns.results.items()
        lines = "".join(
            json_line(
                {
                    **row.cells,
                    **dict.fromkeys(row.omitted),
                    **{name: fields.get(field) for field, name in names},
                }
            )
            + "\n"
            for row, fields in results
        )
        # Legal in JSON, but readers that split lines as Python does would cut the row there.
        return utf8(_LINE_BREAKS.sub(lambda found: f"\\u{ord(found[0]):04x}", lines))

    def assemble(self, chunks: Iterable[bytes], file: IO[bytes], scratch: Path | None = None) -> None:
        through = BY_ENDING[self._compression].write if self._compression else contextlib.nullcontext
        with through(file) as stream:
            stream.write(self._first_line)
            for chunk in _as_array(chunks) if self._is_array else chunks:
                stream.write(chunk)


def _as_array(chunks: Iterable[bytes]) -> Iterator[bytes]:
    yield b"["
    for number, chunk in enumerate(chunks):
        yield (b",\n" if number else b"\n") + chunk.rstrip(b"\n").replace(b"\n", b",\n")
    yield b"\n]\n"


def _csv_line(values: Iterable[Any], separator: str, tally: Tally) -> str:
    cells = []
    for value in values:
        text = as_text(value)
        if not isinstance(value, int | float | Decimal) and needs_guard(text):
            text, tally.guarded = f"'{text}", tally.guarded + 1
        cells.append(text)
    line = io.StringIO()
    # The writer's own line end is kept until here, since it quotes only the characters of that.
    csv.writer(line, delimiter=separator).writerow(cells)
    return line.getvalue().removesuffix("\r\n") + "\n"

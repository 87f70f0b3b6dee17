"""Writes JSON Lines, CSV and TSV, plain or compressed."""

import contextlib
import csv
import io
import re
from collections.abc import Iterable
from decimal import Decimal
from typing import IO, Any

from gpt2_serve.cli.compression import BY_ENDING
from gpt2_serve.cli.writing.layout import Columns, Results
from gpt2_serve.cli.writing.values import as_text, json_line, utf8

_FORMULA = re.compile(r"[\t\r]|[\s\0]*[-=+@＝＋－＠]")
_HARMLESS = re.compile(r" *([-+][\d.,]+([eE][-+]?\d+)?%?|-+) *")  # a signed number, or a dash
_LINE_BREAKS = re.compile("[\x85\u2028\u2029]")


class TextWriter:
    def __init__(self, columns: Columns, separator: str | None, compression: str) -> None:
        """With no `separator`, it writes JSON Lines."""
        self._columns, self._separator, self._compression = columns, separator, compression
        self._first_line = utf8(_csv_line(columns.names, separator)) if separator else b""
        self.header = None if compression else self._first_line

    def encode(self, results: Results) -> bytes:
        if self._separator:
            return utf8("".join(_csv_line(self._columns.values(*each), self._separator) for each in results))
        names = self._columns.results.items()
        lines = "".join(
            json_line({**row.cells, **{name: fields.get(field) for field, name in names}}) + "\n"
            for row, fields in results
        )
        # Legal in JSON, but readers that split lines as Python does would cut the row there.
        return utf8(_LINE_BREAKS.sub(lambda found: f"\\u{ord(found[0]):04x}", lines))

    def assemble(self, chunks: Iterable[bytes], file: IO[bytes]) -> None:
        through = BY_ENDING[self._compression].write if self._compression else contextlib.nullcontext
        with through(file) as stream:
            stream.write(self._first_line)
            for chunk in chunks:
                stream.write(chunk)


def _csv_line(values: Iterable[Any], separator: str) -> str:
    line = io.StringIO()
    # The writer's own line end is kept until here, since it quotes only the characters of that.
    csv.writer(line, delimiter=separator).writerow(map(_cell, values))
    return line.getvalue().removesuffix("\r\n") + "\n"


def _cell(value: Any) -> str:
    text = as_text(value)
    if isinstance(value, int | float | Decimal):
        return text
    return f"'{text}" if _FORMULA.match(text) and not _HARMLESS.fullmatch(text) else text

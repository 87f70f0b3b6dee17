"""Writes each input row with its result beside it, as JSON Lines or CSV."""

import contextlib
import csv
import io
import json
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TextIO

from gpt2_serve.cli.options import InputFormat, OutputFormat
from gpt2_serve.cli.rows import Row, fold, unused_name
from gpt2_serve.cli.table import Table
from gpt2_serve.cli.tasks import Fields
from gpt2_serve.cli.terminal import tell, write

_FORMULA = re.compile(r"[\t\r]|[\s\0]*[-=+@＝＋－＠]")
_HARMLESS = re.compile(r" *([-+][\d.,]+([eE][-+]?\d+)?%?|-+) *")  # a signed number, or a dash


class Output:
    def __init__(
        self, table: Table, fields: Sequence[str], form: OutputFormat | None, path: Path | None
    ) -> None:
        self._path = path
        self._file: TextIO | None = None
        self._columns = table.columns
        self._names = _names_beside(table.columns, [*fields, "error"])
        suffix = path.suffix.lower() if path else ""
        self._separator = "\t" if suffix == ".tsv" else ","
        if form:
            self._as_csv = form == OutputFormat.csv
        elif suffix in (".jsonl", ".ndjson", ".json"):
            self._as_csv = False
        else:
            self._as_csv = suffix in (".csv", ".tsv") or table.format == InputFormat.csv

    def write(self, results: Iterable[tuple[Row, Fields]]) -> None:
        """Writes the rows in one piece, so that a run that is cut short leaves whole rows."""
        lines = [
            self._line(row.cells | {name: fields.get(field) for field, name in self._names.items()})
            for row, fields in results
        ]
        if self._file is None:
            # Only now, so that a run that never starts leaves an earlier result alone.
            self._file = self._open()
            if self._as_csv:
                lines.insert(0, self._csv_line([*self._columns, *self._names.values()]))
        write("".join(lines), self._file)

    def close(self) -> None:
        if self._path and self._file:
            with contextlib.suppress(OSError):  # all was flushed, so this could only repeat a write's error
                self._file.close()

    def _open(self) -> TextIO:
        if self._path is None:
            return sys.stdout
        return self._path.open("w", encoding="utf-8", errors="backslashreplace", newline="")

    def _line(self, cells: dict[str, Any]) -> str:
        if self._as_csv:
            return self._csv_line(map(cells.get, [*self._columns, *self._names.values()]))
        line = json.dumps(cells, ensure_ascii=False)
        # Legal in JSON, but readers that split lines as Python does would cut the row there.
        return re.sub("[\x85\u2028\u2029]", lambda found: f"\\u{ord(found[0]):04x}", line) + "\n"

    def _csv_line(self, values: Iterable[Any]) -> str:
        line = io.StringIO()
        # The writer's own line end is kept until here, since it quotes only the characters of that.
        csv.writer(line, delimiter=self._separator).writerow(map(_cell, values))
        return line.getvalue().removesuffix("\r\n") + "\n"


def _cell(value: Any) -> str:
    if not isinstance(value, str):
        return "" if value is None else json.dumps(value, ensure_ascii=False)
    return f"'{value}" if _FORMULA.match(value) and not _HARMLESS.fullmatch(value) else value


def _names_beside(columns: Sequence[str], fields: Sequence[str]) -> dict[str, str]:
    """Returns each result field's name in the output. The input's columns keep theirs."""
    taken = set(map(fold, columns))
    renamed = {field: unused_name(field, columns) for field in fields if field in taken}
    if renamed:
        changes = ", ".join(f"{field} is {name}" for field, name in renamed.items())
        tell(f"note: The input has columns named as results are. In the result, {changes}.")
    return {field: renamed.get(field, field) for field in fields}

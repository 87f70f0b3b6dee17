"""Writes a workbook. A text is always a text cell: never a formula, a link or a number."""

import datetime
import json
import math
import tempfile
from collections.abc import Iterable
from decimal import Decimal
from pathlib import Path
from typing import IO, Any

import xlsxwriter
from more_itertools import ichunked

from gpt2_serve.corpus.notices import Failure, tell
from gpt2_serve.corpus.reading.corpus import Corpus
from gpt2_serve.corpus.rows import InputRow, Results, Tally
from gpt2_serve.corpus.writing.writer import Columns, Writer, as_text, utf8
from gpt2_serve.errors import quote

MAX_ROWS, MAX_COLUMNS, MAX_CHARACTERS = 1_048_575, 16_384, 32_767  # of a sheet, below its header; of a cell
_DIGITS = 15  # that a spreadsheet keeps
_NUMBER_FORMATS = {
    "datetime": "yyyy-mm-dd hh:mm:ss",
    "date": "yyyy-mm-dd",
    "time": "hh:mm:ss",
    "timedelta": "[h]:mm:ss",
}
_INSTEAD = "Write Parquet, CSV or JSON Lines."


class WorkbookWriter(Writer):
    def __init__(self, columns: Columns, corpus: Corpus) -> None:
        """Refuses an input that does not fit, before any work is done."""
        self.columns = columns
        if len(columns.names) > MAX_COLUMNS:
            raise Failure(
                f"A workbook holds {MAX_COLUMNS:,} columns, and there are {len(columns.names):,}. {_INSTEAD}"
            )
        for row in corpus.rows():
            self._cells(row, {})

    def encode(self, results: Results, tally: Tally) -> bytes:
        return json.dumps([self._cells(*each) for each in results]).encode()

    def assemble(self, chunks: Iterable[bytes], file: IO[bytes], scratch: Path | None = None) -> None:
        rows = (cells for chunk in chunks for cells in json.loads(chunk))
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            book = xlsxwriter.Workbook(file, {"constant_memory": True, "tmpdir": folder, "use_zip64": True})
            styles = {kind: book.add_format({"num_format": code}) for kind, code in _NUMBER_FORMATS.items()}
            styles["text"] = book.add_format(
                {"num_format": "@"}
            )  # so that editing it makes no formula either
            for number, part in enumerate(ichunked(rows, MAX_ROWS)):
                if number == 1:
                    tell(f"note: A sheet holds {MAX_ROWS:,} rows. The rest are on further sheets.")
                sheet = book.add_worksheet()
                sheet.freeze_panes(1, 0)
                _write_row(sheet, 0, map(_cell, self.columns.names), styles)
                for line, cells in enumerate(part, 1):
                    _write_row(sheet, line, cells, styles)
            try:
                book.close()
            except xlsxwriter.exceptions.FileCreateError as error:
                raise error.args[0] from None  # the OSError, such as a full disk

    def _cells(self, row: InputRow, fields: dict[str, Any]) -> list[Any]:
        cells = list(map(_cell, self.columns.values(row, fields)))
        for index, cell in enumerate(cells):
            # A spreadsheet counts in UTF-16.
            if isinstance(cell, str) and (length := len(cell.encode("utf-16-le")) // 2) > MAX_CHARACTERS:
                raise Failure(
                    f"A workbook's cell holds {MAX_CHARACTERS:,} characters, and "
                    f"{quote(self.columns.names[index])} has {length:,} on {row.place}. {_INSTEAD}"
                )
        return cells


def _cell(value: Any) -> Any:
    """Returns a cell for JSON: a time as [kind, value], and what a workbook would change as text."""
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, float) and math.isfinite(value):
        return value
    if isinstance(value, int | Decimal) and len(Decimal(value).as_tuple().digits) <= _DIGITS:
        return float(value)
    if isinstance(value, datetime.timedelta):
        return ["timedelta", value.total_seconds()]
    if getattr(value, "tzinfo", None) is None and getattr(value, "year", 2000) > 1900:
        for kind in (datetime.datetime, datetime.date, datetime.time):
            if isinstance(value, kind):
                return [kind.__name__, value.isoformat()]
    return utf8(as_text(value)).decode()


def _write_row(sheet: Any, line: int, cells: Iterable[Any], styles: dict[str, Any]) -> None:
    for column, cell in enumerate(cells):
        if isinstance(cell, list):
            kind, value = cell
            moment = (
                datetime.timedelta(seconds=value)
                if kind == "timedelta"
                else getattr(datetime, kind).fromisoformat(value)
            )
            sheet.write_datetime(line, column, moment, styles[kind])
        elif isinstance(cell, bool):
            sheet.write_boolean(line, column, cell)
        elif isinstance(cell, float):
            sheet.write_number(line, column, cell)
        elif cell:
            # Excel shows a long text in the text format as ####.
            sheet.write_string(line, column, cell, styles["text"] if len(cell) < 256 else None)

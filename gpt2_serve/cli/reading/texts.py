"""Takes from each row of a file what is sent: its text, and its context, group and position."""

import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any

from gpt2_serve.cli.errors import Failure
from gpt2_serve.cli.options import Files, InputFormat
from gpt2_serve.cli.reading.rows import Field, Row, find_field, fold, listing, tidy
from gpt2_serve.cli.reading.table import Table
from gpt2_serve.errors import quote

_CHANGED = " A spreadsheet changes words such as true and 1/2: format the cell as text, and type it again."


def text_names(files: Files) -> list[str]:
    """Returns the names that the column of texts may have."""
    if files.column:
        return [files.column]
    usual = ["word"] if files.group_by else ["target", "word"] if files.context_column else []
    return [name for name in (*usual, "text", "prompt") if name not in map(fold, files.other_columns)]


class Texts:
    """Iterates over a table's rows, each with its text or its error, any number of times."""

    def __init__(self, table: Table, files: Files, own_columns: Sequence[str], label: str) -> None:
        """`own_columns` are those that the file itself has. `label` names it in messages about a row."""
        self.table, self._label = table, label
        self._exact = table.format in (InputFormat.jsonl, InputFormat.parquet)  # others hold unseen changes
        self.keys = [self._field([name], "--group-by") for name in files.group_by]
        self.order = [self._field([name], "--order-by") for name in files.order_by]
        self._context = (
            self._field([files.context_column], "--context-column") if files.context_column else None
        )
        lone = self._exact and len(own_columns) == 1 and not files.column
        self.text = Field(own_columns[0]) if lone else self._field(text_names(files), "--column")
        if self.text in self.keys:
            raise Failure(f"{quote(str(self.text))} cannot hold both the words and the groups.")
        if self.text in (*self.order, self._context):
            raise Failure(f"{quote(str(self.text))} cannot hold both the texts and something else.")

    def __iter__(self) -> Iterator[Row]:
        for row in self.table.rows():
            row.file = self._label
            row.text = self._text_in(row, self.text)
            if not row.text.strip():
                row.error = row.error or f"The row has nothing in {quote(str(self.text))}."
            if self._context:
                row.context = self._text_in(row, self._context)
                if not (row.context or row.error):
                    empty = f"Line {row.line} has nothing in {quote(str(self._context))}"
                    self.table.source.notes.once("context", f"{empty}, and is scored as the start of a text.")
            if self.keys:
                self._place(row)
            yield row

    def _field(self, names: Sequence[str], option: str) -> Field:
        table = self.table
        field = find_field(table.columns, names, option, table.source.name)
        if field.keys and all(field.of(row) is None for row in table.rows()):
            first = next((value for row in table.rows() if (value := row.cells.get(field.column))), None)
            inside = f" {quote(field.column)} has {listing(list(first))}." if isinstance(first, dict) else ""
            raise Failure(
                f"No row of {table.source.name} has {quote(str(field))}, which {option} names.{inside}"
            )
        return field

    def _text_in(self, row: Row, field: Field) -> str:
        """Returns a cell as text, or sets the row's error. An exact text keeps its spaces and accents."""
        value = field.of(row)
        if isinstance(value, bytes):  # as some programs store text in Parquet
            value = value.decode(errors="surrogateescape")
        if isinstance(value, str):
            if self._exact:
                self._note_unseen(row, value, is_context=field is self._context)
                return value
            assert isinstance(row.cells, dict)
            row.cells[field.column] = text = tidy(value)
            return text
        if type(value) in (int, float):
            return str(value) if value == value else ""  # NaN is how pandas writes a gap
        if value is not None:
            problem = (
                f"{quote(str(field))} should be a text, not {quote(value if self._exact else str(value))}."
            )
            if self.table.format == InputFormat.xlsx:
                problem += _CHANGED
            row.error = row.error or problem
        return ""

    def _note_unseen(self, row: Row, text: str, is_context: bool) -> None:
        if (
            not unicodedata.is_normalized("NFC", text)
            or "\xa0" in text
            or (text.endswith(" ") and not is_context)
        ):
            unseen = "a space at its end, a no-break space or a separate accent, which changes its tokens"
            form = "JSON" if self.table.format == InputFormat.jsonl else "Parquet"
            self.table.source.notes.once(
                "unseen", f"The text on line {row.line} has {unseen}. {form} is sent as it is."
            )

    def _place(self, row: Row) -> None:
        row.group = tuple(_name(key.of(row)) for key in self.keys)
        row.position = tuple(number(field.of(row)) for field in self.order)
        if row.error:
            return
        if "" in row.group:
            row.error = f"The row has nothing in {quote(str(self.keys[row.group.index('')]))}."
        elif "\n" in row.text.strip():
            row.error = "The word spans lines. A stray quote may have joined rows."
        elif wrong := [field for field, at in zip(self.order, row.position, strict=True) if math.isnan(at)]:
            row.error = f"{quote(str(wrong[0]))} should be a number, not {quote(_name(wrong[0].of(row)))}."


def number(value: Any) -> float:
    """Returns a cell as a number, or NaN."""
    try:
        found = float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan
    return found if math.isfinite(found) else math.nan


def _name(value: Any) -> str:
    """pandas makes floats of a column with gaps, and NaN of the gaps. So 1.0 names the same group as 1."""
    if isinstance(value, float):
        value = int(value) if value.is_integer() else value if value == value else None
    return "" if value is None else re.sub(r"^(-?[0-9]+)\.0$", r"\1", tidy(str(value)))

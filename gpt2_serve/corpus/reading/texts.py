"""Takes from each row of a file what is sent: its text, and its context, group and position."""

import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from gpt2_serve.cli.errors import Failure
from gpt2_serve.cli.options import Files, InputFormat
from gpt2_serve.corpus.cell_text import Failed, checked_text
from gpt2_serve.corpus.reading.rows import Field, Row, find_field, fold, listing, tidy
from gpt2_serve.corpus.reading.table import Table
from gpt2_serve.errors import quote

_EXACT = (InputFormat.jsonl, InputFormat.parquet, InputFormat.arrow)  # the others hold unseen changes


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
        self._exact = table.format in _EXACT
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
        self._quoted = {
            field: quote(str(field)) for field in (self.text, self._context, *self.keys, *self.order)
        }

    def __iter__(self) -> Iterator[Row]:
        for row in self.table.rows():
            row.file, misread = self._label, bool(row.error)
            row.text = self._text_in(row, self.text)
            if self._context:
                row.context = self._text_in(row, self._context)
                if not (row.context or row.error):
                    empty = f"Line {row.line} has nothing in {quote(str(self._context))}"
                    self.table.source.notes.once("context", f"{empty}, and is scored as the start of a text.")
            if self.keys:
                self._place(row, misread)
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
        value, is_context = field.of(row), field is self._context
        if fault := row.faults.get(field.column):
            text: str | Failed = Failed(f"{quote(field.column)} {fault}")
        elif self._exact:
            text = checked_text(value, self._quoted[field], required=not is_context)
        else:
            text = "" if value is None else tidy(str(value))
            if isinstance(value, str):
                assert isinstance(row.cells, dict)
                row.cells[field.column] = text
            if not (text or is_context):
                text = Failed(f"The row has nothing in {self._quoted[field]}.")
        if isinstance(text, Failed):
            row.error = row.error or text.reason
            return ""
        if self._exact:
            self._note_unseen(row, text, is_context)
        return text

    def _note_unseen(self, row: Row, text: str, is_context: bool) -> None:
        if (
            not unicodedata.is_normalized("NFC", text)
            or "\xa0" in text
            or (text.endswith(" ") and not is_context)
        ):
            unseen = "a space at its end, a no-break space or a separate accent, which changes its tokens"
            form = "JSON" if self.table.format == InputFormat.jsonl else self.table.format.title()
            self.table.source.notes.once(
                "unseen", f"The text on line {row.line} has {unseen}. {form} is sent as it is."
            )

    def _place(self, row: Row, misread: bool) -> None:
        """Sets the row's group and position. In a row that was misread, no cell can be trusted."""
        group = tuple(_name(key.of(row)) for key in self.keys)
        problem = next(filter(None, map(partial(self._group_problem, row), self.keys, group)), None)
        if misread or problem:
            # A row with no word and no group, such as one of totals, is no part of any text.
            row.lost = (
                misread or any(group) or bool(_name(self.text.of(row)) or self.text.column in row.faults)
            )
            row.error = row.error or problem
            return
        row.group, row.position = group, tuple(number(field.of(row)) for field in self.order)
        if wrong := [field for field, at in zip(self.order, row.position, strict=True) if math.isnan(at)]:
            problem = f"{self._quoted[wrong[0]]} should be a number, not {quote(_name(wrong[0].of(row)))}."
            row.position = ()
        elif "\n" in row.text.strip():
            problem = "The word spans lines. A stray quote may have joined rows."
        elif not row.text.strip():
            problem = f"The row has nothing in {self._quoted[self.text]}."
        row.error = row.error or problem

    def _group_problem(self, row: Row, key: Field, name: str) -> str | None:
        """A number or a date names a group, however it is shown. An error such as #N/A does not."""
        if key.column in row.faults and isinstance(key.of(row), str | None):
            return f"{self._quoted[key]} {row.faults[key.column]}"
        return None if name else f"The row has nothing in {self._quoted[key]}."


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
    name = "" if value is None else re.sub(r"^(-?[0-9]+)\.0$", r"\1", tidy(str(value)))
    return unicodedata.normalize("NFKC", name) if name.isdecimal() else name  # full-width digits

"""Reads one file as a table: chooses its reader, and finds its columns, their types and its number of rows.

`TextRows` then takes from each row what is sent: its text, and its context, group and position.
"""

import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

from gpt2_serve.corpus.files import FORMAT_BY_ENDING, FileOptions, InputFormat, endings
from gpt2_serve.corpus.notices import Failure
from gpt2_serve.corpus.reading.delimited import delimited_rows, find_layout, is_table
from gpt2_serve.corpus.reading.header import NO_SEPARATOR, HeadedRows, Layout
from gpt2_serve.corpus.reading.json_rows import is_json, json_rows
from gpt2_serve.corpus.reading.shapes import Shape, widened
from gpt2_serve.corpus.reading.source import Source
from gpt2_serve.corpus.rows import (
    Failed,
    Field,
    InputRow,
    Text,
    checked_input,
    checked_text,
    find_field,
    fold,
    listing,
    not_ids,
    tidy,
    written_ids,
)
from gpt2_serve.errors import quote

Reader = Callable[[], Iterator[InputRow]]  # each call yields a file's rows from the start

UNDECLARED_TYPES = (InputFormat.jsonl, InputFormat.xlsx)  # their values have types, but their columns do not
_BINARY_NAMES = {
    InputFormat.parquet: "a Parquet file",
    InputFormat.arrow: "an Arrow file",
    InputFormat.xlsx: "a workbook",
}
_KNOWN_BY_ENDING = (InputFormat.csv, InputFormat.jsonl)  # .txt says nothing of what is in a file
_THOUSANDS = re.compile(r"[1-9][0-9]?[,\s][0-9]{3}")  # two ids, or one as a spreadsheet may show it
_VERBATIM = (InputFormat.jsonl, InputFormat.parquet, InputFormat.arrow)  # the others' texts are trimmed


@dataclass(frozen=True)
class Table:
    source: Source
    format: InputFormat
    columns: list[str]
    num_rows: int
    rows: Reader
    schema: Any = None  # Arrow's, of a Parquet or Arrow file's own columns
    constants: tuple[str | None, ...] = ()  # the values of the last columns, which its path gives
    shapes: dict[str, Shape] | None = None  # of each column's values, if they were asked for


def read_table(source: Source, files: FileOptions, typed: bool) -> Table:
    """Reads the file once. With `typed`, the same pass finds the shapes of its values, for a typed output."""
    form, names = files.input_format, [*text_names(files), *files.other_columns]
    if form in _BINARY_NAMES and form != source.binary:
        raise Failure(f"{source.name} is not {_BINARY_NAMES[form]}, as --input-format says.")
    if source.binary in (InputFormat.parquet, InputFormat.arrow):
        from gpt2_serve.corpus.reading.columnar import columnar_rows, describe

        schema, num_rows = describe(source)
        return Table(
            source,
            source.binary,
            schema.names,
            num_rows,
            partial(columnar_rows, source, schema.names, {}),
            schema,
        )

    if source.binary:
        form, rows = InputFormat.xlsx, _sheet_reader(source, files, names)
    else:
        form, rows = _text_reader(source, files, names)
    found: dict[str, Shape] = {}
    num_rows, typed = 0, typed and form in UNDECLARED_TYPES
    for row in rows():
        num_rows += 1
        if typed:
            for column, value in row.cells.items():
                found[column] = widened(found.get(column), value)
        else:
            found.update(dict.fromkeys(row.cells))
    columns = list(found)
    if isinstance(rows, HeadedRows):
        columns = [name for name in rows.order if name in found or name in rows.columns]
    return Table(source, form, columns, num_rows, rows, shapes=found if typed else None)


def _text_reader(source: Source, files: FileOptions, names: Sequence[str]) -> tuple[InputFormat, Reader]:
    form, named = files.input_format, FORMAT_BY_ENDING.get(endings(source.name)[0])
    if named in _BINARY_NAMES and source.is_empty:
        raise Failure(f"{source.name} is empty, and so is not {_BINARY_NAMES[named]}. Save or copy it again.")
    if files.ids and not (form or files.column or files.other_columns or named == InputFormat.csv):
        first = next((row.cells["text"] for row in _lines(source)), None)
        form = InputFormat.text if written_ids(first) not in (first, []) else None  # not a header, or JSON
    if not form:
        form = InputFormat.jsonl if is_json(source) else named if named in _KNOWN_BY_ENDING else None
    layout = find_layout(source, names) if form in (None, InputFormat.csv) else None
    if layout and (form or files.column or files.other_columns or is_table(layout, source)):
        _require_a_header(source, layout, files)
        return InputFormat.csv, delimited_rows(source, layout, names, files.quotes)
    if form == InputFormat.jsonl:
        return form, partial(json_rows, source, names[0])
    if named in _BINARY_NAMES and not form:
        raise Failure(
            f"{source.name} is not {_BINARY_NAMES[named]}. If it holds lines, give --input-format text."
        )
    return form or InputFormat.text, partial(_lines, source)


def _sheet_reader(source: Source, files: FileOptions, names: Sequence[str]) -> Reader:
    from gpt2_serve.corpus.reading.workbook import find_sheet, sheet_rows, sheet_texts

    if not (found := find_sheet(source, files.sheet, names)):
        return partial(iter, ())
    sheet, layout = found
    if files.input_format == InputFormat.text:
        return partial(sheet_texts, source, sheet)
    _require_a_header(source, layout, files)
    return sheet_rows(source, sheet, layout, names)


def _require_a_header(source: Source, layout: Layout, files: FileOptions) -> None:
    if not layout.named and layout.separator == NO_SEPARATOR and not files.input_format:
        raise Failure(
            f"{source.name} has one column, which starts with {quote(layout.header.cells[0])}. If that "
            "is its name, give it as --column. If it is a text, give --input-format text."
        )


def _lines(source: Source) -> Iterator[InputRow]:
    return (InputRow(number, {"text": line}) for number, line in enumerate(source.lines(), 1) if tidy(line))


def relabelled(table: Table, names: Mapping[str, str], constants: Mapping[str, str | None]) -> Table:
    """Returns the table with some columns renamed, and more added that have one value in every row."""
    columns = [names.get(column, column) for column in table.columns]
    if table.schema is not None:
        from gpt2_serve.corpus.reading.columnar import columnar_rows

        rows: Reader = partial(columnar_rows, table.source, columns, constants)
    else:
        rows = partial(_relabelled_rows, table.rows, names, constants)
    shapes = table.shapes
    if shapes is not None:
        shapes = {names.get(column, column): shape for column, shape in shapes.items()}
        shapes |= {column: widened(None, value) for column, value in constants.items()}
    return replace(
        table, columns=[*columns, *constants], rows=rows, constants=tuple(constants.values()), shapes=shapes
    )


def _relabelled_rows(
    rows: Callable[[], Iterable[InputRow]], names: Mapping[str, str], constants: Mapping[str, str | None]
) -> Iterator[InputRow]:
    for row in rows():
        row.cells = {**{names.get(name, name): value for name, value in row.cells.items()}, **constants}
        row.faults = {names.get(name, name): fault for name, fault in row.faults.items()}
        yield row


def text_names(files: FileOptions) -> list[str]:
    """Returns the names that the column of texts may have."""
    if files.column:
        return [files.column]
    usual = ["word"] if files.group_by else ["target", "word"] if files.context_column else []
    return [name for name in (*usual, "text", "prompt") if name not in map(fold, files.other_columns)]


class TextRows:
    """Iterates over a table's rows, each with its text or its error, any number of times."""

    def __init__(self, table: Table, files: FileOptions, own_columns: Sequence[str], label: str) -> None:
        """`own_columns` are those that the file itself has. `label` names it in messages about a row."""
        self.table, self._label = table, label
        self._verbatim, self._spells_ids = table.format in _VERBATIM, files.ids
        self.keys = [self._field([name], "--group-by") for name in files.group_by]
        self.order = [self._field([name], "--order-by") for name in files.order_by]
        self._context = (
            self._field([files.context_column], "--context-column") if files.context_column else None
        )
        lone = self._verbatim and len(own_columns) == 1 and not files.column
        self.text = Field(own_columns[0]) if lone else self._field(text_names(files), "--column")
        if self.text in self.keys:
            raise Failure(f"{quote(str(self.text))} cannot hold both the words and the groups.")
        if self.text in (*self.order, self._context):
            raise Failure(f"{quote(str(self.text))} cannot hold both the texts and something else.")
        self._quoted = {
            field: quote(str(field)) for field in (self.text, self._context, *self.keys, *self.order)
        }

    def __iter__(self) -> Iterator[InputRow]:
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

    def _text_in(self, row: InputRow, field: Field) -> Text:
        """Returns a cell as text or ids, or sets the row's error. A verbatim text is not tidied."""
        value, is_context = field.of(row), field is self._context
        fault = row.faults.get(field.column)
        if isinstance(value, str) and not (self._verbatim or fault):
            assert isinstance(row.cells, dict)
            row.cells[field.column] = value = tidy(value)
        if fault:
            text: Text | Failed = Failed(f"{quote(field.column)} {fault}")
        elif (self._spells_ids or isinstance(value, list)) and not self.keys:
            text = self._ids_in(row, field)
        elif self._verbatim:
            text = checked_text(value, self._quoted[field], required=not is_context)
        else:
            text = "" if value is None else str(value)
            if not (text or is_context):
                text = Failed(f"The row has nothing in {self._quoted[field]}.")
        if isinstance(text, Failed):
            row.error = row.error or text.reason
            return ""
        if (
            isinstance(text, str)
            and text.startswith("[")
            and "," in text
            and isinstance(written_ids(text), list)
        ):
            found = f"Line {row.line} has {quote(text)}, which is read as a text."
            self.table.source.notes.once("ids", f"{found} For token ids, give --ids.")
        if self._verbatim and isinstance(text, str):
            self._note_unseen(row, text, is_context)
        return text

    def _ids_in(self, row: InputRow, field: Field) -> Text | Failed:
        value, what = written_ids(cell := field.of(row)), self._quoted[field]
        if isinstance(cell, str) and isinstance(value, list) and _THOUSANDS.fullmatch(cell):
            both = f"Line {row.line} has {quote(cell)}, which is read as two ids."
            self.table.source.notes.once("thousands", f"{both} Write one id with no thousands separator.")
        if value is not None and not isinstance(value, list):
            return Failed(not_ids(value, what))
        return checked_input(value, what, field is not self._context, written_ids(field.mask_in(row)))

    def _note_unseen(self, row: InputRow, text: str, is_context: bool) -> None:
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

    def _place(self, row: InputRow, misread: bool) -> None:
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
        elif "\n" in (word := cast(str, row.text).strip()):
            problem = "The word spans lines. A stray quote may have joined rows."
        elif not word:
            problem = f"The row has nothing in {self._quoted[self.text]}."
        row.error = row.error or problem

    def _group_problem(self, row: InputRow, key: Field, name: str) -> str | None:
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

"""Finds one file's format, columns and number of rows, and gives a way to read its rows again."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from gpt2_serve.cli.compression import endings
from gpt2_serve.cli.errors import Failure
from gpt2_serve.cli.options import FORMAT_BY_ENDING, Files, InputFormat
from gpt2_serve.corpus.reading.delimited import delimited_rows, find_layout, is_table
from gpt2_serve.corpus.reading.header import NO_SEPARATOR, HeadedRows, Layout
from gpt2_serve.corpus.reading.json_rows import is_json, json_rows
from gpt2_serve.corpus.reading.rows import Row, tidy
from gpt2_serve.corpus.reading.source import Source
from gpt2_serve.errors import quote

_BINARY_NAMES = {
    InputFormat.parquet: "a Parquet file",
    InputFormat.arrow: "an Arrow file",
    InputFormat.xlsx: "a workbook",
}


@dataclass(frozen=True)
class Table:
    source: Source
    format: InputFormat
    columns: list[str]
    num_rows: int
    rows: Callable[[], Iterator[Row]]
    schema: Any = None  # Arrow's, of a Parquet or Arrow file's own columns
    constants: tuple[str | None, ...] = ()  # the values of the last columns, which its path gives


def read_table(source: Source, files: Files, text_names: Sequence[str]) -> Table:
    """`text_names` are the names that the column of texts may have."""
    form, names = files.input_format, [*text_names, *files.other_columns]
    if form in _BINARY_NAMES and form != source.binary:
        raise Failure(f"{source.name} is not {_BINARY_NAMES[form]}, as --input-format says.")
    if source.binary in (InputFormat.parquet, InputFormat.arrow):
        from gpt2_serve.corpus.reading.columnar import columnar_rows, describe

        schema, num_rows = describe(source)
        rows = partial(columnar_rows, source, schema.names, {})
        return Table(source, source.binary, schema.names, num_rows, rows, schema)
    if source.binary:
        return _sheet(source, files, names)

    named = FORMAT_BY_ENDING.get(endings(source.name)[0])
    if not form:
        form = InputFormat.jsonl if is_json(source) else named if named in _TELLING else None
    layout = find_layout(source, names) if form in (None, InputFormat.csv) else None
    if layout and (form or files.column or files.other_columns or is_table(layout, source)):
        _require_a_header(source, layout, files)
        return _headed(source, InputFormat.csv, delimited_rows(source, layout, names))
    if form == InputFormat.jsonl:
        return _counted(source, form, partial(json_rows, source, names[0]))
    if named in _BINARY_NAMES and not form:
        raise Failure(
            f"{source.name} is not {_BINARY_NAMES[named]}. If it holds lines, give --input-format text."
        )
    return _counted(source, form or InputFormat.text, partial(_lines, source))


_TELLING = (InputFormat.csv, InputFormat.jsonl)  # a name such as .txt says nothing of what is in the file


def relabelled(table: Table, names: Mapping[str, str], constants: Mapping[str, str | None]) -> Table:
    """Returns the table with some columns renamed, and more added that have one value in every row."""
    columns = [names.get(column, column) for column in table.columns]
    if table.schema is not None:
        from gpt2_serve.corpus.reading.columnar import columnar_rows

        rows: Callable[[], Iterator[Row]] = partial(columnar_rows, table.source, columns, constants)
    else:
        rows = partial(_relabelled_rows, table.rows, names, constants)
    return replace(table, columns=[*columns, *constants], rows=rows, constants=tuple(constants.values()))


def _relabelled_rows(
    rows: Callable[[], Iterable[Row]], names: Mapping[str, str], constants: Mapping[str, str | None]
) -> Iterator[Row]:
    for row in rows():
        row.cells = {**{names.get(name, name): value for name, value in row.cells.items()}, **constants}
        row.faults = {names.get(name, name): fault for name, fault in row.faults.items()}
        yield row


def _sheet(source: Source, files: Files, names: Sequence[str]) -> Table:
    from gpt2_serve.corpus.reading.workbook import find_sheet, sheet_rows, sheet_texts

    if not (found := find_sheet(source, files.sheet, names)):
        return _counted(source, InputFormat.xlsx, partial(iter, ()))
    sheet, layout = found
    if files.input_format == InputFormat.text:
        return _counted(source, InputFormat.xlsx, partial(sheet_texts, source, sheet))
    _require_a_header(source, layout, files)
    return _headed(source, InputFormat.xlsx, sheet_rows(source, sheet, layout, names))


def _require_a_header(source: Source, layout: Layout, files: Files) -> None:
    if not layout.named and layout.separator == NO_SEPARATOR and not files.input_format:
        raise Failure(
            f"{source.name} has one column, which starts with {quote(layout.header.cells[0])}. If that "
            "is its name, give it as --column. If it is a text, give --input-format text."
        )


def _lines(source: Source) -> Iterator[Row]:
    return (Row(number, {"text": line}) for number, line in enumerate(source.lines(), 1) if tidy(line))


def _headed(source: Source, form: InputFormat, rows: HeadedRows) -> Table:
    table = _counted(source, form, rows.__iter__)
    return replace(
        table, columns=[name for name in rows.order if name in table.columns or name in rows.columns]
    )


def _counted(source: Source, form: InputFormat, rows: Callable[[], Iterator[Row]]) -> Table:
    columns: dict[str, None] = {}
    num_rows = 0
    for row in rows():
        columns.update(dict.fromkeys(row.cells))
        num_rows += 1
    return Table(source, form, list(columns), num_rows, rows)

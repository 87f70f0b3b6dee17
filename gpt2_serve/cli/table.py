"""Reads a run's input: once to find its columns and faults, and again as its rows are sent."""

import contextlib
import json
import sqlite3
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePath

from gpt2_serve.cli.delimited import NO_SEPARATOR, DelimitedRows, find_layout, is_table
from gpt2_serve.cli.errors import Failure
from gpt2_serve.cli.json_rows import is_json, json_rows
from gpt2_serve.cli.options import InputFormat
from gpt2_serve.cli.rows import Row, find_column, fold, tidy
from gpt2_serve.cli.source import Source
from gpt2_serve.errors import quote

Passage = list[Row]  # the rows that make one text: a single one, or with --group-by one a word

_BY_SUFFIX = {
    **dict.fromkeys((".csv", ".tsv", ".tab"), InputFormat.csv),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), InputFormat.jsonl),
}


@dataclass(frozen=True)
class Table:
    format: InputFormat
    columns: list[str]
    num_rows: int
    passages: Callable[[], Iterator[Passage]]


def one_text(text: str) -> Table:
    return Table(InputFormat.text, ["text"], 1, lambda: iter([[Row(1, {"text": text}, text=text)]]))


def read_table(
    source: Source, form: InputFormat | None, column: str | None, group_by: Sequence[str]
) -> Table:
    usual = ["word", "text", "prompt"] if group_by else ["text", "prompt"]
    names = [column] if column else [name for name in usual if name not in map(fold, group_by)]
    form, rows, columns, num_rows = _survey(source, form, names, group_by, bool(column or group_by))
    if not num_rows:
        raise Failure(f"{source.name} has no rows.")
    if not columns:
        first = next(rows())
        raise Failure(
            f"{source.name} has no row that can be read. Line {first.line}: {first.error or 'empty'}"
        )
    keys = [find_column(columns, [name], "--group-by", source.name) for name in group_by]
    lone = form == InputFormat.jsonl and len(columns) == 1 and not column
    chosen = columns[0] if lone else find_column(columns, names, "--column", source.name)
    if chosen in keys:
        raise Failure(f"{quote(chosen)} cannot hold both the words and the groups.")

    def passages() -> Iterator[Passage]:
        ready = (_with_text(row, chosen, form == InputFormat.jsonl, source) for row in rows())
        return _grouped(ready, keys) if keys else ([row] for row in ready)

    if keys:
        _check_groups(passages(), keys, source.name)
    return Table(form, columns, num_rows, passages)


def _survey(
    source: Source, form: InputFormat | None, names: list[str], group_by: Sequence[str], has_columns: bool
) -> tuple[InputFormat, Callable[[], Iterator[Row]], list[str], int]:
    given = form
    if not form:
        form = InputFormat.jsonl if is_json(source) else _BY_SUFFIX.get(PurePath(source.name).suffix.lower())
    layout = find_layout(source, [*names, *group_by]) if form in (None, InputFormat.csv) else None
    if layout and (form or has_columns or is_table(layout, source)):
        if not layout.named and layout.separator == NO_SEPARATOR and not given:
            raise Failure(
                f"{source.name} has one column, which starts with {quote(layout.header.cells[0])}. If that "
                "is its name, give it as --column. If it is a text, give --input-format text."
            )
        delimited = DelimitedRows(source, layout, [*names, *group_by])
        found, num_rows = _count(delimited)
        columns = [name for name in delimited.order if name in found or name in delimited.columns]
        return InputFormat.csv, delimited.__iter__, columns, num_rows

    def rows() -> Iterator[Row]:
        if form == InputFormat.jsonl:
            return json_rows(source, names[0])
        return (Row(number, {"text": line}) for number, line in enumerate(source.lines(), 1) if tidy(line))

    return form or InputFormat.text, rows, *_count(rows())


def _count(rows: Iterable[Row]) -> tuple[list[str], int]:
    columns: dict[str, None] = {}
    num_rows = 0
    for row in rows:
        columns.update(dict.fromkeys(row.cells))
        num_rows += 1
    return list(columns), num_rows


def _with_text(row: Row, column: str, exact: bool, source: Source) -> Row:
    """Sets the row's text or its error. An `exact` text, as JSON has, keeps its spaces and accents."""
    value = row.cells.get(column)
    if isinstance(value, str):
        row.text = row.cells[column] = value if exact else tidy(value)
        if exact and (not unicodedata.is_normalized("NFC", value) or "\xa0" in value or value.endswith(" ")):
            unseen = "a space at its end, a no-break space or a separate accent, which changes its tokens"
            source.notes.once("unseen", f"The text on line {row.line} has {unseen}. JSON is sent as it is.")
    elif type(value) in (int, float) and value == value:  # NaN is how pandas writes a gap
        row.text = str(value)
    elif isinstance(value, list | dict | bool):
        row.error = row.error or f"{quote(column)} should be a text, not {quote(value)}."
    if not row.text.strip():
        row.error = row.error or f"The row has nothing in {quote(column)}."
    return row


def _group(row: Row, keys: Sequence[str]) -> list[str]:
    return ["" if (value := row.cells.get(key)) is None else tidy(str(value)) for key in keys]


def _grouped(rows: Iterable[Row], keys: Sequence[str]) -> Iterator[Passage]:
    """Groups neighbouring rows by their keys. A bad row keeps its place, and does not end its group."""
    passage: Passage = []
    current = None
    for row in rows:
        group = _group(row, keys)
        if not row.error and "" in group:
            row.error = f"The row has nothing in {quote(keys[group.index('')])}."
        if not row.error and "\n" in row.text.strip():
            row.error = "The word spans lines. A stray quote may have joined rows."
        if not row.error and group != current:
            if passage:
                yield passage
            passage, current = [], group
        passage.append(row)
    if passage:
        yield passage


def _check_groups(passages: Iterable[Passage], keys: Sequence[str], source: str) -> None:
    """Refuses a group that comes back, which may be one text out of order, or the same text read again."""
    with contextlib.closing(sqlite3.connect("")) as seen:  # a temporary file, so that memory does not grow
        seen.execute("CREATE TABLE seen (name TEXT PRIMARY KEY) WITHOUT ROWID")
        for first in (passage[0] for passage in passages if not passage[0].error):
            group = _group(first, keys)
            if not seen.execute("INSERT OR IGNORE INTO seen VALUES (?)", [json.dumps(group)]).rowcount:
                name = ", ".join(f"{key} {quote(value)}" for key, value in zip(keys, group, strict=True))
                raise Failure(
                    f"Line {first.line} of {source} returns to {name} after other rows. Sort the file so "
                    "that each text's words are together, or add a --group-by that tells its readings apart."
                )

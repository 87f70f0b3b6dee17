"""Reads one sheet of a workbook. Its header is found as that of a CSV file is."""

import contextlib
from collections.abc import Collection, Iterator
from functools import partial
from itertools import islice
from typing import Any

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from gpt2_serve.cli.errors import Failure
from gpt2_serve.cli.reading.header import HeadedRows, Layout, best_layout, layouts
from gpt2_serve.cli.reading.quoting import Record
from gpt2_serve.cli.reading.rows import Row, fold, listing
from gpt2_serve.cli.reading.source import Source
from gpt2_serve.errors import quote

SAMPLE_ROWS = 100


def find_sheet(source: Source, given: str | None, names: Collection[str]) -> tuple[str, Layout | None]:
    """Returns the sheet that was named, or else the only visible one that could hold the texts."""
    with _opened(source) as book:
        sheets = [each for each in book.sheets_metadata if each.typ == SheetTypeEnum.WorkSheet]
        titles = [each.name for each in sheets]
        if given is None:
            candidates = [each.name for each in sheets if each.visible == SheetVisibleEnum.Visible]
        elif not (candidates := [title for title in titles if fold(title) == fold(given)]):
            raise Failure(f"{source.name} has no sheet named {quote(given)}, only {listing(titles)}.")
        found = {title: _layout(book.get_sheet_by_name(title), names) for title in candidates}
    filled = {title: layout for title, layout in found.items() if layout}
    likely = [title for title, layout in filled.items() if layout.named] or list(filled)
    if len(likely) > 1:
        raise Failure(f"{source.name} has several sheets. Give --sheet one of them: {listing(likely)}.")
    if not likely:
        return "", None
    if len(filled) > 1:
        source.notes.once("sheet", f"Reading the sheet {quote(likely[0])}. --sheet names another.")
    return likely[0], filled[likely[0]]


def sheet_rows(source: Source, sheet: str, layout: Layout, names: Collection[str]) -> HeadedRows:
    return HeadedRows(source, layout, names, partial(_records_below, source, sheet, layout.header.line))


def sheet_texts(source: Source, sheet: str) -> Iterator[Row]:
    """Yields the rows of a sheet that has one column and no header."""
    for record in _records_below(source, sheet, 0):
        first, *others = record.values or [None]
        if others:
            raise Failure(f"{source.name} has several columns, and so does not go with --input-format text.")
        yield Row(record.line, {"text": first})


@contextlib.contextmanager
def _opened(source: Source) -> Iterator[CalamineWorkbook]:
    try:
        with source.seekable() as file, CalamineWorkbook.from_filelike(file) as book:
            yield book
    except CalamineError as error:
        raise Failure(
            f"{source.name} is a workbook, a document or a zip archive, and cannot be read as a workbook: "
            f"{error}. Save it as CSV."
        ) from None


def _layout(sheet: CalamineSheet, names: Collection[str]) -> Layout | None:
    sample = list(islice((record for record in _records(sheet) if record.filled), SAMPLE_ROWS))
    return best_layout(layouts(sample, "\t", names))


def _records_below(source: Source, sheet: str, line: int) -> Iterator[Record]:
    with _opened(source) as book:
        cells = book.get_sheet_by_name(sheet)
    merged = cells.merged_cell_ranges or ()
    last = max((bottom + 1 for (top, _), (bottom, _) in merged if top < line <= bottom), default=line)
    if last > line:
        source.notes.once("header", f"The header is merged down to row {last}. Row {line} names the columns.")
    return (record for record in _records(cells) if record.line > last and record.filled)


def _records(sheet: CalamineSheet) -> Iterator[Record]:
    """Yields every row, all of one width. Cells merged down a column have the top one's value."""
    if sheet.start is None:
        return
    left = sheet.start[1]
    merged: dict[int, list[int]] = {}  # by row, the columns that repeat the row above
    for (top, column), (bottom, _) in sheet.merged_cell_ranges or ():
        if 0 <= column - left < sheet.width:
            for row in range(top + 1, min(bottom, sheet.total_height) + 1):
                merged.setdefault(row, []).append(column - left)
    above: list[Any] = [None] * sheet.width
    for row, cells in enumerate(sheet.iter_rows()):
        values = list(map(_value, cells))
        if any(value is not None for value in values):
            for place in merged.get(row, ()):
                values[place] = above[place]
            above = values
        yield Record(row + 1, ["" if value is None else str(value) for value in values], [], False, values)


def _value(cell: Any) -> Any:
    """A workbook stores whole numbers as floats, and gives an empty text for an empty cell."""
    if isinstance(cell, float) and cell.is_integer() and abs(cell) <= 2**53:
        return int(cell)
    return None if cell == "" else cell

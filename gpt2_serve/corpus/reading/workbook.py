"""Reads one sheet of a workbook. Its header is found as that of a CSV file is."""

import datetime
import pickle
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from itertools import groupby, islice
from operator import itemgetter
from typing import Any, NamedTuple

from more_itertools import chunked

from gpt2_serve.corpus.files import zstd
from gpt2_serve.corpus.notices import Failure
from gpt2_serve.corpus.reading.header import HeadedRows, Layout, Record, best_layout, layouts
from gpt2_serve.corpus.reading.sheets import RETYPE, Cell, Merged, open_sheets
from gpt2_serve.corpus.reading.source import Source
from gpt2_serve.corpus.rows import InputRow, fold, listing
from gpt2_serve.errors import quote

SAMPLE_ROWS = 100
MAX_CELLS = 100_000_000
_CELLS_PER_PIECE = 10_000
_CHANGED = "A spreadsheet changes words such as true and 1/2."


class Grid(NamedTuple):
    """A sheet's cells. They are kept compressed, since they are gone through often, and are slow to parse."""

    pieces: list[bytes]
    columns: range
    merged: list[Merged]


def find_sheet(source: Source, given: str | None, names: Collection[str]) -> tuple[Grid, Layout] | None:
    """Returns the sheet that was named, or else the only visible one that could hold the texts."""
    grids = _read(source, given)
    found = {title: _layout(grid, names) for title, grid in grids.items()}
    filled = {title: layout for title, layout in found.items() if layout}
    likely = [title for title, layout in filled.items() if layout.named] or list(filled)
    if len(likely) > 1:
        raise Failure(f"{source.name} has several sheets. Give --sheet one of them: {listing(likely)}.")
    if not likely:
        return None
    if len(filled) > 1:
        source.notes.once("sheet", f"Reading the sheet {quote(likely[0])}. --sheet names another.")
    return grids[likely[0]], filled[likely[0]]


def sheet_rows(source: Source, sheet: Grid, layout: Layout, names: Collection[str]) -> HeadedRows:
    return HeadedRows(source, layout, names, partial(_records_below, source, sheet, layout.header.line))


def sheet_texts(source: Source, sheet: Grid) -> Iterator[InputRow]:
    """Yields the rows of a sheet that has one column and no header."""
    for record in _records_below(source, sheet, 0):
        first, *others = record.values or [None]
        if others:
            raise Failure(f"{source.name} has several columns, and so does not go with --input-format text.")
        yield InputRow(
            record.line, {"text": first}, faults={"text": record.faults[0]} if record.faults else {}
        )


def _read(source: Source, given: str | None) -> dict[str, Grid]:
    with source.seekable() as file:
        try:
            with open_sheets(file) as sheets:
                wanted = [s for s in sheets if (s.visible if given is None else fold(s.title) == fold(given))]
                grids = {sheet.title: _grid(sheet.read()) for sheet in wanted}
        except (Failure, MemoryError):
            raise
        except Exception as error:  # a damaged file can make the libraries raise anything
            cause = str(error).partition("\n")[0].rstrip(".")
            raise Failure(
                f"{source.name} is a workbook, a document or a zip archive, and cannot be read as a "
                f"workbook: {cause}. Save it as CSV."
            ) from None
    if given is not None and not grids:
        titles = [sheet.title for sheet in sheets]
        raise Failure(f"{source.name} has no sheet named {quote(given)}, only {listing(titles)}.")
    return grids


def _grid(found: Iterable[Cell | Merged]) -> Grid:
    pieces, merged, columns, rows = [], [], set[int](), 0
    for part in chunked(found, _CELLS_PER_PIECE):
        merged += [each for each in part if isinstance(each, Merged)]
        if cells := [_tidied(each) for each in part if isinstance(each, Cell) and each.value != ""]:
            pieces.append(zstd.compress(pickle.dumps(cells), 1))
            columns.update(cell[1] for cell in cells)
            rows += len({cell[0] for cell in cells})
            if rows * (max(columns) - min(columns) + 1) > MAX_CELLS:
                raise ValueError(f"a sheet spans more than {MAX_CELLS:,} cells")
    return Grid(pieces, range(min(columns, default=0), max(columns, default=-1) + 1), merged)


def _tidied(cell: Cell) -> tuple[int, int, Any, str | None]:
    """A workbook stores whole numbers as floats, and dates with a time."""
    row, column, value, fault = cell
    if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53:
        value = int(value)
    elif isinstance(value, datetime.datetime) and value.time() == datetime.time():
        value = value.date()
    if isinstance(value, bool | datetime.date | datetime.time | datetime.timedelta):
        fault = f"should be a text, not {quote(str(value))}. {_CHANGED} {RETYPE}"
    return row, column, value, fault


def _layout(sheet: Grid, names: Collection[str]) -> Layout | None:
    return best_layout(layouts(list(islice(_records(sheet), SAMPLE_ROWS)), "\t", names))


def _records_below(source: Source, sheet: Grid, line: int) -> Iterator[Record]:
    last = max(
        (each.rows.stop for each in sheet.merged if line - 1 in each.rows and line in each.rows), default=line
    )
    if last > line:
        source.notes.once("header", f"The header is merged down to row {last}. Row {line} names the columns.")
    return (record for record in _records(sheet) if record.line > last)


def _records(sheet: Grid) -> Iterator[Record]:
    """Yields the rows that hold something, all of one width. Cells merged down have the top one's value."""
    left, width = sheet.columns.start, len(sheet.columns)
    waiting = sorted(
        (each for each in sheet.merged if each.columns.start in sheet.columns),
        key=lambda each: -each.rows.start,
    )
    merges: list[tuple[Merged, Any, str | None]] = []  # those that reach this row, with their value and fault
    cells = (cell for piece in sheet.pieces for cell in pickle.loads(zstd.decompress(piece)))
    for row, own in groupby(cells, itemgetter(0)):
        values: list[Any] = [None] * width
        faults = {}
        for _, column, value, fault in own:
            values[column - left] = value
            if fault:
                faults[column - left] = fault
        while waiting and waiting[-1].rows.start <= row:
            merge = waiting.pop()
            if merge.rows.start == row:
                merges.append(
                    (merge, values[merge.columns.start - left], faults.get(merge.columns.start - left))
                )
        merges = [each for each in merges if row in each[0].rows]
        for merge, value, fault in merges:
            first, *beside = range(merge.columns.start - left, min(merge.columns.stop - left, width))
            values[first] = value
            faults |= {first: fault} if fault else {}
            for place in beside:
                values[place], faults[place] = None, "is merged with the cell to its left. Unmerge them."
        record = Record(
            row + 1, ["" if value is None else str(value) for value in values], [], False, values, faults
        )
        if record.filled or faults:
            yield record

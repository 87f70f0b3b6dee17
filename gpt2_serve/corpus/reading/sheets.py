"""Reads a workbook's cells, with what decides how they are shown. xlrd reads those of .xls."""

import contextlib
import io
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Any, NamedTuple

RETYPE = "Format the cell as text and type it again, or save the sheet as CSV."
UNSAVED = "holds a formula with no saved result. Open the file in a spreadsheet, and save it."
OF_A_LOCALE = "of a locale"  # stands for a built-in format that each country has its own way
_PLAIN_FORMATS = ("general", "@", "")
_WHOLE_FORMATS = ("0", "#", "0_ ")


class Cell(NamedTuple):
    row: int  # from 0, as `column` is
    column: int
    value: Any
    fault: str | None = None  # why it cannot be taken as a text


class Merged(NamedTuple):
    rows: range
    columns: range


class Sheet(NamedTuple):
    title: str
    visible: bool
    read: Callable[[], Iterator[Cell | Merged]]  # the cells that hold something, in order, and the merges


def error_fault(shown: str) -> str:
    return f"shows the error {shown}."


def format_fault(number: float, number_format: str) -> str | None:
    """A number is a text only if the sheet shows just its digits. Any other form depends on the locale."""
    whole = number == int(number)
    if number_format.lower() in _PLAIN_FORMATS or (whole and number_format in _WHOLE_FORMATS):
        if re.fullmatch(r"-?[\d.]{1,11}", f"{number:.15g}"):  # a longer one is rounded, or gets an exponent
            return None
        return f"holds the number {number:.15g}, which is too long to be shown as it was typed. {RETYPE}"
    return f"holds the number {number:.15g}, which is shown in the format {number_format}. {RETYPE}"


@contextlib.contextmanager
def open_sheets(file: IO[bytes]) -> Iterator[list[Sheet]]:
    is_zip = file.read(2) == b"PK"
    file.seek(0)
    if not is_zip:
        yield _xls_sheets(file)
        return
    with zipfile.ZipFile(file) as archive, warnings.catch_warnings(action="ignore"):  # of impossible dates
        if "content.xml" in archive.namelist():
            from gpt2_serve.corpus.reading.ods import ods_sheets

            yield ods_sheets(archive)
        elif "_rels/.rels" in archive.namelist():
            from gpt2_serve.corpus.reading.xlsx import xlsx_sheets

            yield xlsx_sheets(archive)
        else:
            raise ValueError("it is a plain zip archive, which must be unpacked")


def _xls_sheets(file: IO[bytes]) -> list[Sheet]:
    import xlrd

    book = xlrd.open_workbook(
        file_contents=file.read(), formatting_info=True, ragged_rows=True, logfile=io.StringIO()
    )
    return [Sheet(each.name, not each.visibility, partial(_xls_cells, each)) for each in book.sheets()]


def _xls_cells(sheet: Any) -> Iterator[Cell | Merged]:
    import xlrd
    from openpyxl.styles.numbers import is_timedelta_format
    from openpyxl.utils.datetime import MAC_EPOCH, WINDOWS_EPOCH, from_excel

    book = sheet.book
    for row, cells in enumerate(sheet.get_rows()):
        for column, cell in enumerate(cells):
            if cell.ctype == xlrd.XL_CELL_TEXT:
                yield Cell(row, column, cell.value)
            elif cell.ctype == xlrd.XL_CELL_BOOLEAN:
                yield Cell(row, column, bool(cell.value))
            elif cell.ctype == xlrd.XL_CELL_ERROR:
                shown = xlrd.error_text_from_code[cell.value]
                yield Cell(row, column, shown, error_fault(shown))
            elif cell.ctype in (xlrd.XL_CELL_NUMBER, xlrd.XL_CELL_DATE):
                code = book.format_map[book.xf_list[cell.xf_index].format_key].format_str or OF_A_LOCALE
                if cell.ctype == xlrd.XL_CELL_NUMBER:
                    yield Cell(row, column, cell.value, format_fault(cell.value, code))
                else:
                    epoch = MAC_EPOCH if book.datemode else WINDOWS_EPOCH
                    yield Cell(row, column, from_excel(cell.value, epoch, is_timedelta_format(code)))
    for top, bottom, left, right in sheet.merged_cells:
        yield Merged(range(top, bottom), range(left, right))

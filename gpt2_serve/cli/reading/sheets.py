"""Reads a workbook's cells, with what decides how they are shown: .xlsx by openpyxl, and .xls by xlrd."""

import contextlib
import io
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Any, NamedTuple
from xml.etree.ElementTree import iterparse

RETYPE = "Format the cell as text and type it again, or save the sheet as CSV."

_STRICT = re.compile(rb'"http://purl\.oclc\.org/ooxml/(\w+)/')
_UNSAVED = "holds a formula with no saved result. Open the file in a spreadsheet, and save it."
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


def _format_fault(number: float, number_format: str) -> str | None:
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
    with (
        zipfile.ZipFile(file) as archive,
        warnings.catch_warnings(action="ignore"),
    ):  # of styles, and the like
        if "content.xml" in archive.namelist():
            from gpt2_serve.cli.reading.ods import ods_sheets

            yield ods_sheets(archive)
        else:
            yield _xlsx_sheets(
                _transitional(archive) if _STRICT.search(archive.read("_rels/.rels")) else file
            )


def _xlsx_sheets(file: IO[bytes]) -> list[Sheet]:
    import openpyxl

    sheets = openpyxl.load_workbook(file, read_only=True, keep_links=False).worksheets
    return [Sheet(each.title, each.sheet_state == "visible", partial(_xlsx_cells, each)) for each in sheets]


def _transitional(strict: zipfile.ZipFile) -> IO[bytes]:
    """Excel's Strict Open XML has the same cells under other namespaces, which openpyxl does not know."""
    with zipfile.ZipFile(file := io.BytesIO(), "w") as copy:
        for name in strict.namelist():
            copy.writestr(
                name, _STRICT.sub(rb'"http://schemas.openxmlformats.org/\1/2006/', strict.read(name))
            )
    return file


def _xlsx_cells(sheet: Any) -> Iterator[Cell | Merged]:
    """Calls openpyxl's parser of rows. Its streaming sheet drops the merges, and fails on some filters."""
    from openpyxl.cell.read_only import ReadOnlyCell
    from openpyxl.utils import range_boundaries
    from openpyxl.utils.escape import unescape
    from openpyxl.worksheet._reader import FORMULA_TAG, ROW_TAG, WorkSheetParser

    book = sheet.parent
    times = book.epoch, book._date_formats, book._timedelta_formats
    with sheet._get_source() as source:
        parser = WorkSheetParser(source, sheet._shared_strings, True, *times)
        for _, element in iterparse(source):
            if element.tag == ROW_TAG:
                for stored, cell in zip(element, parser.parse_row(element)[1], strict=True):
                    value, kind, fault = cell["value"], cell["data_type"], None
                    if value is None:
                        fault = _UNSAVED if kind == "n" and stored.find(FORMULA_TAG) is not None else None
                    elif kind == "n":
                        fault = _format_fault(value, ReadOnlyCell(sheet, **cell).number_format)
                    elif kind == "e":
                        fault = error_fault(value)
                    elif kind == "s":
                        value = unescape(value)
                    if value is not None or fault:
                        yield Cell(cell["row"] - 1, cell["column"] - 1, value, fault)
                element.clear()
            elif element.tag.endswith("}mergeCell"):
                left, top, right, bottom = range_boundaries(element.get("ref"))
                yield Merged(range(top - 1, bottom), range(left - 1, right))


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
                code = book.format_map[book.xf_list[cell.xf_index].format_key].format_str or "of a locale"
                if cell.ctype == xlrd.XL_CELL_NUMBER:
                    yield Cell(row, column, cell.value, _format_fault(cell.value, code))
                else:
                    epoch = MAC_EPOCH if book.datemode else WINDOWS_EPOCH
                    yield Cell(row, column, from_excel(cell.value, epoch, is_timedelta_format(code)))
    for top, bottom, left, right in sheet.merged_cells:
        yield Merged(range(top, bottom), range(left, right))

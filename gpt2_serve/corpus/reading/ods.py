"""Reads the cells of an OpenDocument spreadsheet, which stores the text that each one shows.

The libraries for it either drop merged cells, or expand the billions of empty cells that can end a sheet.
"""

import datetime
import re
import zipfile
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element, iterparse

from gpt2_serve.corpus.reading.sheets import RETYPE, UNSAVED, Cell, Merged, Sheet, error_fault
from gpt2_serve.errors import quote

_TABLE, _OFFICE, _TEXT, _STYLE = (
    f"{{urn:oasis:names:tc:opendocument:xmlns:{name}:1.0}}" for name in ("table", "office", "text", "style")
)
_CALC_TYPE = "{urn:org:documentfoundation:names:experimental:calc:xmlns:calcext:1.0}value-type"
_SPACES = {f"{_TEXT}s": " ", f"{_TEXT}tab": "\t", f"{_TEXT}line-break": "\n"}
_DURATION = re.compile(r"(-?)PT(\d+)H(\d+)M([\d.]+)S")


class _Run(NamedTuple):
    """Equal cells, side by side."""

    length: int
    value: Any
    fault: str | None
    height: int  # of each cell, as `width` is
    width: int

    @property
    def is_filled(self) -> bool:
        return self.value is not None or bool(self.fault)


def ods_sheets(archive: zipfile.ZipFile) -> list[Sheet]:
    if b"spreadsheet" not in archive.read("mimetype"):
        raise ValueError("it is not a spreadsheet")
    sheets, hidden = [], set()
    rows: list[tuple[int, list[_Run]]] = []
    with archive.open("content.xml") as content:
        for _, element in iterparse(content):
            if element.tag == f"{_TABLE}table-row":
                rows.append((_count(element, "rows-repeated"), list(map(_run, element))))
                element.clear()
            elif element.tag == f"{_TABLE}table":
                visible = element.get(f"{_TABLE}style-name") not in hidden
                sheets.append(Sheet(element.get(f"{_TABLE}name", ""), visible, partial(_cells, rows)))
                rows = []
            elif element.tag == f"{_STYLE}style" and any(
                e.get(f"{_TABLE}display") == "false" for e in element
            ):
                hidden.add(element.get(f"{_STYLE}name"))
    return sheets


def _cells(rows: list[tuple[int, list[_Run]]]) -> Iterator[Cell | Merged]:
    top = 0
    for repeats, runs in rows:
        for row in range(top, top + repeats) if any(run.is_filled for run in runs) else ():
            left = 0
            for run in runs:
                for column in range(left, left + run.length) if run.is_filled else ():
                    yield Cell(row, column, run.value, run.fault)
                    if run.height * run.width > 1:
                        yield Merged(range(row, row + run.height), range(column, column + run.width))
                left += run.length
        top += repeats


def _count(element: Element, name: str) -> int:
    return int(element.get(f"{_TABLE}number-{name}", 1))


def _run(cell: Element) -> _Run:
    value, fault = _value(cell) if cell.tag == f"{_TABLE}table-cell" else (None, None)  # or a merge covers it
    return _Run(
        _count(cell, "columns-repeated"),
        value,
        fault,
        _count(cell, "rows-spanned"),
        _count(cell, "columns-spanned"),
    )


def _value(cell: Element) -> tuple[Any, str | None]:
    shown = "\n".join(_text(child) for child in cell if child.tag == f"{_TEXT}p")  # and not a comment's
    match cell.get(f"{_OFFICE}value-type"):
        case kind if "error" in (kind, cell.get(_CALC_TYPE)):  # as Excel and LibreOffice write it
            return shown, error_fault(shown)
        case None if cell.get(f"{_TABLE}formula") and cell.find(f"{_TEXT}p") is None:
            return None, UNSAVED
        case "float" | "percentage" | "currency":
            number = float(cell.attrib[f"{_OFFICE}value"])
            if shown in ("", f"{number:.15g}"):
                return number, None
            return number, f"holds the number {number:.15g}, which is shown as {quote(shown)}. {RETYPE}"
        case "boolean":
            return cell.get(f"{_OFFICE}boolean-value") == "true", None
        case "date":
            return datetime.datetime.fromisoformat(cell.attrib[f"{_OFFICE}date-value"]), None
        case "time" if found := _DURATION.fullmatch(cell.attrib[f"{_OFFICE}time-value"]):
            time = datetime.timedelta(hours=int(found[2]), minutes=int(found[3]), seconds=float(found[4]))
            return -time if found[1] else time if time.days else (datetime.datetime.min + time).time(), None
    return shown or cell.get(f"{_OFFICE}string-value") or None, None


def _text(element: Element) -> str:
    if element.tag in _SPACES:
        return _SPACES[element.tag] * min(int(element.get(f"{_TEXT}c", 1)), 1 << 15)
    return (element.text or "") + "".join(_text(child) + (child.tail or "") for child in element)
